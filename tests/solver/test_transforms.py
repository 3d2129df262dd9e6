import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import action, entropic

AXIS = np.linspace(-5, 5, 40)
SNAPSHOTS = {"grid": lambda mass: sb.Grid(mass, AXIS), "cloud": lambda mass: sb.Cloud(AXIS, mass)}


def bumps(count):
    centres = np.random.default_rng(0).uniform(-4, 4, (2, count, 1))
    return jnp.asarray(np.exp(-((AXIS - centres) ** 2)) + 1e-6)


@pytest.mark.parametrize("kind", SNAPSHOTS)
def test_a_batch_on_one_kernel_is_right_also_where_plain_scalings_overflow(dtype, kind):
    def plan(a, b, epsilon):
        return sb.solve([SNAPSHOTS[kind](a), SNAPSHOTS[kind](b)], sb.Brownian(epsilon)).plan()

    batched, (a, b) = jax.jit(jax.vmap(plan, (0, 0, None))), bumps(5)
    for epsilon in (0.8, 0.02):
        for member, result in enumerate(batched(a, b, epsilon)):
            expected, _ = entropic(action(AXIS, AXIS), a[member], b[member], epsilon)
            assert np.abs(result - expected).sum() < (3e-3 if dtype == np.float32 else 1e-6)


@pytest.mark.parametrize("kind", SNAPSHOTS)
def test_members_do_not_each_get_a_copy_of_a_shared_kernel(kind):
    axis = np.linspace(0, 1, 500)

    def cost(a, b):
        snapshots = [sb.Grid(m, axis) if kind == "grid" else sb.Cloud(axis, m) for m in (a, b)]
        return sb.solve(snapshots, sb.Brownian(0.1), throw=False).cost

    compiled = jax.jit(jax.vmap(cost)).lower(*jnp.ones((2, 1000, 500))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 1000 * 500**2 / 3


def test_nested_batches_with_bad_members():
    (a, b), epsilons = bumps(3), jnp.array([0.5, -1.0, 0.05])

    def outcome(a, b, epsilon):
        bridge = sb.solve([sb.Cloud(AXIS, a), sb.Cloud(AXIS, b)], sb.Brownian(epsilon), throw=False)
        return bridge.cost, bridge.status

    costs, statuses = jax.vmap(jax.vmap(outcome, (0, 0, None)), (None, None, 0))(
        a.at[0, 3].set(np.nan), b, epsilons
    )
    assert (statuses[:, 0] == sb.Status.invalid_mass).all() and (
        statuses[1, 1:] == sb.Status.invalid_reference
    ).all()
    for i in (0, 2):
        for j in (1, 2):
            assert statuses[i, j] == sb.Status.converged
            assert costs[i, j] == pytest.approx(
                entropic(action(AXIS, AXIS), a[j], b[j], float(epsilons[i]))[1], 1e-4
            )


def test_new_values_compile_nothing(caplog):
    def use(mass, epsilon, times, t, **options):
        bridge = sb.solve(
            [sb.Grid(mass[0], AXIS), sb.Grid(mass[1], AXIS)], sb.Brownian(epsilon), times, **options
        )
        return bridge.plan(), bridge.drift(t, AXIS), bridge.kl

    first, second = np.asarray(bumps(2)).swapaxes(0, 1)
    use(first, 0.5, None, 0.5)
    with jax.log_compiles():
        use(second, 2, [1, 3.5], 2, tol=1e-3, max_steps=500)
        use(second, np.float32(0.7), np.array([0, 1]), 0.2)
    assert not [record.message for record in caplog.records if "Compiling" in record.message]


def test_warm_starts():
    snapshots = sb.datasets.two_suburbs()
    cold = sb.solve(snapshots, sb.Brownian(0.02))
    assert sb.solve(snapshots, sb.Brownian(0.02), init=cold).steps <= 2
    assert sb.solve(snapshots, sb.Brownian(0.0201), init=cold).steps < cold.steps / 2
    misled = sb.solve(snapshots[::-1], sb.Brownian(0.02), init=cold)
    assert np.abs(misled.plan().T - cold.plan()).sum() < 2e-3


@pytest.mark.parametrize(
    "method", [sb.Sinkhorn(), sb.Sinkhorn(anneal=True), sb.LBFGS(memory=1, anneal=False)]
)
def test_a_method_never_changes_the_answer(float64, method):
    problem = sb.datasets.two_suburbs(), sb.Brownian(0.03)
    assert np.abs(sb.solve(*problem, method=method).plan() - sb.solve(*problem).plan()).sum() < 1e-6


def test_the_progress_bar_survives_vmap(capsys):
    def steps(epsilon):
        return sb.solve(sb.datasets.two_suburbs(), sb.Brownian(epsilon), progress=True).steps

    most = jax.vmap(steps)(jnp.array([0.5, 0.01])).max()
    jax.effects_barrier()
    assert f"Solving: {most} steps" in capsys.readouterr().err
