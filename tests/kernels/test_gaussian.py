import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import sbridge_jax as sb
from sbridge_jax._inputs.sites import Lattice, Scatter
from sbridge_jax._jax import hardware
from sbridge_jax._kernels.gaussian import once
from sbridge_jax._kernels.gaussian.entries import log_gaussian
from sbridge_jax._kernels.gaussian.passes import gaussian_pass, plain_matrix, plain_pass
from sbridge_jax._kernels.gaussian.separable import Separable
from sbridge_jax._solver.systems.marginals import Leak
from tests.oracles import action


def by_blocks(values, x, y):
    return gaussian_pass(values, x, y, None, tuple((count, count) for count in (1, 3, 6, 23, 90)))


def plain_if_it_says_so(values, x, y):
    passed = plain_pass(values.ravel(), plain_matrix(x, y)).reshape(-1, len(x)).T
    return jnp.where(jnp.isnan(passed), by_blocks(values, x, y), passed)


@pytest.mark.parametrize("one_pass", [by_blocks, plain_if_it_says_so])
@pytest.mark.parametrize("spacing", [0.02, 0.1, 0.15, 0.3, 0.7, 2.0, 9.0])
def test_a_pass_is_exact_however_far_the_mass_moves(dtype, spacing, one_pass):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    x, y = spacing * np.arange(70), spacing * np.cumsum(rng.uniform(0.5, 1.5, 90))[::-1]
    lone = np.where(np.arange(90)[:, None] == [0, 30, 89], 0, -1e30)
    ramps = [np.linspace(0, height, 90)[:, None] * [1, -1, 0] for height in (30, 100, 130, 900)]
    for values in lone, rng.normal(size=(90, 3)) * [1, 30, 300], *ramps:
        expected = logsumexp(values[None] - action(x, y)[..., None], axis=1)
        result = jax.jit(one_pass)(*(jnp.asarray(array, dtype) for array in (values, x, y)))
        np.testing.assert_allclose(result, expected, rtol=30 * eps, atol=3e3 * eps)


@pytest.mark.parametrize("scale", [1.0, 300.0])
def test_many_dimensions_lose_nothing_to_cancellation(scale):
    rng = np.random.default_rng(1)
    x = np.float32(scale * rng.normal(size=(20, 16)))
    y = np.float32(x + 0.1 * rng.normal(size=x.shape))
    np.testing.assert_allclose(log_gaussian(jnp.array(x), jnp.array(y)), -action(x, y), 1e-5, 1e-5)


def test_grid_readouts_do_not_form_the_plan():
    axis = np.linspace(0, 1, 256)

    def readouts(mass, key):
        bridge = sb.solve(
            [sb.Grid(mass, axis, axis), sb.Grid(mass.T, axis, axis)], sb.Brownian(0.01), throw=False
        )
        return bridge.push(mass), bridge.marginal(0.3), bridge.kl, bridge.sample(key, 1000, [0.5])

    compiled = jax.jit(readouts).lower(jnp.ones((256, 256)), jax.random.key(0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 256**4 / 50


@pytest.mark.parametrize("width", [6.0, 400.0], ids=["blocks", "one by one"])
def test_from_a_large_lattice_to_scattered_points(width):
    rng = np.random.default_rng(0)
    axes = width * np.linspace(1, -1, 110), np.sort(rng.uniform(-20, 20, 90))
    lattice = Lattice(tuple(jnp.asarray(axis, "float32") for axis in axes))
    cells = np.asarray(lattice.points(), float)
    points = np.float32(rng.uniform(-1.2, 1.2, (70, 2)) * [width, 20])
    potential, mass = np.float32(cells @ [3.0, -5.0]), np.float32(rng.uniform(size=len(cells)) > 0.3)

    def total(points):
        log_sums = once.log_apply(Scatter(points), lattice, jnp.asarray(potential), jnp.asarray(mass))
        return log_sums.sum(), log_sums

    slopes, found = jax.jit(jax.grad(total, has_aux=True))(points)
    terms = np.where(mass > 0, potential - ((points[:, None] - cells[None]) ** 2).sum(axis=2) / 2, -np.inf)
    np.testing.assert_allclose(found, logsumexp(terms, axis=1), rtol=2e-6, atol=1e-4)
    np.testing.assert_allclose(slopes, softmax(terms, axis=1) @ cells - points, atol=2e-3, rtol=1e-4)


def test_a_pass_in_tiles_of_lines(monkeypatch):
    monkeypatch.setattr(hardware, "CPU", hardware.CPU._replace(tile=2**12))
    rng = np.random.default_rng(0)
    x, y, shifts = np.linspace(-9, 9, 61), np.linspace(-8, 8, 57), rng.normal(size=203)
    values = 30 * rng.normal(size=(57, 203))
    found = gaussian_pass(*(jnp.asarray(each, "float32") for each in (values, x, y, shifts)), ((4, 4),))
    wanted = logsumexp(values - (x[:, None, None] - y[:, None] - shifts) ** 2 / 2, axis=1)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_leak_does_not_hide_the_underflow_of_a_row():
    axis = jnp.linspace(0, 60, 40)
    kernel = Separable(Lattice((axis, axis)), Lattice((axis, axis)))
    even = jnp.full(1600, 1 / 1600)
    corner = jnp.zeros(1600).at[0].set(1)
    rows = Leak(even, jnp.asarray(0.1), jnp.zeros(1600), jnp.ones(1600))
    plain, blocked = (
        kernel.sweeper(False).absorb(jnp.zeros(1600), jnp.asarray(1.0), rows, corner, False).forms
    )
    assert not jax.jit(plain)(jnp.zeros(1600)).exact
    assert np.isfinite(jax.jit(blocked)(jnp.zeros(1600)).rows).all()
