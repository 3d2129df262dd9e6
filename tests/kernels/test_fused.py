"""The fused pass against float64: on a card if there is one, and otherwise in Triton's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import sbridge_jax as sb
from sbridge_jax._jax import hardware
from sbridge_jax._kernels.gaussian import fused
from sbridge_jax._kernels.gaussian.strips import Strips
from sbridge_jax._kernels.gaussian.tree import tree_order
from tests.kernels import interpreter
from tests.oracles import action, assert_solves

EPS = np.finfo(np.float32).eps
FUSED = jax.make_user_context(None)  # keeps these traces apart from the other tests'


@pytest.fixture(autouse=True)
def _with_the_kernel(monkeypatch):
    if not fused.serves(np.float32):
        pytest.importorskip("triton")
        if jax.default_backend() != "cpu":
            pytest.skip("needs the extra `fused`")
        monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)
        monkeypatch.setattr(fused, "serves", lambda dtype: dtype == np.float32)
        monkeypatch.setattr(fused, "_if_on_card", lambda on_card, portable: on_card())
        monkeypatch.setattr(fused, "_call", interpreter.call)
        monkeypatch.setattr(fused, "_PROGRAMS", 6)
    with FUSED("sound"):
        yield


def both_passes(x, y, g, b, values):
    strips = Strips(x, y, (tree_order(x), tree_order(y)))
    return fused.log_sums(strips, g, b, values), strips.log_sums(g, b, values)


def assert_as_accurate(found, x, y, g, b, values):
    """Each pass is within a few roundings of its largest number."""
    x, y, g, b, values = map(np.float64, (x, y, g, b, values))
    logits = g + np.log(b, where=b > 0, out=np.full_like(b, -np.inf)) - action(x, y)
    logs, shares = logsumexp(logits, axis=1), softmax(logits, axis=1)
    sizes = 10 + np.abs(logs) + shares @ np.abs(g)
    if x.shape[1] > 4:
        sizes += np.minimum((x**2).sum(1) + shares @ (y**2).sum(1), 6000)
    for each in found:
        assert (np.abs(each.logs - logs) <= 6 * EPS * sizes).all()
        assert (
            np.abs(each.means - shares @ values) <= 12 * EPS * sizes[:, None] * (shares @ abs(values))
        ).all()


def hostile(rng, n, m, d, k):
    """As they come, with massless and faint columns, with padding, and too far out for a product."""
    x, y = rng.normal(size=(n, d)), rng.normal(size=(m, d))
    g, b = 3 * rng.normal(size=m), rng.uniform(size=m)
    values = rng.normal(size=(m, k)) * np.geomspace(1e-20, 1e20, k)
    gaps = np.where(rng.uniform(size=m) < 0.5, 0, b**40)
    gaps[0] = 1e-30
    padded_x, padded_y = x.copy(), np.where(gaps[:, None] > 0, y, -1e12)
    padded_x[-1] = 1e6
    yield x, y, g, b, values
    yield padded_x, padded_y, g, gaps, values
    yield 1e-6 * x, 1e-6 * y, g + 1e4, b, values
    yield x * 45 / d**0.5, y * 45 / d**0.5, g, b, values
    yield x + 3000, y + 3000, g, b, values


@pytest.mark.parametrize(
    ("n", "m", "d", "k"),
    [(1, 1, 1, 0), (129, 257, 3, 1), (70, 130, 4, 5), (128, 256, 5, 0), (140, 3, 64, 65), (5, 200, 97, 1)],
)
def test_sums_and_means_on_hostile_sizes_and_values(n, m, d, k):
    measure = jax.jit(both_passes)
    for problem in hostile(np.random.default_rng(0), n, m, d, k):
        problem = [np.float32(part) for part in problem]
        assert_as_accurate(measure(*problem), *problem)


@pytest.mark.parametrize("d", [2, 5])
def test_far_blocks_are_skipped(d, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = (np.float32(rng.normal(size=(n, d)) + 12 * (np.arange(n) % 3)[:, None]) for n in (384, 1536))
    problem = x, y, np.float32(y[:, 0] / 3), np.float32(rng.uniform(size=len(y))), y[:, :1]
    kept, choose = [], fused._kept

    def watched(*arguments):
        mask = choose(*arguments)
        jax.debug.callback(kept.append, mask)
        return mask

    monkeypatch.setattr(fused, "_kept", watched)
    with FUSED("watched"):
        assert_as_accurate(jax.jit(both_passes)(*problem), *problem)
    jax.effects_barrier()
    assert 0.3 < np.mean(kept) < 0.5


def test_nested_batches_are_one_launch():
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(size=(2, 140, 6))), np.float32(rng.normal(size=(130, 6)))
    x[1] *= 100  # so only one member takes products
    g, b = np.float32(rng.uniform(size=(2, 3, 130)))
    inner = jax.vmap(both_passes, (None, None, 0, 0, None))
    found = jax.jit(jax.vmap(inner, (0, None, None, None, None)))(x, y, g, b, y)
    for i, j in np.ndindex(2, 3):
        member = jax.tree.map(lambda leaf, index=(i, j): leaf[index], found)
        assert_as_accurate(member, x[i], y, g[j], b[j], y)


def clouds(d):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(100, d)), rng.normal(size=(120, d))
    return x, y, rng.uniform(size=100), rng.uniform(size=120) * (np.arange(120) > 4)


@pytest.mark.parametrize("d", [2, 12])
def test_a_solve_and_its_gradients(streaming, d):
    x, y, a, b = clouds(d)

    def loss(x, epsilon):
        bridge = sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(epsilon))
        return bridge.cost + 300 * (bridge.pull(y[:, :2]) ** 2).sum(), bridge

    with jax.enable_x64(True):
        expected, _ = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, 1.0)
    streaming()
    gradients, bridge = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, 1.0)
    assert_solves(bridge, action(x, y), a, b, 1.0)
    for mine, exact in zip(gradients, jax.device_get(expected), strict=True):
        assert np.linalg.norm(np.asarray(mine) - exact) <= 1e-3 * np.linalg.norm(exact)


def true_error(bridge, b):
    return np.abs(np.exp(np.float64(bridge.log_plan())).sum(axis=0) - b / b.sum()).sum()


def test_members_end_apart_and_each_reports_its_true_error(streaming):
    x, y, a, b = clouds(6)
    streaming()

    def solve(epsilon, max_steps, tol):
        snapshots = [sb.Cloud(x, a), sb.Cloud(y, b)]
        return sb.solve(snapshots, sb.Brownian(epsilon), max_steps=max_steps, tol=tol, throw=False)

    limits, tols = jnp.array([1, 4, 500, 500]), jnp.array([1e-3, 1e-3, 1e-3, 1e-9])
    bridges = jax.jit(jax.vmap(solve))(jnp.array([0.5, 0.1, 2.0, 2.0]), limits, tols)
    status = sb.Status
    assert list(bridges.status) == [status.max_steps, status.max_steps, status.converged, status.precision]
    assert list(bridges.steps[:2]) == [1, 4]
    for index in range(4):
        bridge = jax.tree.map(lambda leaf, index=index: leaf[index], bridges)
        np.testing.assert_allclose(bridge.error, true_error(bridge, b), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("chain", [False, True])
def test_a_faulty_kernel_changes_no_answer(streaming, monkeypatch, chain):
    x, y, a, b = clouds(6)
    a, b = a / a.sum(), b / b.sum()
    faults = []

    def faulty(strips, g, b, values):
        """The sums of another kernel, on which a solve converges just as well."""
        fault = jax.pure_callback(lambda _: np.float32(faults[-1]), jnp.float32(0), g[0])
        return strips._replace(x=fault * strips.x, y=fault * strips.y).log_sums(g, b, values)

    def solve():
        middle = [sb.Soft(sb.Cloud(x + 0.1, a), 1.0)] * chain
        return sb.solve([sb.Cloud(x, a), *middle, sb.Cloud(y, b)], sb.Brownian(1.0))

    expected = jax.jit(solve)()
    streaming()
    monkeypatch.setattr(fused, "log_sums", faulty)
    with FUSED("faulty"):
        solve_with_fault = jax.jit(lambda: solve())
        for fault in 1.1, np.nan:
            faults.append(fault)
            bridge = jax.block_until_ready(solve_with_fault())
            assert bridge.error < 1e-4
            np.testing.assert_allclose(bridge.cost, expected.cost, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("d", "k", "scale"), [(2, 0, 60.0), (3, 4, 12.0), (8, 1, 4.0), (64, 64, 1.0), (300, 1, 1.0)]
)
def test_long_sums_on_the_card(d, k, scale):
    rng = np.random.default_rng(0)
    x, y = (np.float32(scale * rng.normal(size=(n, d))) for n in (20_011, 100_003))
    g, b = np.float32(rng.uniform(size=(2, len(y))))
    values = np.float32(1 + rng.normal(size=(len(y), k)))
    found = jax.tree.map(lambda leaf: leaf[::2000], jax.jit(both_passes)(x, y, g, b, values))
    assert_as_accurate(found, x[::2000], y, g, b, values)


@pytest.mark.gpu
def test_the_card_is_used_unasked_and_a_cpu_is_not():
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 17_000, 3)))
    cost = jax.jit(lambda x, y: sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(0.1)).cost)
    assert "triton" in cost.lower(x, y).as_text()
    assert "triton" not in cost.lower(*jax.device_put((x, y), jax.devices("cpu")[0])).as_text()
