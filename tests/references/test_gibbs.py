import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import sbridge_jax as sb
from tests.oracles import A, B, X, Y, assert_solves

ONE_WAY = np.array([[0, np.inf], [1, 0]])


def test_forbidden_moves(dtype):
    assert_solves(sb.solve([[0.3, 0.7], [0.6, 0.4]], sb.Gibbs(ONE_WAY)), ONE_WAY, [0.3, 0.7], [0.6, 0.4], 1.0)


@pytest.mark.parametrize(
    ("costs", "a", "b"),
    [
        (ONE_WAY, [0.6, 0.4], [0.3, 0.7]),
        (ONE_WAY, [0.505, 0.495], [0.5, 0.5]),
        ([[np.inf, np.inf], [1, 0]], [0.5, 0.5], [0.5, 0.5]),
        ([[0, np.inf], [1, np.inf]], [0.5, 0.5], [0.5, 0.5]),
    ],
)
def test_infeasibility_is_found_quickly(dtype, costs, a, b):
    with pytest.raises(sb.BridgeError, match="infeasible"):
        sb.solve([a, b], sb.Gibbs(costs), max_steps=300)


def test_an_asymmetric_cost_and_its_kl(dtype):
    rng = np.random.default_rng(0)
    costs, b = rng.normal(size=(3, 5)) + 100, rng.uniform(size=5)
    bridge = sb.solve([B, b], sb.Gibbs(costs, 0.3))
    assert_solves(bridge, costs, B, b, 0.3)
    plan, reference = bridge.plan(), B[:, None] * jax.nn.softmax(-costs / 0.3, axis=1)
    assert bridge.kl == pytest.approx(float((plan * np.log(plan / reference)).sum()), abs=1e-3)
    np.testing.assert_allclose(bridge.marginal(1), b / b.sum(), rtol=1e-6)
    states = bridge.sample(jax.random.key(0), 100_000)
    np.testing.assert_allclose(np.histogram2d(*states.T, [range(4), range(6)])[0] / 1e5, plan, atol=5e-3)


class Power(eqx.Module):
    exponent: jax.Array

    def __call__(self, x, y):
        return jnp.abs(x - y).sum() ** self.exponent


def test_callable_costs_pass_through_jit():
    for cost in (Power(jnp.array(1.5)), lambda x, y: jnp.abs(x - y) ** 1.5):
        bridge = jax.jit(sb.solve)([sb.Cloud(X), sb.Grid(B, Y)], sb.Gibbs(cost, 0.5))
        assert_solves(bridge, np.abs(X[:, None] - Y) ** 1.5, A, B, 0.5)


def test_refusals():
    bridge = sb.solve([A, B], sb.Gibbs(np.eye(3)))
    for call, message in [
        (lambda: bridge.marginal(0.5), "no times between"),
        (lambda: bridge.drift(0.5, X), "no times between"),
        (lambda: bridge.sample(jax.random.key(0), 2, [0.5]), "no times between"),
        (lambda: sb.solve([A, B], sb.Gibbs(np.full((3, 3), np.nan))), "cost holds NaN"),
        (lambda: sb.solve([A, B], sb.Gibbs(ONE_WAY)), r"cost has shape \(2, 2\)"),
        (lambda: sb.solve([[1, 1]] * 2, sb.Gibbs(sparse.eye_array(3))), r"has shape \(3, 3\)"),
        (lambda: sb.Gibbs(sparse.csr_array((3, 3))), "from 1 to"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
