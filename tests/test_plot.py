import jax
import numpy as np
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
