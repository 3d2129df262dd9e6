import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import A, B, X, Y, action, entropic
from tests.problems import KINDS


def truth(x, y, a, b, epsilon, costs=action):
    ab, aa, bb = (entropic(costs(*points), *masses, epsilon)[1] for points, masses in
                  [((x, y), (a, b)), ((x, x), (a, a)), ((y, y), (b, b))])  # fmt: skip
    return ab - aa / 2 - bb / 2


def uphill(x, y):
    return (x - y) ** 2 + jnp.sin(2 * x - y)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("cloud", "float32"), ("plane", "float64"), ("function", "float32"), ("asymmetric", "float64")],
    indirect=["dtype"],
)
def test_value_and_gradient(dtype, kind):
    def divergence(vector):
        x, y, a, b = vector[:-1].reshape(4, 3)
        snapshots, reference = KINDS.get(kind, KINDS["cloud"])(x, y, a, b, vector[-1])
        return sb.divergence(*snapshots, sb.Gibbs(uphill, vector[-1]) if kind == "asymmetric" else reference)

    def true_divergence(vector):
        costs = (
            (lambda x, y: (x[:, None] - y) ** 2 + np.sin(2 * x[:, None] - y))
            if kind == "asymmetric"
            else action
        )
        return truth(*vector[:-1].reshape(4, 3), vector[-1], costs)

    function, tolerance = jax.jit(jax.value_and_grad(divergence)), 1e-3 if dtype == np.float32 else 1e-5
    # At the smaller epsilon each self term is the identity to rounding, which must not trouble its gradient.
    for a, epsilon in [(A, 0.5), ([0.4, 0.6, 0], 0.5), (A, 0.01)][: 2 if kind == "asymmetric" else 3]:
        vector = np.concatenate([X, Y, a, B, [epsilon]])
        value, gradient = function(jnp.asarray(vector))
        here = true_divergence(vector)
        slopes = [(true_divergence(vector + move) - here) / 1e-8 for move in 1e-8 * np.eye(13)]
        assert value == pytest.approx(here, tolerance)
        np.testing.assert_allclose(
            gradient, slopes, atol=10 * tolerance if dtype == np.float32 else tolerance
        )


def test_a_cloud_against_itself(dtype):
    points = jnp.asarray(np.random.default_rng(0).normal(size=(50, 2)))
    function = jax.jit(
        jax.value_and_grad(lambda x, e: sb.divergence(sb.Cloud(x), sb.Cloud(points), sb.Brownian(e)))
    )
    for epsilon in (100.0, 0.5, 0.01):
        value, gradient = function(points, epsilon)
        assert abs(value) < 5e-5 and np.abs(gradient).sum() < 1e-3


def test_the_hessian_of_a_shift():
    def shifted(move):
        return sb.divergence(sb.Cloud(X + move), sb.Cloud(Y, B), sb.Brownian(0.05), times=[0, 2])

    assert jax.hessian(shifted)(0.3) == pytest.approx(1 / 2, 1e-2)


def test_failures():
    with pytest.raises(ValueError, match="The mass of b has a negative"):
        sb.divergence(sb.Cloud(X), sb.Cloud(Y, -B), sb.Brownian(0.5))

    def total(epsilon, masses):
        values = jax.vmap(
            lambda b: sb.divergence(sb.Cloud(X), sb.Cloud(Y, b), sb.Brownian(epsilon), throw=False)
        )(masses)
        return jnp.where(jnp.isnan(values), 0, values).sum(), values

    slope, values = jax.grad(total, has_aux=True)(0.5, np.stack([B, -B]))
    assert np.isnan(values).tolist() == [False, True]
    assert slope == pytest.approx((truth(X, Y, A, B, 0.5001) - truth(X, Y, A, B, 0.4999)) / 2e-4, 1e-2)
