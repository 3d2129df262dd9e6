"""Smoothed bridges, and batches for bridge matching."""

import jax
import numpy as np
import pytest

import sbridge_jax as sb
from benchmarks.generalising import KnownBridge, gaussians

KEY = jax.random.key(0)


def test_a_smoothed_bridge_between_gaussians_is_as_good_as_a_gaussian_fit():
    errors, _ = gaussians(dimension=12, size=280, epsilon=0.3)
    assert errors["`smoothed`"] < 1.3 * errors["A Gaussian fit"] < errors["`expect`"] / 5


@pytest.fixture(scope="module")
def mixture():
    rng = np.random.default_rng(1)
    known = KnownBridge.of(3, rng)
    x, y = known.starts(1500, rng), known.ends(1500, rng)
    bridge = sb.solve([sb.Cloud(x + 100), sb.Cloud(y + 100), sb.Cloud(y + 103)], sb.Brownian(0.5), [1, 3, 4])
    return known, y + 100, bridge.smoothed(KEY)


def test_a_known_mixture_is_recovered(mixture):
    known, _, smoothed = mixture
    new = known.starts(200, np.random.default_rng(2))
    (mean, covariance), (guess, spread) = known.moments(new), smoothed.moments(new + 100)
    assert smoothed.components[0] >= 4 and ((guess - 100 - mean) ** 2).sum() < 0.02 * (mean**2).sum()
    assert np.linalg.norm(spread - covariance) < 0.15 * np.linalg.norm(covariance)


def test_its_paths_drift_and_moments_agree(mixture):
    _, seen, smoothed = mixture
    start = np.array([100.3, 99.8, 100.1])
    paths = np.asarray(smoothed.sample(KEY, 20_000, [3, 2, 1], start=start), float)
    (mean,), (covariance,) = smoothed.moments(start[None])
    assert (
        np.allclose(paths[:, 2], start)
        and not np.isin(np.float32(paths[:, 0]), np.float32(seen)).all(axis=1).any()
    )
    np.testing.assert_allclose(paths[:, 0].mean(axis=0), mean, atol=0.08)
    np.testing.assert_allclose(np.cov(paths[:, 0].T), covariance, atol=0.25)

    @jax.jit
    def euler(x, t, key):
        return x + 0.01 * smoothed.drift(t, x) + (0.5 * 0.01) ** 0.5 * jax.random.normal(key, x.shape)

    x = np.tile(start, (20_000, 1))
    for k, key in enumerate(jax.random.split(KEY, 100)):
        x = euler(x, 1 + k / 100, key)
    np.testing.assert_allclose(np.cov(x.T), np.cov(paths[:, 1].T), atol=0.1)
    np.testing.assert_allclose(x.mean(axis=0), paths[:, 1].mean(axis=0), atol=0.05)
    last = smoothed.sample(KEY, 5000)[:, 2]
    np.testing.assert_allclose(last.mean(axis=0), seen.mean(axis=0) + 3, atol=0.15)
    with pytest.raises(ValueError, match="outside"):
        smoothed.drift(5, start[None])


@pytest.mark.parametrize("target", ["forward", "backward", "flow"])
def test_matching_targets_average_to_the_drift(target):
    clouds = [sb.Cloud([-1.0, 1.0]), sb.Cloud([-2.0, 0.0, 3.0]), sb.Cloud([1.0, 2.0])]
    bridge = sb.solve(clouds, sb.Brownian(0.7), [1, 2, 5])
    t, x, targets = jax.jit(lambda key: bridge.matching_batch(key, 100_000, target))(KEY)
    ways = {"forward": [bridge.drift], "backward": [bridge.backward_drift]}
    drifts = [jax.vmap(way)(t, x[:, None])[:, 0] for way in ways.get(target, sum(ways.values(), []))]
    residuals = np.asarray(targets - sum(drifts) / len(drifts))[:, 0]
    for probe in np.ones_like(t), x[:, 0], np.sin(3 * t) * x[:, 0], drifts[0][:, 0].clip(-3, 3):
        assert abs((residuals * probe).mean()) < 4 * (residuals * probe).std() / len(t) ** 0.5
    assert (t < 2).mean() == pytest.approx(0.25, abs=0.01)


def test_a_batch_is_data_and_both_need_free_brownian_motion():
    def loss(shift):
        bridge = sb.solve([sb.Cloud([0.0, 1.0]), sb.Cloud(shift + np.array([0.0, 2.0]))], sb.Brownian(0.5))
        return bridge.matching_batch(KEY, 4)[2].sum()

    assert jax.grad(loss)(1.0) == 0
    bridge = sb.solve([sb.Cloud([0.0]), sb.Cloud([1.0])], sb.OrnsteinUhlenbeck(0.5))
    for call in lambda: bridge.smoothed(KEY), lambda: bridge.matching_batch(KEY, 4):
        with pytest.raises(ValueError, match="sb.Brownian"):
            call()
