"""Densities between sparse clouds, where they are far from Gaussian, against every path."""

import functools

import numpy as np
import pytest
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp

import sbridge_jax as sb

TIMES = np.arange(4.0)
EPSILON = 0.3


def clouds(size, dimension):
    rng = np.random.default_rng(0)
    return [
        rng.normal(mean, spread, (size, dimension))
        for mean, spread in [(-1, 0.4), (0.5, 0.6), (-0.3, 0.35), (1, 0.5)]
    ]


def every_path(points, epsilon, correlated):
    """Each path's points, and its probability."""
    shape = tuple(map(len, points))
    paths = np.stack([x[index.ravel()] for x, index in zip(points, np.indices(shape), strict=True)])
    bends = np.diff(paths, 2, axis=0)
    precision = np.linalg.inv(np.array([[4, correlated], [correlated, 4]]) * epsilon / 6)
    logs = -np.einsum("jpd,jk,kpd->p", bends, precision, bends).reshape(shape) / 2
    for axis in list(range(4)) * 200:
        logs -= logsumexp(logs, tuple({0, 1, 2, 3} - {axis}), keepdims=True) + np.log(shape[axis])
    return paths, np.exp(logs).ravel()


def assert_exact(reference, points, rtol):
    bridge = sb.solve(list(map(sb.Cloud, points)), reference, TIMES)
    paths, chances = every_path(points, float(reference.epsilon), isinstance(reference, sb.Inertial))
    rng = np.random.default_rng(0)
    for t in 0.02, 0.5, 1.2, 1.5:
        weights = CubicSpline(TIMES, np.eye(4), bc_type="natural")(t)
        contrast, moments = np.r_[-weights, 1], np.r_[TIMES, t]
        variance = (
            float(reference.epsilon) * contrast @ (np.abs(moments[:, None] - moments) ** 3 / 12) @ contrast
        )
        centres = np.tensordot(weights, paths, 1)
        z = rng.normal(centres[rng.choice(len(chances), 50, p=chances)], variance**0.5)
        squares = functools.reduce(np.add, ((z[:, k, None] - centres[:, k]) ** 2 for k in range(z.shape[1])))
        expected = np.exp(-squares / (2 * variance)) @ chances / (2 * np.pi * variance) ** (z.shape[1] / 2)
        np.testing.assert_allclose(bridge.density(t, z), expected, rtol=rtol)


@pytest.mark.parametrize("reference", [sb.Inertial, sb.ThreePoint])
@pytest.mark.parametrize(("size", "dimension"), [(12, 1), (5, 2)])
def test_between_sparse_clouds(reference, size, dimension):
    # ThreePoint leaves out the covariance between axes that the points beyond the neighbours cause.
    rtol = 0.02 if reference is sb.ThreePoint and dimension > 1 else 0.01
    assert_exact(reference(EPSILON), clouds(size, dimension), rtol)


def test_on_a_line_with_too_many_paths_to_enumerate(monkeypatch):
    monkeypatch.setattr("sbridge_jax._references.inertial.lattice.window_spans", lambda *_: [])
    assert_exact(sb.Inertial(EPSILON), clouds(11, 1), 0.01)


def test_in_the_plane_with_too_many_paths_to_enumerate(monkeypatch):
    # So few sites average out less of the sampling than the 33 with which it begins.
    monkeypatch.setattr("sbridge_jax._references.inertial.window._FEW_PATHS", 0)
    monkeypatch.setattr("sbridge_jax._references.inertial.window._MOST_PATHS", 12**4 - 1)
    assert_exact(sb.Inertial(3.0), clouds(12, 2), 0.05)
