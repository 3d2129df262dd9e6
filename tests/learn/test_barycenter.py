"""Barycenters against the Gaussian closed form, POT and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import sbridge_jax as sb

X = np.linspace(-5, 5, 121)
MEANS, SPREADS, WEIGHTS = np.array([-1.0, 1.5, 0.0]), np.array([0.4, 0.9, 0.6]), np.array([0.5, 0.3, 0.2])
QUANTILES = norm.ppf((np.arange(60) + 0.5) / 60)
QUANTILES /= QUANTILES.std()


def closed_form(means, spreads, weights, epsilon):
    """The mean and deviation of the debiased barycenter: Janati, Cuturi and Gramfort, Theorem 3."""
    weights = weights / weights.sum()

    def excess(s):
        return weights @ np.sqrt(epsilon**2 + 4 * spreads**2 * s**2) - np.sqrt(epsilon**2 + 4 * s**4)

    return np.array([weights @ means, brentq(excess, 0.1, 2)])


def found(kind, means, spreads, weights, epsilon):
    if kind == "grid":
        snapshots = [
            sb.Grid(jnp.exp(-(((X - m) / s) ** 2) / 2), X) for m, s in zip(means, spreads, strict=True)
        ]
    else:
        snapshots = [sb.Cloud(m + s * QUANTILES) for m, s in zip(means, spreads, strict=True)]
    result = sb.barycenter(snapshots, sb.Brownian(epsilon), weights)
    points = result.sites().points()[:, 0]
    mean = result.mass @ points
    return jnp.stack([mean, jnp.sqrt(result.mass @ (points - mean) ** 2)])


@pytest.mark.parametrize("kind", ["grid", "cloud"])
def test_gaussians_and_their_derivatives(kind):
    def of(function, vector):
        return function(vector[:3], vector[3:6], vector[6:9], vector[9])

    def ours(vector):
        return of(lambda *parts: found(kind, *parts), vector)

    vectors = np.array([[*MEANS, *SPREADS, *WEIGHTS, epsilon] for epsilon in (0.02, 0.3, 1.0)])
    wanted = [of(closed_form, each) for each in vectors]
    np.testing.assert_allclose(jax.vmap(ours)(vectors), wanted, atol=4e-3)
    slopes = [(of(closed_form, vectors[1] + 1e-6 * each) - wanted[1]) / 1e-6 for each in np.eye(10)]
    np.testing.assert_allclose(jax.jit(jax.jacrev(ours))(vectors[1]).T, slopes, atol=0.015)


def test_images_agree_with_pot_and_have_a_derivative():
    axis = np.linspace(0, 1, 40)
    x, y = np.meshgrid(axis, axis, indexing="ij")
    images = np.stack(
        [
            np.exp(-((x - a) ** 2 / 0.02 + (y - b - c * (x - a)) ** 2 / 0.01))
            for a, b, c in [(0.35, 0.4, 0.5), (0.6, 0.6, -0.3)]
        ]
    )
    images /= images.sum(axis=(1, 2), keepdims=True)

    def ours(weight):
        grids = [sb.Grid(each, axis, axis) for each in images]
        return sb.barycenter(grids, sb.Brownian(0.002), jnp.stack([weight, 1 - weight])).mass

    theirs = ot.bregman.convolutional_barycenter2d_debiased(
        images, 0.004, np.array([0.3, 0.7]), stabThr=1e-300
    )
    assert np.abs(ours(0.3) - theirs).sum() < 0.01
    assert jax.grad(lambda weight: (ours(weight) * x).sum())(0.3) == pytest.approx(
        ((images[0] - images[1]) * x).sum(), 0.01
    )


def test_a_cost_matrix_with_labels():
    ages = pd.Index([f"age {k}" for k in range(30)])
    cost = pd.DataFrame(np.subtract.outer(np.arange(30), np.arange(30)) ** 2.0, ages, ages)
    table = pd.DataFrame(
        {name: norm.pdf(np.arange(30), at, 3) for name, at in [("young", 10), ("old", 18)]}, ages
    )
    theirs = ot.bregman.barycenter_debiased(
        np.array(table / table.sum()), np.array(cost), 4.0, [0.25, 0.75], stopThr=1e-7
    )
    ours = sb.barycenter(table.sample(frac=1, random_state=0), sb.Gibbs(cost, 4.0), {"old": 3, "young": 1})
    assert np.abs(ours[ages] - theirs).sum() < 0.01
    with pytest.raises(ValueError, match="symmetric"):
        sb.barycenter(table, sb.Gibbs(cost * np.tri(30), 4.0))


def test_clouds_far_from_the_origin_and_one_alone():
    points = np.random.default_rng(0).normal(size=(40, 2))
    result = sb.barycenter([sb.Cloud(points + 5e6), sb.Cloud(points + 5e6 + 4)], sb.Brownian(0.1))
    np.testing.assert_allclose(result.exact_points(), points + 5e6 + 2, rtol=0, atol=0.01)
    np.testing.assert_allclose(sb.barycenter([sb.Cloud(points)], sb.Brownian(0.1)).points, points, atol=0.01)


def test_failures():
    grids = [sb.Grid(norm.pdf(X, mean), X) for mean in (-1, 1)]
    reference = sb.Brownian(0.1)
    for weights in [1, -1], [0, 0], [np.nan, 1], [1, 1, 1]:
        with pytest.raises(ValueError, match="weights"):
            sb.barycenter(grids, reference, weights)
    with pytest.raises(ValueError, match="other cells"):
        sb.barycenter([grids[0], sb.Grid(norm.pdf(X), X + 1)], reference)
    with pytest.raises(TypeError, match="needs sb.Brownian"):
        sb.barycenter(grids, sb.Inertial(1.0))
    with pytest.raises(sb.BridgeError, match="max_steps"):
        sb.barycenter(grids, reference, max_steps=2)
    assert np.isnan(sb.barycenter(grids, reference, max_steps=2, throw=False).mass).all()
