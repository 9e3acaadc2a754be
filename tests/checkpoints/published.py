"""The checkpoints that people most run, shrunk: their configs, tensor names, schemes and formulas.

Nothing here comes from cumoe. A formula is written in float64 over a `Miniature`, which draws each
tensor as the formula asks for it, so a tensor's name stands beside its use.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import writers as w
from safetensors.numpy import save_file
from writers import BF16

LAYER, EXPERTS, TOP_K, TOKENS, VOCABULARY = 1, 8, 2, 32, 50
HIDDEN, WIDTH, LATENT, EPS, LIMIT, SCALE = 256, 128, 128, 1e-5, 1.5, 2.5
USUAL, W132 = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


@dataclass(frozen=True)
class Published:
    """A checkpoint. `quantized` matches the modules of its `block` that its `writer` draws."""

    config: dict
    block: str
    formula: Callable
    writer: w.Writer | None = None
    quantized: str = r"experts?\."


class Miniature:
    """The MoE block of layer 1, and its `output` for the tokens `x`, whose ids are `token_ids`."""

    def __init__(self, published):
        self.published, self.tensors, self.rng = published, {}, np.random.default_rng(0)
        self.x = self.rng.normal(size=(TOKENS, HIDDEN)).astype(BF16).astype(np.float32)
        self.token_ids = self.rng.integers(0, VOCABULARY, TOKENS)
        self.kept = slice(None)  # A formula may leave tokens out.
        output = published.formula(self, self.x.astype(np.float64))
        self.x, self.token_ids, self.output = (
            a[self.kept] for a in (self.x, self.token_ids, output)
        )

    def save(self, folder):
        config, writer = self.published.config, self.published.writer
        file, key, stem = "config.json", "quantization_config", "model"
        if "model_type" not in config:  # Mistral's own files
            file, key, stem = "params.json", "quantization", "consolidated"
        (folder / file).write_text(json.dumps(config | ({key: writer.config} if writer else {})))
        save_file(self.tensors, folder / f"{stem}.safetensors")
        return folder

    def store(self, name, tensor):
        self.tensors[self.published.block.format(LAYER) + name] = np.array(tensor, order="C")

    def plain(self, name, shape, mean=0, std=None):
        values = self.rng.normal(mean, std or shape[-1] ** -0.5, shape).astype(BF16)
        self.store(name, values)
        return values.astype(np.float64)

    def linear(self, module, rows, x):
        shape, (writer, quantized) = (rows, x.shape[1]), self._quantization(module)
        if not quantized:
            return x @ self.plain(f"{module}.weight", shape).T
        tensors, values = writer.draw(self.rng, module, shape)
        for suffix, tensor in tensors.items():
            self.store(f"{module}.{suffix}", tensor)
        return x @ values.T

    def stack(self, name, shape, parts=1):
        """`[E, parts * N, K]`. Each part is quantized apart, so its numbers are `[E, parts]`."""
        writer, quantized = self._quantization(name)
        if not quantized:
            return self.plain(name, (EXPERTS, parts * shape[0], shape[1]))
        drawn = [writer.draw(self.rng, name, shape) for _ in range(EXPERTS * parts)]
        for suffix in drawn[0][0]:
            stack = np.stack([tensors[suffix] for tensors, _ in drawn])
            stack = stack.reshape(EXPERTS, -1, *stack.shape[2:])
            ending = "" if suffix == "weight" else suffix if suffix[0] == "." else f"_{suffix}"
            self.store(name + ending, stack.squeeze())
        return np.stack([values for _, values in drawn]).reshape(EXPERTS, -1, shape[1])

    def _quantization(self, module):
        writer = self.published.writer
        return writer, writer and re.search(self.published.quantized, module)


# The pieces of the formulas.


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def rms(x, eps=EPS):
    return x / np.sqrt((x**2).mean(1, keepdims=True) + eps)


def swiglu(gate, up):
    return gate * sigmoid(gate) * up


def clamped(gate, up, alpha=1, beta=0):
    gate = np.minimum(gate, LIMIT)
    return gate * sigmoid(alpha * gate) * (up.clip(-LIMIT, LIMIT) + beta)


def capped(gate, up):
    return 2 * np.tanh(gate / 2) * sigmoid(gate) * 3 * np.tanh(up / 3)


def among(scores, ids):
    """`[T, E]`: the scores at `ids` over their sum, and 0 elsewhere."""
    weights = np.zeros_like(scores)
    np.put_along_axis(weights, ids, np.take_along_axis(scores, ids, 1), 1)
    return weights / weights.sum(1, keepdims=True)


def top(scores, bias=0):
    return among(scores, np.argsort(-(scores + bias))[:, :TOP_K])


def biased(m, scores, name="gate.e_score_correction_bias", groups=1):
    """Half of the groups stay, by the sum of their best two."""
    bias = m.plain(name, (EXPERTS,), std=0.1) + np.zeros_like(scores)
    if groups > 1:
        best = np.sort((scores + bias).reshape(TOKENS, groups, -1))[..., -2:].sum(-1)
        dropped = best < np.median(best, 1, keepdims=True)
        bias[dropped.repeat(EXPERTS // groups, 1)] = -np.inf
    return SCALE * top(scores, bias)


def mlp(m, module, x, names=USUAL, activation=swiglu):
    *firsts, last = (f"{module}.{name}" for name in names)
    return m.linear(last, x.shape[1], activation(*(m.linear(n, WIDTH, x) for n in firsts)))


def routed(m, weights, x, *how):
    return sum(weights[:, [e]] * mlp(m, f"experts.{e}", x, *how) for e in range(EXPERTS))


def stacked(m, weights, x, activation=swiglu, after=lambda y: y):
    gate_up = m.stack("experts.gate_up_proj", (WIDTH, x.shape[1]), parts=2)
    down = m.stack("experts.down_proj", (x.shape[1], WIDTH))
    hidden = (activation(*np.split(x @ matrix.T, 2, 1)) for matrix in gate_up)
    return sum(weights[:, [e]] * after(h @ down[e].T) for e, h in enumerate(hidden))


# The formulas.


def deepseek_v3(m, x, groups=1, activation=swiglu):
    weights = biased(m, sigmoid(m.linear("gate", EXPERTS, x)), groups=groups)
    return routed(m, weights, x, USUAL, activation) + mlp(m, "shared_experts", x, USUAL, activation)


def deepseek_v4(m, x, by_token=False, images=False):
    scores = np.sqrt(np.log1p(np.exp(m.linear("gate", EXPERTS, x))))
    if by_token:
        table = np.argsort(m.rng.random((VOCABULARY, EXPERTS)))[:, :TOP_K]
        m.store("gate.tid2eid", table)
        weights = SCALE * among(scores, table[m.token_ids])
    else:
        weights = biased(m, scores, "gate.bias")
    if images:
        m.plain("gate.bias_vl", (EXPERTS,))
    return routed(m, weights, x, W132, clamped) + mlp(m, "shared_experts", x, W132, clamped)


def kimi_k3(m, x):
    weights = biased(m, sigmoid(m.linear("gate", EXPERTS, x)))
    y = routed(m, weights, m.linear("routed_expert_down_proj", LATENT, x), W132, capped)
    y = rms(y) * m.plain("routed_expert_norm.weight", (LATENT,), 1, 0.2)
    return m.linear("routed_expert_up_proj", HIDDEN, y) + mlp(m, "shared_experts", x, USUAL, capped)


def qwen3(m, x):
    return routed(m, top(softmax(m.linear("gate", EXPERTS, x))), x)


def qwen3_5(m, x):
    return qwen3(m, x) + sigmoid(m.linear("shared_expert_gate", 1, x)) * mlp(m, "shared_expert", x)


def gpt_oss(m, x):
    weights = top(softmax(m.linear("router", EXPERTS, x) + m.plain("router.bias", (EXPERTS,))))
    gate_up = m.stack("experts.gate_up_proj", (2 * WIDTH, HIDDEN))
    down = m.stack("experts.down_proj", (HIDDEN, WIDTH))
    first = x @ gate_up.mT + m.plain("experts.gate_up_proj_bias", gate_up.shape[:2])[:, None]
    hidden = clamped(first[..., 0::2], first[..., 1::2], 1.702, 1)
    y = hidden @ down.mT + m.plain("experts.down_proj_bias", down.shape[:2])[:, None]
    return np.einsum("te,eth->th", weights, y)


def gemma4(m, x):
    def geglu(gate, up):
        return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up

    mlp(m, "mlp", x)  # The dense branch of the same layer, which is no part of the block.
    scaled = rms(x) * m.plain("router.scale", (HIDDEN,), 16, 3) / HIDDEN**0.5
    logits = m.linear("router.proj", EXPERTS, scaled)
    # A GPU rounds the norm's result to 16 bits, which could turn a near tie.
    m.kept = np.diff(np.sort(logits))[:, -TOP_K] > 0.03
    weights = top(softmax(logits)) * m.plain("router.per_expert_scale", (EXPERTS,), 1, 0.2)
    normed = rms(x) * m.plain("pre_feedforward_layernorm_2.weight", (HIDDEN,), 1, 0.2)
    return stacked(m, weights, normed, geglu)


def minimax_m3(m, x):
    weights = biased(m, sigmoid(m.linear("gate", EXPERTS, x)), "e_score_correction_bias")
    activation = partial(clamped, alpha=1.702, beta=1)
    return routed(m, weights, x, W132, activation) + mlp(m, "shared_experts", x, USUAL, activation)


def nemotron(m, x, latent=False):
    how = ("up_proj", "down_proj"), lambda up: np.maximum(up, 0) ** 2
    weights = biased(m, sigmoid(m.linear("gate", EXPERTS, x)))
    y = routed(m, weights, m.linear("fc1_latent_proj", LATENT, x) if latent else x, *how)
    y = m.linear("fc2_latent_proj", HIDDEN, y) if latent else y
    return y + mlp(m, "shared_experts", x, *how)


def muse_spark(m, x):
    weights = biased(m, sigmoid(0.5 * m.linear("gate", EXPERTS, x)))
    before = 1 + m.plain("pre_expert_norm.weight", (LATENT,), std=0.2)
    after = 1 + m.plain("experts.post_expert_norm.weight", (LATENT,), std=0.2)
    latent = rms(m.linear("pre_expert_proj", LATENT, x)) * before
    y = stacked(m, weights, latent, after=lambda y: rms(y * after, 1e-8))
    return m.linear("post_expert_proj", HIDDEN, y)


def mistral(m, x):
    weights = SCALE * top(softmax(m.linear("gate", EXPERTS, x)))
    return routed(m, weights, x, W132) + mlp(m, "shared_experts", x, W132)


# The configs.

SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": 4, "vocab_size": VOCABULARY}
SIZES |= {"hidden_act": "silu", "rms_norm_eps": EPS, "intermediate_size": 999}
MOE = SIZES | {"num_experts_per_tok": TOP_K, "moe_intermediate_size": WIDTH}
DEEPSEEK = MOE | {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "norm_topk_prob": True}
DEEPSEEK |= {"routed_scaling_factor": SCALE, "topk_method": "noaux_tc"}
V3 = DEEPSEEK | {"first_k_dense_replace": 1, "scoring_func": "sigmoid"}
V3 |= {"n_group": 1, "topk_group": 1}
GROUPS = {"n_group": 4, "topk_group": 2}
V4 = DEEPSEEK | {"scoring_func": "sqrtsoftplus", "swiglu_limit": LIMIT}
QWEN3 = MOE | {"num_experts": EXPERTS, "norm_topk_prob": True}
QWEN3_5 = MOE | {"num_experts": EXPERTS, "shared_expert_intermediate_size": WIDTH}
GPT_OSS = SIZES | {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
GPT_OSS |= {"intermediate_size": WIDTH, "swiglu_limit": LIMIT}
NEMOTRON = DEEPSEEK | {"n_group": 1, "topk_group": 1, "hybrid_override_pattern": "ME*E"}
NEMOTRON |= {"moe_shared_expert_intermediate_size": WIDTH, "mlp_hidden_act": "relu2"}
del NEMOTRON["hidden_act"]
KIMI_K3 = SIZES | {
    "num_experts": EXPERTS,
    "num_experts_per_token": TOP_K,
    "moe_intermediate_size": WIDTH,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": SCALE,
    "routed_expert_hidden_size": LATENT,
    "latent_moe_use_norm": True,
    "hidden_act": "situ",
    "activation_situ_beta": 2.0,
    "activation_situ_linear_beta": 3.0,
}
GEMMA = SIZES | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": TOP_K}
GEMMA |= {"moe_intermediate_size": WIDTH, "hidden_activation": "gelu_pytorch_tanh"}
del GEMMA["hidden_act"]
MINIMAX = GPT_OSS | {"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "scoring_func": "sigmoid"}
MINIMAX |= {"moe_layer_freq": [0, 1, 1, 1], "routed_scaling_factor": SCALE}
MINIMAX |= {"n_shared_experts": 1, "shared_intermediate_size": WIDTH}
MUSE = MOE | {"num_local_experts": EXPERTS, "moe_hidden_size": LATENT, "post_norm_eps": 1e-8}
MUSE |= {"output_multiplier": 0.5, "routed_scaling_factor": SCALE}
MISTRAL = {
    "dim": HIDDEN,
    "n_layers": 4,
    "moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "expert_hidden_dim": WIDTH,
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
        "route_every_n": 1,
        "routed_scale": SCALE,
        "num_expert_groups": 1,
        "num_expert_groups_per_tok": 1,
    },
}


def flat(model_type, keys, **others):
    return {"model_type": model_type} | keys | others


def nested(model_type, keys, inner=None, **others):
    return flat(model_type, {"text_config": flat(inner or f"{model_type}_text", keys, **others)})


def by_module(block, draw, **algorithms):
    """ModelOpt's table. Gate, up and down of a shared expert each have an entry."""
    table = {}
    for name, algorithm in algorithms.items():
        modules = [f"{name}.{own}" for own in USUAL] if "shared" in name else [name]
        table |= {block.format(LAYER) + module: {"quant_algo": algorithm} for module in modules}
    return w.modelopt("MIXED_PRECISION", draw, quantized_layers=table)


def routed_only(writer):
    return w.Writer(
        writer.config | {"ignore": ["re:.*shared_experts.*", "re:.*gate$"]}, writer.draw
    )


MLP, FFN, MIXER = "model.layers.{}.mlp.", "layers.{}.ffn.", "backbone.layers.{}.mixer."
LANGUAGE, LANGUAGE_FIRST = "model.language_model.layers.{}.", "language_model.model.layers.{}."
LANGUAGE_MLP, SPARSE = LANGUAGE + "mlp.", LANGUAGE_FIRST + "block_sparse_moe."
ROUTED = r"^experts\."
NVFP4 = w.modelopt("NVFP4", w.MODELOPT_NVFP4.draw, group_size=16)
GPT_OSS_MXFP4 = Published(flat("gpt_oss", GPT_OSS), MLP, gpt_oss, w.MXFP4)

CHECKPOINTS = {
    "deepseek-ai/DeepSeek-V4.1-Flash": Published(
        nested("deepseek_v41", V4),
        FFN,
        partial(deepseek_v4, images=True),
        w.deepseek_v4(32, expert_dtype="fp4"),
    ),
    "deepseek-ai/DeepSeek-V4-Flash": Published(
        flat("deepseek_v4", V4, num_hash_layers=3, expert_dtype="fp4"),
        FFN,
        partial(deepseek_v4, by_token=True),
        w.deepseek_v4(),
    ),
    "deepseek-ai/DeepSeek-V4-Pro": Published(
        flat("deepseek_v4", V4, num_hash_layers=1), FFN, deepseek_v4, w.deepseek_v4()
    ),
    "deepseek-ai/DeepSeek-V3.2": Published(
        flat("deepseek_v32", V3 | GROUPS),
        MLP,
        partial(deepseek_v3, groups=4),
        w.FP8.but(fmt="e4m3", scale_fmt="ue8m0"),
    ),
    "deepseek-ai/DeepSeek-R1-0528": Published(
        flat("deepseek_v3", V3 | GROUPS), MLP, partial(deepseek_v3, groups=4), w.FP8
    ),
    "zai-org/GLM-5.3": Published(flat("glm_moe_dsa", V3), MLP, deepseek_v3, w.FP8),
    "zai-org/GLM-5.3-Flash": Published(
        nested("glm5_next", V3, swiglu_limit=LIMIT),
        LANGUAGE_MLP,
        partial(deepseek_v3, activation=clamped),
        w.FP8,
    ),
    "nvidia/GLM-5.2-NVFP4": Published(flat("glm_moe_dsa", V3), MLP, deepseek_v3, NVFP4, ROUTED),
    "moonshotai/Kimi-K3": Published(
        nested("kimi_k3", KIMI_K3, "kimi_linear"),
        SPARSE,
        kimi_k3,
        routed_only(w.COMPRESSED_MXFP4),
        ROUTED,
    ),
    "moonshotai/Kimi-K2.6": Published(
        nested("kimi_k25", V3, "kimi_k2"),
        LANGUAGE_FIRST + "mlp.",
        deepseek_v3,
        routed_only(w.packed_writer(group=32)),
        ROUTED,
    ),
    "Qwen/Qwen3.8-Flash-Next-FP8": Published(
        nested("qwen4_exp", QWEN3_5), LANGUAGE_MLP, qwen3_5, w.FP8
    ),
    "Qwen/Qwen3.8-2.4T-A95B-FP8": Published(flat("qwen3_5_moe_text", QWEN3_5), MLP, qwen3_5, w.FP8),
    "nvidia/Qwen3.5-397B-A17B-NVFP4": Published(
        nested("qwen3_5_moe", QWEN3_5), LANGUAGE_MLP, qwen3_5, NVFP4, ROUTED
    ),
    "Qwen/Qwen3.6-35B-A3B-FP8": Published(
        nested("qwen3_5_moe", QWEN3_5), LANGUAGE_MLP, qwen3_5, w.FP8
    ),
    "nvidia/Qwen3.6-35B-A3B-NVFP4": Published(
        nested("qwen3_5_moe", QWEN3_5),
        LANGUAGE_MLP,
        qwen3_5,
        by_module(
            LANGUAGE_MLP, w.weights_only_nvfp4, experts="W4A16_NVFP4", shared_expert="W4A16_NVFP4"
        ),
    ),
    "Qwen/Qwen3-30B-A3B": Published(flat("qwen3_moe", QWEN3), MLP, qwen3),
    "Qwen/Qwen3-235B-A22B-FP8": Published(flat("qwen3_moe", QWEN3), MLP, qwen3, w.FP8),
    "openai/gpt-oss-120b": GPT_OSS_MXFP4,
    "openai/gpt-oss-20b": GPT_OSS_MXFP4,
    "google/gemma-4-26B-A4B-it": Published(nested("gemma4", GEMMA), LANGUAGE, gemma4),
    "MiniMaxAI/MiniMax-M3.1-Flash": Published(
        nested("minimax_m3_vl", MINIMAX), SPARSE, minimax_m3, w.MINIMAX_NVFP4
    ),
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4": Published(
        flat("nemotron_h", NEMOTRON, moe_latent_size=LATENT),
        MIXER,
        partial(nemotron, latent=True),
        by_module(
            MIXER,
            w.ByRole(NVFP4.draw, w.MODELOPT_FP8.draw),
            experts="NVFP4",
            shared_experts="FP8",
            fc1_latent_proj="FP8",
        ),
        r"experts\.|fc1",
    ),
    "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": Published(
        flat("nemotron_h", NEMOTRON),
        MIXER,
        nemotron,
        by_module(MIXER, w.weights_only_nvfp4, experts="W4A16_NVFP4", shared_experts="W4A16_NVFP4"),
    ),
    "meta-models/Muse-Spark-Open-816B-A42B-NVFP4": Published(
        nested("muse_spark", MUSE), LANGUAGE_MLP, muse_spark, NVFP4
    ),
    "mistralai/Mistral-Large-4-1T-A52B": Published(
        MISTRAL, "layers.{}.", mistral, w.MISTRAL_BLOCKS
    ),
}


# Inkling, whose stacks have layouts that none of those has.


def inkling(m, x, shared=0, activation=swiglu):
    """The last outputs of the router weigh the `shared` experts, which every token takes."""
    scores = sigmoid(m.linear("gate", EXPERTS + shared, x))
    choice = scores[:, :EXPERTS] + m.plain("gate.bias", (EXPERTS,), std=0.1)
    always = np.broadcast_to(EXPERTS + np.arange(shared), (TOKENS, shared))
    weights = SCALE * among(scores, np.hstack([np.argsort(-choice)[:, :TOP_K], always]))
    shapes = {"w13_weight": (2 * WIDTH, HIDDEN), "w2_weight": (HIDDEN, WIDTH)}
    stacks = [m.stack(f"experts.{name}", shape) for name, shape in shapes.items()]
    if shared:
        weights = weights * m.plain("gate.global_scale", (1,), 1, 0.2)
        for i, (name, shape) in enumerate(shapes.items()):
            m.store(f"experts.{name}.original_shape", [EXPERTS, *shape])
            own = m.plain(f"shared_experts.shared_{name}", (shared, *shape))
            stacks[i] = np.concatenate([stacks[i], own])
    first = x @ stacks[0].mT
    y = activation(first[..., 0::2], first[..., 1::2]) @ stacks[1].mT
    return np.einsum("te,eth->th", weights, y)


def inkling2(m, x, nvfp4):
    for name in nvfp4:
        m.store(f"experts.{name}_outer_scale_denominator", np.array([1536], np.float32))
    return inkling(m, x, activation=capped)


def inkling_nvfp4(rng, module, shape):
    own, values = NVFP4.draw(rng, module, shape)
    tensors = {"weight": own["weight"], ".scale": own["weight_scale"]}
    amax = np.array(33 if "w2" in module else 5.5, np.float32)
    return tensors | {".scale2": own["weight_scale_2"], ".input_amax": amax}, values


def inkling2_stack(rng, module, shape, nvfp4):
    if not module.endswith(nvfp4):
        return w.respelled(w.mxfp8, weight_scale="scale")(rng, module, shape)
    own, values = NVFP4.draw(rng, module, shape)
    tensors = {"weight": own["weight"], "scale": own["weight_scale"]}
    return tensors | {"amax": own["weight_scale_2"] * 1536}, values


def inkling2_with(*nvfp4, config=NVFP4.config):
    """The stacks that are not NVFP4 are MXFP8."""
    keys = INKLING | {"mlp_gate_softcap": 2.0, "mlp_up_softcap": 3.0}
    writer = w.Writer(config, partial(inkling2_stack, nvfp4=nvfp4))
    return Published(nested("inkling2", keys), LLM, partial(inkling2, nvfp4=nvfp4), writer)


LLM = "model.llm.layers.{}.mlp."
INKLING = MOE | {"n_routed_experts": EXPERTS, "route_scale": SCALE}
INKLINGS = {
    "Inkling": Published(
        flat("inkling_mm_model", {"text_config": INKLING | {"n_shared_experts": 2}}),
        LLM,
        partial(inkling, shared=2),
        w.Writer(NVFP4.config, inkling_nvfp4),
    ),
    "Inkling-2 NVFP4": inkling2_with("w13_weight", "w2_weight"),
    "Inkling-2 MXFP8": inkling2_with(),
    "Inkling-2 both, with no config": inkling2_with("w13_weight", config=None),
}
