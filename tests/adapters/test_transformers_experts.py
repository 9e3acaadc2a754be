"""transformers' models on cumoe, against the same models on transformers' own experts."""

import copy
import inspect
import weakref
from importlib import import_module

import pytest
from support import ROUNDOFF, assert_rows_close, get, relative_error

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, INT4, MXFP4, NVFP4
from cumoe.base.dtypes import BF16, FP32

transformers = pytest.importorskip("transformers")

from cumoe.interop.torch import operator  # noqa: E402
from cumoe.interop.transformers import quantize  # noqa: E402
from cumoe.interop.transformers.experts import _OWN_GATES, _PLAIN_GATES, _SOFTCAPPED  # noqa: E402

EXPERTS, HIDDEN, INNER = 4, 256, 128
SIZES = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "moe_intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
}

FAMILIES = {
    "Qwen3MoeExperts": ("qwen3_moe", {}),
    "MixtralExperts": ("mixtral", {"hidden_act": "gelu"}),
    "Lfm2MoeExperts": ("lfm2_moe", {}),
    "NemotronHExperts": ("nemotron_h", {}),
    "GptOssExperts": ("gpt_oss", {}),
    "BailingHybridExperts": ("bailing_hybrid", {"limit_after_act": True}),
    "DeepseekV4Experts": ("deepseek_v4", {}),
    "Glm5NextTextExperts": ("glm5_next", {}),
    "HYV4Experts": ("hy_v4", {}),
    "HYV4VLExperts": ("hy_v4_vl", {}),
    "MiniMaxM3VLExperts": ("minimax_m3_vl", {}),
    "OpenAIPrivacyFilterExperts": ("openai_privacy_filter", {}),
    "Step3p7Experts": ("step3p7", {"limit_after_act": True}),
    "BeamExperts": ("beam", {}),
    "Gemma4TextExperts": ("gemma4", {"hidden_activation": "gelu_pytorch_tanh"}),
    "Inkling2Experts": ("inkling2", {"mlp_gate_softcap": 0.75, "mlp_up_softcap": 1.5}),
    "Inkling2LoopExperts": ("inkling2_loop", {"mlp_gate_softcap": 1.5, "mlp_up_softcap": 0.75}),
    "ErgoExperts": ("ergo", {"rms_norm_eps": 0.1}),
    "MuseSparkExperts": ("muse_spark", {"moe_hidden_size": HIDDEN, "post_norm_eps": 0.1}),
}
"""Each way of storing and activating experts: a class, its folder, and a change to its config."""

cpu_only = pytest.mark.parametrize("device", ["cpu"])
gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])

GPU_FAMILIES = ["Qwen3MoeExperts", "NemotronHExperts", "GptOssExperts", "Gemma4TextExperts"]


class Config:
    """All that a module of experts reads."""

    def __init__(self, **changes):
        swiglu = {"swiglu_alpha": 1.3, "swiglu_limit": 0.75, "swiglu_limits": [0.75]}
        activations = {"hidden_act": "silu", "mlp_hidden_act": "relu2", "moe_latent_size": None}
        vars(self).update(SIZES | swiglu | activations | changes)
        self._experts_implementation = "eager"


def some_experts(torch, name, device="cpu", **changes):
    folder, own = FAMILIES[name]
    try:
        kind = getattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    except ModuleNotFoundError:
        pytest.skip(f"this transformers has no {name}")
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind).parameters else {}
    module = kind(Config(**own | changes), **layer)
    if not hasattr(module, "is_concatenated"):
        pytest.skip(f"in this transformers, {name} takes no experts_implementation")
    if hasattr(module, "limit"):
        module.limit = 0.75  # low enough to matter
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5 if parameter.ndim < 3 else HIDDEN**-0.5)
    return module.to(device, torch.bfloat16)


def some_tokens(torch, device):
    x = torch.randn(37, HIDDEN).to(device, torch.bfloat16)
    weights, ids = torch.rand(37, EXPERTS).to(device, torch.bfloat16).topk(2)
    return x, ids, weights


def a_model(torch, device, family="qwen3_moe", implementation="cumoe", **changes):
    """In float32 on the CPU. Every expert is chosen, so that rounding cannot change the routing."""
    torch.manual_seed(0)
    sizes = SIZES | {"num_experts_per_tok": EXPERTS, "initializer_range": HIDDEN**-0.5}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | changes),
        experts_implementation=implementation,
        dtype=torch.float32 if device == "cpu" else torch.bfloat16,
    )
    return model.to(device).eval()


def on_cumoe(module, *tokens):
    module.config._experts_implementation = "cumoe"
    return module(*tokens).detach()


def in_float32(module, x, ids, weights):
    """What transformers' own loop gives."""
    twin = copy.deepcopy(module).float()
    twin.config._experts_implementation = "eager"
    return twin(x.float(), ids, weights.float()).detach()


def assert_rounded(got, want, device):
    """NumPy rounds the result. A GPU also rounds the hidden values, and each expert's output."""
    assert_rows_close(got, want, (1 if device == "cpu" else 3) * ROUNDOFF[BF16] + 1e-5)


@pytest.fixture
def prompt(torch, device):
    return torch.arange(3, 40, device=device)[None]


@pytest.fixture
def builds(monkeypatch):
    """Grows each time that a `cumoe.Experts` is built by the adapter."""
    calls, build = [], cumoe.Experts
    monkeypatch.setattr(cumoe, "Experts", lambda *a, **k: calls.append(None) or build(*a, **k))
    return calls


def test_every_gate_that_cumoe_knows_is_tested():
    assert {*_OWN_GATES, *_PLAIN_GATES, *_SOFTCAPPED} <= set(FAMILIES)


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in FAMILIES]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in GPU_FAMILIES],
)
def test_each_family_of_experts(name, device, torch):
    module, tokens = some_experts(torch, name, device), some_tokens(torch, device)
    assert_rounded(on_cumoe(module, *tokens), in_float32(module, *tokens), device)


def test_slots_of_other_ranks_are_skipped(torch, device):
    module = some_experts(torch, "Qwen3MoeExperts", device)
    x, ids, weights = some_tokens(torch, device)
    want = in_float32(module, x, ids[:, :1], weights[:, :1])
    ids[:, 1] = EXPERTS
    assert_rounded(on_cumoe(module, x, ids, weights), want, device)


@pytest.mark.parametrize("inference", [False, True], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize("laid_out", [False, True], ids=["alone", "in_a_model"])
def test_parameters_that_change_are_followed(laid_out, inference, torch, device):
    """A module on its own is not laid out, so a GPU copies GPT-OSS's weights for each call."""

    def check():
        assert_rounded(on_cumoe(module, *tokens), in_float32(module, *tokens), device)

    with torch.inference_mode(inference), torch.no_grad():
        module, tokens = some_experts(torch, "GptOssExperts", device), some_tokens(torch, device)
        if laid_out:
            state, model = module.state_dict(), a_model(torch, device, "gpt_oss").bfloat16()
            module = model.model.layers[0].mlp.experts
            module.load_state_dict(state)
        check()
        for parameter in module.parameters():
            parameter.data.copy_(parameter.flip(0))
        check()
        module.gate_up_proj.data = module.gate_up_proj.flip(0)
        check()


@pytest.mark.parametrize("how", ["from_config", "from_pretrained", "set", "set_on_inference"])
def test_transposed_parameters_are_read_in_place(how, prompt, torch, device, builds, tmp_path):
    with torch.inference_mode(how == "set_on_inference"):
        model = a_model(torch, device, "gpt_oss", "cumoe" if how == "from_config" else "eager")
    want = a_model(torch, device, "gpt_oss", "eager").state_dict()
    if how == "from_pretrained":
        model.save_pretrained(tmp_path / "first")
        model = type(model).from_pretrained(tmp_path / "first", experts_implementation="cumoe")
    elif how != "from_config":
        model.set_experts_implementation("cumoe")
    experts = model.to(device).model.layers[1].mlp.experts
    assert experts.gate_up_proj.mT.is_contiguous() and experts.down_proj.mT.is_contiguous()
    with torch.no_grad():
        assert torch.equal(model(prompt).logits, model(prompt).logits)
    assert len(builds) == 2  # Weights that need a copy would be built again for each call.

    model.save_pretrained(tmp_path / "second")
    saved = type(model).from_pretrained(tmp_path / "second").to(device).state_dict()
    assert all(torch.equal(saved[name], part) for name, part in want.items())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts(family, prompt, torch, device):
    peft = pytest.importorskip("peft")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(base := a_model(torch, device, family), config).eval()

    def logits(implementation):
        base.set_experts_implementation(implementation)
        return model(prompt).logits.detach()

    tolerance = 1e-4 if device == "cpu" else 0.05
    adapted = logits("eager")
    assert relative_error(logits("cumoe"), adapted) < tolerance
    with model.disable_adapter():
        assert relative_error(logits("cumoe"), logits("eager")) < tolerance
        assert relative_error(logits("cumoe"), adapted) > 0.1
    with pytest.raises(ValueError, match="has a LoRA or other parametrization; merge it first"):
        quantize(base, INT4)
    model = model.merge_and_unload()
    assert relative_error(logits("cumoe"), adapted) < tolerance


def test_a_parametrization_is_computed_for_each_call(torch, device):
    module, tokens = some_experts(torch, "GptOssExperts", device), some_tokens(torch, device)
    plain = copy.deepcopy(module)
    torch.nn.utils.parametrize.register_parametrization(module, "down_proj", torch.nn.ReLU())
    for _ in range(2):
        module.parametrizations.down_proj.original.data.neg_()
        plain.down_proj.data.copy_(module.down_proj)
        assert_rounded(on_cumoe(module, *tokens), in_float32(plain, *tokens), device)


@cpu_only
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_local_views_of_sharded_parameters_are_built_once(family, torch, device, builds, request):
    """Under expert parallelism transformers swaps in such views for the length of each call."""
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    model, tokens = a_model(torch, device, family, "eager"), some_tokens(torch, device)
    module = model.model.layers[0].mlp.experts
    want = in_float32(module, *tokens)
    torch.distributed.init_process_group("fake", rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    mesh = init_device_mesh(device, (1,))
    for name, whole in list(module.named_parameters()):
        shard = distribute_tensor(whole.data, mesh, [Shard(0)], src_data_rank=None)
        setattr(module, name, torch.nn.Parameter(shard))
    model.set_experts_implementation("cumoe")
    for _ in range(3):
        local = {name: part.to_local() for name, part in module.named_parameters()}
        assert_rounded(torch.func.functional_call(module, local, tokens).detach(), want, device)
    assert len(builds) == 1
    assert local["down_proj"].stride(1 if module.is_transposed else 2) == 1
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts is offloaded, sharded or"):
        quantize(model, INT4)


def test_memory_is_freed_when_a_model_leaves_it(prompt, torch, device):
    model = a_model(torch, device, "gpt_oss")
    with torch.no_grad():
        model(prompt)
    memory = weakref.ref(model.model.layers[0].mlp.experts.down_proj.untyped_storage())
    model.to("cpu", torch.float16)
    assert memory() is None


@cpu_only
@pytest.mark.parametrize("family", ["llama4_text", "jetmoe"])
def test_a_model_that_runs_its_own_experts_refuses_cumoe(family, torch, device):
    small = {"intermediate_size_mlp": INNER} if family == "llama4_text" else {}
    refusal = pytest.raises(ValueError, match=r"\.experts is a \w+, which runs its own experts")
    with refusal:
        a_model(torch, "meta", family, **small)
    model = a_model(torch, "meta", family, "eager", **small)
    for asked in ("cumoe", {"": "cumoe"}):
        with refusal:
            model.set_experts_implementation(asked)
    with refusal:
        quantize(model, INT4)


@cpu_only
def test_experts_that_transformers_has_quantized_refuse_cumoe(torch, device):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = a_model(torch, device)
    replace_with_fp8_linear(model, quantization_config=transformers.FineGrainedFP8Config())
    with pytest.raises(ValueError, match="load it dequantized"):
        model.eval()  # as `from_pretrained` goes on


@cpu_only
def test_experts_that_cumoe_would_get_wrong_are_refused(torch, device):
    tokens = some_tokens(torch, device)
    with pytest.raises(ValueError, match="no activation like MishActivation"):
        on_cumoe(some_experts(torch, "MixtralExperts", hidden_act="mish"), *tokens)
    with pytest.raises(ValueError, match="does not know this class's _apply_gate"):
        on_cumoe(some_experts(torch, "DeepseekV4Experts", hidden_act="gelu"), *tokens)
    module = some_experts(torch, "GptOssExperts")
    module.__class__ = type("NewExperts", (type(module),), {})
    with pytest.raises(ValueError, match="NewExperts: it does not know this class's _apply_gate"):
        on_cumoe(module, *tokens)
    patched = some_experts(torch, "MixtralExperts")
    patched._apply_gate = lambda both: both.chunk(2, -1)[0]
    with pytest.raises(ValueError, match="this module has an _apply_gate of its own"):
        on_cumoe(patched, *tokens)
    module = some_experts(torch, "MixtralExperts")
    module.has_post_expert_norm, module.post_expert_norm = True, torch.nn.LayerNorm(HIDDEN)
    with pytest.raises(ValueError, match="no norm like LayerNorm"):
        on_cumoe(module, *tokens)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_logits_are_as_near_to_float32_as_transformers_own(family, prompt, torch, device):
    model = a_model(torch, device, family).bfloat16()
    with torch.no_grad():
        ours = model(prompt).logits
        model.set_experts_implementation("eager")
        theirs, exact = model(prompt).logits, model.float()(prompt).logits
    assert relative_error(ours, exact) < 1.25 * relative_error(theirs, exact)


@cpu_only
def test_a_saved_model_generates_the_same_text(prompt, torch, device, tmp_path):
    a_model(torch, device, num_experts_per_tok=2).save_pretrained(tmp_path)
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name)
        for name in ("cumoe", "eager")
    )
    options = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        text = ours.generate(prompt, **options)
    assert torch.equal(text, theirs.generate(prompt, **options))
    assert sum(event.name == "cumoe::moe" for event in profile.events()) == 2 * 12


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_moe", None), ("gpt_oss", None), ("qwen3_moe", MXFP4)], ids=str
)
def test_compiled_whole_with_no_call_before(family, format, prompt, torch, device, monkeypatch):
    model = a_model(torch, device, family, num_hidden_layers=1)
    if format is not None:
        quantize(model, format)
    block = model.model.layers[0].mlp
    torch.compiler.reset()
    x = model.get_input_embeddings()(prompt).detach()
    run = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    got = run(x)
    monkeypatch.delattr(operator, "join")  # No later call may build the layer again.
    torch.testing.assert_close(got, block(x), rtol=0, atol=0)
    torch.testing.assert_close(got, run(x), rtol=0, atol=0)
    with pytest.raises(TypeError, match="no gradient"):
        (got[0] if isinstance(got, tuple) else got).sum().backward()


@gpu_only
@pytest.mark.parametrize("laid_out", [False, True], ids=["alone", "in_a_model"])
def test_the_compilers_cuda_graphs_with_no_call_before(laid_out, torch, device):
    module = some_experts(
        torch,
        "GptOssExperts",
        device,
    )
    if laid_out:
        module = a_model(torch, device, "gpt_oss").model.layers[0].mlp.experts
    module.config._experts_implementation = "cumoe"
    torch.compiler.reset()
    run = torch.compile(module, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # It warms up, records, and then replays.
            module.down_proj.data.neg_()
            tokens = some_tokens(torch, device)
            assert_rounded(run(*tokens).clone(), in_float32(module, *tokens), device)


@pytest.mark.parametrize(
    ("family", "format", "act_format"),
    [
        ("qwen3_moe", FP8_BLOCK, FP8_GROUP),
        ("qwen3_moe", INT4, None),
        ("qwen3_moe", NVFP4, None),
        ("gpt_oss", MXFP4, None),
    ],
    ids=str,
)
def test_quantize_gives_the_model_of_rounded_weights(family, format, act_format, torch, device):
    model = a_model(torch, device, family)
    model.set_experts_implementation("eager")
    module = model.model.layers[1].mlp.experts
    rounded = copy.deepcopy(module).float()
    first, down = (
        w.data.mT if module.is_transposed else w.data
        for w in (rounded.gate_up_proj, rounded.down_proj)
    )
    halves = first.chunk(2, 1) if module.is_concatenated else (first[:, ::2], first[:, 1::2])
    for w in (first, down) if format == NVFP4 else (*halves, down):  # They share an outer scale.
        stored = get(w.to(model.dtype))  # whose type the scales take
        w.copy_(
            torch.from_numpy(cumoe.dequantize(cumoe.quantize(stored, format, search=True), FP32))
        )

    quantize(model, format, act_format=act_format)
    tokens = some_tokens(torch, device)
    got, want = module(*tokens), in_float32(rounded, *tokens)
    if act_format is not None:  # Each of the two FP8 inputs has an error of about 3%.
        assert 0.02 < relative_error(got, want) < 0.06
    else:  # A GPU also rounds the decoded weights of both GEMMs.
        assert_rows_close(got, want, (1 if device == "cpu" else 5) * ROUNDOFF[BF16] + 1e-5)


def test_quantize_frees_the_parameters(prompt, torch, device):
    model = a_model(torch, device)
    with torch.no_grad():
        model(prompt)
    memory = weakref.ref(model.model.layers[0].mlp.experts.gate_up_proj.untyped_storage())
    assert memory() is not None
    quantize(model, MXFP4)
    assert memory() is None
    model.set_experts_implementation("eager")  # which has no parameters left to run on
    assert model.generate(prompt, min_new_tokens=2, max_new_tokens=2).shape == (1, 39)


@cpu_only
def test_quantize_refuses_before_it_changes_anything(torch, device):
    model = a_model(torch, device)
    names = list(model.state_dict())
    with pytest.raises(TypeError, match="must be a transformers model"):
        quantize(model.model.layers[0], INT4)
    with pytest.raises(TypeError, match=r"format is a str, but must be a cumoe\.Format"):
        quantize(model, "int4")
    with pytest.raises(TypeError, match=r"act_format is a str, but must be a cumoe\.Format"):
        quantize(model, INT4, act_format="fp8")
    last = model.model.layers[-1].mlp.experts
    last.act_fn = torch.nn.Tanh()
    with pytest.raises(ValueError, match="no activation like Tanh"):
        quantize(model, INT4)
    last.act_fn, whole = torch.nn.SiLU(), last.down_proj
    last.down_proj = torch.nn.Parameter(whole.to("meta"))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts is offloaded, sharded or"):
        quantize(model, INT4)
    last.down_proj = torch.nn.Parameter(whole[..., 1:])  # which only quantizing it finds
    with pytest.raises(ValueError, match="127"):
        quantize(model, INT4)
    for odd in ("nan", "-inf"):
        last.down_proj = torch.nn.Parameter(whole.clone())
        last.down_proj.data[1, 2, 3] = float(odd)
        with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts holds a NaN or an inf"):
            quantize(model, INT4)
    assert list(model.state_dict()) == names

    last.down_proj = whole
    quantize(model, INT4)
    with pytest.raises(ValueError, match="quantized already"):
        quantize(model, INT4)
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        quantize(a_model(torch, device, "llama"), INT4)


@gpu_only
def test_formats_that_the_gpu_refuses_leave_the_model_whole(torch, device):
    model = a_model(torch, device)
    names = list(model.state_dict())
    with pytest.raises(TypeError, match="the GPU does not multiply"):
        quantize(model, cumoe.Format("int8", (1, 8)))
    assert list(model.state_dict()) == names
