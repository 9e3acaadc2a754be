"""cumoe's `ragged_dot` beside JAX's, on a quarter of Qwen3-30B-A3B's gate and up weights.

    python -m benchmarks.frameworks.ragged_dot

The exit status is 1 if one of cumoe's results is further from JAX's than its format allows.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cumoe
from benchmarks.frameworks.clock import microseconds
from cumoe.interop.jax import packed, quantize, ragged_dot

GROUPS, K, N = 32, 2048, 1536
ROWS = (256, 8192)
LAYERS = 6
"""The products in one program. Each has weights of its own, so none are in the L2 cache."""

PALLAS = "jax_ragged_dot_use_gpu_pallas_triton_lowering"

Dot = Callable[[jax.Array, Any, jax.Array], jax.Array]


def program(dot: Dot) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda lhs, layers, sizes: [dot(lhs, rhs, sizes) for rhs in layers])


def transposing(lhs: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    return ragged_dot(lhs, w.mT, sizes)


def measure(dot: Dot, *operands: Any) -> tuple[float, np.ndarray]:
    """The microseconds of one product, and the first one's result."""
    run = partial(program(dot), *operands)
    time = microseconds(lambda: jax.block_until_ready(run())) / LAYERS
    return time, np.asarray(run()[0]).astype(np.float32)


def print_row(
    name: str, dot: Dot, layers: list[Any], problems: list[Any], wanted: list[Any]
) -> float:
    """Returns the largest relative error. The first row fills `wanted`."""
    times, results = zip(*(measure(dot, lhs, layers, n) for lhs, n in problems), strict=True)
    wanted[:] = wanted or results
    errors = (
        np.linalg.norm(y - x) / np.linalg.norm(x) for y, x in zip(results, wanted, strict=True)
    )
    error = float(np.max(list(errors)))
    print(f"| {name} | {' | '.join(f'{t:,.0f}' for t in times)} | {error:.4f} |", flush=True)
    return error


def main() -> int:
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs a GPU, and JAX built for CUDA")
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32).astype(jnp.bfloat16))

    problems = [
        (normal(m, K), jnp.asarray(rng.multinomial(m, [1 / GROUPS] * GROUPS))) for m in ROWS
    ]
    first = normal(GROUPS, K, N)
    as_lax = [first * (1 + layer) for layer in range(LAYERS)]
    turned = [rhs.mT for rhs in as_lax]
    fp8, mxfp4 = ([packed(quantize(w, f)) for w in turned] for f in (cumoe.FP8_BLOCK, cumoe.MXFP4))

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print(f"| Microseconds | {' | '.join(f'{m:,} rows' for m in ROWS)} | Difference |")
    print(f"|---|{'--:|' * (len(ROWS) + 1)}")
    row = partial(print_row, problems=problems, wanted=[])
    row("`jax.lax.ragged_dot`", jax.lax.ragged_dot, as_lax)
    close = [
        row("cumoe, weights stored `[g, n, k]`", transposing, turned) < 0.005,
        row("cumoe, weights stored `[g, k, n]`", ragged_dot, as_lax) < 0.005,
        row("cumoe, `FP8_BLOCK` weights", ragged_dot, fp8) < 0.03,
        row("cumoe, `MXFP4` weights", ragged_dot, mxfp4) < 0.13,
    ]
    if hasattr(jax.config, PALLAS):
        jax.config.update(PALLAS, True)
        row("`jax.lax.ragged_dot`, lowered to Pallas", jax.lax.ragged_dot, as_lax)
    return int(not all(close))


if __name__ == "__main__":
    sys.exit(main())
