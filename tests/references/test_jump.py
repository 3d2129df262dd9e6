"""Jump processes, against SciPy's matrix exponential."""

import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse
from scipy.linalg import expm, logm
from scipy.special import gammaln

import sbridge_jax as sb
from sbridge_jax._references.jump.exponential import log_transitions
from tests.oracles import assert_solves

RATES = np.array([[0, 1, 0, 0.1], [0.5, 0, 2, 0], [0, 0.3, 0, 1], [0, 0, 0.2, 0]])
START, END = np.array([5, 3, 2, 0]) / 10, np.array([1, 2, 3, 4]) / 10


def transitions(rates, t):
    return expm((rates - np.diag(rates.sum(axis=1))) * t)


def test_against_the_matrix_exponential(dtype):
    for rate in 1e-3, 1e3, 1.0:
        bridge = sb.solve([START, END], sb.Jump(RATES, rate), [1, 3])
        kernel = transitions(RATES * rate, 2)
        assert_solves(bridge, -np.log(kernel), START, END, 1.0)
    plan = np.float64(bridge.plan())
    assert bridge.kl == pytest.approx(
        (plan * np.log(plan / (START[:, None] * kernel + 1e-99) + 1e-99))[:3].sum(), 1e-3
    )
    joint = np.einsum("ij,ik,kl,lj->kl", plan / kernel, *(transitions(RATES, t) for t in (0.3, 0.9, 0.8)))
    np.testing.assert_allclose(bridge.marginal(1.3), joint.sum(axis=1), atol=1e-5)
    np.testing.assert_allclose(bridge.marginal(1 + 1e-9), START, atol=1e-4)
    later, earlier = np.asarray(bridge.sample(jax.random.key(0), 50_000, [2.2, 1.3])).T
    np.testing.assert_allclose(
        np.bincount(4 * earlier + later, minlength=16) / 50_000, joint.ravel(), atol=0.006
    )


def test_a_long_way_along_a_chain():
    def solve(n):
        return sb.solve([np.eye(n)[0], np.eye(n)[60]], sb.Jump.graph(np.eye(n, k=1)))

    assert solve(70).cost == pytest.approx(1 + gammaln(61), 1e-4)
    with pytest.raises(sb.BridgeError, match="float64"):
        solve(260)


def test_gravity_is_fitted_to_flows():
    rng = np.random.default_rng(0)
    distances = np.float64(sb.great_circle(rng.uniform(-120, -70, 8), rng.uniform(25, 50, 8)))
    sizes = rng.uniform(1, 9, 8)
    pull = sizes * np.where(distances > 0, distances, np.inf) ** -1.3
    flows = rng.poisson(1e5 * sizes[:, None] * transitions(0.05 * pull / pull.sum(axis=1, keepdims=True), 1))
    margins = [flows.sum(axis=1), flows.sum(axis=0)]
    fit = sb.fit(margins, sb.Jump.gravity(distances, sizes), sb.Flows(flows))
    misses = np.abs([fit.reference.rate - 0.05, fit.reference.power - 1.3])
    assert (misses < 4 * np.array(fit.stderr)).all() and (misses < [0.001, 0.02]).all()
    again = sb.solve(margins, sb.Jump.from_flows(flows, duration=5), [0, 5])
    np.testing.assert_allclose(again.plan() * flows.sum(), flows, 2e-2)


def test_refusals():
    with pytest.raises(sb.BridgeError, match="infeasible"):
        sb.solve([END, START], sb.Jump(np.triu(RATES)))
    with pytest.raises(ValueError, match="non-negative"):
        sb.solve([END, START], sb.Jump(-RATES))
    with pytest.raises(ValueError, match="4 states"):
        sb.solve([END[:3], START[:3]], sb.Jump(RATES))
    with pytest.raises(ValueError, match="stayers"):
        sb.Jump.from_flows(RATES)
    with pytest.raises(ValueError, match="longitude, then latitude"):
        sb.great_circle([40, 41], [-100, -101])
    with pytest.raises(ValueError, match="each of 4 states"):
        sb.Jump(RATES, [1, 2])
    with pytest.raises(Exception, match="too few stay"):
        float(jax.jit(lambda counts: sb.solve([START, END], sb.Jump.from_flows(counts)).cost)(RATES))


def towns(count, seed=0):
    rng = np.random.default_rng(seed)
    places = rng.uniform(size=(count, 2))
    return np.linalg.norm(places[:, None] - places[None], axis=2), rng.lognormal(0, 1.5, count)


@pytest.mark.parametrize("count", [30, 300])
def test_every_entry_has_its_own_accuracy(count, dtype):
    """Whether the series suffices or is squared, and with a leaving rate for each state."""
    distances, sizes = towns(count)
    for rate, power in (0.01, 1.0), (0.1, 2.0), (0.05, 8.0), (3.0, 3.0):
        rates = sb.Jump.gravity(
            distances, sizes, rate=rate * np.linspace(0.2, 1, count), power=power
        ).matrix()
        np.testing.assert_allclose(rates.sum(axis=1), rate * np.linspace(0.2, 1, count), 1e-5)
        uniform = np.float64(rates) + np.diag(rate - np.float64(rates).sum(axis=1))
        term = exact = np.eye(count)
        for k in range(1, 80):
            exact = exact + (term := term @ uniform / k)
        tolerance = 300 * np.finfo(dtype).eps
        np.testing.assert_allclose(log_transitions(rates)[0], np.log(exact) - rate, 0, tolerance)


@pytest.mark.parametrize("rate", [0.1, 1.5], ids=["series", "quadrature"])
def test_from_flows_undoes_the_exponential(rate, recwarn):
    distances, sizes = towns(6)
    rates = np.float64(sb.Jump.gravity(distances, sizes, rate=rate, power=1).matrix())
    counts = 1000 * sizes[:, None] * transitions(rates, 1)

    def found(counts):
        return sb.Jump.from_flows(counts, duration=2).matrix() * 2

    movers = sb.Jump.from_flows(counts * (1 - np.eye(6)), sizes=1000 * sizes).matrix()
    for each in found(counts), movers, jax.jit(jax.vmap(found))(counts[None])[0]:
        np.testing.assert_allclose(each, rates, 1e-3)
    change = counts * np.random.default_rng(1).normal(size=counts.shape)

    def exact(step):
        table = counts + step * change
        return logm(table / table.sum(axis=1, keepdims=True))[0, 1]

    slope = (jax.grad(lambda counts: found(counts)[0, 1])(np.float32(counts)) * change).sum()
    assert slope == pytest.approx((exact(1e-6) - exact(-1e-6)) / 2e-6, 2e-3)
    assert not [each for each in recwarn if "sbridge_jax" in each.filename]


def ring(count):
    """Edges to the next node, and weaker ones to the last and to a far one."""
    nodes = np.arange(count)
    columns = np.concatenate([nodes + 1, nodes - 1, 7 * nodes + 3]) % count
    return sparse.coo_array((np.repeat([1, 0.5, 0.1], count), (np.tile(nodes, 3), columns)))


def test_sparse_rates_give_the_dense_bridge(dtype):
    rng = np.random.default_rng(0)
    before = rng.uniform(1, 2, 260) * (np.arange(260) % 50 > 0)
    after, rate = np.roll(before, 1), rng.uniform(0.3, 1, 260)

    @jax.jit
    def read(before, chain):
        bridge = sb.solve([before, after], chain)
        return bridge.cost, bridge.plan(), bridge.marginal(0.3), bridge.push(np.arange(260) / 260)

    def slopes(chain):
        return jax.jit(jax.grad(lambda *both: read(*both)[2][5], (0, 1), allow_int=True))(before, chain)

    thin, full = (sb.Jump.graph(each, rate) for each in (ring(260), ring(260).toarray()))
    np.testing.assert_allclose(thin.matrix(), full.matrix(), 1e-6)
    tolerance = 2e-3 if dtype == np.float32 else 1e-6
    found, wanted = (list(read(before, chain)) for chain in (thin, full))
    if dtype == np.float32:
        for each, chain in (found, thin), (wanted, full):
            in_mass, in_chain = slopes(chain)
            each += [in_mass, in_chain.rate]
    for mine, theirs in zip(found, wanted, strict=True):
        assert np.abs(mine - theirs).sum() <= tolerance * np.abs(theirs).sum()


def test_paths_on_a_graph():
    start, end = np.eye(300)[0], np.eye(300)[[2, 3, 4]].sum(axis=0)
    bridge = sb.solve([start, end], sb.Jump.graph(BCOO.from_scipy_sparse(ring(300)), 2.0))
    paths = np.asarray(bridge.sample(jax.random.key(0), 20_000, [0.6, 0.3, 1]))
    rates = np.float64(sb.Jump.graph(ring(300).toarray(), 2.0).matrix())
    arrival = transitions(rates, 0.4) @ (end / 3 / transitions(rates, 1)[0].clip(1e-99))
    joint = transitions(rates, 0.3)[0][:, None] * transitions(rates, 0.3) * arrival[None]
    seen = np.bincount(300 * paths[:, 1] + paths[:, 0], minlength=300**2) / 20_000
    np.testing.assert_allclose(seen, joint.ravel(), atol=0.01)
    np.testing.assert_allclose(np.bincount(paths[:, 2], minlength=300) / 20_000, end / 3, atol=0.01)


def test_a_graph_says_when_it_needs_more_jumps():
    def solve(far, rate=1.0, **options):
        line = sb.Jump.graph(sparse.eye_array(300, k=1), rate, **options)
        return sb.solve([np.eye(300)[0], np.eye(300)[far]], line)

    assert solve(60).cost == pytest.approx(1 + gammaln(61), 1e-4)
    assert solve(120, max_jumps=140).cost == pytest.approx(1 + gammaln(121), 1e-4)
    for far, rate in (120, 1.0), (95, 60.0), (5, 200.0):
        with pytest.raises(sb.BridgeError, match="max_jumps"):
            solve(far, rate)
