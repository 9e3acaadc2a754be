"""Saved checkpoints in plain transformers, and `save_pretrained` of models that are on cumoe."""

import shutil

import pytest
from checkpoints import writers
from support import assert_same_bits, relative_error

import cumoe
from cumoe import (
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    INT4,
    INT8_GROUP,
    INT8_ROW,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    quantize_checkpoint,
)
from cumoe.base.dtypes import BF16
from cumoe.base.values import arrays
from cumoe.checkpoints.writing.handover import LOADER
from cumoe.checkpoints.writing.unpacking import as_stored
from cumoe.cli import main
from cumoe.packing.scales import with_gemm_scales

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from whole_models import FAMILIES, SIZES, VOCABULARY, theirs, write  # noqa: E402

from cumoe.interop.transformers import from_pretrained, importances, quantize  # noqa: E402
from cumoe.verbs import ahead  # noqa: E402

IDS = torch.arange(1, 13)[None] * 7


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    monkeypatch.setattr(ahead, "LARGEST_BATCH", 1)


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    """The folder of a family's small unquantized model, which is written once."""
    folders = {}

    def source_of(family):
        if family not in folders:
            folders[family], _ = write(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return source_of


@pytest.fixture
def plain(monkeypatch, tmp_path):
    """Opens a checkpoint in transformers, with compressed-tensors."""
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    return theirs


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.float().cpu().numpy()


def assert_same_checkpoint(folder, other):
    got, want = cumoe.Checkpoint(folder), cumoe.Checkpoint(other)
    assert sorted(got.names) == sorted(want.names)
    for name in want.names:
        assert got.entry(name)[:2] == want.entry(name)[:2], name
        assert_same_bits(got.read(name), want.read(name))
    for key in "quantization_config", "auto_map", "transformers_weights":
        assert got.config.get(key) == want.config.get(key)
    assert (folder / LOADER).exists() == (other / LOADER).exists()


# In plain transformers.


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("qwen2_moe", format) for format in (INT4, INT8_GROUP, FP8_ROW, FP8_TENSOR, MXFP4)),
        ("mixtral", INT8_ROW),
        ("llama4_text", NVFP4),
    ],
    ids=str,
)
def test_transformers_gives_the_same_logits(family, format, source_of, plain, tmp_path):
    saved = quantize_checkpoint(source_of(family), tmp_path / "saved", format)
    assert not (saved / LOADER).exists()
    # compressed-tensors rounds NVFP4's values to BF16.
    limit = 0.02 if format == NVFP4 else 1e-4
    assert relative_error(logits(plain(saved).float()), logits(from_pretrained(saved))) < limit


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("granitemoeshared", INT4, {}),
        ("granitemoeshared", NVFP4, {}),
        ("gpt_oss", MXFP4, {}),
        ("qwen2_moe", NVFP4, {}),
        ("qwen2_moe", {0: FP8_GROUP, 1: MXFP8}, {}),
        ("mixtral", {0: None, 1: INT4}, {}),
        ("mixtral", INT4, {"zero_points": True}),
        ("mixtral", INT8_ROW, {"act_format": INT8_ROW, "zero_points": True}),
        ("mixtral", Format("e4m3", (96, 96)), {}),
        ("llama4_text", {0: None, 1: FP8_ROW}, {}),
    ],
    ids=str,
)
def test_what_transformers_would_misread_has_a_loader(
    family, format, options, source_of, plain, tmp_path
):
    saved = quantize_checkpoint(source_of(family), tmp_path / "saved", format, **options)
    with pytest.raises(ValueError, match=r"would misread .* trust_remote_code=True"):
        plain(saved)
    model, report = plain(saved, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values())
    assert type(model) is type(theirs(source_of(family)))
    with pytest.raises(ValueError, match=r"would misread .* an Auto class"):
        type(model).from_pretrained(saved, trust_remote_code=True)
    assert relative_error(logits(model), logits(from_pretrained(saved, act_format=None))) < 1e-4


def test_the_loader_gives_an_ordinary_model(source_of, plain, tmp_path):
    saved = quantize_checkpoint(source_of("gpt_oss"), tmp_path / "saved", FP8_TENSOR)
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(saved)
    model = plain(saved, trust_remote_code=True, dtype="bfloat16", attn_implementation="eager")
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, str(saved))
    assert model.generate(IDS).shape == (1, 15)
    model.save_pretrained(tmp_path / "decoded")
    assert relative_error(logits(theirs(tmp_path / "decoded")), logits(model)) < 0.05


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
def test_the_loader_opens_a_model_that_does_not_generate(auto, source_of, plain, tmp_path):
    auto = getattr(transformers, auto)
    model = auto.from_pretrained(source_of("mixtral"))
    quantize(model, NVFP4)
    model.save_pretrained(tmp_path / "saved")
    opened = auto.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert type(opened) is type(model)
    with torch.no_grad():
        assert relative_error(opened(IDS)[0].numpy(), model(IDS)[0].numpy()) < 1e-4


def test_the_loader_imports_nothing_of_cumoe(source_of, tmp_path):
    saved = quantize_checkpoint(source_of("gpt_oss"), tmp_path / "saved", FP8_TENSOR)
    imports = transformers.dynamic_module_utils.get_imports(saved / LOADER)
    assert "torch" in imports and "cumoe" not in imports
    assert transformers.dynamic_module_utils.get_relative_imports(saved / LOADER) == []


def test_one_tensor_of_gate_and_up_cannot_have_two_scales(source_of, tmp_path):
    with pytest.raises(ValueError, match=r"^shared_mlp\.input_linear holds both gate and up"):
        quantize_checkpoint(source_of("granitemoeshared"), tmp_path / "saved", FP8_TENSOR)


def test_the_command_calibrates(source_of, tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    source = shutil.copytree(source_of("qwen2_moe"), tmp_path / "source")
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    (tmp_path / "notes.txt").write_text(text := " ".join(map(str, range(40))))
    options = ["--format", "mxfp4", "--calibrate", tmp_path / "notes.txt", "--tokens", 30]
    arguments = ["quantize", source, tmp_path / "saved", *options, "--device", "cpu"]
    assert main([*map(str, arguments)]) == 0
    found = importances(source, text, tokens=30)
    got = cumoe.load(tmp_path / "saved", 1).experts.down
    assert_same_bits(
        got.scale, cumoe.load(source, 1, format=MXFP4, importance=found[1]).experts.down.scale
    )
    assert (got.scale != cumoe.load(source, 1, format=MXFP4).experts.down.scale).any()


# `save_pretrained`.


@pytest.mark.parametrize(
    ("family", "format"),
    [("granitemoeshared", INT4), ("gpt_oss", MXFP4), ("qwen2_moe", NVFP4), ("mixtral", INT8_ROW)],
    ids=str,
)
def test_save_pretrained_writes_what_the_command_does(family, format, device, source_of, tmp_path):
    source = tmp_path / "source"
    theirs(source_of(family), dtype=torch.bfloat16).save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    from_pretrained(source, format=format, device_map=device).save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(
        tmp_path / "saved", quantize_checkpoint(source, tmp_path / "want", format)
    )
    assert (tmp_path / "saved/tokenizer.json").read_text() == "{}"

    from_pretrained(tmp_path / "saved", device_map=device).save_pretrained(tmp_path / "again")
    assert_same_checkpoint(tmp_path / "again", tmp_path / "want")


@pytest.mark.parametrize(("family", "format"), [("gpt_oss", MXFP4), ("mixtral", NVFP4)], ids=str)
def test_a_model_that_quantize_changed_is_saved(family, format, device, source_of, tmp_path):
    model = theirs(source_of(family), dtype=torch.bfloat16)
    model.save_pretrained(source := tmp_path / "source")
    quantize(model.to(device), format, act_format=FP8_ROW)
    model.save_pretrained(tmp_path / "saved", max_shard_size="40KB")
    want = quantize_checkpoint(source, tmp_path / "want", format, act_format=FP8_ROW)
    assert_same_checkpoint(tmp_path / "saved", want)
    assert len([*(tmp_path / "saved").glob("*.safetensors")]) > 10


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        ("qwen3_5_moe_text", writers.FP8),
        ("mixtral", writers.AWQ),
        ("qwen2_moe", writers.GPTQ),
        ("qwen3_moe", writers.MODELOPT_NVFP4),
        ("qwen3_moe", writers.MODELOPT_FP8),
        ("gpt_oss", writers.MXFP4),
    ],
    ids=["fp8", "awq", "gptq", "nvfp4", "static fp8", "mxfp4"],
)
def test_a_published_quantized_model_is_saved_with_its_attention(family, writer, tmp_path):
    only_experts = {"quantized": None} if family == "gpt_oss" else {}
    model = from_pretrained(write(tmp_path, family, writer, **only_experts)[0])
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(logits(from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("family", ["granitemoeshared", "gpt_oss", "mixtral", "gemma4_text"])
def test_an_unquantized_model_is_saved_as_its_source_is(family, source_of, tmp_path):
    from_pretrained(source_of(family)).save_pretrained(tmp_path)
    assert_same_checkpoint(tmp_path, source_of(family))


def test_changes_are_saved_or_refused(source_of, tmp_path):
    model = from_pretrained(source_of("mixtral"))
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
        model.model.layers[0].mlp.value.experts.down.mul_(3)
        model.save_pretrained(tmp_path / "saved")
        assert relative_error(logits(theirs(tmp_path / "saved")), logits(model)) < 1e-4
        model.model.layers[1].mlp.value.router.weight[0, 0] += 1
    with pytest.raises(ValueError, match=r"router or a norm of model\.layers\.1\."):
        model.save_pretrained(tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("order", [(1, 0), (1,), (0, 0)], ids=str)
def test_layers_that_have_moved_are_refused(order, source_of, tmp_path):
    model = from_pretrained(source_of("mixtral"), format=FP8_TENSOR)
    model.model.layers = torch.nn.ModuleList(model.model.layers[n] for n in order)
    model.config.num_hidden_layers = len(order)
    with pytest.raises(ValueError, match=f"was loaded as part of layer {order[0]}"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_language_model_is_not_saved_without_the_model_around_it(tmp_path):
    text = SIZES | FAMILIES["qwen3_moe"] | {"num_experts_per_tok": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "whole")
    with pytest.raises(ValueError, match="save the whole model"):
        from_pretrained(tmp_path / "whole").model.language_model.save_pretrained(tmp_path / "part")
    assert not (tmp_path / "part").exists()


def test_the_last_layers_may_be_dropped(source_of, tmp_path):
    model = from_pretrained(source_of("mixtral"), format=FP8_TENSOR)
    del model.model.layers[1:]
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(from_pretrained(tmp_path)), logits(model))


def test_save_pretrained_harms_nothing(source_of, tmp_path):
    source = shutil.copytree(source_of("mixtral"), tmp_path / "source")
    (source / "vocab.json").write_text("the source's")
    model = from_pretrained(source, format=FP8_TENSOR)
    (saved := tmp_path / "saved").mkdir()
    (saved / "tokenizer.json").write_text("mine")
    model.save_pretrained(saved)
    assert (saved / "tokenizer.json").read_text() == "mine" and not (saved / "vocab.json").exists()

    with pytest.raises(FileExistsError, match="already"):
        model.save_pretrained(saved)
    with pytest.raises(ValueError, match="within the source"):
        model.save_pretrained(source)
    with pytest.raises(TypeError, match="takes no variant"):
        model.save_pretrained(tmp_path / "other", variant="fp8")
    shutil.rmtree(source)
    with pytest.raises(FileNotFoundError, match="is gone"):
        model.save_pretrained(tmp_path / "other")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_source_that_was_named_by_a_relative_path_is_found_again(
    source_of, tmp_path, monkeypatch
):
    source = source_of("mixtral")
    monkeypatch.chdir(source.parent)
    model = from_pretrained(source.name, format=FP8_TENSOR)
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("saved")
    assert_same_bits(logits(from_pretrained("saved")), logits(model))


def test_act_order_is_refused(tmp_path):
    model = from_pretrained(write(tmp_path, "mixtral", writers.gptq_writer(desc_act=True))[0])
    with pytest.raises(ValueError, match="has act-order"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("format", cumoe.formats.PRESETS.values(), ids=str)
def test_scales_that_were_packed_are_restored(format, rng):
    w = rng.standard_normal((256, 256)) * 2.0 ** rng.integers(-9, 9, (256, 1))
    q = cumoe.quantize(w.astype(BF16), format, search=True)
    restored = as_stored("w", with_gemm_scales(q), BF16)
    assert restored.format == format
    for own, other in zip(arrays(restored), arrays(q), strict=True):
        assert_same_bits(own, other)
