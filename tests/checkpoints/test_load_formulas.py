"""The families that transformers lacks, and those with unusual parts, against formulas in float64.

Each formula draws its tensors as it goes, under their published names, and uses nothing of cumoe.
"""

import json
import posixpath
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import get, put, relative_error
from writers import BF16

import cumoe

E, K, H, WIDTH, LATENT, VOCABULARY = 8, 2, 128, 64, 192, 50
SIZES = {"num_hidden_layers": 2, "hidden_size": H, "moe_intermediate_size": WIDTH}
USUAL = SIZES | {"num_experts": E, "num_experts_per_tok": K}
GATE_UP_DOWN, W132 = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
TOKEN_IDS = np.arange(32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def swiglu(gate, up, limit=np.inf):
    gate = np.minimum(gate, limit)
    return gate * sigmoid(gate) * up.clip(-limit, limit)


def step(gate, up, limit):
    return np.minimum(gate * sigmoid(gate), limit) * up.clip(-limit, limit)


def chosen(scores, choice=None, k=K, groups=1, kept=1):
    """`[T, E]`: the scores of each token's experts, and 0 for the others."""
    choice = (scores if choice is None else choice).reshape(len(scores), groups, -1)
    ranks = (-np.sort(choice)[..., -2:].sum(-1)).argsort().argsort()
    choice = np.where(ranks[..., None] < kept, choice, -np.inf).reshape(scores.shape)
    return scores * ((-choice).argsort().argsort() < k)


def normalized(weights):
    return weights / weights.sum(-1, keepdims=True)


class Block:
    """The tensors under a path such as "model.layers.1/mlp"."""

    def __init__(self, path):
        self.path, self.tensors, self.rng = path, {}, np.random.default_rng(0)

    def store(self, name, tensor):
        self.tensors[posixpath.normpath(f"{self.path}/{name}").replace("/", ".")] = tensor
        return tensor

    def __call__(self, name, *shape, std=None):
        values = self.rng.normal(0, std or 1.5 * shape[-1] ** -0.5, shape)
        return self.store(name, values.astype(BF16)).astype(np.float64)

    def linear(self, module, x, rows):
        return x @ self(f"{module}.weight", rows, x.shape[1]).T

    def mlp(self, module, x, width=WIDTH, act=swiglu, names=GATE_UP_DOWN):
        gate, up = (self.linear(f"{module}.{name}", x, width) for name in names[:2])
        return self.linear(f"{module}.{names[2]}", act(gate, up), x.shape[1])

    def experts(self, weights, x, **how):
        return sum(w[:, None] * self.mlp(f"experts.{e}", x, **how) for e, w in enumerate(weights.T))


def summed(weights, outputs):
    return np.einsum("te,eth->th", weights, outputs)


CASES = {}


def case(path, config, **others):
    """A formula for layer 1, or for the `layer` that `others` gives."""

    def register(formula):
        CASES[formula.__name__] = formula, path, config, others
        return formula

    return register


def wrapped(model_type, text, key="text_config"):
    return {"model_type": model_type, key: text}


KIMI = SIZES | {"num_experts": E, "num_experts_per_token": K, "num_shared_experts": 2}
KIMI |= {"model_type": "kimi_linear", "first_k_dense_replace": 1, "routed_scaling_factor": 2.0}
KIMI |= {"routed_expert_hidden_size": LATENT, "latent_moe_use_norm": True, "rms_norm_eps": 0.1}
KIMI |= {"hidden_act": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 1.5}


@case("language_model.model.layers.1/block_sparse_moe", wrapped("kimi_k3", KIMI))
def kimi_k3(t, x):
    def situ(gate, up):
        return 2 * np.tanh(gate / 2) * sigmoid(gate) * 1.5 * np.tanh(up / 1.5)

    p = sigmoid(t.linear("gate", x, E))
    weights = 2 * normalized(chosen(p, p + t("gate.e_score_correction_bias", E)))
    y = t.experts(weights, t.linear("routed_expert_down_proj", x, LATENT), act=situ, names=W132)
    y = rms(y, 0.1) * t("routed_expert_norm.weight", LATENT, std=1)
    return t.linear("routed_expert_up_proj", y, H) + t.mlp("shared_experts", x, 2 * WIDTH, situ)


def deepseek(t, x, weigh, count=E):
    p = np.sqrt(np.log1p(np.exp(t.linear("gate", x, count))))
    how = {"act": partial(swiglu, limit=1.5), "names": W132}
    return t.experts(1.5 * normalized(weigh(p)), x, **how) + t.mlp("shared_experts", x, **how)


V4 = USUAL | {"swiglu_limit": 1.5, "num_hash_layers": 2}
V41 = wrapped("deepseek_v41", V4 | {"dspark_n_routed_experts": 6, "dspark_num_experts_per_tok": 3})


@case("layers.1/ffn", V4 | {"model_type": "deepseek_v4"})
def deepseek_v4_by_token_id(t, x):
    table = t.store("gate.tid2eid", t.rng.random((VOCABULARY, E)).argsort()[:, :K].copy())
    return deepseek(t, x, lambda p: p * np.eye(E)[table[TOKEN_IDS]].sum(1))


@case("layers.1/ffn", V41)
def deepseek_v41(t, x):
    t("gate.bias_vl", E)
    return deepseek(t, x, lambda p: chosen(p, p + t("gate.bias", E)))


@case("mtp.0/ffn", V41, layer=2)
def deepseek_v41_prediction(t, x):
    return deepseek(t, x, lambda p: chosen(p, p + t("gate.bias", 6), k=3), count=6)


@case("model.layers.1/mlp", USUAL | {"model_type": "bailing_moe", "num_shared_experts": 2})
def ling1(t, x):
    weights = normalized(chosen(softmax(t.linear("gate", x, E))))
    return t.experts(weights, x) + t.mlp("shared_experts", x, 2 * WIDTH)


LING = USUAL | {"score_function": "sigmoid", "moe_router_enable_expert_bias": True}
LING |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.0, "first_k_dense_replace": 1}
LING |= {"num_shared_experts": 1, "moe_shared_expert_intermediate_size": 128}
LIMITS = {"expert_swiglu_limit_list": [0, 1.0], "share_expert_swiglu_limit_list": [0, 2.0]}


@case("model.layers.1/mlp", LING | {"model_type": "bailing_moe_v2"})
def ling2(t, x, routed=swiglu, shared=swiglu):
    p = sigmoid(t.linear("gate", x, E))
    weights = 2 * normalized(chosen(p, p + t("gate.expert_bias", E), groups=4, kept=2))
    return t.experts(weights, x, act=routed) + t.mlp("shared_experts", x, 128, shared)


@case("model.layers.1/mlp", wrapped("bailing_moe_v3_vl", LING | LIMITS))
def ling3(t, x):
    return ling2(t, x, partial(step, limit=1), partial(step, limit=2))


MIMO = {"moe_layer_freq": [0, 1], "routed_scaling_factor": None, "n_shared_experts": None}


@case("model.layers.1/mlp", USUAL | MIMO | {"model_type": "mimo_v2"})
def mimo_v2(t, x):
    p = sigmoid(t.linear("gate", x, E))
    return t.experts(normalized(chosen(p, p + t("gate.e_score_correction_bias", E))), x)


def steps(t, x, weights, routed=swiglu):
    gate, up = (x @ t(f"{name}.weight", E, WIDTH, H).mT for name in GATE_UP_DOWN[:2])
    outputs = routed(gate, up) @ t("down_proj.weight", E, H, WIDTH).mT
    return summed(weights, outputs) + t.mlp("../share_expert", x, 128)


STEP = SIZES | {"moe_num_experts": E, "moe_top_k": K, "share_expert_dim": 128}
STEP5 = {"moe_layer_list": [1], "moe_router_scaling_factor": 3.0, "swiglu_limits": [0, 1.0]}


@case("model.layers.1/moe", wrapped("step3_vl", STEP | {"moe_layers_enum": "1"}))
def step3(t, x):
    return steps(t, x, chosen(softmax(t.linear("gate", x, E))))


@case("model.layers.1/moe", STEP | STEP5 | {"model_type": "step5"})
def step5(t, x):
    p = sigmoid(t.linear("gate", x, E))
    return steps(t, x, 3 * normalized(chosen(p, p + t("router_bias", E))), partial(step, limit=1))


HY4 = USUAL | {"routed_expert_hidden_size": LATENT, "swiglu_limit": 1.5, "rms_norm_eps": 0.1}


@case("model.layers.1/mlp", HY4 | {"model_type": "hy_v4_flash"})
def hy_v4_flash(t, x):
    p = sigmoid(t.linear("gate", x, E))
    weights = 2.827 * normalized(chosen(p, p + t("gate.e_score_correction_bias", E)))
    latent = t.linear("routed_expert_down_proj", x, LATENT)
    gate, up = np.split(latent @ t("experts.gate_up_proj", E, 2 * WIDTH, LATENT).mT, 2, -1)
    y = summed(weights, swiglu(gate, up, 1.5) @ t("experts.down_proj", E, LATENT, WIDTH).mT)
    y = t.linear("routed_expert_up_proj", y, H) + t.mlp("shared_experts", x)
    return rms(y, 0.1) * t("combine_output_norm.weight", H, std=1)


MOE = {"num_experts": E, "num_experts_per_tok": K, "expert_hidden_dim": WIDTH, "route_every_n": 1}
MOE |= {"num_shared_experts": 1, "first_k_dense_replace": 1, "routed_scale": 2.0}
MOE |= {"num_expert_groups": 4, "num_expert_groups_per_tok": 2}
PARAMS = {"dim": H, "n_layers": 2, "hidden_dim": 999, "moe": MOE}


@case("layers.1", PARAMS, files=("params.json", "consolidated"))
def mistral(t, x):
    t("ffn_norm.weight", H)
    weights = 2 * normalized(chosen(softmax(t.linear("gate", x, E)), groups=4, kept=2))
    return t.experts(weights, x, names=W132) + t.mlp("shared_experts", x, names=W132)


@case("language_model.model.layers.1/mlp", wrapped("mistral3", USUAL | {"model_type": "mistral4"}))
def a_known_model_in_an_unknown_wrapper(t, x):
    weights = normalized(chosen(softmax(t.linear("gate", x, E))))
    return t.experts(weights, x) + t.mlp("shared_experts", x)


QWEN = USUAL | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 128}


@case("mtp.layers.0/mlp", wrapped("qwen3_5_moe", QWEN), layer=2)
def qwen3_5_prediction(t, x):
    y = t.experts(normalized(chosen(softmax(t.linear("gate", x, E)))), x)
    return y + sigmoid(t.linear("shared_expert_gate", x, 1)) * t.mlp("shared_expert", x, 128)


@case("model.layers.1/mlp", QWEN)
def qwen3_5_text_alone(t, x):
    return qwen3_5_prediction(t, x)


GLM = USUAL | {"model_type": "glm4_moe", "num_nextn_predict_layers": 1, "n_shared_experts": 0}


@case("model.layers.2/mlp", GLM, layer=2)
def glm_prediction(t, x):
    t("../eh_proj.weight", H, 2 * H)
    return mimo_v2(t, x)


def qwen3_vl(t, x, width):
    weights = normalized(chosen(softmax(t.linear("gate", x, E))))
    gate, up = np.split(x @ t("experts.gate_up_proj", E, H, 2 * width), 2, -1)
    return summed(weights, swiglu(gate, up) @ t("experts.down_proj", E, width, H))


@case("model.language_model.layers.1/mlp", wrapped("qwen3_vl_moe", USUAL))
def qwen3_vl_with_gate_and_up_square(t, x):
    return qwen3_vl(t, x, H // 2)


@case(
    "model.language_model.layers.1/mlp",
    wrapped("qwen3_vl_moe", USUAL | {"moe_intermediate_size": H}),
)
def qwen3_vl_with_down_square(t, x):
    return qwen3_vl(t, x, H)


@case("model.llm.layers.1/mlp", wrapped("inkling_mm_model", USUAL))
def inkling(t, x):
    def outputs(stem, count):
        both = x @ t(f"{stem}w13_weight", count, 2 * WIDTH, H).mT
        return swiglu(both[..., 0::2], both[..., 1::2]) @ t(f"{stem}w2_weight", count, H, WIDTH).mT

    routed, shared = np.split(sigmoid(t.linear("gate", x, E + 2)), [E], -1)
    weights = normalized(np.hstack([chosen(routed, routed + t("gate.bias", E)), shared]))
    every = np.concatenate([outputs("experts.", E), outputs("shared_experts.shared_", 2)])
    return summed(8 * t("gate.global_scale", 1) * weights, every)


ERGO = USUAL | {"model_type": "ergo", "shared_intermediate_size": 192, "rms_norm_eps": 0.1}


@case("layers.1/feed_forward", ERGO)
def ergo(t, x):
    def outputs(stem, width, *count):
        hidden = np.maximum(x @ t(f"{stem}up_proj", *count, H, width), 0) ** 2
        scale = t(f"{stem}expert_output_norm.scale", *count, H, std=1)[..., None, :]
        return rms(hidden @ t(f"{stem}down_proj", *count, width, H), 0.1) * scale

    p = sigmoid(x @ t("gate_kernel", H, E, std=0.1))
    weights = 8**0.5 * normalized(chosen(p, p + t("router_bias", E)))
    return summed(weights, outputs("", WIDTH, E)) + outputs("shared_", 192)


COHERE = USUAL | {"model_type": "cohere2_moe", "intermediate_size": WIDTH, "num_shared_experts": 2}


@case("model.layers.1/mlp", COHERE)
def cohere_averaged(t, x):
    y = t.experts(normalized(chosen(softmax(t.linear("gate", x, E)))), x)
    return (y + t.mlp("shared_experts", x, 2 * WIDTH)) / 2


LONGCAT = {"model_type": "longcat_flash", "num_layers": 2, "num_hidden_layers": 4}


@case("model.layers.1/mlp", USUAL | LONGCAT | {"zero_expert_num": 4})
def longcat(t, x):
    p = softmax(t.linear("router.classifier", x, E + 4))
    weights = 6 * chosen(p, p + t("router.e_score_correction_bias", E + 4, std=0.05))
    return t.experts(weights[:, :E], x) + weights[:, E:].sum(-1, keepdims=True) * x


NEMOTRON = USUAL | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME"}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 128}


@case("language_model.backbone.layers.1/mixer", wrapped("Nano_Omni", NEMOTRON, "llm_config"))
def nemotron_in_an_unknown_wrapper(t, x):
    def mlp(module, width):
        hidden = np.maximum(t.linear(f"{module}.up_proj", x, width), 0) ** 2
        return t.linear(f"{module}.down_proj", hidden, H)

    p = sigmoid(t.linear("gate", x, E))
    weights = normalized(chosen(p, p + t("gate.e_score_correction_bias", E)))
    return summed(weights, [mlp(f"experts.{e}", WIDTH) for e in range(E)]) + mlp(
        "shared_experts", 128
    )


ERNIE = {"num_hidden_layers": 3, "moe_num_experts": [E, E], "moe_intermediate_size": [WIDTH, 32]}
ERNIE |= {"model_type": "ernie4_5_vl_moe", "hidden_size": H, "moe_k": K}


@case("model.layers.2/mlp", ERNIE, layer=2)
def ernie_vl_with_lists_for_text_and_images(t, x):
    t("gate.weight_1", H, E), t.mlp(f"experts.{E}", x, 32)
    p = softmax(x @ t("gate.weight", H, E, std=0.1))
    bias = t("moe_statics.e_score_correction_bias", 2, E, std=0.05)[0]
    return t.experts(normalized(chosen(p, p + bias)), x) + t.mlp("shared_experts", x, 2 * WIDTH)


def write(name, folder):
    """Saves a case, and gives its layer, tokens and output."""
    formula, path, config, others = CASES[name]
    block, x = Block(path), np.random.default_rng(1).normal(size=(len(TOKEN_IDS), H)).astype(BF16)
    y = formula(block, x.astype(np.float64))
    config_file, stem = others.get("files", ("config.json", "model"))
    folder.mkdir(exist_ok=True)
    (folder / config_file).write_text(json.dumps(config))
    save_file(block.tensors, folder / f"{stem}.safetensors")
    return others.get("layer", 1), x, y


@pytest.mark.parametrize("name", CASES)
def test_formula(name, device, tmp_path):
    layer, x, y = write(name, tmp_path)
    x, limit = (x.astype(np.float32), 1e-5) if device == "cpu" else (put(x, device), 0.02)
    got = cumoe.load(tmp_path, layer, device=device)(x, token_ids=put(TOKEN_IDS, device))
    assert relative_error(get(got), y) < limit


@pytest.mark.parametrize("name", ["kimi_k3", "step5", "inkling", "ergo", "cohere_averaged"])
def test_format_quantizes_the_experts_and_nothing_else(name, tmp_path):
    layer, x, y = write(name, tmp_path)
    moe = cumoe.load(tmp_path, layer, format=cumoe.INT8_ROW)
    assert moe.experts.up.format == moe.shared.down.format == cumoe.INT8_ROW
    assert moe.input_proj is None or moe.input_proj.weight.dtype == BF16
    assert 1e-4 < relative_error(moe(x.astype(np.float32)), y) < 0.03


@pytest.mark.parametrize("name", [name for name in CASES if "layer" not in CASES[name][-1]])
def test_the_config_alone_gives_the_memory(name, tmp_path):
    layer, *_ = write(name, tmp_path)
    checkpoint = cumoe.Checkpoint(tmp_path)
    tensors = map(checkpoint.read, checkpoint.layer_names(layer))
    stored = sum(tensor.nbytes for tensor in tensors)
    assert checkpoint.survey()[layer].nbytes == pytest.approx(stored, rel=0.01)


def test_a_token_id_of_no_expert_is_refused(tmp_path):
    write("deepseek_v4_by_token_id", tmp_path)
    checkpoint = cumoe.Checkpoint(tmp_path)
    tensors = {name: checkpoint.read(name) for name in checkpoint.names}
    tensors["layers.1.ffn.gate.tid2eid"][-1, -1] = E
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="tid2eid holds an id of no expert"):
        cumoe.load(tmp_path, 1)


def test_mistrals_own_weights_beside_a_config_for_transformers(tmp_path):
    layer, x, y = write("mistral", tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(CASES["a_known_model_in_an_unknown_wrapper"][2])
    )
    assert relative_error(cumoe.load(tmp_path, layer)(x.astype(np.float32)), y) < 1e-5
    layer, x, y = write("a_known_model_in_an_unknown_wrapper", tmp_path)
    assert relative_error(cumoe.load(tmp_path, layer)(x.astype(np.float32)), y) < 1e-5
