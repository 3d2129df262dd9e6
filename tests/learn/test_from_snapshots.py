"""Fits with no evidence, and fits of penalties and growth."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sbridge_jax as sb

TIMES = [0.0, 0.5, 1.0, 1.5]


def wells(x):
    return x - x**3


def simulated(drift, size, dimension, epsilon=0.2, seed=0):
    """Independent samples at each time."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0.2, 0.7, (len(TIMES), size, dimension))
    for k in range(1, len(TIMES)):
        for _ in range(50):
            x[k:] += 0.01 * drift(x[k:]) + (0.01 * epsilon) ** 0.5 * rng.normal(size=x[k:].shape)
    return x


def relative_error(reference, drift, x):
    """Where the population stays. The first snapshot's far tails are gone too soon to show their drift."""
    x = x[1:].reshape(-1, x.shape[-1])
    return float(np.linalg.norm(reference.at(0, x) - drift(x)) / np.linalg.norm(drift(x)))


def test_a_nonlinear_drift_is_recovered_better_from_more_points():
    errors = []
    for size in 140, 4000:
        x = simulated(wells, size, 1)
        fit = sb.fit(list(map(sb.Cloud, x)), sb.Drift(0.2), times=TIMES, where=lambda r: r.field)
        assert fit.converged and fit.reference.epsilon == np.float32(0.2)
        errors.append(relative_error(fit.reference, wells, x))
    assert errors[1] < 0.2 and errors[1] < errors[0] / 2


def test_a_potential_is_learnt_from_a_table_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr("sbridge_jax._learn.leave_out.STRENGTHS", (1e-2, 1e-3))

    def drift(x):
        return [1.0, -0.5] - x * [1.0, 0.3]

    x = simulated(drift, 120, 2, epsilon=0.05)
    table = pd.DataFrame(x.reshape(-1, 2), columns=["u", "v"]).assign(time=np.repeat(TIMES, 120))
    fits = [
        sb.fit(sb.snapshots(each, points=["u", "v"]), sb.Drift(30.0, gradient=True))
        for each in (table, table.sample(frac=1, random_state=0))
    ]
    assert relative_error(fits[0].reference, drift, x) < 0.35 and 0.01 < fits[0].reference.epsilon < 0.25
    sb.save(tmp_path / "fit", fits[1])
    wanted = fits[0].reference.at(0, x[1])
    for fit in fits[1], sb.load(tmp_path / "fit"):
        np.testing.assert_allclose(fit.reference.at(0, table.iloc[120:240, [1, 0]]), wanted, atol=1e-3)
    with pytest.raises(ValueError, match="needs a likelihood"):
        fits[0].curve()


class Network(eqx.Module):
    layers: eqx.nn.MLP

    def __call__(self, t, x):
        return self.layers(x)


def test_a_network_is_trained():
    x = simulated(wells, 4000, 1)
    network = Network(eqx.nn.MLP(1, 1, 16, 1, jnp.tanh, key=jax.random.key(0)))
    fit = sb.fit(list(map(sb.Cloud, x)), sb.Drift(0.2, network), times=TIMES, where=lambda r: r.field)
    assert isinstance(fit.reference.field, Network) and relative_error(fit.reference, wells, x) < 0.4


def test_leaving_out_chooses_the_reference_that_turns():
    rng = np.random.default_rng(0)
    clouds = [sb.Cloud(rng.normal([np.cos(t), np.sin(t)], 0.1, (30, 2))) for t in 0.7 * np.arange(5)]
    turning = sb.Drift(1.0, lambda t, x: 0.7 * jnp.stack([-x[1], x[0]]))
    fit = sb.fit(clouds, [sb.Brownian(1.0), turning], times=range(5))
    assert isinstance(fit.reference, sb.Drift) and fit.scores[1] < fit.scores[0] / 3
    assert fit.reference.epsilon < 0.05 and fit.loss == fit.scores[1]


def test_leaving_out_softens_snapshots_that_have_outliers():
    rng = np.random.default_rng(0)
    points = rng.normal(np.arange(3)[:, None], 0.3, (3, 60))
    points[2, :15] += 8
    snapshots = [sb.Soft(sb.Cloud(each), 300.0) for each in points]
    hard = sb.fit(snapshots, sb.Brownian(0.1))
    fit = sb.fit(snapshots, sb.Brownian(0.1), penalty=True)
    assert fit.penalty < 30 and fit.loss < hard.loss / 3 and hard.penalty is None
    assert fit.bridge.plan(1)[:, :15].sum() < 0.05 * fit.bridge.plan(1).sum()


def test_a_likelihood_recovers_a_penalty(tmp_path):
    def snapshots(penalty):
        return [sb.Cloud([0.0, 1.0, 2.0]), sb.Soft(sb.Cloud([0.0, 1.5, 3.5]), penalty)]

    counts = np.round(3e4 * np.asarray(sb.solve(snapshots(2.0), sb.Brownian(0.7)).plan()))
    fit = sb.fit(snapshots(9.0), sb.Brownian(3.0), sb.Flows(counts), penalty=True)
    sb.save(tmp_path / "fit", fit)
    for each in fit, sb.load(tmp_path / "fit"):
        np.testing.assert_allclose([each.reference.epsilon, each.penalty], [0.7, 2.0], 0.01)
        assert 0 < each.stderr[0] < 0.05 and 0 < each.stderr[1] < 0.2


def test_a_likelihood_recovers_the_scale_of_growth():
    clouds = [sb.Cloud([0.0, 1.0, 2.0]), sb.Cloud([0.0, 1.5, 2.5])]

    def growth(epsilon, scale):
        return sb.Growth(sb.Brownian(epsilon), [0.0, 1.0, -1.0], scale=scale)

    counts = np.round(1e5 * np.asarray(sb.solve(clouds, growth(0.7, 0.4)).plan()))
    fit = sb.fit(clouds, growth(2.0, 1.0), sb.Flows(counts), where=lambda r: (r.motion.epsilon, r.scale))
    np.testing.assert_allclose([fit.reference.motion.epsilon, fit.reference.scale], [0.7, 0.4], 0.01)


def test_what_cannot_be_fitted_says_why():
    clouds = [sb.Cloud([0.0, 1.0])] * 3
    for arguments, options, message in [
        ((clouds[:2], sb.Brownian(1.0)), {}, "at least three"),
        (([[1, 2]] * 3, sb.Jump(np.ones((2, 2)))), {}, "needs positions"),
        ((clouds, sb.Brownian(1.0)), {"penalty": True}, "no snapshot has a finite one"),
        ((clouds, sb.OrnsteinUhlenbeck(1.0)), {"where": lambda r: r.offset}, "positive scalars"),
        ((clouds, [sb.Brownian(1.0)] * 2, sb.NoDrift()), {}, "one reference"),
        ((clouds, sb.Drift(1.0), sb.NoDrift()), {}, "no evidence"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.fit(*arguments, **options)
