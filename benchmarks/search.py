"""Times `quantize(search=True)` on a GPU, beside the default rule: `python -m benchmarks.search`.

The weights are the gate of a Qwen3-30B layer in shape, normal and in BF16. A time is the median of
20 graph replays, each from a cold cache. One expert is checked against NumPy's bits.
"""

from functools import partial
from typing import Any

import numpy as np

import cumoe
from cumoe.base.dtypes import BF16, FP32
from cumoe.base.values import arrays, move
from cumoe.cli.machine import choose
from cumoe.cli.report import say, say_table
from cumoe.cli.timing import measure
from cumoe.formats import PRESETS

SHAPE = (128, 768, 2048)


def row(w: Any, format: cumoe.Format, **options: Any) -> dict[str, str]:
    """Billions of weights a second, by default and with the search."""
    search = partial(cumoe.quantize, format=format, search=True, **options)
    default, found = (
        measure(call, w, cold=True) for call in (partial(cumoe.quantize, format=format), search)
    )
    on_host = {name: move(value, "cpu") for name, value in options.items()}
    want = search(move(w[-1], "cpu"), **on_host)
    pairs = zip(arrays(found.output.to("cpu")[-1]), arrays(want), strict=True)
    return {
        "format": str(format),
        "with": ", ".join(options),
        "default, G/s": f"{w.size / default.seconds / 1e9:,.0f}",
        "search, G/s": f"{w.size / found.seconds / 1e9:,.0f}",
        "NumPy's bits": "yes" if all(a.tobytes() == b.tobytes() for a, b in pairs) else "NO",
    }


def main(device: str = "cuda", shape: tuple[int, int, int] = SHAPE) -> None:
    say("Device", *choose(device)[1])
    rng = np.random.default_rng(0)
    w = move(np.resize(rng.normal(0, 0.02, 1_000_003).astype(BF16), shape), device)
    importance = move(rng.random(shape[-1], FP32), device)
    say_table(
        [
            *(row(w, format) for format in PRESETS.values()),
            row(w, cumoe.INT4, importance=importance),
            row(w, cumoe.INT4, importance=importance, zero_points=True),
            row(w, cumoe.NVFP4, importance=importance),
        ]
    )


if __name__ == "__main__":
    main()
