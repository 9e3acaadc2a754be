"""`from_pretrained` on the quantized parts that are neither blocks nor plain linear layers."""

import copy
import json
import re
from functools import partial

import numpy as np
import pytest
from checkpoints import writers
from support import assert_same_bits, relative_error

import cumoe
from cumoe import FP8_BLOCK, FP8_TENSOR, INT4, NVFP4
from cumoe.checkpoints.schemes import read_linear
from cumoe.checkpoints.slicing import take_rows
from cumoe.cli import main

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from whole_models import (  # noqa: E402
    EXPERTS,
    HIDDEN,
    INNER,
    SIZES,
    edit,
    host_memory,
    theirs,
    write,
    write_model,
)

from cumoe.interop.transformers import from_pretrained  # noqa: E402
from cumoe.interop.transformers.modules import Block, Float32Linear, Linear, Weight  # noqa: E402
from cumoe.verbs import ahead  # noqa: E402

IDS = torch.arange(3, 15)[None]
ACT_ORDER = writers.gptq_writer(desc_act=True, sym=False)

# A family, how it is stored, and the modules that are quantized.
CASES = {
    "heads": ("deepseek_v4", writers.FP8, "wo_a"),
    "heads in 4 bits": ("deepseek_v4", writers.AWQ, "wo_a"),
    "split": ("sarvam_moe", writers.MODELOPT_NVFP4, "query_key_value"),
    "split within a block": ("lara_mini", writers.FP8, "in_proj"),
    "joined": ("minimax_m3_vl", writers.FP8_STATIC, r"s\.0\.\w+\.(gate|up)_proj"),
    "half joined": ("minimax_m3_vl", writers.GPTQ, r"s\.0\.\w+\.up_proj"),
    "interleaved": ("inkling_mm_model", writers.FP8, "w13_dn"),
    "unpadded": ("inkling2_text", writers.GPTQ, "lm_head|unembed"),
    "to float32": ("ergo", writers.FP8, "^output"),
    "reordered for rope": ("kimi_k25", writers.FP8, "wqkv"),
}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(ahead, "LARGEST_BATCH", IDS.numel())
    with torch.no_grad():
        yield


def on_each_device(names, quick=()):
    """A GPU runs them all. The CPU runs the `quick` ones, and the others in `make census`."""
    marks = {"cpu": pytest.mark.exhaustive, "cuda": pytest.mark.gpu}
    cases = [
        pytest.param(name, device, marks=() if device == "cpu" and name in quick else mark)
        for name in names
        for device, mark in marks.items()
    ]
    return pytest.mark.parametrize(("name", "device"), cases)


def written(folder, family, writer, modules, **changes):
    """Every expert is chosen, so that rounding cannot change the routing."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return write(folder, family, writer, k=EXPERTS, quantized=rf"({modules})\.weight$", **changes)


def theirs_like(model, folder, **keywords):
    config = transformers.AutoConfig.from_pretrained(folder)
    return type(model).from_pretrained(
        folder, config=config, experts_implementation="eager", **keywords
    )


def assert_linears_match(model, plain):
    """Each one that cumoe runs, against transformers' own on the decoded weights."""
    paths = [path for path, module in model.named_modules() if isinstance(module, Linear)]
    exact = theirs_like(model, plain, dtype=torch.float32)
    assert paths
    for path in {re.sub(r"\.\d+$", "", path) for path in paths}:  # That of all that are joined.
        own, other = model.get_submodule(path), exact.get_submodule(path)
        heads = [other.n_groups] if hasattr(other, "n_groups") else []
        for tokens in (1, 1), (2, 5):
            x = torch.randn(*tokens, *heads, other.in_features).to(model.config.dtype)
            error = relative_error(own(x.to(model.device)), other(x.float()))
            assert error < (1e-5 if x.dtype == torch.float32 else 0.01), path
    return exact


def assert_has_the_same_modules(saved, source):
    saved, source = cumoe.Checkpoint(saved), cumoe.Checkpoint(source)
    scales = (name for name in source.names if re.search(r"\.(weight_scale\w*|scales)$", name))
    for module in {name.rpartition(".")[0] for name in scales}:
        got, want = (read_linear(c.tensors(""), module, c.method) for c in (saved, source))
        assert got.weight.format == want.weight.format and got.input_scale == want.input_scale
        assert_same_bits(got.weight.data, want.weight.data)
        assert_same_bits(cumoe.dequantize(got.weight), cumoe.dequantize(want.weight))


@on_each_device(CASES, quick=["heads", "split", "joined", "half joined"])
def test_a_linear_layer_stays_quantized_and_is_saved_as_it_came(name, device, tmp_path):
    folder, plain = written(tmp_path, *CASES[name])
    model = from_pretrained(folder, device_map=device, act_format=None)
    exact = assert_linears_match(model, plain)
    if device == "cpu":
        assert relative_error(model(IDS).logits, exact(IDS).logits) < 1e-4

    model = from_pretrained(folder, device_map=device)
    model.save_pretrained(tmp_path / "saved")
    assert_has_the_same_modules(tmp_path / "saved", folder)
    again, ids = from_pretrained(tmp_path / "saved", device_map=device), IDS.to(device)
    if model.config.model_type == "deepseek_v4" and not ids.is_cpu:
        ones = torch.ones(HIDDEN, dtype=torch.bfloat16, device=device)
        if model.model.norm(ones).dtype == torch.float32:
            pytest.skip("this transformers, as 5.17, runs DeepSeek-V4 only in float32")
    assert relative_error(again(ids).logits, model(ids).logits) < (1e-6 if ids.is_cpu else 0.02)


@pytest.fixture
def remote_code(tmp_path, monkeypatch):
    """A saved checkpoint's loader can run, and is copied to no cache."""
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")


@pytest.mark.parametrize("family", ["sarvam_moe", "inkling2_text"])
def test_plain_transformers_opens_what_was_saved(family, tmp_path, remote_code):
    """Without a loader it would split only the codes of a QKV. Inkling's experts stay stacks."""
    modules = r"query_key_value|experts\.\d+\.\w+|unembed"
    folder, _ = written(tmp_path, family, writers.COMPRESSED_FP8_ROWS, modules)
    model = from_pretrained(folder, act_format=None)
    model.save_pretrained(tmp_path / "saved")
    opened = theirs(tmp_path / "saved", trust_remote_code=True)
    assert relative_error(opened(IDS).logits, model(IDS).logits) < 1e-4


@on_each_device(["half joined"], quick=["half joined"])
def test_the_unquantized_half_of_a_pair_has_the_models_type(name, device, tmp_path, remote_code):
    folder, plain = written(tmp_path, *CASES[name])
    model = from_pretrained(folder, device_map=device, dtype=torch.float16)
    gate, up = model.model.language_model.layers[0].mlp.gate_up_proj
    assert gate.value.weight.dtype == gate.weight.dtype == torch.float16
    assert isinstance(up.value.weight, cumoe.QArray)
    exact = assert_linears_match(model, plain)
    model.save_pretrained(tmp_path / "saved")
    opened = theirs(tmp_path / "saved", trust_remote_code=True)
    assert relative_error(opened(IDS).logits, exact(IDS).logits) < 1e-4


@on_each_device(["heads", "joined"])
def test_each_keeps_its_order_of_columns(name, device, tmp_path):
    family, _, modules = CASES[name]
    folder, plain = written(tmp_path, family, ACT_ORDER, modules, num_attention_heads=8)
    assert_linears_match(from_pretrained(folder, device_map=device), plain)


@on_each_device(["heads", "unpadded", "to float32"])
def test_in_bf16_and_as_the_compiler_sees_it(name, device, tmp_path):
    """BF16 cannot count the rows of a vocabulary, which transformers casts as it unpads it."""
    folder, plain = written(tmp_path, *CASES[name])
    model = from_pretrained(folder, device_map=device, dtype=torch.bfloat16, act_format=None)
    assert_linears_match(model, plain)
    linear = next(module for module in model.modules() if isinstance(module, Linear))
    *heads, _, columns = linear.value.weight.shape
    x = torch.randn(5, *heads, columns, dtype=torch.bfloat16, device=device)
    assert linear(x).dtype == (torch.float32 if name == "to float32" else torch.bfloat16)
    operator = torch.ops.cumoe.linear_to_float32 if name == "to float32" else torch.ops.cumoe.linear
    arguments = [x], list(linear.buffers()), linear._settings
    torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


@on_each_device(["deepseek_v4"])
def test_a_layer_that_transformers_keeps_in_float32(name, device, tmp_path):
    folder, plain = written(tmp_path, name, writers.FP8, r"compressor\.wkv")
    model = from_pretrained(folder, device_map=device, dtype=torch.float16, act_format=None)
    assert_linears_match(model, plain)
    linear = model.model.layers[0].self_attn.compressor.kv_proj
    assert isinstance(linear, Float32Linear) and linear.weight.dtype == torch.float32


@pytest.mark.parametrize("format", [FP8_BLOCK, FP8_TENSOR, INT4, NVFP4], ids=str)
@pytest.mark.parametrize(
    ("rows", "height"),
    [
        (np.arange(128, 300), 128),
        (np.arange(0, 300, 2), 64),
        (np.arange(256).reshape(4, 32, 2).swapaxes(1, 2).ravel(), 128),
        (np.arange(192).reshape(2, 96), 32),
        (np.arange(300)[::-1], 4),
    ],
    ids=["a run", "every other", "within heads", "by head", "backwards"],
)
def test_rows_keep_their_values_and_the_tallest_blocks(format, rows, height, rng):
    q = cumoe.quantize(rng.standard_normal((300, 256)) * rng.uniform(1, 9, (300, 1)), format)
    taken = take_rows(q, rows)
    assert_same_bits(cumoe.dequantize(taken), cumoe.dequantize(q)[rows])
    assert taken.format.block == ((height, 128) if format == FP8_BLOCK else format.block)


@pytest.mark.exhaustive
def test_rows_that_are_missing_or_have_changed_are_refused(tmp_path):
    folder, _ = written(tmp_path, *CASES["interleaved"])
    model = from_pretrained(folder)
    model.model.language_model.layers[0].mlp.up_proj.weight__scale.mul_(2)
    with pytest.raises(ValueError, match=r"up_proj is made of .*w13_dn.* has changed"):
        model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"gets 128 rows from .*w13_dn, but the model needs 64"):
        from_pretrained(folder, text_config={"intermediate_size": 64})


def test_a_type_that_runs_on_another_keeps_its_own_defaults(tmp_path):
    folder, _ = written(tmp_path, "sarvam_moe", None, "")
    settings = json.loads((folder / "config.json").read_text())
    for key in "rope_parameters", "partial_rotary_factor", "use_qk_norm":
        settings.pop(key, None)
    (folder / "config.json").write_text(json.dumps(settings))
    assert relative_error(from_pretrained(folder)(IDS).logits, theirs(folder)(IDS).logits) < 1e-4


def test_a_quantized_head_stays_when_weights_are_tied_again(tmp_path):
    folder, _ = write(tmp_path, "qwen3_moe", writers.GPTQ, num_hidden_layers=1)
    model = from_pretrained(folder, tie_word_embeddings=True)
    want = model(IDS).logits
    model.tie_weights()
    assert isinstance(model.lm_head, Linear) and torch.equal(model(IDS).logits, want)


# Qwen4's table of n-grams, which is stored in shards.

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"


def with_a_table(folder, in_fp8, **changes):
    """In FP8 its shards have one scale between them, whatever the scheme of the other modules."""
    writer = writers.COMPRESSED_FP8_ROWS
    own, plain = written(folder, "qwen4_exp_text", writer, r"experts\.\d+\.\w+", **changes)
    if in_fp8:
        scale, stored = torch.tensor([3 / 256]), load_file(own / "model.safetensors")
        codes = {k: (w / scale).to(torch.float8_e4m3fn) for k, w in stored.items() if TABLE in k}
        edit(own, **codes, **{f"{TABLE}.weight_scale": scale.bfloat16()})
        edit(plain, **{name: shard.float() * scale for name, shard in codes.items()})
    return own, plain


@on_each_device(["fp8", "unquantized"], quick=["fp8"])
def test_a_table_stays_as_it_came_and_is_saved_so(name, device, tmp_path, remote_code):
    folder, plain = with_a_table(tmp_path, name == "fp8")
    model, exact = from_pretrained(folder, device_map=device, act_format=None), theirs(plain)
    table, want = model.get_submodule(TABLE), exact.get_submodule(TABLE).weight
    assert table.weight.dtype == (torch.float8_e4m3fn if name == "fp8" else model.dtype)
    assert torch.equal(table(torch.arange(len(want), device=device)).cpu().float(), want)
    error = relative_error(model(IDS.to(device)).logits, exact(IDS).logits)
    assert error < (1e-4 if device == "cpu" else 0.1)

    model.save_pretrained(saved := tmp_path / "saved")
    got, source = cumoe.Checkpoint(saved), cumoe.Checkpoint(folder)
    assert {n for n in got.names if TABLE in n} == {n for n in source.names if TABLE in n}
    for opened in from_pretrained(saved), theirs(saved, trust_remote_code=True):
        assert torch.equal(opened.get_submodule(TABLE)(torch.arange(len(want))).float(), want)


@pytest.mark.exhaustive
def test_a_table_that_lacks_a_shard_or_its_scale_is_refused(tmp_path):
    folder, _ = with_a_table(tmp_path, in_fp8=True)
    edit(folder, [f"{TABLE}.shard_3.weight"])
    with pytest.raises(ValueError, match=r"ngram_embedding\.weight is .* but the model needs"):
        from_pretrained(folder)
    folder, _ = with_a_table(tmp_path / "other", in_fp8=True)
    edit(folder, [f"{TABLE}.weight_scale"])
    with pytest.raises(ValueError, match=r"no tensor .*shard_0\.weight_scale"):
        from_pretrained(folder)


@pytest.mark.parametrize("in_fp8", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_host_holds_one_shard_of_a_table_at_a_time(in_fp8, tmp_path):
    folder, _ = with_a_table(tmp_path, in_fp8, ngram_vocab_size_base=40_000, num_hidden_layers=1)
    table = from_pretrained(folder).get_submodule(TABLE).weight
    assert host_memory(lambda: from_pretrained(folder)) < table.nbytes / 4


# Models with a second MoE, for images or for speech.


def ernie():
    text = SIZES | {
        "moe_num_experts": EXPERTS,
        "moe_k": 2,
        "moe_intermediate_size": [HIDDEN, INNER],
    }
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [12, 12, 8]}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    config = transformers.Ernie4_5_VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Ernie4_5_VLMoeForConditionalGeneration(config)


def omni():
    text = SIZES | {"num_hidden_layers": 1, "num_experts": EXPERTS, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": INNER, "shared_expert_intermediate_size": INNER}
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    audio = {"encoder_layers": 1, "d_model": 40, "encoder_ffn_dim": 32, "output_dim": 32}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    config = transformers.Qwen3OmniMoeConfig(
        thinker_config={
            "text_config": text,
            "audio_config": audio | {"downsample_hidden_size": 8},
            "vision_config": vision | {"deepstack_visual_indexes": []},
        },
        talker_config={
            "text_config": text,
            "code_predictor_config": small | {"num_code_groups": 2, "vocab_size": 32},
            "thinker_hidden_size": HIDDEN,
            "spatial_merge_size": 2,
        },
        code2wav_config=small | {"decoder_dim": 32, "codebook_size": 32},
    )
    model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    for w in model.talker.model.layers[0].mlp.parameters():  # transformers leaves some undrawn.
        torch.nn.init.normal_(w, std=HIDDEN**-0.5)
    return model


def dots():
    if "dots3_note" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no dots3_note")
    text = SIZES | {"num_key_value_heads": 4, "n_routed_experts": EXPERTS, "head_dim": 192}
    text |= {"moe_intermediate_size": INNER, "shared_experts_intermediate_size": INNER}
    text |= {"q_lora_rank": 32, "kv_lora_rank": 32, "index_n_heads": 1, "num_experts_per_tok": 2}
    text |= {"use_sliding_window": False}
    vision = {"hidden_size": HIDDEN, "adapter_in_dim": HIDDEN, "adapter_out_dim": HIDDEN}
    vision |= {"num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    vision |= {"moe_intermediate_size": INNER} | PYRAMID
    audio = {"hidden_size": 32, "adapter_input_size": 32, "adapter_out_dim": HIDDEN}
    audio |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    audio |= {"downsample_hidden_size": 8}
    config = transformers.Dots3NoteConfig(
        text_config=text, vision_config=vision, audio_config=audio
    )
    model = transformers.Dots3NoteForConditionalGeneration(config)
    for block in model.model.vision_tower.blocks[1:]:
        for w in *block.mlp.parameters(), *block.mlp.buffers():
            torch.nn.init.normal_(w, std=HIDDEN**-0.5)
    return model


PYRAMID = {"pyramid_num_routed": [-1, 2, 6], "capacity_factor": 3, "router_scale": 1.5}


def tower(model):
    torch.manual_seed(1)
    x = torch.randn(10, HIDDEN).bfloat16().to(model.device, model.dtype)
    return [block.mlp(x) for block in model.model.vision_tower.blocks[1:]]


def text_and_images(model):
    """A block's result for text alone, for both kinds of token, and for images alone."""
    torch.manual_seed(1)
    x = torch.randn(2, 5, HIDDEN).bfloat16().to(model.device, model.dtype)
    mixed = torch.tensor([[0, 1, 1, 0, 2], [2, 0, 0, 0, 1]], device=model.device)
    block = model.model.language_model.layers[1].mlp
    return [block(x, types)[0] for types in (None, 0 * mixed, mixed, mixed + 1)]


def speech(model):
    torch.manual_seed(1)
    x = torch.randn(2, 5, HIDDEN).bfloat16().to(model.device, model.dtype)
    layers = (part.model.get_decoder().layers for part in (model.thinker, model.talker))
    return [own[0].mlp(x) for own in layers]


TWO_MOES = {"ernie": (ernie, text_and_images), "omni": (omni, speech), "dots": (dots, tower)}
ALL_EXPERTS = r"experts?\.(\d+\.)?(\w+_proj|fc\d)\.weight"


def assert_alike(got, want, tolerance):
    for own, exact in zip(got, want, strict=True):
        assert own.shape == exact.shape and relative_error(own, exact) < tolerance


@on_each_device(TWO_MOES, quick=["ernie"])
@pytest.mark.parametrize("format", [None, FP8_BLOCK], ids=["published", "format"])
def test_both_are_whole_blocks_and_are_quantized(name, format, device, tmp_path):
    build, outputs = TWO_MOES[name]
    torch.manual_seed(0)
    folder, plain = write_model(tmp_path, build(), writers.GPTQ, ALL_EXPERTS)
    options = {"device_map": device, "format": format, "act_format": None}
    model = from_pretrained(plain if format else folder, **options)
    layers = [module.value for module in model.modules() if isinstance(module, Block)]
    experts = [own for layer in layers for own in (layer.experts, layer.shared) if own is not None]
    assert len(experts) == {"ernie": 4, "omni": 3, "dots": 4}[name]
    assert all(isinstance(own.down, cumoe.QArray) for own in experts)
    assert not any(re.search(r"mlp\..*(expert|gate\.)", key) for key, _ in model.named_parameters())

    exact = outputs(theirs_like(model, plain, dtype=torch.float32))
    assert_alike(outputs(model), exact, 0.08 if format else 1e-5 if device == "cpu" else 0.02)
    model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", device_map=device, act_format=None)
    assert_alike(outputs(again), outputs(model), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TWO_MOES)
def test_both_are_saved_for_plain_transformers_and_one_may_be_unquantized(
    name, tmp_path, remote_code
):
    build, outputs = TWO_MOES[name]
    folder, _ = write_model(tmp_path, build())
    cumoe.quantize_checkpoint(folder, tmp_path / "first", INT4)
    for source, format in (folder, None), (folder, INT4), (tmp_path / "first", None):
        model = from_pretrained(source, format=format)
        model.save_pretrained(saved := tmp_path / f"saved {source.name} {format}")
        opened = transformers.AutoModelForMultimodalLM.from_pretrained(
            saved, trust_remote_code=True, dtype=torch.float32, experts_implementation="eager"
        )
        assert_alike(outputs(opened), outputs(model), 1e-5)


@on_each_device(["ernie"], quick=["ernie"])
def test_ernie_gives_the_logits_of_each_tokens_own_router(name, device, tmp_path):
    folder, _ = write_model(tmp_path, ernie())
    model = from_pretrained(folder, device_map=device)
    exact = theirs_like(model, folder, dtype=torch.float32)
    for types in None, IDS % 3:
        got, want = (
            each.model.language_model(
                IDS.to(each.device),
                moe_mm_token_type_ids=None if types is None else types.to(each.device),
                output_router_logits=True,
            )
            for each in (model, exact)
        )
        assert_alike(got.router_logits, want.router_logits, 1e-4 if device == "cpu" else 0.03)


@on_each_device(["ernie"], quick=["ernie"])
@pytest.mark.parametrize("format", [None, INT4], ids=str)
def test_ernie_has_one_shared_expert_through_casts_and_copies(name, format, device, tmp_path):
    folder, _ = write_model(tmp_path, ernie())
    model = from_pretrained(folder, device_map=device, dtype=torch.bfloat16, format=format)
    for each in model, copy.deepcopy(model), copy.deepcopy(model).half():
        block = each.model.language_model.layers[1].mlp
        before = text_and_images(each)[-1]
        getattr(block.text_moe, "shared__down__scale" if format else "shared__down").mul_(2)
        assert relative_error(text_and_images(each)[-1], before) > 0.1


@pytest.mark.parametrize("name", ["ernie", pytest.param("omni", marks=pytest.mark.exhaustive)])
def test_info_counts_both_in_their_format(name, tmp_path, capsys):
    folder, _ = write_model(tmp_path, TWO_MOES[name][0]())
    tensors = from_pretrained(folder, dtype=torch.bfloat16, format=INT4).state_dict().values()
    held = sum({x.data_ptr(): x.nbytes for x in tensors}.values())
    capsys.readouterr()
    assert main(["info", str(folder), "--format", "int4"]) == 0
    said = re.search(r"([\d.]+) MB with all", capsys.readouterr().out)
    assert float(said[1]) * 1e6 == pytest.approx(held, 0.03)


@pytest.mark.exhaustive
def test_a_talker_that_cannot_run_is_refused_by_the_config_alone(tmp_path, capsys):
    config = omni().config
    config.talker_config.text_config.hidden_act = "tanh"
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"talker_config: text_config: hidden_act"):
        from_pretrained(tmp_path)
    assert main(["info", str(tmp_path)]) == 0
    assert "but not as a whole model" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_ernie_runs_whole_and_no_expert_for_images_may_be_missing(tmp_path):
    folder, _ = write_model(tmp_path, ernie())
    model = from_pretrained(folder)
    assert relative_error(model(IDS).logits, theirs_like(model, folder)(IDS).logits) < 1e-4
    names = [name for name in cumoe.Checkpoint(folder).names if "experts.7." in name]
    edit(folder, **{names[0].replace(".weight", ".pre_quant_scale"): torch.ones(1)})
    with pytest.raises(ValueError, match="pre_quant_scale has no place in the layer"):
        from_pretrained(folder)
    edit(folder, [*names, names[0].replace(".weight", ".pre_quant_scale")])
    with pytest.raises(ValueError, match=r"has no tensor .*experts\.7\."):
        from_pretrained(folder)


def as_published(folder, **changes):
    """dots3's config has other keys than transformers saves, and names the language model."""
    settings = json.loads((folder / "config.json").read_text())
    settings = settings.pop("text_config") | settings | {"architectures": ["Dots3NoteForCausalLM"]}
    vision = settings["vision_config"]
    for key in "mlp_layer_types", "per_layer_config", "num_local_experts":
        del vision[key]
    del vision["num_experts_per_tok"], vision["router_scaling_factor"]
    vision |= PYRAMID | {"embed_dim": vision.pop("hidden_size")} | changes
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.exhaustive
def test_dots_as_published_is_as_much_of_the_model_as_its_files_hold(tmp_path):
    folder, _ = write_model(tmp_path, exact := dots())
    as_published(folder)
    whole = from_pretrained(folder)
    assert isinstance(whole.model.vision_tower.blocks[1].mlp, Block)
    assert_alike(tower(whole), tower(exact), 1e-5)
    whole.save_pretrained(tmp_path / "saved")
    assert_alike(tower(from_pretrained(tmp_path / "saved")), tower(exact), 1e-5)

    edit(folder, [name for name in cumoe.Checkpoint(folder).names if "_encoder." in name])
    text = from_pretrained(folder)
    assert isinstance(text, transformers.Dots3NoteForCausalLM)
    assert torch.equal(text(IDS).logits, whole(IDS).logits)


@pytest.mark.exhaustive
def test_errors_in_dots_tower_name_what_its_files_have(tmp_path):
    folder, _ = write_model(tmp_path, dots())
    edit(folder, ["vision_encoder.blocks.1.mlp.gate_weight"])
    with pytest.raises(ValueError, match=r"blocks\.1\.mlp\.gate_weight"):
        from_pretrained(folder)
    as_published(folder, pyramid_num_routed=[-1, 2])
    with pytest.raises(ValueError, match="pyramid_num_routed lists 2 of 3 layers"):
        from_pretrained(folder)


@pytest.mark.exhaustive
def test_a_tower_whose_blocks_have_moved_is_not_saved(tmp_path):
    model = from_pretrained(write_model(tmp_path, dots())[0])
    blocks = model.model.vision_tower.blocks
    blocks[1], blocks[2] = blocks[2], blocks[1]
    with pytest.raises(ValueError, match="was loaded as part of layer 2"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.exhaustive
def test_omni_loads_without_its_talker(tmp_path):
    folder, _ = write_model(tmp_path, omni(), writers.GPTQ, ALL_EXPERTS)
    whole, mute = (from_pretrained(folder, enable_audio_output=on) for on in (True, False))
    assert not hasattr(mute, "talker")
    assert torch.equal(mute.thinker(IDS).logits, whole.thinker(IDS).logits)


# A layer whose weight torch's own code takes.


@on_each_device(["aria"], quick=["aria"])
def test_multihead_attention_runs_its_quantized_layer(name, device, tmp_path, monkeypatch):
    folder, plain = written(tmp_path, name, writers.GPTQ, r"multihead_attn\.out_proj")
    model = from_pretrained(folder, device_map=device)
    exact = theirs_like(model, plain, dtype=torch.float32)
    monkeypatch.setattr(Weight, "decoded", lambda self: pytest.fail("it was decoded"))
    query, keys = torch.randn(2, 3, 128).bfloat16(), torch.randn(2, 5, 128).bfloat16()
    mask = torch.arange(5) > torch.arange(3)[:, None] + 1

    def attend(model, wrap=lambda module: module):
        module = wrap(model.model.multi_modal_projector.cross_attn.multihead_attn)
        inputs = (x.to(model.device, model.dtype) for x in (query, keys, keys))
        return module(*inputs, attn_mask=mask.to(model.device))

    compiled = partial(torch.compile, fullgraph=True, backend="eager")
    for got in attend(model), attend(model, compiled):
        assert_alike(got, attend(exact), 1e-5 if device == "cpu" else 0.02)
