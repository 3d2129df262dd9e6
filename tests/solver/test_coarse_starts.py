"""Inputs that merging sites could mishandle, at sizes where a solve starts from a coarse problem."""

import numpy as np
import pytest

import sbridge_jax as sb

AXES = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 130))[::-1], np.arange(127.0)


def assert_matches(bridge, a, b, case):
    for mass, found in (a, bridge.pull(np.ones(b.shape))), (b, bridge.push(np.ones(a.shape))):
        assert np.abs(found - mass / mass.sum()).sum() <= max(bridge.error, 1e-4) < 1e-3, case


def test_clouds():
    rng = np.random.default_rng(0)
    (x, y), even = rng.normal(size=(2, 1500, 2)), np.ones(1500)
    first = (np.arange(1500) < 3)[:, None]
    cases = {
        "far padding": (np.where(first, 1e12, x), y, even * ~first[:, 0], even),
        "outliers": (x, np.where(first, 40, y), even, even),
        "one place": (0 * x, y, even, even),
        "a line": (x * [1, 0], y * [1, 0], even, even),
        "three points": (x, y, even * first[:, 0], rng.uniform(size=1500) ** 30),
    }
    for case, (x, y, a, b) in cases.items():
        assert_matches(sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(0.05)), a, b, case)
    with pytest.raises(ValueError, match="not finite"):
        sb.solve([sb.Cloud(x * np.nan), sb.Cloud(y)], sb.Brownian(0.05))


def test_grids():
    rng = np.random.default_rng(1)
    a, b = rng.uniform(size=(2, 130, 127)) * (rng.uniform(size=(2, 130, 127)) < 0.3)
    for epsilon in (4.0, 1e6):
        assert_matches(sb.solve([sb.Grid(a, *AXES), sb.Grid(b, *AXES)], sb.Brownian(epsilon)), a, b, epsilon)


@pytest.mark.xfail(
    raises=AssertionError, strict=True, reason="push is 4e-4 off, which `error` does not report"
)
def test_a_grid_with_one_occupied_cell():
    a, b = np.zeros((2, 130, 127))
    a[0, 0] = b[-1, -1] = b[0, -1] = 1
    assert_matches(sb.solve([sb.Grid(a, *AXES), sb.Grid(b, *AXES)], sb.Brownian(4.0)), a, b, "corners")
