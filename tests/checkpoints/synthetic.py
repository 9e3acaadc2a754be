"""Small checkpoints of each family, and their outputs by the models' formulas in float64.

Nothing here comes from cumoe, so that a wrong name or layout there is not repeated here.
"""

import json
import re
from dataclasses import dataclass, field

import numpy as np
from drawing import rounded_normal
from safetensors.numpy import save_file
from writers import BF16, Writer

LAYER, EXPERTS, TOP_K = 1, 8, 2
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

MODEL_TYPES = [
    "deepseek_v3",
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "llama4_text",
    "mixtral",
    "olmoe",
    "qwen2_moe",
    "qwen3_moe",
]


def family_keys(model_type, width):
    local = {"num_local_experts": EXPERTS, "intermediate_size": width}
    qwen = {"num_experts": EXPERTS, "moe_intermediate_size": width, "intermediate_size": 999}
    deepseek = {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": width,
        "intermediate_size": 999,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    return {
        "deepseek_v3": deepseek | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2},
        "glm4_moe": deepseek | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1},
        "gpt_oss": local | {"swiglu_limit": 1.5},
        "granitemoe": local,
        "llama4_text": local | {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2},
        "mixtral": local,
        "olmoe": {"num_experts": EXPERTS, "intermediate_size": width},
        "qwen2_moe": qwen | {"shared_expert_intermediate_size": 3 * width},
        "qwen3_moe": qwen | {"norm_topk_prob": True},
    }[model_type]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swiglu(x, gate, up, down, gate_bias=0, up_bias=0, down_bias=0):
    gate, up = gate @ x + gate_bias, up @ x + up_bias
    return down @ (gate * sigmoid(gate) * up) + down_bias


@dataclass
class Model:
    """Layer 1 of a model. `config` and `tensors` are what `save` writes, and may be edited."""

    model_type: str
    hidden: int = 128
    width: int = 128  # Equal to `hidden`, so that no shape gives a transposition away.
    dtype: type = BF16
    quantization: Writer | None = None
    unquantized: str = "gate$|router"  # The modules that `quantization` leaves alone.
    biases: bool = False  # On experts that each have a module, and on the shared one.
    transformers5: bool = False  # Its in-memory names, with the experts stacked.
    tensors: dict = field(init=False, default_factory=dict)

    def __post_init__(self):
        self.rng = np.random.default_rng(0)
        self.config = {
            "model_type": self.model_type,
            "num_hidden_layers": 4,
            "hidden_size": self.hidden,
            "hidden_act": "silu",
            "num_experts_per_tok": TOP_K,
            **family_keys(self.model_type, self.width),
        }
        if self.quantization:
            self.config["quantization_config"] = self.quantization.config
        block = {
            "granitemoe": "block_sparse_moe",
            "llama4_text": "feed_forward",
            "mixtral": "mlp" if self.transformers5 else "block_sparse_moe",
        }.get(self.model_type, "mlp")
        self.prefix = f"model.layers.{LAYER}.{block}."
        self.x = self.rng.normal(size=(32, self.hidden)).astype(BF16).astype(np.float32)
        self._add_router()
        self._add_experts()
        self._add_shared()

    def save(self, folder, shards=1):
        """Deals the tensors out in turn, which parts weights from their scales."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        if shards == 1:
            save_file(self.tensors, folder / "model.safetensors")
            return folder
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        weight_map = {name: files[i % shards] for i, name in enumerate(self.tensors)}
        for file in files:
            save_file(
                {n: t for n, t in self.tensors.items() if weight_map[n] == file}, folder / file
            )
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return folder

    def output(self):
        rows = []
        for x in self.x.astype(np.float64):
            y = self._shared(x)
            for e, weight in zip(*self._route(x), strict=True):
                on_input = self.model_type == "llama4_text"
                y = y + (self._expert(e, weight * x) if on_input else weight * self._expert(e, x))
            rows.append(y)
        return np.array(rows)

    # The formulas.

    def _route(self, x):
        logits, k = self.router @ x + self.router_bias, self.config["num_experts_per_tok"]
        if "n_group" in self.config:
            choice = (sigmoid(logits) + self.correction).reshape(self.config["n_group"], -1)
            group_scores = np.sort(choice)[:, -2:].sum(axis=1)
            choice[np.argsort(-group_scores)[self.config["topk_group"] :]] = -np.inf
            ids = np.argsort(-choice.ravel())[:k]
            return ids, 2.5 * sigmoid(logits[ids]) / sigmoid(logits[ids]).sum()
        ids = np.argsort(-logits)[:k]
        if self.model_type == "llama4_text":
            return ids, sigmoid(logits[ids])
        among = logits if self.model_type in ("olmoe", "qwen2_moe") else logits[ids]
        return ids, np.exp(logits[ids]) / np.exp(among).sum()

    def _expert(self, e, x):
        if self.model_type != "gpt_oss":
            return swiglu(x, self.gate[e], self.up[e], self.down[e], *self.expert_biases[e])
        gate, up = self.gate[e] @ x, self.up[e] @ x
        gate = np.minimum(gate + self.gate_up_bias[e, 0::2], 1.5)
        up = np.clip(up + self.gate_up_bias[e, 1::2], -1.5, 1.5)
        return self.down[e] @ (gate * sigmoid(1.702 * gate) * (up + 1)) + self.down_bias[e]

    def _shared(self, x):
        if not self.shared:
            return 0
        y = swiglu(x, *self.shared)
        return sigmoid(self.shared_gate @ x) * y if self.model_type == "qwen2_moe" else y

    # The tensors. Each is stored as it is drawn, and returned as the float64 that it stands for.

    def _add_router(self):
        name = {
            "gpt_oss": "router",
            "llama4_text": "router",
            "granitemoe": "router" if self.transformers5 else "router.layer",
        }.get(self.model_type, "gate")
        self.router = self._weight(name, (EXPERTS, self.hidden))
        self.router_bias = 0
        if self.model_type == "gpt_oss":
            self.router_bias = self._plain("router.bias", (EXPERTS,))
        if "n_group" in self.config:
            self.correction = self._plain("gate.e_score_correction_bias", (EXPERTS,), np.float32)

    def _add_experts(self):
        self.expert_biases = [()] * EXPERTS
        if self.model_type in ("gpt_oss", "granitemoe", "llama4_text") or self.transformers5:
            self._add_stacked_experts()
            return
        names = ("w1", "w3", "w2") if self.model_type == "mixtral" else PROJECTIONS
        experts = [self._mlp(f"experts.{e}", self.width, names) for e in range(EXPERTS)]
        self.gate, self.up, self.down, *_ = zip(*experts, strict=True)
        self.expert_biases = [expert[3:] for expert in experts]

    def _add_stacked_experts(self):
        names = "experts.gate_up_proj", "experts.down_proj"
        if self.model_type == "granitemoe" and not self.transformers5:
            names = "input_linear.weight", "output_linear.weight"
        shapes = (2 * self.width, self.hidden), (self.hidden, self.width)
        gate_up, self.down = map(self._stack, names, shapes)
        self.gate, self.up = np.split(gate_up, 2, axis=1)
        if self.model_type == "gpt_oss":
            self.gate, self.up = gate_up[:, 0::2], gate_up[:, 1::2]
            self.gate_up_bias = self._plain("experts.gate_up_proj_bias", gate_up.shape[:2], std=0.3)
            self.down_bias = self._plain("experts.down_proj_bias", self.down.shape[:2], std=0.3)

    def _add_shared(self):
        name, experts_wide = {
            "deepseek_v3": ("shared_experts", 2),
            "glm4_moe": ("shared_experts", 1),
            "llama4_text": ("shared_expert", 1),
            "qwen2_moe": ("shared_expert", 3),
        }.get(self.model_type, (None, 0))
        self.shared = name and self._mlp(name, experts_wide * self.width, PROJECTIONS)
        if self.model_type == "qwen2_moe":
            self.shared_gate = self._weight("shared_expert_gate", (1, self.hidden))

    def _mlp(self, module, width, names):
        """Three weights, then any biases."""
        shapes = (width, self.hidden), (width, self.hidden), (self.hidden, width)
        modules = [f"{module}.{name}" for name in names]
        parts = list(map(self._weight, modules, shapes))
        for module, (rows, _) in zip(modules, shapes, strict=True) if self.biases else ():
            parts.append(self._plain(f"{module}.bias", (rows,), std=0.3))
        return parts

    def _plain(self, name, shape, dtype=None, std=None):
        values = self.rng.normal(size=shape) * (std or shape[-1] ** -0.5)
        # Exact in BF16 whatever the type, so that rounding for a GPU moves no token's routing.
        self.tensors[self.prefix + name] = values.astype(BF16).astype(dtype or self.dtype)
        return self.tensors[self.prefix + name].astype(np.float64)

    def _draw(self, module, shape):
        """One matrix: its tensors by suffix, and its values."""
        if self.quantization and not re.search(self.unquantized, module):
            return self.quantization.draw(self.rng, module, shape)
        values = rounded_normal(self.rng, shape, shape[-1] ** -0.5, BF16).astype(self.dtype)
        return {"weight": values}, values.astype(np.float64)

    def _weight(self, module, shape):
        tensors, values = self._draw(module, shape)
        for suffix, tensor in tensors.items():
            name = re.sub(r"\w+\.\.\./", "", f"{module}.{suffix}")  # "../" leaves the module.
            self.tensors[self.prefix + name] = tensor
        return values

    def _stack(self, name, shape):
        module = name.removesuffix(".weight")
        experts, values = zip(*(self._draw(module, shape) for _ in range(EXPERTS)), strict=True)
        for suffix in experts[0]:
            stack = np.stack([expert[suffix] for expert in experts])
            transposed = self.model_type in ("gpt_oss", "llama4_text")
            if transposed and suffix.startswith("weight") and stack.ndim == 3:
                stack = stack.mT.copy()
            stacked = name + f"_{suffix}".removeprefix("_weight")
            self.tensors[self.prefix + (stacked if module == name else f"{module}.{suffix}")] = (
                stack
            )
        return np.stack(values)
