"""Layers with the optional parts, arranged as published models have them."""

from dataclasses import replace

import cases
import numpy as np

import cumoe
from cumoe.base.dtypes import BF16, FP32, INT32

HIDDEN, LATENT, EXPERTS, K, VOCABULARY = 256, 128, 7, 3, 50


def norm(rng, *shape, dtype=BF16, **options):
    """Its weights are far from each other, so that taking a wrong one shows."""
    weight = rng.uniform(0.5, 1.5, shape) - options.get("offset", 0)
    return cumoe.RMSNorm(weight.astype(dtype), **options)


def projection(rng, features, columns, storage=BF16, **options):
    weight = cases.matrix(rng, (features, columns), storage, columns**-0.5)
    return cumoe.Projection(weight, **options)


def _router(rng, outputs=EXPERTS, k=K, **options):
    return cumoe.Router(cases.matrix(rng, (outputs, HIDDEN), BF16, HIDDEN**-0.5), k, **options)


def _experts(rng, count=EXPERTS, **options):
    return cases.experts(rng, count=count, **options)


def _latent(rng, identities=0):
    """Nemotron."""
    return cumoe.MoE(
        _router(rng, EXPERTS + identities, score="sigmoid"),
        _experts(rng, hidden=LATENT),
        shared=_experts(rng, 1),
        identity_experts=identities,
        input_proj=projection(rng, LATENT, HIDDEN, bias=cases.matrix(rng, (LATENT,), BF16, 0.5)),
        output_proj=projection(rng, HIDDEN, LATENT, bias=cases.matrix(rng, (HIDDEN,), FP32, 0.5)),
    )


def _quantized_projections(rng):
    first, second = (
        projection(rng, LATENT, HIDDEN, cumoe.INT4),
        projection(rng, HIDDEN, LATENT, cumoe.MXFP4),
    )
    return replace(_latent(rng), input_proj=first, output_proj=second)


def _normed_outputs(rng):
    """Muse Spark."""
    output_norm = norm(rng, LATENT, offset=1, weight_first=True)
    return cumoe.MoE(
        _router(rng, score="sigmoid", logit_scale=0.5),
        _experts(rng, hidden=LATENT, output_norm=output_norm),
        input_proj=projection(rng, LATENT, HIDDEN),
        input_norm=norm(rng, LATENT, offset=1),
        output_proj=projection(rng, HIDDEN, LATENT),
    )


def _a_norm_for_each_expert(rng):
    """Ergo."""
    experts = _experts(rng, output_norm=norm(rng, EXPERTS, HIDDEN, dtype=FP32, eps=0.1))
    shared = _experts(rng, 1, output_norm=norm(rng, HIDDEN, dtype=FP32))
    return cumoe.MoE(_router(rng), experts, shared=shared)


def _normed_inputs(rng):
    """Gemma 4."""
    by_expert = rng.uniform(0.5, 2, EXPERTS).astype(BF16)
    router = _router(rng, norm=norm(rng, HIDDEN), logit_scale=0.5, expert_scale=by_expert)
    experts = _experts(rng, activation=cumoe.GEGLU_TANH)
    return cumoe.MoE(router, experts, input_norm=norm(rng, HIDDEN))


def _by_token_id(rng):
    """DeepSeek-V4's first layers."""
    table = cases.routing(rng, VOCABULARY, EXPERTS, K)[0]
    router = _router(rng, score="sqrtsoftplus", table=table)
    return cumoe.MoE(router, _experts(rng), shared=_experts(rng, 1))


def _routed_shared(rng):
    """Inkling."""
    bias = np.append(rng.normal(0, 0.1, EXPERTS), [np.inf] * 2).astype(FP32)
    router = _router(rng, EXPERTS + 2, K + 2, score="sigmoid", bias=bias)
    return cumoe.MoE(router, _experts(rng), shared=_experts(rng, 2, inner=64), routed_shared=True)


_BUILDERS = {
    "latent": _latent,
    "latent, identities": lambda rng: _latent(rng, identities=2),
    "latent, quantized": _quantized_projections,
    "latent, normed sum": lambda rng: replace(_latent(rng), sum_norm=norm(rng, LATENT)),  # Kimi-K3
    "latent, normed total": lambda rng: replace(_latent(rng), output_norm=norm(rng, HIDDEN)),
    "norms with no weights": lambda rng: cumoe.MoE(
        _router(rng), _experts(rng), sum_norm=cumoe.RMSNorm(), output_norm=cumoe.RMSNorm(eps=1)
    ),
    "normed outputs": _normed_outputs,
    "a norm for each expert": _a_norm_for_each_expert,
    "normed inputs": _normed_inputs,
    "by token id": _by_token_id,
    "routed shared": _routed_shared,
}
NAMES = list(_BUILDERS)


def layer(name, seed=0):
    return _BUILDERS[name](np.random.default_rng(seed))


def inputs(count, dtype=BF16, seed=1):
    """Tokens and their ids."""
    rng = np.random.default_rng(seed)
    return cases.tokens(rng, count, HIDDEN, dtype), rng.integers(0, VOCABULARY, count, INT32)
