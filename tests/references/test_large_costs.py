"""Sparse and streamed costs, each against the same cost held as a matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse
from scipy.special import entr

import sbridge_jax as sb

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(90, 2)), RNG.normal(size=(110, 2))
A, B = RNG.uniform(0.5, 1, 90) * (np.arange(90) != 3), RNG.uniform(0.5, 1, 110) * (np.arange(110) != 5)
COSTS = np.linalg.norm(X[:, None] - Y[None], axis=2).round(1) - 0.1  # some are zero, and some negative
KEPT = (RNG.uniform(size=COSTS.shape) < 0.2) & (np.arange(90) != 3)[:, None]
ENTRIES = sparse.coo_array((COSTS[KEPT], KEPT.nonzero()), shape=KEPT.shape)


def readouts(bridge):
    matrix, left_out = bridge.sparse_plan(per_row=5)
    carried = bridge.push(X), bridge.pull(Y)
    return (
        bridge.cost,
        bridge.plan(),
        *carried,
        bridge.entropy(),
        bridge.transport_cost(),
        matrix.data,
        left_out,
    )


def assert_close(mine, theirs, tol=1e-3):
    for one, other in zip(jax.tree.leaves(mine), jax.tree.leaves(theirs), strict=True):
        assert np.linalg.norm(np.asarray(one) - np.asarray(other)) <= tol * np.linalg.norm(other)


def assert_samples_follow(bridge):
    rows, columns = np.asarray(bridge.sample(jax.random.key(0), 40_000)).T
    plan = np.asarray(bridge.plan(), float)
    counts = sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=plan.shape).toarray()
    assert not counts[plan == 0].any()
    assert (np.abs(counts - 40_000 * plan) <= 5 * np.sqrt(40_000 * plan) + 3).all()


def test_a_sparse_cost_however_it_is_stored():
    assert (ENTRIES.data == 0).any()
    dense = sb.solve([A, B], sb.Gibbs(np.where(KEPT, COSTS, np.inf), 0.1))
    bridge = sb.solve([A, B], sb.Gibbs(ENTRIES, 0.1))
    assert_close(readouts(bridge), readouts(dense))
    plan = np.asarray(dense.plan(), float)
    assert_close((dense.entropy(), dense.transport_cost()), (entr(plan).sum(), (plan * COSTS).sum()))
    assert_samples_follow(bridge)
    twice = np.tile(RNG.permutation(ENTRIES.nnz), 2)
    halves = ENTRIES.data[twice] / 2, (ENTRIES.row[twice], ENTRIES.col[twice])
    padded = jnp.append(halves[0], 0), jnp.vstack([np.stack(halves[1], 1), np.array([KEPT.shape])])
    for cost in (
        ENTRIES.tocsc(),
        sparse.csr_matrix(ENTRIES),
        sparse.coo_array(halves, shape=KEPT.shape),
        sparse.coo_array((ENTRIES.data + 1e7, ENTRIES.coords), shape=KEPT.shape),
        BCOO(padded, shape=KEPT.shape),
        BCSR.from_scipy_sparse(ENTRIES),
    ):
        assert_close(sb.solve([A, B], sb.Gibbs(cost, 0.1)).plan(), dense.plan())


@pytest.mark.parametrize("soft", [False, True])
def test_derivatives_in_a_sparse_cost(soft):
    def slopes(cost_of):
        def loss(values, epsilon, b):
            bridge = sb.solve([A, sb.Soft(b, 2.0) if soft else b], sb.Gibbs(cost_of(values), epsilon))
            return bridge.cost + 100 * (bridge.pull(Y) ** 2).sum()

        return jax.jit(jax.grad(loss, range(3)))(ENTRIES.data, 0.3, B)

    places = np.stack(ENTRIES.coords, 1)
    expected = slopes(lambda values: jnp.full(KEPT.shape, jnp.inf).at[ENTRIES.coords].set(values))
    assert_close(slopes(lambda values: BCOO((values, places), shape=KEPT.shape)), expected, 3e-3)


def test_a_sparse_cost_that_cannot_be_met_or_is_not_a_number():
    def stored(*values):
        return sparse.coo_array((values, ([0, 0, 1], [0, 1, 1])), shape=(2, 2))

    for a, cost, status in (
        ([0.2, 0.8], stored(0.0, 1.0, 0.0), sb.Status.infeasible),
        ([0.7, 0.3], stored(0.0, np.nan, 0.0), sb.Status.invalid_reference),
        ([0.7, 0.3], stored(0.0, 1.0, np.inf), sb.Status.infeasible),
    ):
        assert sb.solve([a, [0.5, 0.5]], sb.Gibbs(cost), throw=False).status == status


def test_a_sparse_cost_needs_no_matrix():
    size = 200_000
    band = sparse.diags_array([1.0, 0.01, 1.0], offsets=[-1, 0, 1], shape=(size, size))

    def loss(a):
        bridge = sb.solve([a, a[::-1]], sb.Gibbs(band), throw=False)
        return bridge.cost + bridge.entropy() + bridge.sparse_plan(per_row=2)[1]

    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones(size)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400 * band.nnz


def cost_with(weight):
    def cost(p, q):
        return jnp.where(p[0] - q[0] > 3, jnp.inf, jnp.linalg.norm(weight * (p - q)) + 0.3 * p[0] * q[1])

    return cost


def test_a_streamed_cost(streaming):
    streaming()
    clouds = sb.Cloud(X, A), sb.Cloud(Y, B)
    for epsilon in 0.05, 5.0:
        held, streamed = (
            sb.solve(clouds, sb.Gibbs(cost_with(1.0), epsilon, max_entries=k)) for k in (10**6, 10)
        )
        assert type(streamed.intervals[0].law.kernel).__name__ == "Evaluated"
        assert_close(readouts(streamed), readouts(held))
    broken = sb.Gibbs(lambda p, q: jnp.sqrt(p[0] - q[0]), max_entries=10)
    assert sb.solve(clouds, broken, throw=False).status == sb.Status.invalid_reference


def test_derivatives_of_a_streamed_cost_across_a_kink(streaming):
    streaming()

    def slopes(max_entries):
        def loss(weight, x, epsilon):
            clouds = sb.Cloud(x, A), sb.Cloud(np.vstack([X[:9], Y[9:]]), B)
            bridge = sb.solve(clouds, sb.Gibbs(cost_with(weight), epsilon, max_entries=max_entries))
            return bridge.cost + 100 * (bridge.pull(Y) ** 2).sum()

        return jax.jit(jax.grad(loss, range(3)))(jnp.array([1.0, 0.7]), X, 0.3)

    assert_close(slopes(10), slopes(10**6), 3e-3)


@pytest.mark.parametrize("kind", ["held", "streamed", "grid"])
def test_the_largest_entries_of_a_plan(streaming, kind):
    snapshots = [sb.Cloud(3 * X, A), sb.Soft(sb.Cloud(3 * Y, 2 * B), 5.0)]
    if kind == "grid":
        snapshots = [sb.Grid(RNG.uniform(size=(9, 10)), np.arange(9.0), np.arange(10.0)) for _ in range(2)]
    if kind == "streamed":
        streaming()
    bridge = sb.solve(snapshots, sb.Brownian(1.0))
    plan = np.asarray(bridge.plan())
    matrix, left_out = bridge.sparse_plan(per_row=4)
    expected = np.where(plan >= np.sort(plan, axis=1)[:, -4, None], plan, 0)
    assert_close((matrix.todense(), left_out), (expected, (plan - expected).sum()))
    with pytest.raises(ValueError, match="per_row must be"):
        bridge.sparse_plan(per_row=0)
