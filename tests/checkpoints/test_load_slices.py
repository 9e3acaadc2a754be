"""A tensor-parallel rank reads only its slice of the weights, and gets what `cut` would give."""

import io
import re
import tracemalloc
from pathlib import Path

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

WEIGHTS = r"\.(experts|input_linear|output_linear)\..*(weight|packed|proj|blocks)$"
WRITERS = {"bf16": None, "fp8 block": w.FP8, "mxfp4": w.MXFP4}
WRITERS |= {name: writer for name, (writer, _) in SCHEMES.items()}
IN_ORDER = [name for name in WRITERS if "act-order" not in name]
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


def layouts(names):
    return pytest.mark.parametrize(
        ("model_type", "name"), [*(("qwen3_moe", name) for name in names), *STACKED]
    )


def slices(ranks):
    return [Share(rank, ranks, tensor_parallel=ranks) for rank in range(ranks)]


@pytest.fixture
def part_read(monkeypatch, tmp_path):
    """Gives the part of the routed weights that a share reads. All else counts as read whole.

    Bytes are counted below any buffer, as the operating system hands them over.
    """
    counts, path_open = [], Path.open

    class Counted(io.FileIO):
        def readinto(self, out):
            counts.append(super().readinto(out))
            return counts[-1]

    def counted_open(path, mode="r", buffering=-1, *others, **keywords):
        if path.suffix != ".safetensors":
            return path_open(path, mode, buffering, *others, **keywords)
        return io.BufferedReader(Counted(path)) if buffering else Counted(path)

    def bytes_read(**keywords):
        counts.clear()
        cumoe.load(tmp_path, LAYER, **keywords)
        return sum(counts)

    def measure(model, share, **keywords):
        model.save(tmp_path)
        weights = sum(x.nbytes for name, x in model.tensors.items() if re.search(WEIGHTS, name))
        return 1 - (bytes_read(**keywords) - bytes_read(share=share, **keywords)) / weights

    monkeypatch.setattr(Path, "open", counted_open)
    return measure


def assert_loads_what_cut_gives(folder, shares, **keywords):
    whole = cumoe.load(folder, LAYER, **keywords)
    for share in shares:
        got, want = cumoe.load(folder, LAYER, share=share, **keywords), cut(whole, share)
        assert repr(got.experts) == repr(want.experts)
        for own, other in zip(arrays(got), arrays(want), strict=True):
            assert_same_bits(own, other)


@layouts(IN_ORDER)
def test_a_rank_reads_only_its_slice(model_type, name, part_read):
    model = Model(model_type, width=256, quantization=WRITERS[name])
    # What is over is down's `g_idx`, which is read twice.
    assert 0.25 <= part_read(model, slices(4)[1]) < 0.3


@layouts(WRITERS)
def test_slices_that_cut_blocks_and_words(model_type, name, tmp_path):
    """Of 64 columns; of 16 and 32; and of 4 and 8, which start inside a word."""
    Model(model_type, width=192, quantization=WRITERS[name]).save(tmp_path, shards=2)
    assert_loads_what_cut_gives(tmp_path, [*slices(3), *slices(8)[3::2], *slices(30)[17::6]])


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "granitemoe"])
@pytest.mark.parametrize("format", [*PRESETS.values(), cumoe.Format("int8", (48, 48))], ids=str)
def test_slices_are_quantized_as_the_whole_is(model_type, format, tmp_path):
    Model(model_type, hidden=64, width=200).save(tmp_path)
    assert_loads_what_cut_gives(tmp_path, slices(4)[1:], format=format)


@pytest.mark.parametrize(
    ("format", "part"),
    [
        (cumoe.MXFP4, 1 / 4),
        (cumoe.FP8_BLOCK, 1 / 2),
        (cumoe.INT8_ROW, (1 / 4 + 1 / 4 + 1) / 3),
        (cumoe.FP8_TENSOR, 1),
        (cumoe.NVFP4, 1),
    ],
    ids=str,
)
def test_quantizing_reads_all_that_shares_a_scale(format, part, part_read):
    read = part_read(Model("mixtral", width=256), slices(4)[1], format=format)
    assert read == pytest.approx(part)


def test_the_index_decides_which_experts_are_read_whole(part_read, tmp_path):
    """Not the config, which here denies the act-order of one expert in eight."""
    model = Model("qwen3_moe", width=256, quantization=w.gptq_writer(group=32))
    model.rng.shuffle(model.tensors[model.prefix + "experts.2.down_proj.g_idx"])
    assert part_read(model, slices(4)[1]) == pytest.approx(1 / 8 + 7 / 8 / 4, abs=0.03)
    assert_loads_what_cut_gives(tmp_path, slices(4))


def test_a_broken_scale_outside_the_slice_is_refused(tmp_path):
    model = Model("qwen3_moe", width=256, quantization=w.FP8)
    model.tensors[f"{UP}.weight_scale_inv"][-1] = np.nan
    assert_refused(model.save(tmp_path), ValueError, UP, "NaN", share=slices(2)[0])


def test_a_nan_weight_is_refused_by_the_rank_that_reads_it(tmp_path):
    model = Model("qwen3_moe", width=256, quantization=w.FP8)
    model.tensors[f"{UP}.weight"][-1, 0] = np.nan
    cumoe.load(model.save(tmp_path), LAYER, share=slices(2)[0])
    assert_refused(tmp_path, ValueError, UP, "a NaN", share=slices(2)[1])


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
