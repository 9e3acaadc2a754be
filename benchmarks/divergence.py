"""What each way of choosing scales costs a whole model: `python -m benchmarks.divergence`.

Granite runs in float32 on transformers' own experts, whose weights are replaced by the values that
cumoe quantizes them to. So the figures are those of the scales alone, on a CPU or a GPU.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import cumoe
from cumoe.calibration import Importance, quantize_experts
from cumoe.interop.transformers import importances

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CALIBRATION_TOKENS, CONTEXT = 4096, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

ROWS = {
    cumoe.INT4: ("default", "search", "importance", "search, zero points"),
    cumoe.NVFP4: ("default", "search", "importance"),
}


def weights(
    experts: cumoe.Experts, format: cumoe.Format, method: str, importance: Importance
) -> list[Tensor]:
    """Gate, up and down, after a round trip through `format`."""
    parts: list[Any] = [experts.gate, experts.up, experts.down]
    if method == "default":
        parts = [cumoe.quantize(w, format) for w in parts]
    else:
        experts = quantize_experts(
            experts,
            format,
            importance=importance if "importance" in method else None,
            zero_points="zero points" in method,
        )
        parts = [experts.gate, experts.up, experts.down]
    return [torch.from_dlpack(cumoe.dequantize(q)) for q in parts]


def predictions(model: PreTrainedModel, states: Tensor) -> Iterator[Tensor]:
    """Log-probabilities, a sequence at a time, since they are 50 times as large as the states."""
    for sequence in states:
        yield (model.lm_head(sequence) / model.config.logits_scaling).log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's `help('TYPES')`")
    parser.add_argument("--calibrate", type=Path, help="by default, its `help('COMPOUND')`")
    parser.add_argument("--sequences", type=int, default=8, help=f"of {CONTEXT} tokens of --text")
    options = parser.parse_args()
    tokens = options.sequences * CONTEXT
    text, seen = (
        path.read_text("utf-8") if path else topics[name]
        for path, name in ((options.text, "types"), (options.calibrate, "compound"))
    )
    ids = AutoTokenizer.from_pretrained(MODEL).encode(text)
    if not 0 < tokens <= len(ids):
        parser.error(f"--text has {len(ids)} tokens, but needs {tokens}")
    batch = torch.tensor(ids[:tokens], device=DEVICE).view(-1, CONTEXT)

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    found = importances(model, seen, tokens=CALIBRATION_TOKENS, context=CONTEXT)
    exact = model.model(batch, use_cache=False).last_hidden_state

    print("| Format | Scales | KL divergence | Of the default's | Same top token |")
    print("|---|---|--:|--:|--:|")
    for format, methods in ROWS.items():
        divergences = []
        for method in methods:
            for n, layer in enumerate(model.model.layers):
                stored = cumoe.load(MODEL, n, device=DEVICE).experts
                gate, up, down = weights(stored, format, method, found[n])
                layer.block_sparse_moe.experts.gate_up_proj.copy_(torch.cat([gate, up], 1))
                layer.block_sparse_moe.experts.down_proj.copy_(down)
            states, divergence, same = model.model(batch, use_cache=False).last_hidden_state, 0, 0
            for want, got in zip(
                predictions(model, exact), predictions(model, states), strict=True
            ):
                divergence += float((want.exp() * (want - got)).sum()) / tokens
                same += int((want.argmax(-1) == got.argmax(-1)).sum()) / tokens
            divergences.append(divergence)
            cells = f"{divergence:.4f} | {divergence / divergences[0]:.2f} | {same:.1%}"
            print(f"| `{format}` | {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
