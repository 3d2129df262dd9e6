"""What can be shown without an accelerator: that its programs lower, and that they are right on a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from sbridge_jax._jax import hardware
from tests.oracles import action, entropic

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
    "leaky": lambda s: ([cloud(s, 5, 2)] * 2, sb.BirthDeath(sb.OrnsteinUhlenbeck(s, jnp.eye(2)), s, s)),
    "phase": lambda s: ([cloud(s, 5, 1)] * 3, sb.Inertial(s, resolution=(32, 32))),
    "triple": lambda s: ([cloud(s, 5, 8)] * 3, sb.ThreePoint(s)),
}


@pytest.fixture(scope="module", autouse=True)
def _as_on_an_accelerator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "CPU", hardware.ACCELERATOR)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_solve_and_its_gradient_lower_at_full_precision(kernel):
    def loss(scale):
        bridge = sb.solve(*KERNELS[kernel](scale), throw=False)
        return bridge.cost + (bridge.push(jnp.ones_like(bridge.snapshots[0].mass)) ** 2).sum()

    text = jax.jit(jax.value_and_grad(loss)).trace(1.0).lower(lowering_platforms=("cuda", "tpu")).as_text()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert products and not [line for line in products if line.count("HIGHEST") != 2]
    assert "callback" not in text and "f64" not in text and "stablehlo.while" in text


def test_bursts_of_sweeps_change_no_answer():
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
