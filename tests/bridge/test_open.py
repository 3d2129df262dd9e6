"""Soft snapshots, and births and deaths."""

import jax
import numpy as np
import ot
import pytest
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp
from scipy.stats import norm

import sbridge_jax as sb
from tests.inertial.oracles import spline_action
from tests.oracles import X, Y, action, soft_paths

A, B = np.array([1.0, 0.5, 2.0]), np.array([0.4, 0.3, 1.5])


def softened(snapshots, penalties):
    return list(map(sb.Soft, snapshots, penalties))


def test_soft_marginals_against_pot(dtype):
    for y, penalties, epsilon in [
        (Y, (1.0, 0.3), 0.5),
        (Y, (np.inf, 2.0), 0.5),
        (Y + [0, 0, 1e4], (5.0, 5.0), 0.05),
        (Y, (1e-3, 1e-3), 1e8),
    ]:
        bridge = sb.solve(softened([sb.Cloud(X, A), sb.Cloud(y, B)], penalties), sb.Brownian(epsilon))
        law, cost = soft_paths(action(X, y), [A, B], penalties, epsilon)
        np.testing.assert_allclose(bridge.plan(), law, atol=1e-3)
        assert bridge.cost == pytest.approx(cost, 1e-3)
        if epsilon == 0.5:
            plan = ot.unbalanced.sinkhorn_unbalanced(A, B, action(X, y), epsilon, penalties, stopThr=1e-12)
            np.testing.assert_allclose(bridge.plan(), plan, atol=1e-3 if dtype == np.float32 else 1e-7)
    np.testing.assert_allclose(bridge.push(X), X @ law, 1e-3)


def test_soft_mass_with_nowhere_to_go():
    costs = np.array([[0, 1, np.inf], [np.inf] * 3, [2, 0.5, np.inf]])
    bridge = sb.solve(softened([A, B], (0.7, 2.0)), sb.Gibbs(costs, 0.5))
    law, cost = soft_paths(np.minimum(costs, 1e4), [A, B], (0.7, 2.0), 0.5)
    np.testing.assert_allclose(bridge.plan(), law, atol=1e-3)
    assert bridge.cost == pytest.approx(cost, 1e-3)
    with pytest.raises(sb.BridgeError, match="no allowed move"):
        sb.solve(softened([A, B], (np.inf, 2.0)), sb.Gibbs(costs, 0.5))


@pytest.mark.parametrize("reference", [sb.Brownian, sb.ThreePoint, sb.Inertial])
def test_a_noisy_snapshot_in_a_chain(reference):
    points, masses, times = [X, Y, X + 0.7], [A, B, A[::-1]], np.array([0, 1, 2.5])
    clouds = list(map(sb.Cloud, points, masses))
    bridge = sb.solve([clouds[0], sb.Soft(clouds[1], 0.4), clouds[2]], reference(0.5), times)
    paths = np.array(np.meshgrid(*points, indexing="ij"))
    straight = np.tensordot(0.5 / np.diff(times), np.diff(paths, axis=0) ** 2, 1)
    actions = straight if reference is sb.Brownian else spline_action(times, paths)
    law, cost = soft_paths(actions, masses, (np.inf, 0.4, np.inf), 0.5)
    np.testing.assert_allclose([bridge.plan(0), bridge.plan(1)], [law.sum(2), law.sum(0)], atol=2e-3)
    assert bridge.cost == pytest.approx(cost, 2e-3)
    drawn = bridge.sample(jax.random.key(0), 20_000, [1.0])
    assert drawn.mean() == pytest.approx(np.average(paths[1], weights=law), abs=0.02)
    if reference is sb.ThreePoint:
        slopes = CubicSpline(times, paths, bc_type="natural")(0.4, 1)
        assert bridge.velocity_moments(0.4)[0][0] == pytest.approx(np.average(slopes, weights=law), abs=1e-3)
    if reference is sb.Brownian:
        with pytest.raises(sb.BridgeError, match="totals matter"):
            sb.solve([clouds[0], sb.Soft(clouds[1], 0.4), clouds[1]], reference(0.5), times)


def test_births_and_deaths(dtype):
    for y, births, deaths, scale in (Y, 0.3, 0.2, 1), (Y + [0, 0, 1e3], 0.1, 2.0, 1e6), (Y, 0.0, 0.2, 1):
        a, b, alive = A * scale, B * scale, np.exp(-2 * deaths)
        reference = sb.BirthDeath(sb.Brownian(0.25), births, deaths)
        bridge = sb.solve([sb.Cloud(X, a), sb.Cloud(y, b)], reference, [0, 2])
        kernel, v = alive * norm.pdf(y[None], X[:, None], 0.5**0.5), np.ones(3)
        newborn = a.sum() * alive * np.expm1(2 * births) / y.max()
        for _ in range(2000):
            u = a / (kernel @ v + 1 - alive)
            v = b / (u @ kernel + newborn)
        np.testing.assert_allclose(bridge.plan(), np.outer(u, v) * kernel, atol=1e-3 * scale)
        np.testing.assert_allclose(bridge.deaths(), u * (1 - alive), atol=1e-3 * scale)
        np.testing.assert_allclose(bridge.births(), v * newborn, atol=1e-3 * scale)
    with pytest.raises(sb.BridgeError, match="infeasible"):
        sb.solve([sb.Cloud(X, B), sb.Cloud(Y, A)], reference)
    with pytest.raises(ValueError, match="deaths must be"):
        sb.solve([sb.Cloud(X, B), sb.Cloud(Y, A)], sb.BirthDeath(sb.Brownian(0.25), 0.1, -1.0))


def test_rates_are_learned():
    rng = np.random.default_rng(0)
    start = rng.uniform(0, 200, (300, 2))
    survivors = start[rng.uniform(size=300) < np.exp(-0.3)]
    newborn = rng.uniform(0, 200, (round(300 * np.exp(-0.3) * np.expm1(0.15)), 2))
    end = np.r_[survivors + rng.normal(0, 0.5**0.5, survivors.shape), newborn]
    fit = sb.fit([sb.Cloud(start), sb.Cloud(end)], sb.BirthDeath(sb.Brownian(20.0), 1.0, 0.01), sb.NoDrift())
    misses = np.abs(np.array(fit.reference.learned()) - [0.5, 0.15, 0.3])
    assert (misses < 3 * np.array(fit.stderr)).all() and max(fit.stderr) < 0.06


def test_the_log_plan_of_mass_that_is_given_up():
    x, y, third = np.array([0, 1, 17.0]), np.array([0, 1, 2.0]), np.ones(3) / 3
    for shift in 0, 60:
        snapshots = softened([sb.Cloud(x, third), sb.Cloud(y + shift, third)], (1.0, 2.0))
        logs = np.float64(sb.solve(snapshots, sb.Brownian(0.05)).log_plan())
        # At the optimum the plan's own marginals give its potentials.
        f, g = (-penalty * (logsumexp(logs, axis) - np.log(third)) for axis, penalty in ((1, 1.0), (0, 2.0)))
        expected = (f[:, None] + g - action(x, y + shift)) / 0.05 + 2 * np.log(third)
        assert logs.min() < -700
        np.testing.assert_allclose(logs, expected, rtol=1e-3, atol=0.05)
    logs = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.BirthDeath(sb.Brownian(0.25), 0.1, 0.1)).log_plan()
    np.testing.assert_allclose(np.diff(np.diff(logs, axis=0), axis=1), np.outer([1, 16], [4, 4]), rtol=1e-3)
