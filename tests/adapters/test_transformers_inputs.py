"""The inputs that are captured are those on which cumoe's layers give the model's outputs."""

import numpy as np
import pytest
from support import relative_error

import cumoe

transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402
import torch  # noqa: E402
import whole_models  # noqa: E402

from cumoe.interop.transformers import from_pretrained, importances, layer_inputs  # noqa: E402

HIDDEN, WORDS = 64, 32
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "initializer_range": HIDDEN**-0.5,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
IDS = np.random.default_rng(0).integers(1, WORDS, 23)


def saved(folder, family="granitemoe", **changes):
    """A model, and a tokenizer that reads numbers and starts each text with 0."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    words = {"<s>": 0} | {str(n): n for n in range(1, WORDS)}
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    numbers.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    numbers.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=numbers, bos_token="<s>").save_pretrained(
        folder
    )
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("family", "block"),
    [("mixtral", "mlp"), ("granitemoe", "block_sparse_moe"), ("llama4_text", "feed_forward")],
)
def test_layers_give_the_models_outputs_on_them(family, block, tmp_path):
    model, outputs = saved(tmp_path, family), []
    inputs = layer_inputs(model, IDS)
    for layer in model.model.layers:
        getattr(layer, block).register_forward_hook(lambda *seen: outputs.append(seen[-1][0]))
    with torch.no_grad():
        model(torch.tensor(IDS)[None])
    assert list(inputs) == [0, 1, 2]
    for n, x in inputs.items():
        assert relative_error(cumoe.load(tmp_path, n)(x), outputs[n]) < 1e-5


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "granitemoeshared"])
def test_a_model_gives_the_same_inputs_on_cumoe_as_off_it(family, tmp_path):
    folder, _ = whole_models.write(tmp_path, family)
    ours, theirs = from_pretrained(folder), whole_models.theirs(folder)
    got, want = layer_inputs(ours, IDS), layer_inputs(theirs, IDS)
    assert list(got) == list(want) == [0, 1]
    assert relative_error(got[1], want[1]) < 1e-4


def test_dense_layers_are_left_out(tmp_path):
    assert list(layer_inputs(saved(tmp_path, "qwen3_moe", mlp_only_layers=[1]), IDS)) == [0, 2]


def test_a_text_is_cut_into_sequences_that_each_start_anew(model):
    text = " ".join(map(str, IDS))
    got = layer_inputs(model, text, tokens=20, context=8)
    parts = [layer_inputs(model, [0, *own]) for own in (IDS[:7], IDS[7:14], IDS[14:17])]
    assert list(got) == [0, 1, 2]
    for n, x in got.items():
        assert relative_error(x, np.concatenate([part[n] for part in parts])) < 1e-5
    rows = layer_inputs(model, torch.tensor(IDS[:20]).view(2, 10))[2]
    assert relative_error(rows[10:], layer_inputs(model, IDS[10:20])[2]) < 1e-5


def test_the_model_is_left_as_it_was(model):
    layer_inputs(model.train(), IDS)
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    model.eval()


def test_importances_are_those_of_the_layers_on_their_inputs(model):
    found = importances(model, IDS)
    assert list(found) == [0, 1, 2]
    for n, x in layer_inputs(model, IDS).items():
        want = cumoe.calibration.importance(cumoe.load(model.name_or_path, n), x)
        np.testing.assert_array_equal(found[n].hidden, want.hidden)


def test_a_folder_is_loaded_on_the_best_device(model, device):
    x = layer_inputs(model.name_or_path, "3 4 5")[0]
    assert (type(x), x.dtype.name) == (np.ndarray, "bfloat16")
    assert relative_error(x, layer_inputs(model, [0, 3, 4, 5])[0]) < 0.02
    assert importances(model.name_or_path, IDS)[2].input.any()


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (" \n", {}, "text is empty"),
        ([], {}, "text is empty"),
        (["3 4", "5"], {}, "one string"),
        ([0.5], {}, "ids are integers"),
        ([WORDS], {}, "from 0 to 31"),
        (IDS, {"tokens": 0}, "tokens is 0"),
        (IDS, {"context": 1.5}, "context is 1.5"),
    ],
)
def test_a_text_that_cannot_be_run_is_refused(text, options, cause, model):
    with pytest.raises((TypeError, ValueError), match=cause):
        layer_inputs(model, text, **options)


def test_a_folder_without_its_tokenizer_is_refused(tmp_path):
    transformers.AutoConfig.for_model("qwen3_moe", **SIZES).save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="has no vocabulary"):
        importances(tmp_path, "3 4 5")


def test_a_model_that_cannot_be_run_is_refused():
    dense = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("llama", **SIZES))
    with pytest.raises(ValueError, match="LlamaModel is not one stack of layers with experts"):
        layer_inputs(dense, IDS)
    with pytest.raises(ValueError, match="from no checkpoint, which would have a tokenizer"):
        layer_inputs(dense, "text")
    with pytest.raises(TypeError, match="model is a Linear"):
        importances(torch.nn.Linear(1, 1), IDS)
