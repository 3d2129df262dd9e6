"""Padding saves compilations, and nobody sees it."""

import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from sbridge_jax._numerics.padding import shared_shapes, site_classes, size_class
from tests.solver.test_budgets import equations

KEY = jax.random.key(0)
POINTS = np.array([[0.1, 0.2], [-0.3, 0.5], [0.4, -0.2]])


def clouds(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [sb.Cloud(rng.normal(size=(size, 2)), rng.uniform(0.5, 1, size)) for size in sizes]


def taxicab(p, q):
    return jnp.abs(p - q).sum()


def matrix_problem(n, m):
    start, end = clouds(n, m)
    costs = np.abs(np.asarray(start.points)[:, None] - np.asarray(end.points)[None]).sum(axis=2)
    return [start.mass, end.mass], sb.Gibbs(costs, 0.5)


PROBLEMS = {
    "Brownian": lambda n, m: (clouds(n, m), sb.Brownian(0.5)),
    "linear": lambda n, m: (clouds(n, m), sb.OrnsteinUhlenbeck(0.5, [[0, -1], [1, 0]])),
    "matrix": matrix_problem,
    "callable": lambda n, m: (clouds(n, m), sb.Gibbs(taxicab, 0.5)),
    "soft chain": lambda n, m: ([sb.Soft(each, 2.0) for each in clouds(n, m, n + 3)], sb.Brownian(0.5)),
    "births": lambda n, m: (clouds(n, m, n + 3), sb.BirthDeath(sb.Brownian(0.5), 0.2, 0.3)),
}


def readouts(kind, bridge):
    ones = np.ones(bridge.snapshots[0].mass.shape)
    found = [bridge.cost, bridge.plan(-1), bridge.push(ones), bridge.snapshots]
    if kind == "Brownian":
        found += [bridge.log_factors(), bridge.drift(0.4, POINTS), bridge.sample(KEY, len(ones), [0, 0.3, 1])]
    if kind == "births":
        found += [bridge.deaths(1), bridge.births(0)]
    return found


def shapes(tree):
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("kind", PROBLEMS)
def test_other_sizes_compile_nothing_and_change_nothing(kind, compilations):
    readouts(kind, sb.solve(*PROBLEMS[kind](41, 50)))
    problem = PROBLEMS[kind](43, 37)
    compilations.clear()
    bridge = sb.solve(*problem)
    eager = readouts(kind, bridge)
    assert not compilations

    traced_bridge, traced = jax.jit(lambda *both: (one := sb.solve(*both), readouts(kind, one)))(*problem)
    assert shapes((bridge, eager)) == shapes((traced_bridge, traced))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((bridge, eager)))
    for mine, wanted in zip(*map(jax.tree.leaves, (eager, traced)), strict=True):
        np.testing.assert_allclose(mine, wanted, atol=2e-3 * np.abs(wanted).max())


def test_a_bare_gradient_is_padded_too(compilations):
    def loss(start, end):
        return sb.divergence(start, end, sb.Brownian(0.5))

    jax.grad(loss)(*clouds(41, 50))
    problem = clouds(43, 37)
    compilations.clear()
    eager = jax.grad(loss)(*problem)
    assert "jit(_divergence)" not in compilations
    traced = jax.jit(jax.grad(loss))(*problem)
    np.testing.assert_allclose(eager.points, traced.points, atol=1e-4)
    np.testing.assert_allclose(eager.mass, traced.mass, atol=1e-4)


@pytest.mark.parametrize("streams", [False, True])
def test_a_series_is_its_pairs(streams, streaming, monkeypatch):
    if streams:
        streaming()
    monkeypatch.setattr("sbridge_jax._numerics.padding._FEW_PAIRS", 0)
    snapshots = clouds(70, 90, 6, 5, 7, 4, 6, 80, 75)
    times = np.arange(9) ** 1.2
    bridge = sb.solve(snapshots, sb.Brownian(0.5), times)
    assert 1 < len(bridge.intervals.groups) < 5
    pairs = [sb.solve(snapshots[k : k + 2], sb.Brownian(0.5), times[k : k + 2]) for k in range(8)]
    assert float(bridge.cost) == pytest.approx(sum(float(pair.cost) for pair in pairs), 1e-4)
    for k, pair in enumerate(pairs):
        assert np.abs(np.asarray(bridge.plan(k)) - np.asarray(pair.plan())).sum() < 1e-3
    t = times[3] + 0.4
    np.testing.assert_allclose(bridge.drift(t, POINTS), pairs[3].drift(t, POINTS), atol=2e-3)
    paths = np.asarray(bridge.sample(KEY, 4000))
    for k, snapshot in enumerate(snapshots):
        shares = (paths[:, k, None] == np.asarray(snapshot.points)[None]).all(axis=2).mean(axis=0)
        assert shares.sum() == pytest.approx(1) and np.abs(shares - snapshot.probabilities()).max() < 0.03


def test_a_long_series_has_a_bounded_program_and_names_a_bad_snapshot():
    def cost(snapshots):
        return sb.solve(snapshots, sb.Brownian(5.0)).cost

    def loops(count):
        traced = jax.jit(cost).trace(clouds(*range(20, 20 + count)))
        return sum(each.primitive.name in ("while", "scan", "cond") for each in equations(traced.jaxpr.jaxpr))

    assert loops(40) == loops(4)
    snapshots = clouds(20, 21, 22, 23)
    snapshots[2] = sb.Cloud(np.full((22, 2), np.nan))
    for call in cost, jax.jit(cost):
        with pytest.raises(Exception, match=r"points of marginals\[2\] are not finite"):
            jax.block_until_ready(call(snapshots))


def test_a_three_point_chain_of_unequal_clouds():
    snapshots = clouds(5, 8, 6, 7, 4)
    bridge = sb.solve(snapshots, sb.ThreePoint(3.0), np.arange(5))
    for k, (start, end) in enumerate(itertools.pairwise(snapshots)):
        plan = np.asarray(bridge.plan(k))
        np.testing.assert_allclose(plan.sum(axis=1), start.probabilities(), atol=2e-4)
        np.testing.assert_allclose(plan.sum(axis=0), end.probabilities(), atol=2e-4)
    np.testing.assert_allclose(bridge.pull(np.ones(4), 3), plan.sum(axis=1), atol=1e-5)


def test_bad_input_is_refused_before_the_solve_compiles(compilations):
    snapshots = [sb.Cloud(np.ones((1234, 7)), -np.ones(1234)), sb.Cloud(np.ones((99, 7)))]
    for call in sb.solve, lambda snapshots, reference: sb.divergence(*snapshots, reference):
        with pytest.raises(ValueError, match="negative entry"):
            call(snapshots, sb.Brownian(1.0))
    assert not {"jit(_solved)", "jit(_divergence)"} & set(compilations)


def test_nothing_outlives_a_bridge():
    bridge = sb.solve(clouds(41, 50), sb.Brownian(0.5))
    bridge.plan()
    parts = [weakref.ref(each) for each in (bridge, bridge.snapshots[0], bridge._in_classes().snapshots[0])]
    del bridge
    gc.collect()
    assert not any(part() for part in parts)


def test_the_cost_of_padding_is_bounded():
    assert all(size <= size_class(size) <= 1.29 * size for size in range(1, 20_000))
    assert len({site_classes([size]) for size in range(1, 8193)}) <= 3 * np.log2(8192 / 64)
    assert site_classes([3, 500_000])[0] == 3
    rng = np.random.default_rng(0)
    for count in 2, 30, 3000:
        true = np.exp(rng.uniform(0, 10, (count, 2))).astype(int)
        true[::3, 1] = true[::3, 0]
        padded = np.array(shared_shapes(true.tolist()))
        groups = len(np.unique(padded, axis=0))
        assert (padded >= true).all() and (padded[::3, 0] == padded[::3, 1]).all() and groups < 80
        assert padded.prod(axis=1).sum() <= 4 * true.prod(axis=1).sum() + groups * 2**20
