import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import sbridge_jax as sb
from sbridge_jax._kernels.gaussian.envelope import Envelope
from sbridge_jax._kernels.gaussian.tree import in_blocks, tree_order
from tests.oracles import action, assert_solves


@pytest.mark.parametrize("scale", [0.3, 10.0, 300.0])
def test_the_bound_on_what_a_block_holds(float64, scale):
    rng = np.random.default_rng(0)
    x, y = scale * rng.uniform(size=(8, 2)) / 9, scale * rng.uniform(size=(512, 2))
    mass = rng.uniform(size=512) ** 8 * (rng.uniform(size=512) < 0.7)
    potential = y @ [0.3 * scale, 0] + rng.normal(size=512)
    order = tree_order(jnp.array(y))
    assert sorted(order) == list(range(512))
    points, *weights = (in_blocks(jnp.array(part), order, 16) for part in (y, potential, mass))
    envelope = Envelope.of(points.swapaxes(1, 2), *weights)
    bounds = np.array(envelope.log_shares(jnp.array(x)))
    in_box = envelope.log_shares_in(
        jnp.array([(x.max(0) + x.min(0)) / 2]), jnp.array([np.ptp(x, axis=0) / 2]), 1.0
    )
    logits = np.where(mass > 0, potential - action(x, y), -np.inf)
    shares = logits + np.log(mass.sum()) - logsumexp(logits, b=mass, axis=1, keepdims=True)
    assert (in_box[0][0] >= shares[:, order].reshape(8, -1, 16).max(axis=(0, 2)) - 1e-9).all()
    assert (bounds >= shares[:, order].reshape(8, -1, 16).max(axis=(0, 2)) - 1e-9).all()
    assert scale < 300 or (bounds < -36).mean() > 0.7


def hard_clouds(dimension):
    """Clusters far apart in units of the noise, with an outlier, a faint point and far padding."""
    rng = np.random.default_rng(1)
    x, y = (rng.normal(size=(n, dimension)) + 20 * (np.arange(n) % 4)[:, None] for n in (300, 333))
    a, b = rng.uniform(size=300), rng.uniform(size=333)
    y[0], b[1], a[:20], x[:10], b[-30:], y[-9:] = 90, 1e-30, 0, 1e6, 0, -1e12
    return x, y, a, b


@pytest.mark.parametrize(("dimension", "dtype"), [(2, "float32"), (9, "float64")], indirect=["dtype"])
def test_streamed_is_dense_in_values_and_gradients(streaming, dimension, dtype):
    (x, y, a, b), varied = hard_clouds(dimension), (0, 2, 1) if dimension == 2 else (0, 2)

    def loss(x, b, epsilon):
        bridge = sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(epsilon))
        on_the_plan = (bridge.pull(np.sin(y[:, 0])) ** 2).sum()
        return bridge.cost / 100 + 300 * on_the_plan, bridge

    def measure():
        return jax.jit(jax.value_and_grad(lambda *args: loss(*args), varied, has_aux=True))(x, b, 2.0)

    (expected, dense), slopes = measure()
    streaming()
    (value, bridge), gradients = measure()
    assert (
        type(bridge.intervals[0].law.kernel).__name__
        == "Streamed"
        != type(dense.intervals[0].law.kernel).__name__
    )
    assert_solves(bridge, action(x, y), a, b, 2.0)
    tol = 3e-3 if dtype == np.float32 else 1e-6
    drifts = [each.drift(0.4, x[20:]) for each in (bridge, dense)]
    gradients, slopes = ([*g[:2], *(by_mass[:-9] for by_mass in g[2:])] for g in (gradients, slopes))
    for mine, theirs in zip([value, drifts[0], *gradients], [expected, drifts[1], *slopes], strict=True):
        assert np.linalg.norm(mine - theirs) <= tol * np.linalg.norm(theirs)


def test_a_batch_and_an_open_population_stream(streaming):
    x, y, a, b = hard_clouds(1)

    def costs():
        reference = sb.BirthDeath(sb.Brownian(1.0), 0.1, 0.1)
        closed = jax.vmap(lambda e: sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(e)).cost)
        return *closed(jnp.array([0.3, 30])), sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], reference).cost

    expected = costs()
    streaming()
    np.testing.assert_allclose(costs(), expected, 1e-3)


def test_memory_is_linear_also_in_a_gradient():
    def loss(x, y):
        bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(0.1), throw=False)
        return bridge.cost + (bridge.pull(y) ** 2).sum() + bridge.drift(0.5, x).sum()

    points = jax.ShapeDtypeStruct((50_000, 64), jnp.float32)
    compiled = jax.jit(jax.grad(loss)).lower(points, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 50_000**2 / 10


@pytest.mark.parametrize("size", [300, 333])
def test_no_solve_ends_on_a_shortlist(streaming, size):
    """Whether the model serves well, badly or for too few steps, `error` is that of the whole plan."""
    streaming()
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(300, 12)), rng.normal(size=(size, 12))
    a, b = rng.uniform(size=300), rng.uniform(size=size) * (np.arange(size) > 4)
    b[-1] = 1e-20

    @jax.jit
    def solve(epsilon, max_steps):
        return sb.solve(
            [sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(epsilon), max_steps=max_steps, throw=False
        )

    for epsilon in 0.05, 0.3, 1.0, 10.0:
        bridge = solve(epsilon, 5000)
        assert_solves(bridge, action(x, y), a, b, epsilon)
        np.testing.assert_allclose(np.asarray(bridge.plan())[:, -1].sum(), b[-1] / b.sum(), 1e-2)
    for max_steps in 1, 2, 9:
        bridge = solve(0.3, max_steps)
        assert bridge.status == sb.Status.max_steps and bridge.steps == max_steps
        error = np.abs(np.exp(bridge.log_plan()).sum(axis=0) - b / b.sum()).sum()
        np.testing.assert_allclose(bridge.error, error, 1e-2)


def test_a_divergence_on_shortlists(streaming):
    x, y = np.random.default_rng(2).normal(size=(2, 300, 10))

    def divergences():
        divergence = jax.jit(
            lambda epsilon: sb.divergence(sb.Cloud(x), sb.Cloud(y + 0.3), sb.Brownian(epsilon))
        )
        return [divergence(epsilon) for epsilon in (0.05, 0.5, 0.7, 1.0, 3.0)]

    expected = divergences()
    streaming()
    np.testing.assert_allclose(divergences(), expected, 1e-4)


def test_a_shortlist_gives_way_where_nearly_everyone_stays(streaming):
    streaming()
    rng = np.random.default_rng(2)
    x = rng.normal(size=(300, 10))
    bridge = jax.jit(sb.solve)([sb.Cloud(x), sb.Cloud(x, rng.uniform(1, 1.01, 300))], sb.Brownian(0.1))
    assert bridge.converged and bridge.steps < 2000
