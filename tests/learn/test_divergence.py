import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import A, B, X, Y, action, entropic, soft_paths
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


def test_histograms_at_the_minimum(dtype):
    costs = np.abs(X[:, None] - X)
    gradient = jax.jit(jax.grad(lambda a, epsilon: sb.divergence(a, B, sb.Gibbs(costs, epsilon))))
    for epsilon in 0.5, 0.05, 0.001:
        np.testing.assert_allclose(gradient(B, epsilon), 0, atol=1e-4)


def test_between_soft_snapshots(dtype):
    def divergence(x, a):
        return sb.divergence(sb.Soft(sb.Cloud(x, a), 0.7), sb.Soft(sb.Cloud(Y, B), 0.7), sb.Brownian(0.3))

    def true_divergence(x, a):
        pairs = [((x, Y), (a, B)), ((x, x), (a, a)), ((Y, Y), (B, B))]
        ab, aa, bb = (soft_paths(action(*points), masses, (0.7, 0.7), 0.3)[1] for points, masses in pairs)
        return ab - aa / 2 - bb / 2 + 0.3 * (a.sum() - B.sum()) ** 2 / 2

    function = jax.jit(jax.value_and_grad(divergence, (0, 1)))
    for x, a in (X, 2 * A), (Y, B):
        value, gradient = function(x, a)
        move = 1e-5 * np.array([[1, -2, 0.5], [2, 1, -3]])
        ahead, behind = (true_divergence(x + way[0], a + way[1]) for way in (move, -move))
        assert value == pytest.approx((ahead + behind) / 2, abs=1e-4)
        assert np.vdot(gradient, move) == pytest.approx((ahead - behind) / 2, abs=1e-8)
    with pytest.raises(ValueError, match="both must be Soft"):
        sb.divergence(sb.Soft(sb.Cloud(X), 1.0), sb.Cloud(Y), sb.Brownian(0.3))


def test_a_warm_start_solves_only_what_has_changed():
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 60, 2)))

    def loss(x, y, epsilon, init):
        return sb.divergence(sb.Cloud(x), sb.Cloud(y), sb.Brownian(epsilon), init=init, return_state=True)

    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))
    state = step(x, y, 0.1, None)[0][1]
    for moved, target, epsilon, again in (
        (1.01 * x, y, 0.1, False),
        (x, 1.01 * y, 0.1, True),
        (x, y, 0.11, True),
    ):
        (cold, fresh), wanted = step(moved, target, epsilon, None)
        (warm, reused), found = step(moved, target, epsilon, state)
        assert reused.status == sb.Status.converged and reused.steps[0] < fresh.steps[0]
        assert (reused.steps[2] > 0) == again
        assert warm == pytest.approx(float(cold), 1e-4)
        for mine, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(mine, theirs, atol=2e-4)
    with pytest.raises(ValueError, match="other shapes"):
        loss(x[1:], y, 0.1, state)
