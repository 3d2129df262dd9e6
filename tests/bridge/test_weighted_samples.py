"""Gradients of expectations over sampled paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import A, B, X, Y

KEY = jax.random.key(0)
LINE = np.linspace(-2, 2, 9)
HILL = LINE**2 / 8
WALK = sb.resolution([sb.Grid(np.ones(9), LINE)] * 2, sb.Brownian(0.8, HILL))


def bumps(shift, *axes):
    profiles = [jnp.exp(-((LINE - centre) ** 2)) for centre in (0, shift)]
    return [sb.Grid(each if len(axes) == 1 else jnp.outer(each, each), *axes) for each in profiles]


def clouds(shift):
    return [sb.Cloud(X, A), sb.Cloud(Y + shift, B ** (1 + shift)), sb.Cloud(X, B)]


PROBLEMS = {
    "clouds": lambda e, shift: (clouds(shift), sb.Brownian(e)),
    "plane": lambda e, shift: (bumps(shift, LINE, LINE), sb.Brownian(e)),
    "potential": lambda e, shift: (bumps(shift, LINE), sb.Brownian(e, HILL, resolution=WALK)),
    "jump": lambda e, shift: (bumps(shift, LINE), sb.Jump(np.eye(9, k=1) + np.eye(9, k=-1), 4 * e)),
    "three-point": lambda e, shift: (clouds(shift), sb.ThreePoint(20 * e)),
    "inertial": lambda e, shift: (clouds(shift), sb.Inertial(100 * e, resolution=(24, 40))),
}


@pytest.mark.parametrize("kind", PROBLEMS)
def test_weights_make_the_gradient_unbiased(kind):
    def statistic(parameters):
        bridge = sb.solve(*PROBLEMS[kind](*parameters))
        paths, weights = bridge.sample(
            KEY, 40_000 if kind == "potential" else 100_000, [0.0, 0.3], weighted=True
        )
        values = (paths[:, 1, 0] - paths[:, 0, 0]) ** 2 + paths[:, 1, 0]
        # Taking off the mean changes no expectation, and removes most of the noise.
        mean = jax.lax.stop_gradient(values.mean())
        return mean + (weights * (values - mean)).mean(), weights

    at = np.float32([0.8, 0.5])
    function = jax.jit(jax.value_and_grad(statistic, has_aux=True))
    (_, weights), gradient = function(at)
    wanted = [
        (function(at + move)[0][0] - function(at - move)[0][0]) / 0.2 for move in 0.1 * np.eye(2, dtype="f")
    ]
    assert (weights == 1).all()
    np.testing.assert_allclose(gradient, wanted, atol=0.04)


def test_paths_alone_refuse_a_derivative_that_would_change_the_plan():
    def paths(epsilon, t=0.5, as_data=lambda bridge: bridge):
        return as_data(sb.solve(clouds(0)[:2], sb.Brownian(epsilon))).sample(KEY, 20_000, jnp.array([t]))

    for derivative in jax.grad(lambda e: paths(e).mean()), jax.jit(jax.jacfwd(lambda e: paths(e).mean())):
        with pytest.raises(ValueError, match="weighted=True"):
            derivative(0.5)
    with pytest.raises(ValueError, match="weighted=True"):
        jax.grad(lambda e: jnp.asarray(X)[sb.solve([A, B], sb.Gibbs(np.eye(3), e)).sample(KEY, 9)].mean())(
            0.5
        )

    assert jax.grad(lambda t: paths(0.0625, t).mean())(0.5) == pytest.approx(B @ Y - A @ X, abs=0.02)
    mean = pytest.approx(float(paths(0.5).mean()), 1e-4)
    assert jax.grad(lambda e: e * paths(e, as_data=jax.lax.stop_gradient).mean())(0.5) == mean
    assert jax.jit(jax.grad(lambda e: e * jax.lax.stop_gradient(paths(e)).mean()))(0.5) == mean
