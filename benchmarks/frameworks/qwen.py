"""Four layers of Qwen3-30B-A3B's shape, with random weights, on each of transformers' backends.

    python -m benchmarks.frameworks.qwen

The exit status is 1 if cumoe's logits are further from float32's than transformers' own are.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel, Qwen3MoeConfig

import cumoe.interop.transformers  # noqa: F401
from benchmarks.frameworks.clock import microseconds

SHAPE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "vocab_size": 1024,  # a full vocabulary would outweigh so few layers
}
PREFILL = (4, 2048)
DECODE_BATCHES = (1, 32)
CONTEXT = 512
BACKENDS = ("cumoe", "grouped_mm", "batched_mm", "eager")
MARGIN = 1.25

Step = Callable[[], Tensor]


def random_tokens(model: PreTrainedModel, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device=model.device)


def prefill(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    return model(tokens).logits


def decoder(model: PreTrainedModel, batch: int) -> Step:
    """One new token for each of `batch` sequences, always after the same random context."""
    config, tokens, cache = model.config, random_tokens(model, batch, 1), DynamicCache()
    shape = batch, config.num_key_value_heads, CONTEXT, config.head_dim
    context = [
        cache.update(*torch.randn(2, *shape, dtype=model.dtype, device=model.device), layer)
        for layer in range(config.num_hidden_layers)
    ]

    def step() -> Tensor:
        for layer, (keys, values) in zip(cache.layers, context, strict=True):
            layer.keys, layer.values = keys, values
        return model(tokens, past_key_values=cache).logits

    return step


def check_logits(model: PreTrainedModel, tokens: Tensor) -> bool:
    """Rounding changes some tokens' experts on any backend, so the median token is compared."""
    model.set_experts_implementation("eager")
    exact, errors = prefill(copy.deepcopy(model).float(), tokens), {}
    print("| Backend | Error of the logits against float32: median token | All tokens |")
    print("|---|--:|--:|")
    for backend in ("cumoe", "grouped_mm", "eager"):
        model.set_experts_implementation(backend)
        difference = prefill(model, tokens) - exact
        errors[backend] = (difference.norm(dim=-1) / exact.norm(dim=-1)).median().item()
        print(f"| {backend} | {errors[backend]:.4f} | {difference.norm() / exact.norm():.4f} |")
    return errors.pop("cumoe") <= MARGIN * min(errors.values())


def called(step: Step) -> float:
    return microseconds(lambda: (step(), torch.cuda.synchronize()))


def replayed(step: Step) -> float:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return called(graph.replay)


def print_row(model: PreTrainedModel, name: str, time: Callable[[], float], omit: str = "") -> None:
    times = {}
    for backend in BACKENDS:
        if backend != omit:
            model.set_experts_implementation(backend)
            times[backend] = time()
    cells = " | ".join(f"{times[b]:,.0f}" if b in times else "" for b in BACKENDS)
    ours = times.pop("cumoe")
    print(f"| {name} | {cells} | {min(times.values()) / ours:.2f} |", flush=True)


@torch.no_grad()
def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch built for CUDA")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SHAPE), dtype=torch.bfloat16)
    model.eval()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    tokens = random_tokens(model, *PREFILL)
    matches = check_logits(model, tokens)

    print(f"\n| Microseconds | {' | '.join(BACKENDS)} | Fastest other / cumoe |")
    print(f"|---|{'--:|' * (len(BACKENDS) + 1)}")
    # batched_mm copies an expert for each slot, which no GPU could hold for a prefill.
    time = partial(called, partial(prefill, model, tokens))
    print_row(model, f"Prefill, {PREFILL[0]} x {PREFILL[1]}", time, omit="batched_mm")
    steps = {f"Decode, batch {batch}": decoder(model, batch) for batch in DECODE_BATCHES}
    for name, step in steps.items():
        print_row(model, name, partial(called, step))
    for name, step in steps.items():  # eager waits for the host, so no graph can capture it
        print_row(model, f"{name}, in a CUDA graph", partial(replayed, step), omit="eager")
    return int(not matches)


if __name__ == "__main__":
    sys.exit(main())
