"""What must hold for each process: hard inputs, batches and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import A, B, X, Y

AXIS, BUMP = np.arange(3.0), np.array([0.3, 1.0, -0.2])
LAYOUT = sb.resolution([sb.Grid(A, AXIS)] * 2, sb.Brownian(0.5, BUMP))
FAR, FIRST_MOVE = np.abs(AXIS[:, None] - AXIS[None]), np.arange(9).reshape(3, 3) == 1
PROCESSES = {
    "linear": lambda a, b, e, p: ([sb.Cloud(X, a), sb.Cloud(Y, b)], sb.OrnsteinUhlenbeck(e, -p, p)),
    "drift": lambda a, b, e, p: (
        [sb.Cloud(X, a), sb.Cloud(Y, b)],
        sb.Drift(e, lambda t, x: p * jnp.sin(x + t), steps=8),
    ),
    "potential": lambda a, b, e, p: (
        [sb.Grid(a, AXIS), sb.Grid(b, AXIS)],
        sb.Brownian(e, p * BUMP, resolution=LAYOUT),
    ),
    "jump": lambda a, b, e, p: ([a, b], sb.Jump(np.eye(3, k=1) + np.eye(3, k=-1) * p, e)),
    "known": lambda a, b, e, p: (
        [a, b],
        sb.Known(sb.LogLinear({"far": FAR}, {"far": -e}, stay=p), jnp.where(FIRST_MOVE, p / 20, np.nan)),
    ),
    "soft": lambda a, b, e, p: ([sb.Soft(sb.Cloud(X, a), p), sb.Soft(sb.Cloud(Y, b), 2.0)], sb.Brownian(e)),
    "turnover": lambda a, b, e, p: (
        [sb.Cloud(X, a), sb.Cloud(Y, b)],
        sb.BirthDeath(sb.Brownian(e), p / 3, p),
    ),
}


def loss(name, vector, tol=None):
    bridge = sb.solve(*PROCESSES[name](vector[:3], vector[3:6], *vector[6:]), tol=tol, throw=False)
    return jnp.where(bridge.converged, bridge.cost + (bridge.plan() ** 2).sum(), 0)


@pytest.mark.parametrize("name", PROCESSES)
def test_batches_and_derivatives(name):
    masses = [[*A, *B], [0.5, 0.5, 0, 0, 0.4, 0.6], [0.5, 1e-30, 0.5, *B], [np.nan, 1, 1, *B]]
    vectors = np.c_[masses, np.full(4, 0.5), np.ones(4)]
    direction = np.random.default_rng(0).uniform(0, 1, 8)
    with jax.enable_x64(True):
        nearby = (vectors + 1e-5 * np.arange(3)[:, None, None] * direction).reshape(-1, 8)
        here, one, two = np.array(jax.jit(jax.vmap(lambda v: loss(name, v, 1e-12)))(nearby)).reshape(3, 4)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda v: loss(name, v))))(vectors)
    assert values.dtype == np.float32 and here[:3].all() and values[3] == 0 and not gradients[3].any()
    np.testing.assert_allclose(values, here, 1e-3)
    np.testing.assert_allclose(gradients @ direction, (4 * one - two - 3 * here) / 2e-5, 1e-2)
