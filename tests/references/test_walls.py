"""A grid whose edges reflect, against the method of images."""

import jax
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import entropic

X = (np.arange(40) + 0.5) / 10
SNAPSHOTS = [sb.Grid(np.exp(-2 * X), X), sb.Grid(np.exp(-((X - 0.5) ** 2)), X)]


def reflected(x, y, variance):
    images = [x[:, None] - sign * y - 8 * k for sign in (1, -1) for k in range(-2, 3)]
    return np.exp(-np.square(images) / (2 * variance)).sum(axis=0) / np.sqrt(2 * np.pi * variance)


def test_against_images():
    bridge = sb.solve(SNAPSHOTS, sb.Brownian(0.5, walls=True))
    kernel = reflected(X, X, 0.5)
    plan, _ = entropic(-np.log(kernel), *(each.mass for each in SNAPSHOTS), 1.0)
    assert np.abs(bridge.plan() - plan).sum() < 1e-3
    z = (np.arange(400) + 0.5) / 100
    density = np.einsum("ij,zi,zj->z", plan / kernel, reflected(z, X, 0.15), reflected(z, X, 0.35))
    np.testing.assert_allclose(bridge.density(0.3, np.r_[z, -0.1, 4.1]), np.r_[density, 0, 0], rtol=1e-3)
    cells = density.reshape(40, 10).sum(axis=1) / 100
    assert np.abs(bridge.marginal(0.3) - cells).sum() < 5e-3
    drawn = np.histogram(bridge.sample(jax.random.key(0), 50_000, [0.3]), np.arange(41) / 10)[0]
    assert drawn.sum() == 50_000 and np.abs(drawn / 50_000 - cells).sum() < 0.03


def test_an_even_population_stays_even_in_a_box():
    even = sb.Grid(np.ones((6, 5)), np.arange(6), -np.arange(5))
    np.testing.assert_allclose(
        sb.solve([even, even], sb.Brownian(2.0, walls=True)).marginal(0.4), 1 / 30, rtol=1e-3
    )


def test_without_walls_the_loss_is_announced():
    bridge = sb.solve(SNAPSHOTS, sb.Brownian(0.5))
    for marginal in bridge.marginal, jax.jit(lambda t: bridge.marginal(t)):
        with pytest.warns(UserWarning, match="11% of the mass is outside"):
            marginal(0.5).block_until_ready()
            jax.effects_barrier()
