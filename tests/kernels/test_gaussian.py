import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import sbridge_jax as sb
from sbridge_jax._kernels.gaussian.entries import log_gaussian
from sbridge_jax._kernels.gaussian.passes import gaussian_pass, plain_matrix, plain_pass
from tests.oracles import action


def by_blocks(values, x, y):
    return gaussian_pass(values, x, y, None, tuple((count, count) for count in (1, 3, 6, 23, 90)))


def plain_if_it_says_so(values, x, y):
    passed, underflows = plain_pass(values.ravel(), plain_matrix(x, y))
    passed = passed.reshape(-1, len(x)).T
    return jnp.where(underflows, by_blocks(values, x, y), passed)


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
