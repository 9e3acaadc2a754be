"""A tensor-parallel rank keeps only its slice of the weights, and gets what `cut` would give."""

import tracemalloc

import numpy as np
import pytest
import writers as w
from refusals import assert_refused
from support import assert_same_bits
from synthetic import LAYER, Model
from test_load_schemes import SCHEMES, UP

import cumoe
from cumoe.base.values import arrays
from cumoe.formats import PRESETS
from cumoe.parallel import Share, cut

WRITERS = {"bf16": None, "fp8 block": w.FP8, "mxfp4": w.MXFP4}
WRITERS |= {name: writer for name, (writer, _) in SCHEMES.items()}
# These lay their weights out as another one does.
ALIKE = ["fp8 block ue8m0", "fp8 tensor dynamic", "awq old keys", "modelopt fp8", "mixed precision"]
ALIKE += ["ct fp8 weights only", "ct int8 asymmetric activations", "ct packed w4a8"]
ALIKE += [f"gptq v2 {bits} bits" for bits in (2, 3, 4, 8)]
STACKED = [
    *(
        (model_type, name)
        for model_type in ("gpt_oss", "granitemoe", "llama4_text")
        for name in ("bf16", "modelopt nvfp4", "ct packed 3 bits")
    ),
    ("gpt_oss", "mxfp4"),
    ("granitemoe", "awq"),
    ("granitemoe", "fp8 block"),
    ("granitemoe", "gptq symmetric"),
]


def slices(ranks):
    return [Share(rank, ranks, tensor_parallel=ranks) for rank in range(ranks)]


def assert_loads_what_cut_gives(folder, shares, **keywords):
    whole = cumoe.load(folder, LAYER, **keywords)
    for share in shares:
        got, want = cumoe.load(folder, LAYER, share=share, **keywords), cut(whole, share)
        assert repr(got.experts) == repr(want.experts)
        for own, other in zip(arrays(got), arrays(want), strict=True):
            assert_same_bits(own, other)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [*(("qwen3_moe", name) for name in WRITERS if name not in ALIKE), *STACKED],
)
def test_slices_that_cut_blocks_and_words(model_type, name, monkeypatch, tmp_path):
    """Of 64 columns; of 16 and 32; and of 4 and 8, which start inside a word."""
    monkeypatch.setattr("synthetic.EXPERTS", 2)
    Model(model_type, width=192, quantization=WRITERS[name]).save(tmp_path, shards=2)
    assert_loads_what_cut_gives(tmp_path, [slices(3)[1], *slices(8)[3::4], *slices(30)[17::12]])


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("format", [*PRESETS.values(), cumoe.Format("int8", (48, 48))], ids=str)
def test_slices_are_quantized_as_the_whole_is(model_type, format, monkeypatch, tmp_path):
    monkeypatch.setattr("synthetic.EXPERTS", 2)
    Model(model_type, hidden=64, width=200).save(tmp_path)
    assert_loads_what_cut_gives(tmp_path, slices(4)[1:], format=format)


def test_only_one_expert_has_act_order(tmp_path):
    model = Model("qwen3_moe", width=256, quantization=w.gptq_writer(group=32))
    model.rng.shuffle(model.tensors[model.prefix + "experts.2.down_proj.g_idx"])
    assert_loads_what_cut_gives(model.save(tmp_path), slices(4))


@pytest.mark.parametrize("suffix", ["weight", "weight_scale_inv"])
def test_a_nan_outside_the_slice_is_refused(suffix, tmp_path):
    model = Model("qwen3_moe", width=256, quantization=w.FP8)
    model.tensors[f"{UP}.{suffix}"][-1] = np.nan
    assert_refused(model.save(tmp_path), ValueError, UP, "NaN", share=slices(2)[0])


def test_experts_of_different_types_are_refused(tmp_path):
    model = Model("qwen3_moe")
    model.tensors[f"{UP}.weight"] = model.tensors[f"{UP}.weight"].astype(np.float32)
    assert_refused(model.save(tmp_path), ValueError, UP, "should be BF16", share=slices(2)[0])


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *(("qwen3_moe", name) for name in ("bf16", "fp8 block", "gptq act-order", "awq")),
        ("gpt_oss", "bf16"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_slice_takes_under_twice_its_size(model_type, name, monkeypatch, tmp_path):
    monkeypatch.setattr("synthetic.EXPERTS", 16)
    Model(model_type, hidden=256, width=512, quantization=WRITERS[name]).save(tmp_path)
    cumoe.load(tmp_path, LAYER, share=slices(4)[1])  # Imports are not the layer's.
    tracemalloc.start()
    try:
        layer = cumoe.load(tmp_path, LAYER, share=slices(4)[1])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * sum(x.nbytes for x in arrays(layer))
