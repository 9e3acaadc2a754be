"""Shares of a layer, loaded or cut. Added up, they are the layer."""

import re
from dataclasses import replace

import layers
import numpy as np
import pytest
from safetensors import deserialize
from support import VECTORS, assert_rows_close, assert_same_bits

import cumoe
from cumoe.base.dtypes import FP32
from cumoe.base.values import arrays
from cumoe.checkpoints.storage.folder import Folder
from cumoe.parallel import Share, cut
from cumoe.qarray import sorted_by_group
from cumoe.shares import columns_of, ids_of

FOLDERS = sorted((VECTORS / "checkpoints").iterdir())
every_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def assert_same_layer(got, want):
    for own, other in zip(arrays(got), arrays(want), strict=True):
        assert_same_bits(own, other)
    assert got.expert_offset == want.expert_offset
    for name in ("act_format", "input_scale", "hidden_scale"):
        assert getattr(got.experts, name) == getattr(want.experts, name)


def assert_add_up(parts, whole):
    x = np.random.default_rng(0).standard_normal((16, whole.router.weight.shape[1]), FP32)
    routed = [replace(layer, shared=None, shared_gate=None)(x) for layer in (whole, *parts)]
    assert_rows_close(sum(routed[1:]), routed[0], 1e-5)


@every_folder
def test_loaded_shares_add_up_to_the_layer(folder):
    shares = [Share(rank, 6, tensor_parallel=3) for rank in range(6)]
    parts = [cumoe.load(folder, 1, act_format=None, share=share) for share in shares]
    assert_add_up(parts, cumoe.load(folder, 1, act_format=None))


@every_folder
@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_load_gives_what_cut_gives(folder, tensor_parallel):
    """The activations' format too, which depends on the static scales of all experts."""
    whole = cumoe.load(folder, 1)
    places = np.full(len(whole.experts), -1)
    places[[3, 0]] = 0, 1
    for expert_map in (None, places):
        share = Share(3, 4, tensor_parallel=tensor_parallel, expert_map=expert_map)
        assert_same_layer(cumoe.load(folder, 1, share=share), cut(whole, share))


@pytest.mark.parametrize("format", [cumoe.FP8_BLOCK, cumoe.INT8_ROW, cumoe.NVFP4], ids=str)
def test_slices_are_quantized_with_the_scales_of_whole_experts(format):
    folder = VECTORS / "checkpoints/granite_moe_bf16"
    shares = [Share(rank, 3, tensor_parallel=3) for rank in range(3)]
    parts = [cumoe.load(folder, 1, format=format, share=share) for share in shares]
    assert_add_up(parts, cumoe.load(folder, 1, format=format))


@every_folder
def test_load_fetches_and_reads_only_the_share(folder, monkeypatch):
    announced, read, read_into = [], [], Folder.read_into

    def prefetch(self, spans):
        announced[:], read[:] = spans, []  # The headers come before this.

    def spy(self, span, *arguments):
        read.append(span)
        read_into(self, span, *arguments)

    def bytes_of(share):
        cumoe.load(folder, 1, share=share)
        for file, start, stop in read:
            assert any(a.file == file and a.start <= start and stop <= a.stop for a in announced)
        return sum(span.size for span in announced)

    monkeypatch.setattr(Folder, "prefetch", prefetch)
    monkeypatch.setattr(Folder, "read_into", spy)
    count = len(cumoe.load(folder, 1).experts)
    experts = sum(
        len(tensor["data"])
        for file in folder.glob("model*.safetensors")
        for name, tensor in deserialize(file.read_bytes())
        if re.search(r"\.(experts|input_linear|output_linear)\.(?!.*input_\w*scale)", name)
    )
    assert bytes_of(None) - bytes_of(Share(1, count)) == experts // count * (count - 1) > 0


@pytest.mark.parametrize("name", ["fp8 weights", "int4", "mxfp4", "act-order"])
def test_a_gpu_can_multiply_slices_that_cut_blocks(name):
    for rank in range(4):
        down = cut(layers.whole(name), Share(rank, 4, tensor_parallel=4)).experts.down
        assert down.format.block[1] % 16 == 0
        assert down.group_index is down.order is None


def test_act_order_that_is_sorted_already():
    whole = layers.whole("act-order")
    names = "gate", "up", "down"
    stacks = {name: sorted_by_group(getattr(whole.experts, name)) for name in names}
    packed = replace(whole, experts=replace(whole.experts, **stacks))
    assert_add_up([cut(packed, Share(rank, 4, tensor_parallel=2)) for rank in range(4)], whole)


def test_act_order_in_down_alone_reorders_blocks_of_rows():
    whole = layers.whole("fp8 weights")
    down = layers.whole("act-order").experts.down
    mixed = replace(whole, experts=replace(whole.experts, down=down))
    assert_add_up([cut(mixed, Share(rank, 3, tensor_parallel=3)) for rank in range(3)], mixed)


def test_a_cut_lets_the_whole_be_freed():
    whole = layers.whole("int4")
    own = cut(whole, Share(0, 2)).experts
    assert not any(np.shares_memory(a, b) for a in arrays(own) for b in arrays(whole.experts))


@pytest.mark.parametrize(
    ("width", "widths"),
    [
        (2048, [256] * 8),
        (2880, [768, 768, 768, 576]),
        (192, [64, 64, 64]),
        (96, [32, 32, 16, 16]),
        (5, [2, 2, 1]),
    ],
)
def test_slices_cut_as_few_blocks_as_they_can(width, widths):
    size = len(widths)
    slices = [columns_of(Share(rank, size, tensor_parallel=size), width) for rank in range(size)]
    assert [own.stop - own.start for own in slices] == widths
    assert [column for own in slices for column in range(width)[own]] == list(range(width))


def test_groups_of_ranks_take_runs_of_experts():
    ids = [ids_of(Share(rank, 4, tensor_parallel=2), 5) for rank in range(4)]
    assert ids == [[0, 1, 2], [0, 1, 2], [3, 4], [3, 4]]


def cut_mxfp4(*shares):
    layer = layers.whole("mxfp4")
    for share in shares:
        layer = cut(layer, share)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Share(2, 2), "rank is 2, but must be from 0 to 1"),
        (lambda: Share(0, 4, tensor_parallel=3), "must divide the 4 ranks"),
        (lambda: Share(0, 2, expert_map=[0, -1]), "expert_map is a list"),
        (lambda: Share(0, 2, expert_map=np.array([0, 0, -1])), "once each"),
        (lambda: Share(0, 2, expert_map=np.array([-1, -1])), "once each"),
        (lambda: cut_mxfp4(Share(0, 2, expert_map=np.array([0, -1]))), r"must be \[ids=7\]"),
        (lambda: cut_mxfp4(Share(0, 8)), "7 experts are too few for 8 groups"),
        (lambda: cut_mxfp4(Share(0, 64, tensor_parallel=64)), "I is 96, too narrow"),
        (lambda: cut_mxfp4(Share(0, 2), Share(0, 2)), "layer is a share already"),
        (lambda: cut_mxfp4((0, 2)), "share is a tuple"),
        (lambda: cumoe.load(FOLDERS[0], 1, share=(0, 2)), "must be a cumoe.parallel.Share"),
    ],
)
def test_bad_shares(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
