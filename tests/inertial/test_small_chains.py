"""Chains short enough to list every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import sbridge_jax as sb
from tests.inertial.oracles import enumerated, slope_action, spline_action
from tests.oracles import A, B, X, Y, nodes

POINTS = [X, Y, np.array([0.3, 2.0, 2.4]), np.array([1.0, 1.5])]
MASSES = [A, B, np.array([0.5, 0.1, 0.4]), np.array([0.3, 0.7])]
TIMES = np.array([0, 1, 2.5, 3.2])
RESOLUTION = (64, 96)
REFERENCES = {
    "inertial": (lambda e: sb.Inertial(e, resolution=RESOLUTION), spline_action),
    "three": (sb.ThreePoint, slope_action),
    "pairwise": (lambda e: sb.Inertial(e, objective="pairwise", resolution=RESOLUTION), None),
}
CASES = {
    "base": {},
    "padding": {
        "points": [[0, 1, 1e15], [-1e6, 1.2, 3], *POINTS[2:]],
        "masses": [[1, 1, 0], [0, 2, 3], *MASSES[2:]],
    },
    "map coordinates": {"points": [x + 5e6 for x in POINTS]},
    "large lengths": {"points": [x * 1e4 for x in POINTS], "epsilon": 0.5e8},
    "tiny mass": {"masses": [A * 1e9, [1e-30, 0.4, 0.6], *MASSES[2:]]},
    "duplicates": {"points": [X * 0, *POINTS[1:]]},
    "nearly flat": {"epsilon": 1e3},
    "flat": {"epsilon": 1e8},
}


def solve(name, points=POINTS, masses=MASSES, epsilon=0.5, times=TIMES, **options):
    return sb.solve(list(map(sb.Cloud, points, masses)), REFERENCES[name][0](epsilon), times, **options)


@pytest.mark.parametrize("name", ["inertial", "three"])
def test_against_enumeration(dtype, name):
    for case, changes in CASES.items():
        points, masses, epsilon = ({"points": POINTS, "masses": MASSES, "epsilon": 0.5} | changes).values()
        bridge = solve(name, points, masses, epsilon)
        tame = [np.where(np.array(m) > 0, x, 0) for x, m in zip(points, masses, strict=True)]
        plans, cost = enumerated(tame, masses, TIMES, epsilon, REFERENCES[name][1])
        assert bridge.cost.dtype == dtype and bridge.cost == pytest.approx(cost, 3e-3), case
        for i, plan in enumerate(plans):
            found = np.asarray(bridge.plan(i), float)
            assert np.abs(found - plan).sum() < 2e-3, case
            np.testing.assert_allclose(found.sum(0), plan.sum(0), 1e-2, err_msg=case)
            wanted = np.divide(masses[i + 1], np.sum(masses[i + 1]))
            assert np.abs(found.sum(0) - wanted).sum() <= bridge.error + 1e-12, case
    np.testing.assert_allclose(bridge.push(X, 1), X @ plans[1], 1e-3)
    np.testing.assert_allclose(bridge.pull(X, 1), plans[1] @ X, 1e-3)


@pytest.mark.parametrize("name", ["inertial", "pairwise"])
def test_the_plain_iteration_and_warm_starts(name):
    fast = solve(name, epsilon=3.0)
    plain = solve(name, epsilon=3.0, method=sb.Sinkhorn(), history=True, max_steps=5000)
    np.testing.assert_allclose(plain.plan(1), fast.plan(1), atol=1e-3)
    assert fast.steps < plain.steps and plain.history[plain.steps - 1].max() < 1e-4
    assert fast.cost >= solve("inertial", epsilon=3.0).cost
    assert name == "pairwise" or solve(name, epsilon=3.0, init=fast).steps <= 2


def test_three_point_is_inertial_on_three_snapshots():
    rng = np.random.default_rng(0)
    clouds = [sb.Cloud(rng.normal(size=(n, 2)) * 0.4) for n in (4, 3, 5)]
    exact, three = (
        sb.solve(clouds, reference(2.0), [0, 1, 1.8]) for reference in (sb.Inertial, sb.ThreePoint)
    )
    assert three.cost == pytest.approx(float(exact.cost), 2e-3)
    np.testing.assert_allclose(three.plan(1), exact.plan(1), atol=3e-4)
    np.testing.assert_allclose(three.velocity_moments(0.6)[1], exact.velocity_moments(0.6)[1], atol=2e-3)


@pytest.mark.parametrize("name", REFERENCES)
def test_readouts_agree_with_samples(name):
    bridge, axis, t = solve(name), np.linspace(-2, 5, 36), 1.6
    x, v = (np.ravel(part) for part in bridge.sample_states(jax.random.key(0), 100_000, [t]))
    counts = np.histogram(x, np.linspace(-2.1, 5.1, 37))[0]
    assert np.abs(bridge.marginal(t, axis) - counts / len(x)).sum() < 0.03
    mean, covariance = bridge.velocity_moments(t)
    np.testing.assert_allclose([mean[0], covariance[0, 0]], [v.mean(), v.var()], atol=0.015)
    assert bridge.mean_velocity(t, [2.8])[0, 0] == pytest.approx(v[np.abs(x - 2.8) < 0.02].mean(), abs=0.03)


@pytest.mark.parametrize("reference", [sb.Inertial, sb.ThreePoint])
def test_single_points_give_the_natural_spline(reference):
    points, times = np.array([0.0, 1.0, -0.5, 2.0]), np.linspace(0, 3.2, 17)
    bridge, spline = (
        sb.solve([sb.Cloud([x]) for x in points], reference(1e-4), TIMES),
        CubicSpline(TIMES, points, bc_type="natural"),
    )
    x, v = bridge.sample_states(jax.random.key(0), 1, times, noise=False)
    np.testing.assert_allclose([x.ravel(), v.ravel()], [spline(times), spline(times, 1)], atol=1e-4)


def test_streams_cross_where_brownian_bridges_bounce():
    jitter = np.linspace(-0.1, 0.1, 4)
    clouds = [sb.Cloud(np.r_[jitter - gap, jitter + gap]) for gap in (1.5, 0.5, -0.5, -1.5)]
    for reference, crossed in (sb.Inertial(0.2), 1), (sb.ThreePoint(0.2), 1), (sb.Brownian(0.05), 0):
        paths = sb.solve(clouds, reference, np.arange(4)).sample(jax.random.key(0), 500)[..., 0]
        assert np.mean(paths[:, 0] * paths[:, -1] < 0) == pytest.approx(crossed, abs=0.02)


def test_the_factored_kernel_is_the_dense_one(float64):
    law = solve("inertial").intervals[1].law
    x, y = (nodes(np.ravel(side.sites.points()), side.velocities.axes[0]) for side in (law.start, law.end))
    gaps, h = y[None] - x[:, None], 1.5
    dense = np.exp(
        -(12 * (gaps[..., 0] - h * (x[:, None, 1] + y[None, :, 1]) / 2) ** 2 / h**3 + gaps[..., 1] ** 2 / h)
    )
    message = np.asarray(law.start.factor + law.start.carried)
    found, wanted = (
        np.exp(law.step.carry(jnp.asarray(message), jnp.ones(3))).ravel(),
        np.exp(message).ravel() @ dense,
    )
    np.testing.assert_allclose(found / found.sum(), wanted / wanted.sum(), 1e-3, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("inertial", "float32"), ("three", "float64"), ("pairwise", "float64")],
    indirect=["dtype"],
)
def test_derivatives(dtype, name):
    def loss(vector):
        points, masses = ([vector[k : k + 3] for k in starts] for starts in ((0, 3, 6), (9, 12, 15)))
        bridge = solve(
            name,
            points,
            masses,
            vector[18],
            vector[19:],
            tol=1e-12 if vector.dtype == float else None,
            throw=False,
        )
        return bridge.cost + (bridge.plan(1) ** 2).sum()

    vector = np.concatenate([*POINTS[:3], A, [0, 0.4, 0.6], MASSES[2], [0.5], TIMES[:3]])
    direction = np.random.default_rng(0).uniform(0, 1, len(vector))
    with jax.enable_x64(True):
        here, one, two = map(
            float, jax.jit(jax.vmap(loss))(vector + 1e-5 * np.arange(3)[:, None] * direction)
        )
    wanted, tolerance = (4 * one - two - 3 * here) / 2e-5, 1e-2 if dtype == np.float32 else 1e-4
    gradient = jax.jit(jax.grad(loss))
    assert gradient(vector) @ direction == pytest.approx(wanted, tolerance)
    if name == "three":
        value, second = jax.jvp(jax.value_and_grad(loss), (vector,), (direction,))[1]
        moved = [gradient(vector + k * 1e-5 * direction) for k in range(3)]
        assert value == pytest.approx(wanted, tolerance)
        np.testing.assert_allclose(second, (4 * moved[1] - moved[2] - 3 * moved[0]) / 2e-5, atol=1e-3)


@pytest.mark.parametrize("reference", [sb.Inertial, sb.ThreePoint])
def test_fitting_epsilon(reference):
    clouds = list(map(sb.Cloud, POINTS[:3], MASSES))
    seen = sb.solve(clouds, sb.ThreePoint(2.0), TIMES[:3]).sample(jax.random.key(0), 500, [1.7])[:, 0]
    fit = sb.fit(clouds, reference(50.0), sb.Holdout(1.7, sb.Cloud(seen)), TIMES[:3])
    assert abs(fit.reference.epsilon - 2) < 3 * fit.stderr < 1


def test_refusals():
    clouds = list(map(sb.Cloud, POINTS))
    with pytest.raises(sb.BridgeError, match="sb.resolution"):
        solve("inertial", epsilon=0.01)
    with pytest.raises(ValueError, match="mass of marginals.1."):
        solve("inertial", masses=[A, -B, *MASSES[2:]])
    with pytest.raises(ValueError, match="sb.resolution"):
        jax.jit(lambda e: sb.solve(clouds, sb.Inertial(e)).cost)(1.0)
    for snapshots, reference in (
        (clouds, sb.Inertial(1e-9)),
        ([sb.Cloud(np.ones((2, 3)))] * 3, sb.Inertial(1.0)),
    ):
        with pytest.raises(ValueError, match="ThreePoint"):
            sb.solve(snapshots, reference)
    with pytest.raises(ValueError, match="max_terms"):
        sb.solve([sb.Cloud(np.arange(10_000))] * 3, sb.ThreePoint(1.0))
