"""Inputs that merging sites could mishandle, at sizes where a solve starts from a coarse problem."""

import functools

import jax
import numpy as np
import pytest

import sbridge_jax as sb

AXES = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 130))[::-1], np.arange(127.0)
BLOBS = (30, 40), (100, 80), (60, 70)


def assert_matches(bridge, a, b, case):
    for mass, found in (a, bridge.pull(np.ones(b.shape))), (b, bridge.push(np.ones(a.shape))):
        assert np.abs(found - mass / mass.sum()).sum() <= bridge.error + 1e-6 < 1e-3, case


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


def test_a_grid_with_one_occupied_cell():
    a, b = np.zeros((2, 130, 127))
    a[0, 0] = b[-1, -1] = b[0, -1] = 1
    for start, end in (a, b), (b, a):
        bridge = sb.solve([sb.Grid(start, *AXES), sb.Grid(end, *AXES)], sb.Brownian(4.0))
        assert_matches(bridge, start, end, "corners")


@pytest.mark.parametrize("kind", ["cloud", "streamed", "grid"])
def test_a_coarse_start_happens(kind, streaming):
    """Its sweeps are not in the history, so the first that is already finds the marginal nearly right."""
    if kind == "grid":
        blobs = (np.exp(-((AXES[0][:, None] - y) ** 2 + (AXES[1] - x) ** 2) / 300) for y, x in BLOBS)
        first, second, third = (blob + 1e-3 for blob in blobs)
        snapshots, epsilon = [sb.Grid(first + second, *AXES), sb.Grid(third, *AXES)], 16.0
    else:
        rng = np.random.default_rng(0)
        x, y = rng.uniform(size=(1500, 2)), rng.uniform(size=(1500, 2)) ** 2
        snapshots, epsilon = [sb.Cloud(x), sb.Cloud(y)], 0.02 if kind == "streamed" else 0.004
    if kind == "streamed":
        streaming()

    def first_error(method):
        solve = functools.partial(sb.solve, method=method, history=True, max_steps=200)
        return jax.jit(solve)(snapshots, sb.Brownian(epsilon)).history[0, 1]

    assert first_error(sb.LBFGS()) < first_error(sb.LBFGS(anneal=False)) / 5
