"""Four layers of Qwen3-30B-A3B's shape, with random weights, on each of transformers' backends.

    python -m benchmarks.frameworks.qwen

The exit status is 1 if cumoe fails, or its logits are further from float32's than transformers' own
are. A backend that fails leaves its error on stderr, and the others go on.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    DynamicCache,
    PreTrainedModel,
    Qwen3MoeConfig,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import cumoe.interop.transformers  # noqa: F401
from benchmarks.frameworks.attempts import attempt, cell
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
T = TypeVar("T")


def build(device: str) -> PreTrainedModel:
    """The model, on SDPA under a name for which transformers makes no mask.

    Nothing is padded, so none is needed. Under "sdpa" a graph's capture would get one all the same,
    and with it a copy of the cache for each query head.
    """
    AttentionInterface.register("unmasked", sdpa_attention_forward)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            Qwen3MoeConfig(**SHAPE), dtype=torch.bfloat16, attn_implementation="unmasked"
        ).eval()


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


def on_backend(model: PreTrainedModel, backend: str, run: Callable[[], T]) -> T | None:
    def switched() -> T:
        model.set_experts_implementation(backend)
        return run()

    return attempt(switched)


def check_logits(model: PreTrainedModel, tokens: Tensor) -> bool:
    """Rounding changes some tokens' experts on any backend, so the median token is compared."""
    model.set_experts_implementation("eager")
    exact, medians = prefill(copy.deepcopy(model).float(), tokens), {}

    def errors() -> tuple[float, float]:
        difference = prefill(model, tokens) - exact
        median = (difference.norm(dim=-1) / exact.norm(dim=-1)).median()
        return median.item(), (difference.norm() / exact.norm()).item()

    print("| Backend | Error of the logits against float32: median token | All tokens |")
    print("|---|--:|--:|")
    for backend in ("cumoe", "grouped_mm", "eager"):
        medians[backend], whole = on_backend(model, backend, errors) or (None, None)
        print(f"| {backend} | {cell(medians[backend], '.4f')} | {cell(whole, '.4f')} |", flush=True)
    ours = medians.pop("cumoe")
    others = [error for error in medians.values() if error is not None]
    return ours is not None and ours <= MARGIN * min(others, default=0)


def called(step: Step) -> float:
    return microseconds(lambda: (step(), torch.cuda.synchronize()))


def replayed(step: Step) -> float:
    step()
    # The outer block puts the stream back, which `torch.cuda.graph` does not if its capture fails.
    with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    return called(graph.replay)


def print_rows(
    model: PreTrainedModel, rows: dict[str, Callable[[], float]], omit: str = ""
) -> bool:
    """Returns whether cumoe ran. It goes first, since a failed capture can spoil later ones."""
    backends = [backend for backend in BACKENDS if backend != omit]
    times = {(b, name): on_backend(model, b, time) for b in backends for name, time in rows.items()}
    for name in rows:
        cells = (cell(times[b, name], ",.0f") if b in backends else "" for b in BACKENDS)
        ours, *others = (times[backend, name] for backend in backends)
        fastest = min(filter(None, others), default=None)
        ratio = f"{fastest / ours:.2f}" if fastest and ours else ""
        print(f"| {name} | {' | '.join(cells)} | {ratio} |", flush=True)
    return all(times["cumoe", name] for name in rows)


@torch.no_grad()
def compare(model: PreTrainedModel) -> bool:
    """Print both tables. Returns whether cumoe ran throughout, and matched."""
    tokens = random_tokens(model, *PREFILL)
    passed = [attempt(partial(check_logits, model, tokens))]

    print(f"\n| Microseconds | {' | '.join(BACKENDS)} | Fastest other / cumoe |")
    print(f"|---|{'--:|' * (len(BACKENDS) + 1)}")
    # batched_mm copies an expert for each slot, which no GPU could hold for a prefill.
    time = partial(called, partial(prefill, model, tokens))
    passed.append(print_rows(model, {f"Prefill, {PREFILL[0]} x {PREFILL[1]}": time}, "batched_mm"))
    steps = {f"Decode, batch {batch}": decoder(model, batch) for batch in DECODE_BATCHES}
    passed.append(print_rows(model, {name: partial(called, step) for name, step in steps.items()}))
    graphs = {f"{name}, in a CUDA graph": partial(replayed, step) for name, step in steps.items()}
    passed.append(print_rows(model, graphs, "eager"))  # which waits for the host
    return all(passed)


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch built for CUDA")
    torch.backends.cuda.enable_cudnn_sdp(False)  # which would compile a kernel for each shape
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
    return int(not compare(build("cuda")))


if __name__ == "__main__":
    sys.exit(main())
