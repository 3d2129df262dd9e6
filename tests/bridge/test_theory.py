"""Closed forms, symmetries, limits and another library."""

import numpy as np
import ot
import pytest

import sbridge_jax as sb
from tests.oracles import action, assert_solves, gaussian, gaussian_bridge, nodes

pytestmark = pytest.mark.usefixtures("float64")
AXIS = np.linspace(-7, 7, 281)


@pytest.mark.parametrize(("epsilon", "duration"), [(0.8, 1.0), (0.1, 2.5)])
def test_gaussian_closed_forms(epsilon, duration):
    m0, s0, m1, s1 = -1.0, 0.5, 1.2, 0.8
    snapshots = [sb.Grid(gaussian(AXIS, m0, s0), AXIS), sb.Grid(gaussian(AXIS, m1, s1), AXIS)]
    bridge = sb.solve(snapshots, sb.Brownian(epsilon), [3, 3 + duration])
    c, cost, variance = gaussian_bridge(m0, s0, m1, s1, epsilon, duration)
    assert (AXIS - m0) @ bridge.plan() @ (AXIS - m1) == pytest.approx(c, abs=1e-6)
    assert bridge.cost == pytest.approx(cost, abs=1e-6)
    entropy = np.log(2 * np.pi * np.e * s1**2) / 2
    assert bridge.kl == pytest.approx(
        cost / epsilon + np.log(2 * np.pi * epsilon * duration) / 2 - entropy, abs=1e-6
    )
    for s in (0.1, 0.5, 0.8):
        t, mean, v = 3 + s * duration, (1 - s) * m0 + s * m1, variance(s)
        density = gaussian(AXIS, mean, np.sqrt(v)) / np.sqrt(2 * np.pi * v)
        np.testing.assert_allclose(bridge.marginal(t), density * 0.05, atol=1e-8)
        np.testing.assert_allclose(bridge.density(t, AXIS), density, atol=1e-6)
        z = mean + np.linspace(-1, 1, 5)
        growth = (variance(s + 0.1) - variance(s - 0.1)) / (0.2 * duration)
        current, osmotic = (
            (m1 - m0) / duration + growth / (2 * v) * (z - mean),
            -epsilon / (2 * v) * (z - mean),
        )
        np.testing.assert_allclose(bridge.drift(t, z)[:, 0], current + osmotic, atol=1e-6)
        np.testing.assert_allclose(bridge.backward_drift(t, z)[:, 0], current - osmotic, atol=1e-6)


def test_gaussians_in_two_dimensions_on_different_grids():
    parameters = [(-1.0, 0.5, 1.2, 0.8), (0.5, 0.7, 0.0, 0.4)]
    axes = [np.linspace(-5, 3, 41), np.linspace(6, -5, 56)], [np.linspace(-5, 7, 61), np.linspace(-3, 3, 33)]
    snapshots = [
        sb.Grid(
            np.outer(*(gaussian(a, *p[2 * k : 2 * k + 2]) for a, p in zip(axes[k], parameters, strict=True))),
            *axes[k],
        )
        for k in (0, 1)
    ]
    bridge = sb.solve(snapshots, sb.Brownian(0.6))
    forms = [gaussian_bridge(*p, 0.6, 1.0) for p in parameters]
    assert bridge.cost == pytest.approx(sum(form[1] for form in forms), abs=1e-6)
    marginal = bridge.marginal(0.4, grid=(AXIS, AXIS))
    for k, (m0, _, m1, _) in enumerate(parameters):
        assert marginal.sum(1 - k) @ (AXIS - 0.6 * m0 - 0.4 * m1) ** 2 == pytest.approx(
            forms[k][2](0.4), abs=1e-6
        )


@pytest.mark.parametrize("seed", range(6))
def test_plan_equals_pots(seed):
    rng = np.random.default_rng(seed)
    d, epsilon = (2, 7)[seed % 2], rng.uniform(0.1, 1)
    x, y = rng.normal(size=(30, d)), rng.uniform(0.5, 2) * rng.normal(size=(20, d)) + 1
    a, b = rng.dirichlet(np.ones(30)), rng.dirichlet(np.ones(20))
    expected = ot.sinkhorn(a, b, ot.dist(x, y), 2 * epsilon * 1.5, "sinkhorn_log", 20_000, stopThr=1e-12)
    plan = sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(epsilon), [0, 1.5]).plan()
    np.testing.assert_allclose(plan, expected, atol=1e-8)


def test_time_reversal():
    snapshots, z = sb.datasets.two_suburbs(), np.linspace(-2, 2, 9)
    forward, backward = (sb.solve(order, sb.Brownian(0.8)) for order in (snapshots, snapshots[::-1]))
    np.testing.assert_allclose(forward.plan(), backward.plan().T, atol=1e-9)
    assert forward.cost == pytest.approx(float(backward.cost), abs=1e-9)
    np.testing.assert_allclose(forward.marginal(0.3), backward.marginal(0.7), atol=1e-8)
    np.testing.assert_allclose(forward.drift(0.3, z), -backward.backward_drift(0.7, z), atol=1e-6)


def test_the_plain_iteration_converges_at_its_predicted_rate():
    snapshots = sb.datasets.two_suburbs()
    bridge = sb.solve(snapshots, sb.Brownian(0.2), method=sb.Sinkhorn(), tol=1e-11, history=True)
    plan, steps = np.asarray(bridge.plan()), int(bridge.steps)
    correlation = np.linalg.svd(plan / np.sqrt(np.outer(plan.sum(1), plan.sum(0))), compute_uv=False)[1]
    errors = np.asarray(bridge.history)
    np.testing.assert_allclose(errors[steps - 10] / errors[steps - 11], correlation**2, rtol=1e-3)
    assert np.isnan(errors[steps:]).all()
    assert sb.solve(snapshots, sb.Brownian(0.2), tol=1e-11).steps < steps / 3


def test_cost_tends_to_the_wasserstein_distance():
    rng = np.random.default_rng(0)
    x, y, a, b = *rng.normal(size=(2, 25, 2)), *rng.dirichlet(np.ones(25), 2)
    limit = ot.emd2(a, b, ot.dist(x, y)) / (2 * 2.0)
    for epsilon in (1e-1, 1e-2, 1e-3, 1e-4, 1e-5):
        cost = sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(epsilon), [0, 2]).cost
        assert 0 < cost - limit < epsilon * np.log(25)


def test_a_grid_against_a_cloud():
    rng = np.random.default_rng(0)
    axes, mass, y = (
        (np.arange(4.0), np.arange(3.0), np.arange(2.0)),
        rng.uniform(size=(4, 3, 2)),
        rng.normal(size=(9, 3)),
    )
    bridge = sb.solve([sb.Grid(mass, *axes), sb.Cloud(y)], sb.Brownian(0.4))
    assert_solves(bridge, action(nodes(*axes), y), mass, np.ones(9), 0.4)


def test_many_snapshots_split_into_pairs():
    rng = np.random.default_rng(0)
    points, times = [rng.normal(size=(size, 2)) for size in (6, 6, 6, 4)], [0, 0.3, 1.5, 2]
    bridge = sb.solve([sb.Cloud(x) for x in points], sb.Brownian(0.3), times)
    pairs = [
        sb.solve([sb.Cloud(x) for x in points[i : i + 2]], sb.Brownian(0.3), times[i : i + 2])
        for i in range(3)
    ]
    assert bridge.cost == pytest.approx(sum(pair.cost for pair in pairs))
    for i, (pair, t) in enumerate(zip(pairs, [0.1, 1.0, 1.7], strict=True)):
        np.testing.assert_allclose(bridge.plan(i), pair.plan(), atol=1e-8)
        np.testing.assert_allclose(bridge.drift(t, points[0]), pair.drift(t, points[0]), atol=1e-6)
