"""`run` on FlashInfer-Bench's 19 workloads, at their full size, with seeded random logits."""

from itertools import count

import formulas
import numpy as np
import pytest

from cumoe.base.dtypes import BF16, E4M3, FP32, UINT8
from cumoe.interop import flashinfer

pytestmark = pytest.mark.exhaustive

EXPERTS, H, INNER, FACTOR = 32, 7168, 2048, 2.5
WORKLOADS = {
    **{1: 32, 7: 192, 14: 0, 15: 32, 16: 224, 32: 32, 52: 160, 53: 32, 54: 128, 55: 128},
    **{56: 64, 57: 96, 58: 64, 59: 160, 62: 96, 80: 96, 901: 96, 11948: 128, 14107: 32},
}
"""Each number of tokens, with the first local expert."""


def codes(rng, shape):
    """E4M3 values of N(0, 1), clipped to 2. Drawing from a table is quicker than drawing each."""
    table = rng.standard_normal(2**16).clip(-2, 2).astype(E4M3)
    return table.view(UINT8)[rng.integers(0, 2**16, shape, np.uint16)].view(E4M3)


def weights():
    """Both GEMMs' codes and scales. Half of the scales are negative."""
    rng, parts = np.random.default_rng(0), []
    for rows, columns in ((2 * INNER, H), (H, INNER)):
        parts.append(np.stack([codes(rng, (rows, columns)) for _ in range(EXPERTS)]))
        parts.append(rng.standard_normal((EXPERTS, rows // 128, columns // 128), FP32))
    return tuple(parts)


@pytest.fixture(scope="module")
def kept():
    """The weights on each device, which would take longer to copy than a workload does to run."""
    return {}


def routing(tokens, offset):
    """Logits and a bias from the first seed that sends a token here, and their local routing."""
    for seed in count():
        rng = np.random.default_rng([tokens, seed])
        logits, bias = (
            rng.standard_normal((tokens, 256), FP32),
            rng.normal(0, 0.01, 256).astype(BF16),
        )
        ids, gains, _ = formulas.route(logits, 8, "sigmoid", bias, 8, 4, scale=FACTOR)
        if ((ids >= offset) & (ids < offset + EXPERTS)).any():
            return logits, bias, ids - offset, gains.astype(FP32)


def reference(torch, x, x_scale, w13, w13_scale, w2, w2_scale, ids, gains):
    """The benchmark's definition: float32 throughout, with the activation left unquantized."""

    def values(w, scale):
        return w.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)

    x = x.float() * x_scale.T.repeat_interleave(128, 1)
    total = torch.zeros_like(x)
    for e in range(EXPERTS):
        token, slot = torch.nonzero(ids == e, as_tuple=True)
        if len(token):
            up, gate = (x[token] @ values(w13[e], w13_scale[e]).T).chunk(2, 1)
            y = (torch.nn.functional.silu(gate) * up) @ values(w2[e], w2_scale[e]).T
            total[token] += gains[token, slot, None] * y
    return total.bfloat16().float()


@pytest.mark.parametrize(("tokens", "offset"), WORKLOADS.items())
def test_a_workload_passes_the_contests_rule(tokens, offset, device, kept, torch, to_torch):
    if device not in kept:
        kept[device] = to_torch(weights())
    rng, (logits, bias, *choice) = np.random.default_rng(tokens), routing(tokens, offset)
    x = codes(rng, (tokens, H)), rng.standard_normal((H // 128, tokens), FP32)
    operands = *to_torch(x), *kept[device]
    got = flashinfer.run(*to_torch((logits, bias)), *operands, offset, FACTOR)
    want = reference(torch, *operands, *to_torch(tuple(choice)))

    assert got.dtype == torch.bfloat16 and got.isfinite().all()
    error = (got.float() - want).abs()
    fails = (error > 1) & (error / (want.abs() + 1e-8) > 0.3)
    share, l2 = 1 - fails.float().mean().item(), (error.norm() / want.norm()).item()
    print(f"{tokens} tokens: {share:.3f} of the elements match; relative L2 error {l2:.4f}")
    assert share >= 0.9 and l2 < 0.03
