"""`Drift` against the exact linear process, against simulation, and against itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sbridge_jax as sb

KEY = jax.random.key(0)
MATRIX, OFFSET = np.array([[-1.0, 2.0], [-0.5, 0.2]]), np.array([0.3, -0.2])
AXIS = np.linspace(-4, 4, 33)
RNG = np.random.default_rng(0)
CLOUDS = [sb.Cloud(RNG.normal(size=(n, 2)) / 2, RNG.uniform(size=n)) for n in (7, 9, 8)]
POINTS = RNG.normal(size=(5, 2)) / 2
TIMES = [1.0, 2.0, 2.5]


def linear(t, x):
    return MATRIX @ x + OFFSET


def wells(t, x):
    return x - x * x * x


def pendulum(t, x):
    return jnp.stack([x[1], -jnp.sin(x[0])])


def euler(field, epsilon, x, start, end, steps=400):
    """`field` takes all the points at once."""
    step = (end - start) / steps
    rng = np.random.default_rng(round(100 * start))
    for t in start + step * np.arange(steps):
        x = x + step * np.asarray(field(t, x)) + (epsilon * step) ** 0.5 * rng.normal(size=x.shape)
    return x


def readouts(bridge):
    return {
        "plan": bridge.plan(1),
        "cost": bridge.cost,
        "transport_cost": bridge.transport_cost(),
        "density": bridge.density(1.3, POINTS),
        "drift": [bridge.drift(1.3, POINTS), bridge.drift(1.0, CLOUDS[0].points)],
        "backward": [bridge.backward_drift(2.2, POINTS), bridge.backward_drift(2.5, CLOUDS[2].points)],
        "factors": [*bridge.log_factors(), *bridge.log_factors_at(1.6, POINTS)],
        "fates": [bridge.expect(CLOUDS[j].points, j, i, at=POINTS) for i, j in [(0, 2), (2, 0)]],
    }


def test_a_linear_field_is_ornstein_uhlenbeck():
    references = sb.Drift(0.4, linear), sb.OrnsteinUhlenbeck(0.4, MATRIX, OFFSET)
    ours, exact = (sb.solve(CLOUDS, each, TIMES) for each in references)
    for (name, found), wanted in zip(readouts(ours).items(), readouts(exact).values(), strict=True):
        for one, other in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
            np.testing.assert_allclose(one, other, 3e-3, 1e-3, err_msg=name)
    for t in 1.0, 1.001, 1.5:
        assert np.abs(ours.marginal(t, (AXIS, AXIS)) - exact.marginal(t, (AXIS, AXIS))).sum() < 5e-3
    one, other = (np.reshape(each.sample(KEY, 20_000, [1.7, 1.3, 2.2]), (-1, 6)) for each in (ours, exact))
    np.testing.assert_allclose(one.mean(axis=0), other.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(np.cov(one.T), np.cov(other.T), atol=0.02)


def test_an_open_population_and_a_streamed_kernel(streaming):
    streaming()
    x, y = np.random.default_rng(1).normal(size=(2, 70, 2))
    snapshots = [sb.Cloud(x), sb.Soft(sb.Cloud(y), 2.0)]
    references = sb.Drift(0.4, linear), sb.OrnsteinUhlenbeck(0.4, MATRIX, OFFSET)
    ours, exact = (sb.solve(snapshots, each) for each in references)
    np.testing.assert_allclose(ours.plan(), exact.plan(), 1e-2, 1e-4)
    np.testing.assert_allclose(ours.cost, exact.cost, 1e-3)


@pytest.mark.parametrize(
    ("epsilon", "duration", "limit"), [(0.5, 0.25, 0.03), (0.1, 1.0, 0.1), (0.01, 1.0, 0.03)]
)
def test_a_double_well_against_simulation(epsilon, duration, limit):
    """The snapshots follow the diffusion, so the bridge should too. The limits are those of the manual."""
    edges = np.linspace(-3, 3, 121)
    centres = (edges[1:] + edges[:-1]) / 2
    start = np.random.default_rng(1).normal(0.3, 0.5, (400_000, 1))
    halfway = euler(wells, epsilon, start, 0, duration / 2, 100)
    end = euler(wells, epsilon, halfway, duration / 2, duration, 100)
    first, middle, last = (np.histogram(x, edges)[0] / len(x) for x in (start, halfway, end))
    bridge = sb.solve(
        [sb.Grid(first, centres), sb.Grid(last, centres)], sb.Drift(epsilon, wells), [0, duration]
    )
    assert np.abs(bridge.marginal(duration / 2) - middle).sum() < limit


def test_the_readouts_agree_under_a_nonlinear_field():
    bridge = sb.solve(CLOUDS[:2], sb.Drift(0.3, pendulum), [0, 2])
    paths = np.asarray(bridge.sample(KEY, 40_000, [0.6, 1.2]))
    coarse = AXIS[::2]
    masses = np.asarray(bridge.marginal(1.2, (coarse, coarse)))
    edges = np.append(coarse - 0.25, 4.25)
    steered = euler(bridge.drift, 0.3, paths[:4000, 0], 0.6, 1.2, 40)
    assert masses.sum() == pytest.approx(1, 1e-3)
    for points, limit in (paths[:, 1], 0.06), (steered, 0.1):
        assert np.abs(np.histogram2d(*points.T, [edges, edges])[0] / len(points) - masses).sum() < limit


def test_forecasts_follow_the_diffusion_on_the_snapshots_clock():
    def field(t, x):
        return wells(t, x) + jnp.sin(t)

    bridge = sb.solve([sb.Cloud([0.0]), sb.Cloud([-0.5])], sb.Drift(0.5, field), [3, 4])
    paths = np.asarray(bridge.sample(KEY, 20_000, [7.5, 4, 4.5, 3.5]))[..., 0]
    assert (paths[:, 1] == -0.5).all()
    for t, found in (7.5, paths[:, 0]), (4.5, paths[:, 2]):
        wanted = euler(field, 0.5, np.full((20_000, 1), -0.5), 4, t, 1000)
        np.testing.assert_allclose(
            *(np.quantile(each, [0.05, 0.5, 0.95]) for each in (found, wanted)), atol=0.06
        )
    for times, message in ([2.9], "outside"), ([np.nan], "outside"), ([100], "in between"):
        with pytest.raises(ValueError, match=message):
            bridge.sample(KEY, 20_000, times * 4)


def test_a_potential_and_named_coordinates():
    frames = [pd.DataFrame(np.asarray(each.points), columns=["u", "v"]) for each in CLOUDS[:2]]
    wanted = sb.solve(list(map(sb.Cloud, frames)), sb.OrnsteinUhlenbeck(0.5, [-2.0, 0.0], [0.0, -1.0]))
    reference = sb.Drift(0.5, lambda t, x: x[0] ** 2 + x[1], gradient=True, coordinates=["u", "v"])
    found = sb.solve([sb.Cloud(each[["v", "u"]]) for each in frames], reference)
    np.testing.assert_allclose(found.plan(), wanted.plan(), 3e-3)
    np.testing.assert_allclose(reference.at(0, pd.DataFrame({"v": [5], "u": [1]})), [[-2, -1]])


def test_failures_name_their_cause():
    pair = [sb.Cloud([2.0]), sb.Cloud([1.0])]
    for reference, error, message in [
        (sb.Drift(0.1), ValueError, "no field yet"),
        (sb.Drift(0.1, lambda t, x: jnp.ones(2)), ValueError, "must return shape"),
        (sb.Drift(0.1, lambda t, x: x**3), sb.BridgeError, "infinity"),
        (sb.Drift(0.1, lambda t, x: jnp.log(-x)), sb.BridgeError, "not finite"),
        (sb.Drift(0.1, lambda t, x: -100 * x), sb.BridgeError, "steps"),
    ]:
        with pytest.raises(error, match=message):
            sb.solve(pair, reference)
    empty = [sb.Cloud([0.1, 50.0], [1, 0]), pair[1]]
    assert np.isfinite(sb.solve(empty, sb.Drift(0.1, lambda t, x: x**3)).density(0.5, [0.5])).all()
