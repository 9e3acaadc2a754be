"""Small whole checkpoints in each scheme, each with a twin of the weights that it stands for."""

import json
import re
import tracemalloc

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, INNER, EXPERTS, VOCABULARY = 256, 128, 4, 128
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": INNER,
    "initializer_range": HIDDEN**-0.5,
    "tie_word_embeddings": False,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
LOCAL = {"num_local_experts": EXPERTS}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": INNER}
ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INNER}
ONE_DENSE = {"mlp_layer_types": ["dense", "sparse"]}
NARROW_WINDOWS = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 64}
FAMILIES = {
    "qwen3_moe": QWEN,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": INNER},  # whose attention has biases
    "qwen3_5_moe_text": QWEN
    | {"shared_expert_intermediate_size": INNER, "full_attention_interval": 2}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "mixtral": LOCAL,
    "gpt_oss": LOCAL,
    "granitemoeshared": LOCAL | {"shared_intermediate_size": INNER, "tie_word_embeddings": True},
    "llama4_text": LOCAL | {"intermediate_size_mlp": INNER},
    "jamba": {"num_experts": EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"mamba_dt_rank": 128, "use_mamba_kernels": False},
    "deepseek_v3": {"n_routed_experts": EXPERTS, "moe_intermediate_size": INNER, "n_group": 1}
    | {"topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 128, "kv_lora_rank": 128}
    | {"num_key_value_heads": 4, "qk_nope_head_dim": 64, "v_head_dim": 64},
    "gemma4_text": QWEN
    | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
    "deepseek_v4": ROUTED
    | {"num_key_value_heads": 1, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 192},
    "sarvam_moe": ROUTED | {"attention_bias": True},
    "lara_mini": QWEN | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "minimax_m3_vl": LOCAL
    | ONE_DENSE
    | {"dense_intermediate_size": INNER, "shared_intermediate_size": INNER},
    "inkling_mm_model": ROUTED | ONE_DENSE | NARROW_WINDOWS,
    "kimi_k25": {"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 2},
    "inkling2_text": ROUTED | NARROW_WINDOWS | {"vocab_size": 384, "unpadded_vocab_size": 301},
    "qwen4_exp_text": QWEN
    | {"shared_expert_intermediate_size": INNER, "hc_lowrank": 32, "eos_token_id": 0}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "ple_layer_ids": [1]}
    | {"ngram_vocab_size_base": 100, "split_ngram_parts": 16, "full_attention_interval": 2}
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "aria": {"model_type": "aria_text", "moe_num_experts": EXPERTS, "moe_topk": EXPERTS},
    "ergo": QWEN | {"first_dense_intermediate_size": INNER, "shared_intermediate_size": INNER},
}
TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 2,
}
AROUND = {
    "aria": {"vision_config": TOWER | {"hidden_size": 128, "model_type": "idefics3_vision"}},
    "minimax_m3_vl": {"vision_config": TOWER, "projector_hidden_size": 32},
    "inkling_mm_model": {
        "vision_config": {"n_layers": 3, "patch_size": 2},  # With fewer layers it needs SciPy.
        "audio_config": {"n_mel_bins": 1},
    },
    "kimi_k25": {"vision_config": TOWER | {"hidden_size": 384, "num_attention_heads": 4}},
}
"""The rest of the config, of the families whose language model is within a larger model."""
QUANTIZED = r"(_proj|_proj_qkv|_proj_z|_proj_with_mqa|\.w[123]|^lm_head)\.weight"


def write(folder, family, writer=None, *, k=2, quantized=QUANTIZED, **changes):
    """Saves a model in `folder / "plain"`, and as `writer` lays it out in `folder / "model"`."""
    torch.manual_seed(0)
    sizes = SIZES | FAMILIES[family] | {"num_experts_per_tok": k} | changes
    auto = transformers.AutoModelForCausalLM
    if family in AROUND:
        auto, sizes = (
            transformers.AutoModelForImageTextToText,
            AROUND[family] | {"text_config": sizes},
        )
    model = auto.from_config(
        transformers.AutoConfig.for_model(family, **sizes), dtype=torch.float32
    )
    return write_model(folder, model, writer, quantized)


def write_model(folder, model, writer=None, quantized=QUANTIZED):
    """As `write`, for any float32 model."""
    for name, w in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(w, std=0.1)
        w.data = w.bfloat16().float()  # so that a BF16 model has the same weights
    plain, own = folder / "plain", folder / "model"
    model.save_pretrained(plain)
    if writer is None:
        return plain, plain
    values, stored, rng = load_file(plain / "model.safetensors"), {}, np.random.default_rng(0)
    values = {name: w.clone() for name, w in values.items()}  # Its file is about to be replaced.
    for name, w in values.items():
        module = name.removesuffix(".weight")
        if w.ndim == 3 and f"{name}_bias" in values:  # GPT-OSS's [E, K, N]
            each, exact = zip(*(writer.draw(rng, name, e.shape) for e in w.mT), strict=True)
            drawn = {f"{name}_{key}": np.stack([e[key] for e in each]) for key in each[0]}
            values[name] = torch.tensor(np.stack(exact)).float().mT.contiguous()
        elif quantized and re.search(quantized, name):
            parts, exact = writer.draw(rng, module, tuple(w.shape))
            drawn = {f"{module}.{suffix}": part for suffix, part in parts.items()}
            values[name] = torch.tensor(exact).float().contiguous()
        else:
            drawn = {name: w.numpy()}
        stored |= {key: as_tensor(part) for key, part in drawn.items()}
    save_file(values, plain / "model.safetensors")
    own.mkdir()
    save_file(stored, own / "model.safetensors")
    settings = json.loads((plain / "config.json").read_text())
    if "quant_method" in writer.config:
        settings["quantization_config"] = writer.config
    else:
        (own / "hf_quant_config.json").write_text(json.dumps({"quantization": writer.config}))
    (own / "config.json").write_text(json.dumps(settings))
    return own, plain


def as_tensor(array):
    bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def edit(folder, remove=(), **added):
    """Take tensors out of a checkpoint, and put others in."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for name in remove:
        del tensors[name]
    save_file(tensors | added, folder / "model.safetensors")


def host_memory(load):
    """The most that loading holds in NumPy's arrays, beyond those that the model keeps."""
    tracemalloc.start()
    try:
        _model = load()
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak - now


def theirs(folder, **keywords):
    """transformers' own model, by default in float32."""
    keywords = {"dtype": torch.float32, "experts_implementation": "eager"} | keywords
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **keywords)
