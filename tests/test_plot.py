"""The pictures hold the numbers that they claim to."""

import io
from xml.etree import ElementTree

import formulas
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from support import put

import cumoe
from cumoe import plot
from cumoe.base.dtypes import BF16
from cumoe.formats import PRESETS

IDS = np.array([[0, 2], [2, 3], [2, 0], [2, 9]], np.int32)


@pytest.fixture(autouse=True)
def figures():
    """Every figure must also draw."""
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_load_shows_rows_and_dropped_slots(device):
    ax = plot.load(cumoe.plan(put(IDS, device), 4, capacity=3))
    rows, (dropped,) = ax.containers
    assert [bar.get_height() for bar in rows] == [2, 0, 3, 1]
    assert (dropped.get_center()[0], dropped.get_y(), dropped.get_height()) == (2, 3, 1)
    assert ax.lines[0].get_ydata()[0] == 7 / 4


@pytest.mark.parametrize("keywords", [{}, {"align": 4}, {"capacity": 3}], ids=str)
def test_layout_gives_each_row_to_its_expert_or_to_none(keywords, device):
    plan = cumoe.plan(put(IDS, device), 4, **keywords)
    ax, slots = plot.layout(plan), plan.to("cpu").slots
    owners = np.full(len(slots), 99)
    for expert, bar in enumerate(ax.containers[0]):
        owners[int(bar.get_x()) : int(bar.get_x() + bar.get_width())] = expert
    for gap in ax.collections[0].get_paths():
        owners[slice(*map(int, gap.get_extents().intervalx))] = -1
    assert owners.tolist() == np.where(slots < 0, -1, IDS.ravel()[slots]).tolist()


def test_a_plan_of_no_tokens_draws_on_the_given_axes():
    plan, (_, axes) = cumoe.plan(IDS[:0], 4), pyplot.subplots(2)
    assert [plot.load(plan, ax=axes[0]), plot.layout(plan, ax=axes[1])] == list(axes)
    assert "0 of 0 rows" in axes[1].get_title()


def test_errors_are_those_of_the_formulas(device, rng):
    w = rng.standard_t(4, (3, 2, 128, 128)).astype(np.float16)
    ax = plot.errors(cumoe.Experts(*w).to(device))
    exact = w.astype(float)
    for format, line in zip(PRESETS.values(), ax.lines, strict=True):
        noise = ((formulas.values(cumoe.quantize(w, format, search=True)) - exact) ** 2).sum(
            (0, 2, 3)
        )
        want = np.sqrt(noise / (exact**2).sum((0, 2, 3)))
        np.testing.assert_allclose(line.get_ydata(), want, rtol=1e-4)
    colours = {name: line.get_color() for name, line in zip(PRESETS, ax.lines, strict=True)}
    keys = [key.get_color() for key in ax.get_legend().legend_handles]
    assert keys == [colours[name] for name in legend(ax)]
    assert (legend(ax)[0], legend(ax)[-1]) == ("INT4", "INT8_GROUP")


def test_quantized_weights_lose_nothing_in_their_own_format(device, rng):
    up, down = (cumoe.quantize(w, cumoe.MXFP4) for w in rng.standard_normal((2, 3, 128, 128)))
    ax = plot.errors(cumoe.Experts(None, up, down).to(device), [cumoe.MXFP4])
    assert (ax.lines[0].get_ydata().tolist(), ax.get_yscale()) == ([0, 0, 0], "linear")


def test_errors_of_torch_tensors(device, to_torch, rng):
    experts = cumoe.Experts(*rng.standard_normal((3, 2, 128, 128)).astype(BF16))
    got, want = (plot.errors(x, [cumoe.INT4]).lines[0] for x in (to_torch(experts), experts))
    np.testing.assert_allclose(got.get_ydata(), want.get_ydata(), rtol=1e-4)


def test_loads_are_relative_to_each_layers_even_share(device):
    plans = {7: cumoe.plan(put(IDS, device), 4, capacity=3), 3: cumoe.plan(put(IDS, device), 3)}
    ax = plot.loads(plans)
    want = [[2 / 2, 0, 4 / 2, 0], np.array([2, 0, 4, 1]) / (7 / 4)]
    np.testing.assert_allclose(ax.images[0].get_array(), want)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["3", "7"]
    assert not plot.loads({0: cumoe.plan(IDS[:0], 4)}).images[0].get_array().any()


def test_error_shares_add_up_to_one():
    errors = {2: np.array([1.0, 3, 0]), 5: np.array([10.0, 4, 2])}
    ax = plot.error_shares(errors)
    np.testing.assert_allclose(ax.images[0].get_array(), [[0.05, 0.15, 0], [0.5, 0.2, 0.1]])
    assert [bar.get_width() for bar in ax.child_axes[0].patches] == pytest.approx([0.2, 0.8])
    assert [bar.get_height() for bar in plot.error_shares(errors[2]).patches] == [0.25, 0.75, 0]
    assert not plot.error_shares({0: np.zeros(3)}).images[0].get_array().any()


def test_times_are_in_the_order_of_their_tokens_and_the_floor_is_last():
    ax = plot.times({"ours": {64: 40.0, 1: 20.0}, "theirs": {8: 30.0}}, {1: 10.0, 64: 35.0})
    points = [line.get_xydata().tolist() for line in ax.lines]
    assert points == [[[1, 20], [64, 40]], [[8, 30]], [[1, 10], [64, 35]]]
    assert legend(ax) == ["ours", "theirs", "floor"]
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")


def test_a_name_stays_text():
    names, svg = {r"$\nonsense$", "_hidden", "<b>&amp;</b>", r"a \$ b"}, io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot.times({name: {1: 1.0} for name in names}).figure.savefig(svg, format="svg")
    assert names <= {node.text for node in ElementTree.fromstring(svg.getvalue()).iter()}


ONES = cumoe.Experts(*np.ones((3, 1, 2, 2)))


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (plot.load, [IDS], "must be a cumoe.Plan"),
        (plot.layout, [None], "must be a cumoe.Plan"),
        (plot.errors, [IDS], "must be a cumoe.Experts"),
        (plot.errors, [ONES, cumoe.INT4], "must be a list"),
        (plot.errors, [ONES, ["int4"]], "must be a cumoe.Format"),
        (plot.errors, [ONES, []], "the number of formats is 0"),
        (plot.errors, [cumoe.Experts(*np.full((3, 1, 2, 2), np.nan))], "expert 0 hold a NaN"),
        (plot.loads, [{}], "must be a dict by layer"),
        (plot.loads, [{"a": IDS}], "a layer of plans is 'a'"),
        (plot.loads, [{3: IDS}], "must be a cumoe.Plan"),
        (plot.error_shares, [ONES], "errors is a Experts"),
        (plot.error_shares, [{1: np.ones((2, 2))}], "but must be .E."),
        (plot.error_shares, [-np.ones(2)], "must be squared errors"),
        (plot.error_shares, [{1: np.full(2, np.nan)}], "must be squared errors"),
        (plot.times, [{}], "not empty"),
        (plot.times, [{1: 2.0}], "'1' must be {tokens: microseconds}"),
        (plot.times, [{"a": {0: 2.0}}], "tokens of 'a' is 0"),
        (plot.times, [{"a": {1: 2.0}}, {1: -1}], "a time of 'floor' is -1"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_figure(function, arguments, cause):
    before = pyplot.get_fignums()
    with pytest.raises((TypeError, ValueError), match=cause):
        function(*arguments)
    assert pyplot.get_fignums() == before


def test_errors_builds_no_experts_again(torch, monkeypatch):
    """On a GPU each would pack its weights."""
    experts = cumoe.Experts(*torch.ones(3, 2, 32, 32))
    monkeypatch.setattr(cumoe.Experts, "refresh", lambda _: pytest.fail("built again"))
    assert len(plot.errors(experts, [cumoe.MXFP4]).lines) == 1
