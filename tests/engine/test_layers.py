"""What a model or a server may ask of the experts: each is honoured, or refused by name."""

from functools import partial

import pytest
import torch
import writers as w
from blocks import Block, as_rank, building, engine_config, error_of, routing, synthetic, tensors_of
from support import relative_error
from torch.nn import functional
from vllm import envs
from vllm.model_executor.layers import activation as stock
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.models import qwen3_moe

import cumoe
from cumoe.base.values import arrays

CLAMPS = {"swiglu_limit": 0.5, "swiglu_alpha": 1.5, "swiglu_beta": 1.0}

# vLLM's name, the model's parameters, and a maker of vLLM's own function.
ACTIVATIONS = [
    ("silu", {}, stock.SiluAndMul),
    ("silu", {"swiglu_limit": 0.5}, lambda: stock.SiluAndMulWithClamp(0.5)),
    ("gelu", {}, stock.GeluAndMul),
    ("gelu_tanh", {}, lambda: stock.GeluAndMul("tanh")),
    ("relu2", {}, lambda: lambda y: y[:, :32].relu() ** 2 * y[:, 32:]),
    ("swigluoai", {}, stock.SwigluOAIAndMul),
    ("swigluoai_uninterleave", CLAMPS, lambda: stock.SiluAndMulWithClamp(*CLAMPS.values())),
    ("swiglustep", {}, stock.SwigluStepAndMul),
    ("swiglustep", {"swiglu_limit": 0.5}, lambda: stock.SwigluStepAndMul(0.5)),
    ("situ", {"activation_situ_beta": 2.0}, lambda: stock.SituAndMul(2.0)),
    (
        "situ",
        {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
        lambda: stock.SituAndMul(2.0, 3.0),
    ),
    ("silu_no_mul", {}, lambda: functional.silu),
    ("gelu_no_mul", {}, lambda: functional.gelu),
    ("gelu_tanh_no_mul", {}, lambda: torch.nn.GELU("tanh")),
    ("relu2_no_mul", {}, stock.ReLUSquaredActivation),
]


@pytest.fixture
def folder(tmp_path):
    return synthetic(tmp_path / "bf16")


def test_every_activation_of_vllm_is_tried():
    assert {name for name, *_ in ACTIVATIONS} == {member.value for member in MoEActivation}


@pytest.mark.parametrize(("name", "parameters", "function"), ACTIVATIONS)
@pytest.mark.parametrize("on_input", [False, True], ids=["", "weight on input"])
def test_activations_and_biases(name, parameters, function, on_input, config):
    torch.manual_seed(0)
    names = ("up_proj", "down_proj", None) if name.endswith("_no_mul") else ("w1", "w2", "w3")
    options = {"activation": name, "apply_router_weight_on_input": on_input, "ckpt_names": names}
    with building(config):
        config.compilation_config.static_forward_context.clear()
        layer = FusedMoEFactory(4, 2, 64, 32, has_bias=True, **options, **parameters).routed_experts
        activate = function()
    for parameter in layer.parameters():
        parameter.data.normal_()
    layer.quant_method.process_weights_after_loading(layer)
    x, ids, weights = routing(4, 64)
    want = torch.zeros_like(x)
    for e in range(4):
        rows, slots = (ids == e).nonzero().T
        weight = weights[rows, slots, None]
        before, after = (weight, 1) if on_input else (1, weight)
        y = activate(functional.linear(before * x[rows], layer.w13_weight[e], layer.w13_bias[e]))
        want[rows] += after * functional.linear(y, layer.w2_weight[e], layer.w2_bias[e])
    assert relative_error(layer.forward_modular(x, weights, ids).numpy(), want.numpy()) < 1e-5


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return engine_config(synthetic(tmp_path_factory.mktemp("model")), dtype="float32")


def test_padding_tokens_get_zeros(folder):
    x, ids, weights = routing(8, 256)
    ids[3], x[3] = -1, torch.nan
    y = Block(engine_config(folder))(x, ids, weights)
    assert y.isfinite().all() and y[2].any() and not y[3].any()


@pytest.mark.parametrize("is_on", [False, True])
def test_batch_invariance_is_passed_on(is_on, folder, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_on)))
    block = Block(engine_config(folder))
    monkeypatch.setattr(cumoe, "moe", lambda *_, batch_invariant, **__: batch_invariant)
    assert block(*routing(8, 256)) is is_on


def test_warming_up_makes_the_calls_that_a_request_makes(folder, monkeypatch):
    """Only a GPU needs it, so here it is asked for."""
    block, calls = Block(engine_config(folder, max_num_batched_tokens=300)), []

    def note(x, experts, *routes, **_):
        calls.append([(own.dtype, own.shape, own.stride()) for own in (x, *routes)])

    monkeypatch.setattr(cumoe, "moe", note)
    block.routed.quant_method._warm_up(block.routed, torch.device("cpu"))
    x, ids, weights = routing(8, 512, tokens=300)
    block(x.bfloat16()[:, :256], ids, weights.bfloat16())
    assert calls[-1] == calls[0]


def test_compiled_models_are_cached_apart_from_stock_ones(config):
    assert envs.compile_factors()["CUMOE_VLLM"] == "1"


@pytest.mark.parametrize(
    "writer",
    [None, w.FP8_STATIC, w.GPTQ, w.COMPRESSED_NVFP4, w.W4AFP8],
    ids=["bf16", "fp8", "gptq", "nvfp4", "w4afp8"],
)
def test_a_reload_is_followed_in_the_same_memory(writer, tmp_path):
    old, new = (synthetic(tmp_path / str(seed), writer, seed=seed) for seed in (0, 1))
    block = Block(engine_config(old))
    addresses = [x.data_ptr() for x in arrays(block.experts)]
    assert error_of([block], new) > 1
    for folder in new, old:
        with building(block.config):
            reload_weights_from_iterator(block.config, block.model, tensors_of(folder), True)
        assert error_of([block], folder) < 1e-5
        assert [x.data_ptr() for x in arrays(block.experts)] == addresses


def test_weights_that_are_read_in_place_can_be_loaded_at_any_time(folder, tmp_path):
    block, new = Block(engine_config(folder)), synthetic(tmp_path / "new", seed=1)
    block.model.load_weights(tensors_of(new))
    assert error_of([block], new) < 1e-5


def test_repacked_weights_are_freed_and_refuse_to_be_loaded(tmp_path):
    block = Block(engine_config(folder := synthetic(tmp_path, w.GPTQ)))
    assert block.routed.w13_qweight.numel() == block.routed.w2_qweight.numel() == 0
    with pytest.raises(ValueError, match="cumoe has repacked these experts"):
        block.model.load_weights(tensors_of(folder))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"all2all_backend": "deepep_low_latency"}, "--all2all-backend deepep_low_latency"),
        ({"moe_backend": "triton"}, "--moe-backend triton"),
        ({"kernel_config": {"monokernel": True}}, "--monokernel"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"cpu_offload_gb": 1}, "offloading"),
        ({"enable_lora": True}, "LoRA on model.layers.0.mlp.experts"),
        ({"enforce_eager": False}, "--enforce-eager"),
        ({"quantization": "fp8_per_block"}, "quantizing experts at start-up"),
        ({"quantization": "experts_int8"}, "no scheme like vLLM's Int8OnlineMoEMethod"),
    ],
    ids=str,
)
def test_a_setting_is_refused(options, cause, folder):
    config = engine_config(folder, **options)
    with pytest.raises(ValueError, match=f"cumoe .*{cause}"):
        Block(config)


def test_load_balancing_is_refused(folder):
    config = engine_config(folder)
    config.parallel_config.enable_eplb = True  # vLLM offers it only on GPUs
    with pytest.raises(ValueError, match="load balancing"):
        Block(config)


def test_lora_on_other_layers_is_taken(folder):
    config = engine_config(folder, enable_lora=True, lora_target_modules=["o_proj"])
    assert error_of([Block(config)], folder) < 1e-5


def test_a_scheme_that_cumoe_lacks_is_refused(tmp_path):
    folder = synthetic(tmp_path, w.packed_writer(bits=6))
    with pytest.raises(ValueError, match=r"cumoe cannot run model\.layers\.0.*num_bits is 6"):
        Block(engine_config(folder))


def test_biases_that_vllm_would_drop_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", partial(FusedMoEFactory, has_bias=True))
    with pytest.raises(ValueError, match="biases, which vLLM does not load"):
        Block(engine_config(synthetic(tmp_path, w.COMPRESSED_NVFP4)))


def test_a_model_with_its_own_expert_kernels_is_refused(folder, monkeypatch):
    class OwnExperts(RoutedExperts):
        def _get_quant_method(self, prefix, quant_config, moe_config):
            with skip_checkpoint_backend_selection():
                return UnquantizedFusedMoEMethod(moe_config)

    factory = partial(FusedMoEFactory, routed_experts_cls=OwnExperts)
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", factory)
    with pytest.raises(ValueError, match="cumoe cannot run Qwen3MoeForCausalLM"):
        Block(engine_config(folder))


def test_a_model_that_chooses_its_own_backend_is_refused(folder, monkeypatch):
    def choosing(**fields):
        return FusedMoEConfig(**fields | {"moe_backend": "deep_gemm"})

    factory = partial(FusedMoEFactory, moe_config_cls=choosing)
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", factory)
    with pytest.raises(ValueError, match="the model's own choice of deep_gemm"):
        Block(engine_config(folder))


def test_zero_points_that_vllm_would_shard_wrongly_are_refused(tmp_path):
    config = engine_config(synthetic(tmp_path, w.gptq_writer(sym=False)), quantization="moe_wna16")
    with as_rank(ep_size=2, use_ep=True), pytest.raises(ValueError, match="shards zero points"):
        Block(config)
