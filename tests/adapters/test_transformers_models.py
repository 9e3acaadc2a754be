"""`from_pretrained` on small whole checkpoints, against transformers on their decoded weights."""

import copy
import gc
import json
import re
import shutil
import tracemalloc
import weakref
from functools import partial

import pytest
from checkpoints import writers
from support import get, relative_error

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, INT4

transformers = pytest.importorskip("transformers")

from whole_models import EXPERTS, HIDDEN, INNER, QUANTIZED, edit, host_memory, theirs, write  # noqa: E402

from cumoe.interop.transformers import from_pretrained, loading  # noqa: E402
from cumoe.interop.transformers.handed import Unread  # noqa: E402
from cumoe.interop.transformers.modules import Block, Linear, Weight  # noqa: E402
from cumoe.verbs import ahead  # noqa: E402

cpu_only = pytest.mark.parametrize("device", ["cpu"])
gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])

CHECKPOINTS = {
    "qwen3_5 fp8": ("qwen3_5_moe_text", writers.FP8),
    "qwen2 gptq": ("qwen2_moe", writers.GPTQ),
    "mixtral awq": ("mixtral", writers.AWQ),
    "deepseek_v3 compressed-tensors": ("deepseek_v3", writers.packed_writer()),
    "qwen3 modelopt nvfp4": ("qwen3_moe", writers.MODELOPT_NVFP4),
    "gpt_oss mxfp4": ("gpt_oss", writers.MXFP4),
    "granite": ("granitemoeshared", None),
    "llama4": ("llama4_text", None),
    "gemma4": ("gemma4_text", None),
}
TOKENS = 12
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    monkeypatch.setattr(ahead, "LARGEST_BATCH", TOKENS)


@pytest.fixture
def prompt(torch, device):
    with torch.no_grad():
        yield torch.arange(3, 3 + TOKENS, device=device)[None]


@pytest.fixture
def saved(tmp_path, device):
    """On a GPU every expert is chosen, so that rounding cannot change the routing."""

    def save(family, writer=None, **changes):
        k = EXPERTS if device == "cuda" else 2
        if family == "gemma4_text":
            changes["top_k_experts"] = k
        if family == "gpt_oss":
            changes["quantized"] = None
        return write(tmp_path, family, writer, k=k, **changes)

    return save


def assert_matches(model, plain, prompt):
    """On a GPU, about as near to the float32 model as transformers' own BF16 one is."""
    exact, limit = theirs(plain)(prompt.cpu()).logits, 1e-4
    if prompt.is_cuda:
        own = theirs(plain, dtype=model.dtype).to(prompt.device)(prompt).logits
        limit = 1.5 * relative_error(own, exact)
    assert relative_error(model(prompt).logits, exact) < limit


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_whole_model_matches_transformers(name, saved, prompt, torch, device):
    folder, plain = saved(*CHECKPOINTS[name])
    model = from_pretrained(folder, device_map=device, act_format=None)
    assert type(model) is type(theirs(plain)) and not model.training
    assert model.dtype == (torch.float32 if device == "cpu" else torch.bfloat16)
    assert count(model, Block) == len(cumoe.Checkpoint(folder).moe_layers)
    assert not any("expert" in key for key, _ in model.named_parameters())
    if folder != plain:
        assert isinstance(model.model.layers[1].mlp.value.experts.up, cumoe.QArray)
    if folder != plain and "gpt_oss" not in name:
        assert not any(re.search(QUANTIZED, key) for key, _ in model.named_parameters())
    assert_matches(model, plain, prompt)
    assert model.generate(prompt, max_new_tokens=2).shape == (1, TOKENS + 2)


@pytest.mark.parametrize("writer", [writers.FP8, writers.FP8_STATIC], ids=["groups", "static"])
def test_inputs_are_quantized_as_published(writer, saved, prompt, device):
    folder, plain = saved("qwen3_moe", writer, num_hidden_layers=1)
    model = from_pretrained(folder, device_map=device)
    layer = model.model.layers[0]
    assert layer.self_attn.q_proj.value.act_format == layer.mlp.value.experts.act_format is not None
    # Each of five FP8 inputs in a row has an error of about 3%.
    assert 0.03 < relative_error(model(prompt).logits, theirs(plain)(prompt.cpu()).logits) < 0.2


@pytest.mark.parametrize(("format", "act_format"), [(INT4, None), (FP8_BLOCK, FP8_GROUP)], ids=str)
def test_format_gives_the_layers_of_load(format, act_format, saved, prompt, torch, device):
    folder, _ = saved("qwen2_moe", num_hidden_layers=1)
    formats = {"format": format, "act_format": act_format}
    model = from_pretrained(folder, device_map=device, dtype=torch.bfloat16, **formats)
    x, block = model.get_input_embeddings()(prompt), model.model.layers[0].mlp
    assert block.value.experts.act_format == act_format and count(model, Linear) == 0
    assert torch.equal(block(x), cumoe.load(folder, 0, device=device, **formats)(x))


@cpu_only
def test_jambas_time_step_and_a_quantized_embedding(saved, prompt, torch, device, monkeypatch):
    """Jamba multiplies by `dt_proj.weight` itself, unless its config is marked as quantized."""
    folder, plain = saved("jamba", writers.FP8, quantized=r"(_proj|embed_tokens)\.weight")
    model = from_pretrained(folder, act_format=None)
    own, other = (each.model.layers[0].mamba.dt_proj for each in (model, theirs(plain)))
    x = torch.randn(other.in_features, 3)
    assert isinstance(own, Linear) and relative_error(own.weight @ x, other.weight @ x) < 1e-6
    monkeypatch.setattr(Weight, "decoded", lambda _: pytest.fail("a weight was decoded"))
    assert_matches(model, plain, prompt)


@pytest.mark.parametrize("family", ["qwen2_moe", "llama4_text", "gemma4_text"])
def test_router_logits_are_computed_when_they_are_asked_for(family, saved, prompt, torch, device):
    folder, _ = saved(family)
    model = from_pretrained(folder, device_map=device)
    got, want = (
        each.model(prompt.to(each.device), output_router_logits=True).router_logits
        for each in (model, theirs(folder))
    )
    assert len(got) == len(want) == 2
    assert max(map(relative_error, got, want)) < (1e-4 if device == "cpu" else 0.05)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(prompt, output_hidden_states=True)
    assert [e.name for e in profile.events() if e.name.startswith("cumoe::")] == ["cumoe::moe"] * 2


def compiled(**options):
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


@cpu_only
def test_a_decode_step_is_one_graph_with_static_weights(saved, prompt, torch, device):
    """A CUDA graph would copy, on each replay, any input that is not marked as static."""
    model = from_pretrained(saved("qwen3_moe", writers.GPTQ, num_hidden_layers=1)[0])
    graphs = []
    torch.compiler.reset()
    options = compiled(backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    generate = partial(model.generate, prompt, max_new_tokens=4, do_sample=False)
    assert torch.equal(generate(**options), generate())
    [graph] = graphs
    calls = [node for node in graph.graph.nodes if "cumoe" in str(node.target)]
    assert len(calls) == count(model, Block | Linear) == 6
    weights = [weight for call in calls for weight in call.args[1]]
    assert all(w.meta["tensor_dict"].get("_dynamo_static_input_type") for w in weights)


@gpu_only
def test_generate_replays_cuda_graphs(saved, prompt, torch, device):
    folder, _ = saved("qwen2_moe", writers.GPTQ, num_hidden_layers=1)
    model = from_pretrained(folder, device_map=device)
    torch.compiler.reset()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(prompt, do_sample=False, **options, **compiled(mode="reduce-overhead"))
    want = model(made.sequences[:, :-1]).logits[0, TOKENS - 1 :]
    assert relative_error(torch.cat(made.logits), want) < 0.03
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@gpu_only
def test_no_length_of_prompt_compiles_a_kernel(saved, prompt, torch, device, monkeypatch):
    import cupy

    monkeypatch.undo()
    folder, _ = saved("qwen3_moe", writers.FP8, num_hidden_layers=1)
    model = from_pretrained(folder, device_map=device)
    monkeypatch.setattr(cupy, "RawModule", lambda **_: pytest.fail("a kernel was loaded"))
    for length in (1, 2, 5, 17, 40, 100, 300, 1000, 3000):
        assert model(prompt[:, :1].repeat(1, length)).logits.isfinite().all()


@pytest.mark.parametrize("format", [None, INT4], ids=str)
def test_loading_holds_few_layers_at_once(format, saved, torch, device):
    """tracemalloc sees NumPy's arrays, which are all that is read on the host."""
    experts, layers = 16, 4
    folder, _ = saved("qwen3_moe", num_experts=experts, num_hidden_layers=layers)
    layer_bytes = experts * 3 * HIDDEN * INNER * 4
    load = partial(from_pretrained, folder, device_map=device, format=format)
    load(num_experts_per_tok=2)  # for what it imports and compiles
    if device == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    tracemalloc.start()
    try:
        model = load(num_experts_per_tok=2)
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - (now if device == "cpu" else 0) < 2 * layer_bytes
    if device == "cuda":  # where a layer is in BF16
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= layer_bytes / 2
        before = torch.cuda.memory_allocated()
        owned = sum(x.nbytes for x in model.model.layers[0].mlp.buffers())
        model.model.layers[0].mlp = None
        gc.collect()
        assert before - torch.cuda.memory_allocated() >= owned  # so it was torch's memory


@pytest.mark.parametrize(
    "writer",
    [writers.FP8, writers.GPTQ, writers.AWQ, writers.gptq_writer(8), None],
    ids=["fp8", "gptq", "awq", "gptq in 8 bits", "cast"],
)
def test_an_embedding_is_decoded_where_it_will_stay(writer, saved, torch, device, monkeypatch):
    """The host holds only what is stored, and transformers is left nothing to copy."""
    folder, plain = saved(
        "qwen3_moe", writer, quantized=r"(_proj|embed_tokens)\.weight", vocab_size=40_000,
        tie_word_embeddings=True, num_hidden_layers=1,
    )  # fmt: skip
    want = theirs(plain).get_input_embeddings().weight.bfloat16()
    load = partial(from_pretrained, folder, dtype=torch.bfloat16, device_map=device)
    handed, read = [], Unread.__getitem__
    with monkeypatch.context() as patch:
        patch.setattr(Unread, "__getitem__", lambda *both: handed.append(read(*both)) or handed[-1])
        got = load().get_input_embeddings().weight
    assert torch.equal(got.cpu(), want) and got.data_ptr() in [x.data_ptr() for x in handed]
    assert host_memory(load) < (want.nbytes if writer else 1.1 * want.float().nbytes)


@cpu_only
def test_a_device_map_counts_the_quantized_size(saved, torch, device):
    pytest.importorskip("accelerate")
    folder, _ = saved("qwen3_moe", num_experts=32, num_hidden_layers=1)
    options = {"device_map": "auto", "max_memory": {"cpu": 5_500_000}}
    model = from_pretrained(folder, format=INT4, **options)
    assert model.get_memory_footprint() < 4_000_000
    with pytest.raises(ValueError, match="on the disk"):
        from_pretrained(folder, **options)


def test_layers_that_are_offloaded_are_copied_for_each_call(saved, prompt, device):
    pytest.importorskip("accelerate")
    folder, plain = saved("mixtral", writers.AWQ)
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "lm_head"), 0)
    places |= {"model.rotary_emb": 0, "model.layers.1": "cpu"}
    model = from_pretrained(folder, device_map=places if device == "cuda" else None)
    if device == "cpu":
        for module in (model.model.layers[1].mlp, model.model.layers[1].self_attn.q_proj):
            loading._offload(module, device)
    for _ in range(2):
        assert_matches(model, plain, prompt)
    assert all(x.is_meta for x in model.model.layers[1].mlp.buffers())


@cpu_only
def test_keywords_reach_the_model_and_its_blocks(saved, prompt, torch, device):
    folder, _ = saved("qwen3_moe")
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(folder)
    changes = {"num_experts_per_tok": 1, "attn_implementation": "eager"}
    want = theirs(folder, **changes)
    for file in folder.glob("*config.json"):  # as an editor on Windows may leave them
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    for keywords in (changes, {"config": want.config}):
        model = from_pretrained(str(folder), **keywords)
        assert relative_error(model(prompt).logits, want(prompt).logits) < 1e-4
        assert model.config._attn_implementation == "eager"
    assert model.generate(prompt).shape == (1, TOKENS + 3) and model.name_or_path == str(folder)
    model, report = from_pretrained(folder, dtype="float16", output_loading_info=True)
    assert model.model.layers[0].mlp.experts__up.dtype == model.dtype == torch.float16
    assert not report["missing_keys"]


@cpu_only
def test_a_model_can_be_copied_cast_and_given_its_state(saved, prompt, torch, device):
    model = from_pretrained(saved("qwen2_moe", writers.GPTQ, num_hidden_layers=1)[0])
    twin, want = copy.deepcopy(model), model(prompt).logits
    twin.model.layers[0].self_attn.q_proj.weight__scale.zero_()
    assert not torch.equal(twin(prompt).logits, want)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(prompt).logits, want)
    assert twin.bfloat16().lm_head.weight.dtype == twin(prompt).logits.dtype == torch.bfloat16
    x = torch.randn(3, HIDDEN)
    decoded = torch.nn.functional.linear(x, model.lm_head.weight)
    assert relative_error(decoded, get(model.lm_head(x))) < 1e-5
    for change in (lambda w: w.mul_(2), lambda w: w.data.detach().zero_(), torch.nn.init.normal_):
        with pytest.raises(TypeError, match="in place"):
            change(model.lm_head.weight)
    assert torch.equal(torch.zeros(128, HIDDEN).add_(model.lm_head.weight), model.lm_head.weight[:])


@cpu_only
@pytest.mark.parametrize(
    ("removed", "added", "phrase"),
    [
        ("model.norm.weight", None, "no tensor for the model's model.norm.weight"),
        (f"{ATTENTION}.q_proj.scales", None, f"no tensor {ATTENTION}.q_proj.scales"),
        (f"{ATTENTION}.q_proj.qweight", None, f"{ATTENTION}.q_proj"),
        (f"{ATTENTION}.q_proj.bias", None, f"no tensor {ATTENTION}.q_proj.bias"),
        ("model.layers.0.mlp.experts.3.up_proj.qweight", None, r"experts\.3\.up_proj"),
        (None, f"{ATTENTION}.o_proj.bias", f"no place for the tensor {ATTENTION}.o_proj.bias"),
        (None, f"{ATTENTION}.o_proj.pre_quant_scale", "o_proj.pre_quant_scale"),
        (None, "model.layers.1.input_layernorm.weight", "no place for the tensor model.layers.1"),
        (None, "model.embed_tokens.weight", r"is \[256\], but the model needs \[128, 256\]"),
    ],
)
def test_a_missing_or_spare_tensor_is_refused(removed, added, phrase, saved, torch, device):
    folder, _ = saved("qwen2_moe", writers.GPTQ, num_hidden_layers=1)
    edit(folder, [removed] if removed else [], **{added: torch.ones(HIDDEN)} if added else {})
    with pytest.raises(ValueError, match=phrase):
        from_pretrained(folder)


@cpu_only
def test_an_absurd_config_gets_a_short_refusal(saved, device):
    folder, _ = saved("qwen2_moe", None, num_hidden_layers=1)
    config = json.loads((path := folder / "config.json").read_text())
    for change, phrase in (
        ({"vocab_size": 10**12}, r"model needs \[1000000000000, "),
        ({"rms_norm_eps": list(range(10**4))}, r"config\.json: .*rms_norm_eps"),
    ):
        path.write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=phrase) as caught:
            from_pretrained(folder)
        assert len(str(caught.value)) <= 1000


@cpu_only
def test_a_dropped_model_does_not_wait_for_the_collector(saved, prompt, device):
    folder, _ = saved("qwen2_moe", writers.GPTQ, num_hidden_layers=1)
    gc.disable()
    try:
        model = from_pretrained(folder)
        model(prompt)
        storages = [weakref.ref(x.untyped_storage()) for x in model.buffers()]
        del model
        assert storages and not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


@cpu_only
def test_tensors_that_change_no_result_are_left(saved, prompt, torch, device):
    folder, plain = saved("qwen3_moe", writers.GPTQ, num_hidden_layers=1)
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"num_nextn_predict_layers": 1, "transformers_weights": "Not for transformers."}
    (folder / "config.json").write_text(json.dumps(settings))
    spare = [f"{ATTENTION}.{name}" for name in ("k_scale", "v_proj.v_scale", "o_proj.input_scale")]
    spare += ["mtp.fc.weight", "model.layers.1.enorm.weight"]
    zeros = {f"{ATTENTION}.o_proj.bias": torch.zeros(HIDDEN)}  # as AutoGPTQ writes
    edit(folder, **{name: torch.ones(1) for name in spare}, **zeros)
    assert_matches(from_pretrained(folder), plain, prompt)


@cpu_only
def test_a_name_is_found_in_the_cache_that_is_given(saved, prompt, device, tmp_path):
    folder, plain = saved("qwen3_moe", writers.FP8, num_hidden_layers=1)
    cached, commit = tmp_path / "cache/models--some--model", "1" * 40
    shutil.copytree(folder, cached / "snapshots" / commit)
    options = {"cache_dir": tmp_path / "cache", "local_files_only": True, "revision": commit}
    model = from_pretrained("some/model", act_format=None, **options)
    assert model.name_or_path == "some/model"
    assert_matches(model, plain, prompt)
    with pytest.raises(OSError, match="cached snapshot"):
        from_pretrained("some/other", **options)


@cpu_only
def test_wrong_arguments(saved, torch, device):
    folder, plain = saved("qwen3_moe", writers.FP8, num_hidden_layers=1)
    with pytest.raises(ValueError, match="quantized already"):
        from_pretrained(folder, format=INT4)
    with pytest.raises(TypeError, match="format is a str"):
        from_pretrained(plain, format="int4")
    with pytest.raises(TypeError, match="takes no quantization_config"):
        from_pretrained(plain, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match=r"names model\.layers\.0\.mlp\.experts, within"):
        from_pretrained(plain, device_map={"": "cpu", "model.layers.0.mlp.experts": "cpu"})
    with pytest.raises(ValueError, match="not on meta"):
        from_pretrained(plain, device_map="meta")
    (plain / "adapter_config.json").write_text("{}")  # transformers would apply it
    with pytest.raises(ValueError, match="has a peft adapter"):
        from_pretrained(plain)


@gpu_only
def test_float32_is_refused_on_a_gpu(saved, torch, device):
    with pytest.raises(ValueError, match="on a GPU it must be bfloat16 or float16"):
        from_pretrained(saved("qwen3_moe")[0], device_map=device, dtype=torch.float32)
