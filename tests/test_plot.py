import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import sbridge_jax as sb


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_a_line():
    bridge = sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8))
    ax = pyplot.subplots()[1]
    assert sb.plot.densities(bridge, ax=ax) is ax
    for line in ax.lines:
        assert np.trapezoid(line.get_ydata(), line.get_xdata()) == pytest.approx(1, abs=1e-3)
    drawn = sb.plot.plan(bridge).collections[0].get_array()
    np.testing.assert_allclose(drawn.T / drawn.sum(), bridge.plan(), atol=1e-7)
    with pytest.raises(ValueError, match="history=True"):
        sb.plot.convergence(bridge)
    with pytest.raises(ValueError, match="2 dimensions"):
        sb.plot.flows(bridge)
    with pytest.raises(ValueError, match="velocities"):
        sb.plot.phase_portrait(bridge)
    with pytest.raises(ValueError, match="batch"):
        sb.plot.densities(jax.tree.map(lambda leaf: leaf[None], bridge))


def test_the_first_coordinate_runs_across_a_map(tmp_path):
    bridge = sb.solve([sb.Cloud([[0.0, 0.0]]), sb.Cloud([[4.0, 1.0]])], sb.Brownian(0.1))
    mesh = sb.plot.densities(bridge, [0.5])[0].collections[0]
    peak = np.unravel_index(mesh.get_array().argmax(), mesh.get_array().shape)
    np.testing.assert_allclose(mesh.get_coordinates()[peak], [2, 0.5], atol=0.1)
    arrow = sb.plot.moves(bridge).collections[0]
    np.testing.assert_allclose([arrow.X, arrow.Y, arrow.U, arrow.V], [[0], [0], [4], [1]], atol=1e-5)
    assert len(sb.plot.flows(bridge).patches) == 1
    sb.plot.animation(bridge, [0.2, 0.5, 0.8]).save(tmp_path / "bridge.gif", writer="pillow")
    assert (tmp_path / "bridge.gif").stat().st_size > 1000


@pytest.mark.parametrize("count", [17, 200])
def test_a_labelled_migration(count):
    rng = np.random.default_rng(0)
    names = [f"_region $\\x$ {k}" for k in range(count)]
    places = pd.DataFrame(rng.uniform(0, 9, (count, 2)), names, ["lon", "lat"])
    people = pd.DataFrame(rng.uniform(0.99, 1, (count, 2)) * 1000, names, ["2010-04-01", "2020-04-01"])
    reference = sb.Jump.gravity(sb.great_circle(places.lon, places.lat), rate=0.01)
    bridge = sb.solve(people, reference, unit="year")
    table = bridge.table().to_numpy()

    ax = sb.plot.flows(bridge, points=places[::-1], count=20)
    ax.figure.draw_without_rendering()
    shown = [text for text in ax.texts if text.get_visible()]
    boxes = [text.get_window_extent() for text in shown]
    assert len(shown) >= 10 and all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max) for box in boxes)
    assert all(tuple(places.loc[text.get_text()]) == text.xy for text in shown)
    key = ax.get_legend()
    widest = max(arrow.get_linewidth() for arrow in ax.patches) / (table - np.diag(table.diagonal())).max()
    assert key.legend_handles[0].get_linewidth() / float(key.texts[0].get_text()) == pytest.approx(
        widest, 1e-3
    )

    ax = sb.plot.plan(bridge)
    ax.figure.draw_without_rendering()
    assert ax.images[0].get_array().mask.diagonal().all() and ax.get_xlabel() == "to, at 2020-04-01"
    boxes = [text.get_window_extent() for text in ax.get_yticklabels()]
    assert len(boxes) >= 17 and all(box.count_overlaps(boxes) == 1 for box in boxes)

    ax = sb.plot.densities(bridge, ["2010-04-01", "2020-04-01"])
    ax.figure.draw_without_rendering()
    assert "2014" in [text.get_text() for text in ax.get_xticklabels()]
    assert ax.get_legend().texts[0].get_text() in names

    west = places.lon < 4
    ax = sb.plot.sankey(bridge, west)
    assert ax.patches[0].get_height() == pytest.approx(table[np.ix_(~west, west)].sum(), 1e-3)
