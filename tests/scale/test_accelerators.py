"""What can be shown without an accelerator: that its programs lower, and that they are right on a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import sbridge_jax as sb
from sbridge_jax._jax import hardware
from sbridge_jax._numerics.reductions import bincount
from tests.oracles import action, assert_solves, entropic, gaussian

AXIS = np.linspace(0, 1, 130, dtype=np.float32)
FEW = AXIS[::32]
WALK = sb.resolution([sb.Grid(np.ones(5), FEW)] * 2, sb.Brownian(0.5, FEW))


def cloud(scale, size, dimension):
    return sb.Cloud(scale * jnp.ones((size, dimension)))


KERNELS = {
    "dense": lambda s: ([cloud(s, 20, 8)] * 2, sb.Brownian(s)),
    "matrix": lambda s: ([s * FEW] * 2, sb.Gibbs(s * jnp.eye(5))),
    "streamed": lambda s: ([cloud(s, 20_000, 9)] * 2, sb.Brownian(s)),
    "separable": lambda s: ([sb.Grid(jnp.ones((130, 130)), AXIS, AXIS)] * 2, sb.Brownian(s)),
    "walk": lambda s: ([sb.Grid(FEW, FEW)] * 2, sb.Brownian(s, FEW, resolution=WALK)),
    "jump": lambda s: ([FEW] * 2, sb.Jump(jnp.ones((5, 5)), s)),
    "graph": lambda s: ([jnp.ones(300)] * 2, sb.Jump.graph(sparse.eye_array(300, k=1), s)),
    "leaky": lambda s: ([cloud(s, 5, 2)] * 2, sb.BirthDeath(sb.OrnsteinUhlenbeck(s, jnp.eye(2)), s, s)),
    "phase": lambda s: ([cloud(s, 5, 1)] * 3, sb.Inertial(s, resolution=(32, 32))),
    "triple": lambda s: ([cloud(s, 170, 8)] * 3, sb.ThreePoint(s)),
}


ACCELERATED = jax.make_user_context(False)  # keeps these traces apart from the other tests'


@pytest.fixture(scope="module", autouse=True)
def _as_on_an_accelerator():
    with pytest.MonkeyPatch.context() as patch, ACCELERATED(True):
        patch.setattr(hardware, "CPU", hardware.ACCELERATOR)
        yield


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_solve_and_its_gradient_lower_at_full_precision(kernel):
    def loss(scale):
        bridge = sb.solve(*KERNELS[kernel](scale), throw=False)
        return bridge.cost + (bridge.push(jnp.ones_like(bridge.snapshots[0].mass)) ** 2).sum()

    text = jax.jit(jax.value_and_grad(loss)).trace(1.0).lower(lowering_platforms=("cuda", "tpu")).as_text()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert products and not [line for line in products if line.count("HIGHEST") != 2]
    assert "callback" not in text and "f64" not in text and "stablehlo.while" in text


def test_several_sweeps_between_tests_change_no_answer():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 3, 30, 2))

    def loss(epsilon, x, y):
        bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(epsilon))
        return (bridge.plan() ** 2).sum()

    def exact(epsilon):
        return np.array(
            [(entropic(action(*z), *np.ones((2, 30)), epsilon)[0] ** 2).sum() for z in zip(x, y, strict=True)]
        )

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0, 0)))(0.025, x, y)
    np.testing.assert_allclose(values, exact(0.025), 1e-3)
    np.testing.assert_allclose(slopes, (exact(0.02501) - exact(0.02499)) / 2e-5, 1e-2)


def test_each_form_of_a_grid_sweep():
    axis = np.linspace(0, 1, 40)
    a, b = (np.outer(gaussian(axis, centre, 0.1) + 1e-3, 1 + axis) for centre in (0.2, 0.7))
    plans = jax.jit(lambda epsilon: sb.solve([sb.Grid(m, axis, axis) for m in (a, b)], sb.Brownian(epsilon)))
    # From plain products, through blocks, to the log-sum-exp.
    for epsilon in 1e-1, 1e-3, 2e-4:
        bridge = plans(epsilon)
        plan = np.asarray(bridge.plan(), float)
        assert np.abs(plan.sum(0) - b.ravel() / b.sum()).sum() <= bridge.error < 1e-3
        assert np.abs(plan.sum(1) - a.ravel() / a.sum()).sum() <= bridge.error


@pytest.mark.parametrize(("dimension", "sizes"), [(2, (320, 320)), (6, (300, 333))])
def test_each_form_of_a_streamed_sweep(streaming, dimension, sizes):
    streaming()
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(n, dimension)) + 9 * (np.arange(n) % 10)[:, None] for n in sizes)
    solve = jax.jit(lambda y, b, epsilon: sb.solve([sb.Cloud(x), sb.Cloud(y, b)], sb.Brownian(epsilon)))
    b = np.float32(np.arange(len(y)) > 0)
    # Strips that skip blocks, whole ones, and with far padding differences in place of a product.
    for padding, epsilon in (0, 2.0), (0, 500.0), (1e5, 2.0):
        y[0] = padding
        assert_solves(solve(y, b, epsilon), action(x, y), np.ones(len(x)), b, epsilon)


def test_sums_over_bins_need_no_atomic_addition():
    rng = np.random.default_rng(0)
    bins, weights = rng.integers(0, 40, 1000) ** 2 // 40, np.float32(rng.normal(size=1000))
    summed = jax.jit(bincount, static_argnums=2).trace(bins, weights, 50)
    assert "scatter-add" not in str(summed.jaxpr)
    np.testing.assert_allclose(
        summed.lower().compile()(bins, weights), np.bincount(bins, weights, 50), atol=1e-4
    )


def test_no_readout_needs_an_lu_decomposition():
    def marginal(matrix):
        snapshots = [sb.Grid(np.ones((5, 5)), FEW, FEW)] * 2
        return sb.solve(snapshots, sb.OrnsteinUhlenbeck(0.5, matrix), throw=False).marginal(0.5)

    assert not re.search(r"= lu\b", str(jax.make_jaxpr(marginal)(np.ones((2, 2)))))
