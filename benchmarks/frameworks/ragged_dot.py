"""cumoe's `ragged_dot` beside JAX's, on a quarter of Qwen3-30B-A3B's gate and up weights.

    python -m benchmarks.frameworks.ragged_dot

The exit status is 1 if one of cumoe's variants fails, or is further from NumPy's float32 product
than its format allows. A variant that fails leaves its error on stderr, and the others go on.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cumoe
from benchmarks.frameworks.attempts import attempt, cell
from benchmarks.frameworks.clock import microseconds
from cumoe.interop.jax import packed, quantize, ragged_dot

GROUPS, K, N = 32, 2048, 1536
ROWS = (256, 8192)
LAYERS = 6
"""The products in one program. Each has weights of its own, so none are in the L2 cache."""

Dot = Callable[[jax.Array, Any, jax.Array], jax.Array]


class Problem(NamedTuple):
    """`exact` is the first layer's product."""

    lhs: jax.Array
    sizes: jax.Array
    exact: np.ndarray


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(jnp.bfloat16)


def problem_of(rng: np.random.Generator, rows: int, rhs: np.ndarray) -> Problem:
    lhs, sizes = normal(rng, rows, K), rng.multinomial(rows, [1 / GROUPS] * GROUPS)
    runs = np.split(lhs.astype(np.float32), sizes.cumsum()[:-1])
    exact = np.concatenate([run @ w.astype(np.float32) for run, w in zip(runs, rhs, strict=True)])
    return Problem(jnp.asarray(lhs), jnp.asarray(sizes.astype(np.int32)), exact)


def program(dot: Dot) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda lhs, layers, sizes: [dot(lhs, rhs, sizes) for rhs in layers])


def transposing(lhs: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    return ragged_dot(lhs, w.mT, sizes)


def measure(dot: Dot, layers: Callable[[], list[Any]], problem: Problem) -> tuple[float, float]:
    """The microseconds of one product, and the first one's relative error."""
    run = partial(program(dot), problem.lhs, layers(), problem.sizes)
    time = microseconds(lambda: jax.block_until_ready(run())) / LAYERS
    difference = np.asarray(run()[0]).astype(np.float32) - problem.exact
    return time, float(np.linalg.norm(difference) / np.linalg.norm(problem.exact))


def print_row(
    name: str, dot: Dot, layers: Callable[[], list[Any]], problems: list[Problem]
) -> float:
    """Returns the largest relative error, which is NaN if any size failed."""
    layers = cache(layers)
    found = [attempt(partial(measure, dot, layers, problem)) for problem in problems]
    times = (cell(result and result[0], ",.0f") for result in found)
    error = float(np.max([result[1] if result else np.nan for result in found]))
    print(f"| {name} | {' | '.join(times)} | {error:.4f} |", flush=True)
    return error


def main() -> int:
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs a GPU, and JAX built for CUDA")
    rng = np.random.default_rng(0)
    first = normal(rng, GROUPS, K, N)
    row = partial(print_row, problems=[problem_of(rng, rows, first) for rows in ROWS])
    as_lax = [jnp.array(first) for _ in range(LAYERS)]
    turned = [rhs.mT for rhs in as_lax]

    def quantized(format: cumoe.Format) -> list[cumoe.QArray]:
        return [packed(quantize(w, format)) for w in turned]

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print(f"| Microseconds | {' | '.join(f'{m:,} rows' for m in ROWS)} | Error |")
    print(f"|---|{'--:|' * (len(ROWS) + 1)}")
    close = [
        row("cumoe, weights stored `[g, n, k]`", transposing, lambda: turned) < 0.005,
        row("cumoe, weights stored `[g, k, n]`", ragged_dot, lambda: as_lax) < 0.005,
        row("cumoe, `FP8_BLOCK` weights", ragged_dot, lambda: quantized(cumoe.FP8_BLOCK)) < 0.03,
        row("cumoe, `MXFP4` weights", ragged_dot, lambda: quantized(cumoe.MXFP4)) < 0.13,
    ]
    # JAX's own comes last, because XLA may take long to tune it.
    row("`jax.lax.ragged_dot`", jax.lax.ragged_dot, lambda: as_lax)
    return int(not all(close))


if __name__ == "__main__":
    sys.exit(main())
