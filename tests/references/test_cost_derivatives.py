"""Costs that have a kink where two points coincide, and costs that have no derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import action, entropic

X, Y = np.random.default_rng(0).normal(size=(2, 5, 2))
EVEN = np.ones(5)


def true_divergence(x, y, weight):
    def cost(x, y):
        return entropic(weight * np.sqrt(2 * action(x, y)) + weight**2 * action(x, y), EVEN, EVEN, 0.3)[1]

    return cost(x, y) - cost(x, x) / 2 - cost(y, y) / 2


def test_a_norm_through_the_divergence(dtype):
    def divergence(x, weight):
        def cost(p, q):
            return weight * jnp.linalg.norm(p - q) + weight**2 * ((p - q) ** 2).sum() / 2

        return sb.divergence(sb.Cloud(x), sb.Cloud(Y), sb.Gibbs(cost, 0.3))

    gradient = jax.jit(jax.grad(divergence, (0, 1)))
    # Central differences give the middle slope at a kink.
    for x in X, np.concatenate([Y[:2], X[2:]]), Y:
        by_x, by_weight = gradient(x, 1.5)
        moves = 1e-6 * np.eye(11)
        wanted = [
            np.subtract(
                *(true_divergence(x + way[:10].reshape(5, 2), Y, 1.5 + way[10]) for way in (move, -move))
            )
            for move in moves
        ]
        np.testing.assert_allclose([*by_x.ravel(), by_weight], np.array(wanted) / 2e-6, atol=1e-3)


def test_a_cost_with_no_derivative_fails_by_name():
    def solve(x, weight, throw):
        reference = sb.Gibbs(lambda p, q: weight * jnp.sqrt(p[0]) * q[0])
        return sb.solve([sb.Cloud(x), sb.Cloud(Y)], reference, throw=throw)

    good, bad = np.abs(X), np.abs(X) * (np.arange(5) > 0)[:, None]
    assert solve(bad, 1.0, True).converged
    with pytest.raises(sb.BridgeError, match="derivative that is NaN or infinite"):
        jax.grad(lambda x: solve(x, 1.0, True).cost)(bad)

    def total(batch, weight):
        bridges = jax.vmap(lambda x: solve(x, weight, False))(batch)
        return jnp.where(bridges.converged, bridges.cost, 0).sum(), bridges

    (by_x, by_weight), bridges = jax.jit(jax.grad(total, (0, 1), has_aux=True))(np.stack([good, bad]), 1.0)
    assert bridges.status.tolist() == [sb.Status.converged, sb.Status.no_derivative]
    assert np.isfinite(by_x).all() and not by_x[1].any()
    costs = np.sqrt(good[:, :1]) * Y[None, :, 0]
    assert by_weight == pytest.approx((entropic(costs, EVEN, EVEN, 1.0)[0] * costs).sum(), 1e-3)
