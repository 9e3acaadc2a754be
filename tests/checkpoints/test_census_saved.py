"""Every MoE architecture of transformers, quantized, and opened again without cumoe's help.

By default a few are tried, each with a layout of its own. `make census` tries them all.
"""

import random

import pytest
from support import assert_same_bits, relative_error

import cumoe
from cumoe.base.dtypes import FP32
from cumoe.checkpoints.families import FAMILIES
from cumoe.checkpoints.writing.handover import LOADER
from cumoe.checkpoints.writing.loaded import LayerWriter
from cumoe.checkpoints.writing.writer import Writer

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
census = pytest.importorskip("census")

import torch  # noqa: E402

from cumoe.interop.transformers.standalone import CompressedExpertsModel  # noqa: E402

QUICK = ["dbrx", "ergo", "inkling_mm_model", "nemotron_h"]
FORMAT = cumoe.Format("int4", (1, 32))


def pytest_generate_tests(metafunc):
    names = list(census.discover()) if metafunc.config.getoption("--exhaustive") else QUICK
    known = [name for name in names if name in transformers.CONFIG_MAPPING and name in FAMILIES]
    metafunc.parametrize("model_type", known, scope="module")


@pytest.fixture(scope="module")
def sample(model_type, request, tmp_path_factory):
    rng = random.Random(f"{request.config.getoption('--seed')} {model_type}")
    torch.manual_seed(rng.getrandbits(32))
    with torch.no_grad():
        return census.Sample(census.build(model_type, rng, ""), tmp_path_factory.mktemp("source"))


@pytest.fixture(autouse=True)
def only_the_blocks(monkeypatch):
    """A sample has no other tensors, and they would be of a large model's size."""
    for step in "_move_missing_keys_from_meta_to_device", "_initialize_missing_keys":
        monkeypatch.setattr(transformers.PreTrainedModel, step, lambda *_: None)
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda *_: None)


@pytest.mark.parametrize("zero_points", [False, True], ids=["symmetric", "always by the loader"])
def test_transformers_opens_it(sample, zero_points, tmp_path):
    source, ids = cumoe.Checkpoint(sample.folder), census.TOKEN_IDS.numpy()
    formats = dict.fromkeys(source.moe_layers) | dict.fromkeys(sample.expected, FORMAT)
    saved = cumoe.quantize_checkpoint(sample.folder, tmp_path, formats, zero_points=zero_points)
    kind = CompressedExpertsModel if (saved / LOADER).exists() else type(sample.model)
    config = transformers.AutoConfig.from_pretrained(saved)
    model, report = kind.from_pretrained(
        str(saved), config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not report["unexpected_keys"]
    model.set_experts_implementation("eager")
    for layer in sample.expected:
        y = cumoe.load(saved, layer)(sample.x, token_ids=ids)
        with torch.no_grad():
            theirs = census.blocks_of(model)[layer](torch.from_numpy(sample.x)[None])
        assert relative_error(theirs, y) < 1e-4
        if not zero_points:
            assert_same_bits(y, source.layer(layer, format=FORMAT)(sample.x, token_ids=ids))


@pytest.mark.parametrize("format", [None, FORMAT], ids=["unquantized", "quantized"])
def test_a_loaded_layer_is_written_as_the_checkpoint_has_it(sample, format, tmp_path):
    source, layer = cumoe.Checkpoint(sample.folder), max(sample.expected)
    writer, want = Writer(tmp_path), source
    LayerWriter(writer, FP32).add_block(source.layer(layer, format=format), source.block(layer))
    writer.finish(source.config)
    got = cumoe.Checkpoint(tmp_path)
    if format is not None:
        formats = dict.fromkeys(source.moe_layers) | {layer: format}
        want = cumoe.Checkpoint(
            cumoe.quantize_checkpoint(sample.folder, tmp_path / "want", formats)
        )
    assert sorted(got.names) == sorted(want.layer_names(layer))
    for name in got.names:
        assert_same_bits(got.read(name), want.read(name))
