"""Brownian motion under a potential, and among walls."""

import jax
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import entropic, gaussian

X, EPSILON, OMEGA = np.linspace(-3, 3, 61), 0.5, 1.2
ENDS = gaussian(X, -1, 0.4) + gaussian(X, 1.2, 0.3), gaussian(X, 0.5, 0.5)
GRIDS = [sb.Grid(mass, X) for mass in ENDS]


def log_harmonic(x, y, t):
    sinh, cosh = np.sinh(OMEGA * t), np.cosh(OMEGA * t)
    exponent = OMEGA * ((x[:, None] ** 2 + y[None] ** 2) * cosh - 2 * np.outer(x, y)) / (2 * EPSILON * sinh)
    return np.log(OMEGA / (2 * np.pi * EPSILON * sinh)) / 2 - exponent


def test_the_harmonic_potential(dtype):
    bridge = sb.solve(GRIDS, sb.Brownian(EPSILON, OMEGA**2 * X**2 / (2 * EPSILON) - 3))
    actions = -EPSILON * (log_harmonic(X, X, 1) + 3 + np.log(2 * np.pi * EPSILON) / 2)
    plan, cost = entropic(actions, *ENDS, EPSILON)
    assert np.abs(bridge.plan() - plan).sum() < 1e-3 and bridge.cost == pytest.approx(cost, abs=1e-3)
    if dtype == np.float64:
        return
    forward, backward = (np.exp(np.float64(log)) for log in bridge.log_factors())
    assert np.abs(np.outer(forward, backward) * np.exp(log_harmonic(X, X, 1) + 3) - plan).sum() < 1e-3

    def factors(t, z):
        before, after = np.exp(log_harmonic(X, z, t) + 3 * t), np.exp(log_harmonic(z, X, 1 - t) + 3 - 3 * t)
        return forward @ before, after @ backward

    points = np.array([-0.73, 0.11, 0.9])
    for t in 0.03, 0.37, 0.8:
        np.testing.assert_allclose(np.exp(bridge.log_factors_at(t, points)), factors(t, points), 5e-3)
        slope = np.log(factors(t, points + 1e-4)[1] / factors(t, points)[1]) / 1e-4
        np.testing.assert_allclose(bridge.drift(t, points)[:, 0], EPSILON * slope, atol=1e-2)
        assert np.abs(bridge.marginal(t) - 0.1 * np.prod(factors(t, X), axis=0)).sum() < 5e-3
    for t in 1e-9, 1e-3, 1 - 1e-6:
        cells = bridge.marginal(t)
        assert abs(cells.sum() - 1) < 1e-4 and np.abs(cells - GRIDS[round(t)].probabilities()).sum() < 1e-2
    paths = bridge.sample(jax.random.key(0), 50_000, [0.37])
    counts = np.histogram(paths, np.linspace(-3.05, 3.05, 62))[0]
    assert np.abs(counts / 50_000 - bridge.marginal(0.37)).sum() < 0.03


@pytest.mark.parametrize("epsilon", [0.003, 2.0])
def test_a_constant_changes_no_plan(epsilon):
    grids = [sb.Grid(np.ones(61), X), GRIDS[0]]
    free, killed = (sb.solve(grids, sb.Brownian(epsilon, v)) for v in (None, np.full(61, 1e3)))
    assert np.abs(free.plan() - killed.plan()).sum() < 1e-3
    assert killed.cost == pytest.approx(float(free.cost) + 1e3 * epsilon, 1e-4)


def rooms(height, gap):
    axis = np.arange(21.0)
    potential, masses = np.zeros((21, 21)), np.zeros((2, 21, 21))
    potential[10] = height
    potential[10, gap] = 0
    masses[0, 3:6, 2:5] = masses[1, 15:18, 2:5] = 1
    return [sb.Grid(mass, axis, axis) for mass in masses], sb.Brownian(12.0, potential)


def test_mass_goes_through_the_gap_in_a_wall():
    for height in np.inf, 1e6:
        bridge = sb.solve(*rooms(height, slice(15, 18)))
        x, y = np.asarray(bridge.sample(jax.random.key(0), 300, np.linspace(0, 1, 400))).T
        crossing = (x[1:] > 10) != (x[:-1] > 10)
        assert crossing.any(axis=0).all() and (np.abs(y[1:][crossing] - 16) < 2).all()
        assert (np.abs(y[np.abs(x - 10) < 0.5] - 16) <= 1.5).all()
        halfway = np.asarray(bridge.marginal(0.5))
        assert halfway[10, :15].sum() < 1e-9 and halfway[:, 12:].sum() > 0.9 and abs(halfway.sum() - 1) < 1e-3


def test_a_sealed_wall_is_infeasible():
    grids, reference = rooms(np.inf, slice(0))
    uneven = [sb.Grid(grids[0].mass * share + grids[1].mass, *grids[0].axes) for share in (1, 2)]
    for snapshots in grids, uneven:
        with pytest.raises(sb.BridgeError, match="infeasible"):
            sb.solve(snapshots, reference)


def test_refusals():
    spring = X**2
    for snapshots, reference, message in [
        ([sb.Cloud(X)] * 2, sb.Brownian(1.0, spring), "Grid"),
        (GRIDS, sb.Brownian(1.0, spring[1:]), "shape"),
        (GRIDS, sb.Brownian(1e12, spring), "max_terms"),
        ([sb.Grid(spring, X**3 + X)] * 2, sb.Brownian(1.0, spring * np.nan), "NaN"),
        ([GRIDS[0], sb.Grid(spring, X + 1)], sb.Brownian(1.0, spring), "one grid"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.solve(snapshots, reference)
    with pytest.raises(ValueError, match="sb.resolution"):
        jax.jit(lambda v: sb.solve(GRIDS, sb.Brownian(1.0, v)).cost)(spring)
    with pytest.raises(sb.BridgeError, match="sb.resolution"):
        sb.solve(GRIDS, sb.Brownian(9.0, spring, resolution=sb.resolution(GRIDS, sb.Brownian(1.0, spring))))
