"""One MoE block of a small checkpoint in vLLM's model, loaded by vLLM's loader, in this process."""

import gc
import json
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  As in a CPU worker, it stubs `torch.accelerator`.
from safetensors.torch import load_file
from support import relative_error
from synthetic import LAYER, Model
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import FusedMoEParallelConfig, RoutedExperts
from vllm.model_executor.layers.quantization import moe_wna16
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models import registry

import cumoe

gc.freeze()  # Each load collects garbage twice, which takes a second among all of vLLM's objects.

# vLLM's Llama 4 imports this for images, and it imports torchvision.
sys.modules["transformers.models.llama4.image_processing_llama4"] = Mock()

STORE = tempfile.TemporaryDirectory()

# What vLLM needs to build the rest of a model, and these checkpoints leave out.
DEFAULTS = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32}
ARCHITECTURES = {
    "gpt_oss": "GptOssForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def tensors_of(folder):
    """Shared experts are vLLM's own affair, and it has no quantized dense layers here."""
    files = (load_file(path) for path in Path(folder).glob("model*.safetensors"))
    return [(name, x) for file in files for name, x in file.items() if "shared_expert" not in name]


def routed_experts(model):
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


@register_model_loader("block")
class BlockLoader(BaseModelLoader):
    """It does not mind that all but the last block is missing, and gives other experts zeros."""

    def download_model(self, model_config):
        pass

    def get_all_weights(self, model_config, model):
        return tensors_of(model_config.model)

    def load_weights(self, model, model_config):
        for layer in routed_experts(model)[:-1]:
            for parameter in layer.parameters(recurse=False):
                parameter.data.zero_()
        model.load_weights(self.get_all_weights(model_config, model))


def engine_config(folder, **options):
    stored = json.loads((folder / "config.json").read_text())
    missing = DEFAULTS | {"architectures": [ARCHITECTURES.get(stored["model_type"])]}
    dtype = "float16" if stored.get("torch_dtype") == "float16" else "bfloat16"
    defaults = {"dtype": dtype, "enforce_eager": True, "max_model_len": 64, "load_format": "block"}
    arguments = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        language_model_only=True,
        compilation_config={"custom_ops": ["none"]},
        hf_overrides={key: value for key, value in missing.items() if key not in stored},
        **defaults | options,
    )
    with patch.object(registry, "_run_in_subprocess", lambda function: function()):  # for speed
        return arguments.create_engine_config()


@contextmanager
def as_rank(**fields):
    """Within it, experts are sharded as for a rank with these fields of the parallel config."""
    config = replace(FusedMoEParallelConfig.make_no_parallel(), **fields)
    both = Mock(return_value=(config.tp_size, config.tp_rank))
    with (
        patch.object(FusedMoEParallelConfig, "make", return_value=config),
        patch.object(FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", both),
        patch.object(moe_wna16, "get_tensor_model_parallel_rank", return_value=config.tp_rank),
    ):
        yield


@contextmanager
def building(config):
    """As within a worker. Quantized dense layers would need vLLM's compiled code."""
    unquantized = patch.object(
        linear, "resolve_quant_method", lambda *_, **__: linear.UnquantizedLinearMethod()
    )
    with set_current_vllm_config(config), unquantized:
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{STORE.name}/ranks", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        yield


class Block:
    """The last layer's routed experts."""

    def __init__(self, config):
        self.config = config
        with building(config):
            self.model = BlockLoader(config.load_config).load_model(config, config.model_config)
        self.routed = routed_experts(self.model)[-1]

    @property
    def experts(self):
        return self.routed.quant_method.experts

    def __call__(self, x, ids, weights):
        with set_forward_context(None, self.config), torch.inference_mode():
            return self.routed.forward_modular(x, weights, ids)


def synthetic(folder, writer=None, model_type="qwen3_moe", width=256, seed=0):
    """A checkpoint whose last layer is its one MoE block. Each seed gives other weights."""
    with patch("numpy.random.default_rng", return_value=np.random.default_rng(seed)):
        model = Model(model_type, hidden=256, width=width, quantization=writer)
    model.config |= {"num_hidden_layers": LAYER + 1}
    return model.save(folder)


def routing(count, hidden, tokens=16):
    """Tokens, and two ids and weights for each."""
    generator = torch.Generator().manual_seed(0)
    weights, ids = torch.rand(tokens, count, generator=generator).topk(min(2, count))
    return torch.randn(tokens, hidden, generator=generator), ids, weights


def error_of(blocks, folder, **options):
    """That of the blocks' sum, against what `load` gives with these options."""
    layer = blocks[0].config.model_config.hf_text_config.num_hidden_layers - 1
    experts = cumoe.load(folder, layer, **options).experts
    x, ids, weights = routing(len(experts), experts.up.shape[2])
    want = cumoe.moe(x.numpy(), experts, ids.numpy(), weights.numpy())
    return relative_error(sum(block(x, ids, weights) for block in blocks).numpy(), want)
