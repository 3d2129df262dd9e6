"""First and second derivatives, against finite differences of an independent solver."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from benchmarks import hard_derivatives
from tests.oracles import action, entropic, gaussian
from tests.problems import BASE, CASES, KINDS

WEIGHTS = np.float32(np.sin(np.arange(1, 10) ** 2)).reshape(3, 3)
# Two clusters in balance, which exchange 4e-5 of the mass.
CLUSTERS = {
    "x": [0, 0.3, 3.16],
    "y": [0.1, 0.35, 3.2],
    "a": [0.25, 0.25, 0.5],
    "b": [0.2, 0.3, 0.5],
    "e": 0.45,
}
VARIANTS = {
    **{
        name: CASES[name]
        for name in ("base", "empty start", "empty end", "large lengths", "cost 1e3", "outlier")
    },
    **{name: CASES[name] for name in ("different totals", "nearly flat", "itself", "descending")},
    "padding": {"x": [0, 1, 1e4], "a": [0.5, 0.5, 0]},
    "clusters": CLUSTERS,
    "one-way clusters": CLUSTERS | {"b": [0.2, 0.3 + 2**-15, 0.5 - 2**-15], "e": 0.1},
}


def flat(changes):
    return np.concatenate([np.ravel(value) for value in (BASE | changes).values()]).astype(float)


def parts(vector):
    return *vector[:-1].reshape(4, 3), vector[-1]


def truth(vector):
    x, y, a, b, e = parts(vector)
    plan, cost = entropic(action(x, y), a, b, e)
    return np.array([cost, (WEIGHTS * plan).sum()])


def outputs(kind, vector, **options):
    bridge = sb.solve(*KINDS[kind](*parts(vector)), **options)
    return jnp.stack([bridge.cost, (WEIGHTS * bridge.plan()).sum()])


first = jax.jit(jax.jacrev(functools.partial(outputs, "matrix", tol=1e-13)))


def differences(function, vector):
    """One-sided, so that they lead into empty cells, and of second order."""
    x, y, a, b, e = parts(vector)
    steps = np.concatenate(
        [
            np.full(6, 1e-5 * min(e**0.5, 1e4 * e)),
            np.repeat([a.sum(), b.sum()], 3) * (1e-8 if e < 1e3 else 1e-5),
            [e * 1e-5],
        ]
    )
    here = function(vector)
    moved = [(function(vector + move), function(vector + 2 * move)) for move in np.diag(steps)]
    return np.stack(
        [(4 * one - two - 3 * here) / (2 * h) for (one, two), h in zip(moved, steps, strict=True)], -1
    )


@functools.cache
def expected(case, dtype):
    return differences(truth, flat(VARIANTS[case]).astype(dtype).astype(float))


def assert_close(found, wanted, vector, dtype):
    """Each output's derivatives, in units of what is varied."""
    x, y, a, b, e = parts(vector)
    units = np.concatenate([np.full(6, np.ptp(y)), [a.sum()] * 3, [b.sum()] * 3, [e]])
    for row, true_row in zip(np.asarray(found, float) * units, wanted * units, strict=True):
        for group in np.split(np.arange(13), [6, 12]):
            scale = np.abs(true_row[group]).max() + 0.02 * np.abs(true_row).max()
            assert np.abs(row - true_row)[group].max() < (1e-2 if dtype == np.float32 else 1e-5) * scale


@pytest.mark.parametrize(
    ("kind", "mode", "dtype"),
    [("cloud", jax.jacrev, "float32"), ("cloud", jax.jacrev, "float64"), ("cloud", jax.jacfwd, "float32"),
     ("plane", jax.jacrev, "float32"), ("plane", jax.jacfwd, "float64"), ("matrix", jax.jacrev, "float64"),
     ("function", jax.jacfwd, "float32")],
    indirect=["dtype"],
)  # fmt: skip
def test_first_derivatives(dtype, kind, mode):
    jacobian = jax.jit(mode(functools.partial(outputs, kind)))
    for case, changes in VARIANTS.items():
        print(case)
        found, wanted = np.array(jacobian(jnp.asarray(flat(changes)))), expected(case, dtype).copy()
        assert np.isfinite(found).all()
        if case == "padding":
            # Mass put that far away changes the cost by more than rounding can follow.
            found[:, 8] = wanted[:, 8] = 0
        assert_close(found, wanted, flat(changes), dtype)


@functools.cache
def expected_second(case):
    with jax.enable_x64(True):
        return differences(lambda at: np.asarray(first(jnp.asarray(at))), flat(VARIANTS[case]))


@pytest.mark.parametrize(
    ("kind", "outer", "inner", "dtype"),
    [("cloud", jax.jacfwd, jax.jacrev, "float32"), ("cloud", jax.jacrev, jax.jacrev, "float64"),
     ("matrix", jax.jacrev, jax.jacfwd, "float32"), ("function", jax.jacfwd, jax.jacfwd, "float64"),
     ("plane", jax.jacfwd, jax.jacrev, "float64")],
    indirect=["dtype"],
)  # fmt: skip
def test_second_derivatives(dtype, kind, outer, inner):
    second = jax.jit(outer(inner(functools.partial(outputs, kind))))
    for case in ("base", "empty start"):
        for found, true in zip(second(jnp.asarray(flat(VARIANTS[case]))), expected_second(case), strict=True):
            assert np.abs(found - true).max() < (1e-2 if dtype == np.float32 else 1e-5) * np.abs(true).max()


def test_a_loss_of_any_size():
    vector = flat({})
    pull_back = jax.jit(jax.vjp(functools.partial(outputs, "cloud"), jnp.asarray(vector))[1])
    for scale in (1e-12, 1e12):
        found = pull_back(jnp.array([0, scale]))[0] / scale
        assert_close(found[None], expected("base", found.dtype)[1:], vector, found.dtype)


@pytest.mark.parametrize("kind", ["cloud", "plane"])
def test_a_weak_exchange(dtype, kind):
    def exchange(vector):
        plan = sb.solve(*KINDS[kind](*parts(vector))).plan()
        return plan[:2, 2].sum() + plan[2, :2].sum()

    def true_exchange(vector):
        plan = entropic(action(*parts(vector)[:2]), *parts(vector)[2:])[0]
        return plan[:2, 2].sum() + plan[2, :2].sum()

    slope = jax.jit(jax.grad(lambda e, vector: exchange(vector.at[-1].set(e))))
    for epsilon in (0.45, 0.38, 0.32, 0.25, 0.2):
        vector, step = flat(CLUSTERS | {"b": [0.125, 0.375, 0.5], "e": epsilon}), np.eye(13)[-1] * 1e-4
        wanted = (true_exchange(vector + step) - true_exchange(vector - step)) / 2e-4
        # Rounding a mass changes the exchange by as much, and its slope by that times log K / ε.
        rounding = float(np.finfo(dtype).eps) * 4 / epsilon**2
        assert slope(epsilon, jnp.asarray(vector)) == pytest.approx(wanted, 1e-2, abs=rounding)


def test_at_a_kink_in_the_masses_the_cost_has_a_slope_between_its_two_sides(dtype):
    vector = flat(CLUSTERS | {"e": 0.05, "b": [0.125, 0.375, 0.5]})
    across = np.eye(13)[8] - np.eye(13)[7]
    found = jax.jacrev(functools.partial(outputs, "cloud"))(jnp.asarray(vector)) @ across
    sides = [(truth(vector + step * across) - truth(vector)) / step for step in (-1e-5, 1e-5)]
    assert sides[0][0] < found[0] < sides[1][0] and np.isfinite(found[1])


@pytest.mark.parametrize("kind", hard_derivatives.SYNTHETIC)
def test_ordinary_problems(kind):
    for seed in range(6):
        problem = hard_derivatives.problem(hard_derivatives.SYNTHETIC[kind], seed)
        for mode, dtype in ("jacrev", "float32"), ("jacfwd", "float64"):
            assert max(hard_derivatives.errors(problem, mode, dtype).values()) < 0.02, (seed, mode)


def squared(p, q):
    return ((p - q) ** 2).sum() / 2


@pytest.mark.parametrize(
    "pose",
    [
        lambda clouds, e, h: (clouds, sb.Brownian(e), [0, h]),
        lambda clouds, e, h: (clouds, sb.Gibbs(squared, e * h)),
        lambda clouds, e, h: (clouds, sb.OrnsteinUhlenbeck(e, -1e-3), [0, h]),
        lambda clouds, e, h: ([clouds[0], sb.Soft(clouds[1], 1e4)], sb.Brownian(e), [0, h]),
    ],
    ids=["Brownian", "Gibbs", "linear", "soft"],
)
def test_epsilon_and_time_with_outliers(pose):
    x, y = (np.float32(np.random.default_rng(size).normal(size=(size, 2))) for size in (60, 48))
    x[:2], y[:2] = 20 * x[:2], 20 * y[:2]

    def mean_square(logs, tol=None):
        clouds = [
            sb.Cloud(points.astype(logs.dtype), np.full(len(points), 1 / len(points))) for points in (x, y)
        ]
        return (sb.solve(*pose(clouds, *jnp.exp(logs)), tol=tol).plan() * np.float32(action(x, y))).sum()

    at = np.log([0.1, 1])
    with jax.enable_x64(True):
        exact = jax.jit(functools.partial(mean_square, tol=1e-11))
        wanted = [(exact(at + move) - exact(at - move)).item() / 2e-3 for move in 1e-3 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.grad(mean_square))(at), wanted, 0.02)


def test_tails_near_underflow():
    x = np.linspace(-5, 5, 60)

    def log_density(epsilon):
        snapshots = [sb.Grid(gaussian(x, -1, 0.4), x), sb.Grid(gaussian(x, 1, 0.5), x)]
        return sb.solve(snapshots, sb.Brownian(epsilon)).log_density(0.4, [0.0, 4.0])

    for epsilon in (0.3, 3.2, 50.0):
        with jax.enable_x64(True):
            wanted = np.asarray(log_density(epsilon * 1.001) - log_density(epsilon * 0.999)) / (
                0.002 * epsilon
            )
        np.testing.assert_allclose(jax.jacrev(log_density)(epsilon), wanted, 1e-2)


def test_forbidden_moves(dtype):
    def both(costs, epsilon, a):
        bridge = sb.solve([a, [0.6, 0.4]], sb.Gibbs(costs, epsilon))
        return jnp.stack([bridge.cost, bridge.plan()[1, 0]])

    by_cost, by_epsilon, by_mass = jax.jacrev(both, (0, 1, 2))(
        jnp.array([[0, np.inf], [1, 0]]), 0.5, jnp.array([0.3, 0.7])
    )
    # The margins alone fix this plan.
    np.testing.assert_allclose(by_cost, [[[0.3, 0], [0.3, 0.4]], np.zeros((2, 2))], atol=2e-4)
    information = 0.3 * np.log(1 / 0.6) + 0.3 * np.log(0.3 / 0.42) + 0.4 * np.log(1 / 0.7)
    np.testing.assert_allclose(by_epsilon, [information, 0], atol=2e-4)
    np.testing.assert_allclose(by_mass[1], [-0.7, 0.3], atol=2e-4)


def test_one_point_against_one_and_duplicates(dtype):
    def total(x, y, epsilon):
        bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(epsilon))
        return bridge.cost + (bridge.plan() ** 2).sum()

    for copies in (1, 3):
        by_x, by_y, by_epsilon = jax.grad(total, (0, 1, 2))(jnp.full(copies, 1.0), jnp.full(copies, 3.0), 0.5)
        np.testing.assert_allclose(
            [*by_x, *by_y, by_epsilon], [-2 / copies] * copies + [2 / copies] * copies + [0], atol=1e-5
        )


@pytest.mark.parametrize("kind", ["cloud", "plane"])
def test_a_bad_member_leaves_the_others_alone(kind):
    good = jnp.asarray(flat({})[:-1])
    batch = jnp.stack([good, good.at[7].set(np.nan), good.at[0].set(np.nan), good])

    def total(batch, epsilon, counted):
        def member(vector, max_steps):
            return outputs(kind, jnp.append(vector, epsilon), throw=False, max_steps=max_steps).sum()

        return jnp.where(counted, jax.vmap(member)(batch, jnp.array([100, 100, 100, 2])), 0).sum()

    gradient, wanted = jax.jit(jax.grad(total, (0, 1))), expected("base", np.dtype("float32")).sum(0)
    by_member, by_epsilon = gradient(batch, 0.5, jnp.arange(4) == 0)
    np.testing.assert_allclose([*by_member[0], by_epsilon], wanted, atol=2e-3)
    assert (by_member[1:] == 0).all()
    by_member, by_epsilon = gradient(batch, 0.5, jnp.ones(4, bool))
    assert np.isnan(by_epsilon) and np.isnan(by_member).any(axis=1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("output", [0, 1])
def test_a_gradient_alone_still_reports_a_failed_solve(output):
    gradient = jax.jit(jax.grad(lambda vector: outputs("cloud", vector, max_steps=2)[output]))
    with pytest.raises(Exception, match="max_steps"):
        jax.block_until_ready(gradient(jnp.asarray(flat({}))))


def test_scan_and_vmap_in_either_order():
    vectors = jnp.stack([flat(VARIANTS[case]) for case in ("base", "empty end")])
    wanted = np.stack([expected(case, np.dtype("float32")).sum(0) for case in ("base", "empty end")])

    def loss(vector):
        return outputs("cloud", vector).sum()

    def scanned(vectors):
        return jax.lax.scan(lambda total, vector: (total + loss(vector), None), 0.0, vectors)[0]

    np.testing.assert_allclose(jax.grad(scanned)(vectors), wanted, atol=3e-3)
    np.testing.assert_allclose(jax.lax.map(jax.vmap(jax.grad(loss)), vectors[None])[0], wanted, atol=3e-3)


def test_second_derivatives_through_a_scan():
    vector = jnp.asarray(flat({}))

    def loss(epsilon, scale=1.0):
        return (outputs("cloud", vector.at[-1].set(epsilon * scale)) ** 2).sum()

    def scanned(epsilon, weight):
        return jax.lax.map(lambda scale: weight * loss(epsilon, scale), jnp.ones(2)).mean()

    low, here, high = ((truth(flat({"e": epsilon})) ** 2).sum() for epsilon in (0.499, 0.5, 0.501))
    found = jax.jacfwd(jax.grad(scanned, (0, 1)))(0.5, 1.0)
    np.testing.assert_allclose(found, [(low - 2 * here + high) / 1e-6, (high - low) / 2e-3], 1e-2)
    # Here the inner derivative passes the solve by.
    assert jax.grad(jax.grad(scanned, 1))(0.5, 1.0) == pytest.approx((high - low) / 2e-3, 1e-2)


def test_a_gradient_keeps_nothing_from_its_sweeps():
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 100, 2)))

    def loss(x):
        bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(0.02), method=sb.Sinkhorn())
        return (bridge.plan() ** 2).sum(), bridge.steps

    compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(x).compile()
    steps = int(compiled(x)[1])
    # Going back through the sweeps would need at least the two potentials of each.
    assert compiled.memory_analysis().temp_size_in_bytes < steps * 2 * x[:, 0].nbytes / 2
