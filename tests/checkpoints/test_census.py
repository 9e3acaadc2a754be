"""Every MoE architecture of the installed transformers, against its own blocks.

By default a few are tried, which between them use most of what a `Family` can say. `make census`
tries them all, and `--seed` draws other weights.
"""

import copy
import re

import pytest
from support import assert_same_bits, relative_error

import cumoe
from cumoe.base.values import arrays
from cumoe.checkpoints.config import Config
from cumoe.checkpoints.families import FAMILIES, Architecture
from cumoe.checkpoints.families.architecture import nested
from cumoe.parallel import Share, cut
from cumoe.reference.route import Rule

transformers = pytest.importorskip("transformers")
census = pytest.importorskip("census")
pytest.importorskip("cumoe.interop.transformers")  # It registers "cumoe".

BOUND = 1e-4
QUICK = ["dbrx", "deepseek_v4", "ergo", "gemma4", "granitemoeshared", "inkling_mm_model"]
QUICK += ["jetmoe", "kolibri1", "longcat_flash", "nemotron_h", "qwen3_vl_moe", "step3p7"]
UNREAD = {"doge", "nllb-moe", "switch_transformers", "zaya"}
OWN_EXPERTS = {"dbrx", "doge", "jetmoe", "llama4", "nllb-moe", "switch_transformers"}
"""The types for which transformers has no `experts_implementation`."""


def pytest_generate_tests(metafunc):
    """Finding all the types imports every config, so it is done only if they are wanted."""
    names = list(census.discover()) if metafunc.config.getoption("--exhaustive") else QUICK
    known = [name for name in names if name in transformers.CONFIG_MAPPING]
    metafunc.parametrize("model_type", known, scope="module")


@pytest.fixture(scope="module")
def samples(model_type, request, tmp_path_factory):
    seed = request.config.getoption("--seed")
    return census.samples(model_type, seed, tmp_path_factory.mktemp(model_type))


@pytest.fixture
def checkpoints(model_type, samples):
    if model_type in UNREAD:
        with pytest.raises(ValueError, match=f'model_type is "{model_type}"'):
            cumoe.Checkpoint(samples[0].folder)
        pytest.skip("it is refused")
    return [(sample, cumoe.Checkpoint(sample.folder)) for sample in samples]


def test_it_loads(checkpoints):
    for sample, checkpoint in checkpoints:
        assert checkpoint.moe_layers == sorted(sample.blocks)
        for layer, expected in sample.expected.items():
            y = checkpoint.layer(layer)(sample.x, token_ids=census.TOKEN_IDS.numpy())
            assert relative_error(y, expected) < BOUND


def test_it_loads_under_the_names_that_transformers_saves(model_type, samples, tmp_path):
    if model_type not in census.RENAMES:
        pytest.skip("they are the published ones")
    sample = samples[0]
    state = {key: x for key, x in sample.model.state_dict().items() if not x.is_meta}
    sample.model.save_pretrained(tmp_path, state_dict=state)
    for layer, expected in sample.expected.items():
        y = cumoe.load(tmp_path, layer)(sample.x, token_ids=census.TOKEN_IDS.numpy())
        assert relative_error(y, expected) < BOUND


def test_it_runs_in_transformers(model_type, samples):
    for sample in samples:
        if model_type in OWN_EXPERTS:
            assert sample.experts() == []
            continue
        sample.model.set_experts_implementation("cumoe")
        assert {module.config._experts_implementation for module in sample.experts()} == {"cumoe"}
        for layer, expected in sample.expected.items():
            assert relative_error(sample.output(layer), expected) < BOUND


@pytest.mark.parametrize("share", [Share(1, 3), Share(3, 4, tensor_parallel=2)], ids=["ep", "tp"])
def test_a_share_is_a_cut_of_the_whole(checkpoints, share):
    sample, checkpoint = checkpoints[-1]
    layer = max(sample.expected)
    try:
        want = cut(checkpoint.layer(layer), share)
    except ValueError:
        with pytest.raises(ValueError, match="normalizes what its experts give"):
            checkpoint.layer(layer, share=share)
    else:
        for own, other in zip(
            arrays(checkpoint.layer(layer, share=share)), arrays(want), strict=True
        ):
            assert_same_bits(own, other)


def test_a_key_that_is_left_out_is_asked_for_or_has_the_default_of_transformers(model_type):
    """Published configs lack the lists that transformers derives, and may lack any default."""
    if model_type not in FAMILIES:
        pytest.skip("it is refused")
    kind = transformers.CONFIG_MAPPING[model_type]
    whole = kind().to_dict()
    keys = nested(Config(whole, ""))[-1].values
    for key in keys:
        if re.fullmatch(f"{census.COUNT}|num_experts_per_tok|top_k_experts|moe_inter.*", key):
            keys[key] = keys[key] or 8  # A few defaults are no model without these.
    for key in keys:
        is_relevant = re.search("exp|moe|rout|top|group|swiglu|dense|mlp|eps|multiplier", key)
        if is_relevant and not key.endswith("_size"):  # The tensors' shapes check a size.
            fewer = copy.deepcopy(whole)
            del nested(Config(fewer, ""))[-1].values[key]
            try:
                got = described(fewer)
            except ValueError as error:
                assert "is missing" in str(error)
            else:
                assert got == described(kind.from_dict(fewer).to_dict()), key


def described(config):
    """Its MoE layers, and the settings of the last, with no keyword that is a default."""
    model = Architecture(Config(config, "config"))
    settings = vars(model.settings(model.moe_layers[-1])) if model.moe_layers else {}
    routing = Rule(0, **settings.get("routing", {}))
    return model.moe_layers, repr(settings | {"routing": routing})
