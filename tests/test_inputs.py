"""Coordinates and times far from the origin, masks, and problems that are too large."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.problems import half_square

FAR = np.array([5e5, 5.4e6])
X, Y = np.random.default_rng(0).normal(0, 4, (2, 20, 2))
T0 = 1_700_000_000


def joined(reference, x=X, y=Y, **options):
    return sb.solve([sb.Cloud(x), sb.Cloud(y)], reference, **options)


def test_a_cost_that_ignores_a_shift_is_centred():
    def plan(start, end):
        return sb.solve([start, end], sb.Gibbs(half_square, 4.0)).plan()

    near, far = (jax.jit(plan)(sb.Cloud(X + shift), sb.Cloud(Y + shift)) for shift in (0, FAR))
    assert np.abs(near - far).sum() < 1e-3
    with pytest.raises(sb.BridgeError, match="changes when both are shifted"):
        joined(sb.Gibbs(lambda p, q: half_square(p, q) * jnp.cos(p[1] / 1e7), 4.0), X + FAR, Y + FAR)


def test_a_linear_drift_about_a_far_centre():
    matrix = np.array([[-0.1, -1.3], [1.3, -0.1]])
    near, far = (joined(sb.OrnsteinUhlenbeck(1.0, matrix, -matrix @ o), X + o, Y + o) for o in (0 * FAR, FAR))
    assert far.cost == pytest.approx(float(near.cost), 1e-4)
    np.testing.assert_allclose(far.drift(0.5, X + FAR), near.drift(0.5, X), atol=1e-2)

    def status(offset):
        return joined(sb.OrnsteinUhlenbeck(1.0, matrix, offset), X + FAR, Y + FAR, throw=False).status

    assert jax.jit(status)(-matrix @ FAR) == sb.Status.precision


@pytest.mark.parametrize("reference", [sb.Brownian(4.0), sb.Gibbs(half_square, 4.0), sb.ThreePoint(40.0)])
def test_points_that_jit_has_rounded_are_refused(reference):
    status = jax.jit(lambda x, y: joined(reference, x, y, throw=False).status)
    assert status(X + FAR, Y + FAR) == sb.Status.precision
    assert status(X + 1000, Y + 1000) == sb.Status.converged


def test_a_density_at_far_points():
    near, far = joined(sb.Brownian(4.0)), joined(sb.Brownian(4.0), X + FAR, Y + FAR)
    np.testing.assert_allclose(far.density(0.5, X + FAR), near.density(0.5, X), rtol=1e-3)
    with pytest.raises(Exception, match="already rounded"):
        jax.jit(lambda points: far.density(0.5, points))(X + FAR).block_until_ready()


def trip(times):
    return joined(sb.Brownian(1.0), [0.0], [300.0], times=times)


def test_timestamps_keep_their_digits_or_are_refused():
    bridge = trip(jnp.array([T0 + 1, T0 + 301]))
    assert bridge.cost == pytest.approx(150)
    drift = jax.vmap(lambda t: bridge.drift(t, [0.0])[0, 0])
    passed = np.array([60, 100, 190])
    np.testing.assert_allclose(drift(T0 + 1 + passed), 300 / (300 - passed), rtol=1e-4)
    with pytest.raises(Exception, match="too coarse"):
        drift(T0 + 1.0 + passed).block_until_ready()
    with pytest.raises(sb.BridgeError, match="too coarse"):
        trip(np.float32([T0, T0 + 300]))


def test_a_time_near_a_snapshot_is_not_taken_for_it():
    assert trip([2020, 2021]).drift(2020.9996, [0.0])[0, 0] == pytest.approx(300 / 0.0004, 1e-3)
    assert trip([2020.1, 2021.1]).marginal(np.float32(2021.1))[0] == 1


def test_a_masked_entry_has_no_mass():
    hidden = np.arange(20) == 3
    expected = sb.solve([sb.Cloud(X, ~hidden), sb.Cloud(Y)], sb.Brownian(4.0))
    mass = np.ma.array(np.where(hidden, 1e20, 1), mask=hidden)
    points = np.ma.masked_invalid(np.where(hidden[:, None], [np.nan, 0], X))
    for start in sb.Cloud(X, mass), sb.Cloud(points):
        np.testing.assert_allclose(
            sb.solve([start, sb.Cloud(Y)], sb.Brownian(4.0)).plan(), expected.plan(), atol=1e-5
        )
    assert sb.Grid(mass, np.arange(20)).mass[3] == 0
    np.testing.assert_allclose(expected.pull(mass), expected.pull(~hidden))
    assert (
        sb.solve([mass, np.ones(20)], sb.Gibbs(np.ma.array(np.eye(20), mask=np.eye(20)))).plan().trace() == 0
    )
    with pytest.raises(ValueError, match="axes has a masked entry"):
        sb.Grid(np.ones(20), mass)


@pytest.mark.parametrize(
    ("reference", "shape"),
    [
        (sb.ThreePoint(0.1), (100_000, 2)),
        (sb.Inertial(0.1, resolution=(400, 4)), (2_000_000, 1)),
    ],
)
def test_memory_counts_as_well_as_work(reference, shape):
    points = jax.ShapeDtypeStruct(shape, np.float32)
    with pytest.raises(ValueError, match="GB of memory"):
        jax.eval_shape(lambda x: joined(reference, x, x), points)


def test_a_callable_cost_past_the_memory_limit_streams():
    points = jax.ShapeDtypeStruct((23_000, 2), np.float32)
    slope = jax.grad(lambda x: joined(sb.Gibbs(half_square), x, x).cost)
    assert jax.jit(slope).lower(points).compile().memory_analysis().temp_size_in_bytes < 23_000**2


def test_the_memory_of_a_walk_and_of_a_readout():
    grid = sb.Grid(np.ones((20, 20)), *[np.arange(20)] * 2)
    with pytest.raises(ValueError, match="GB of memory"):
        sb.solve([grid, grid], sb.Brownian(4.0, walls=True, max_bytes=1e4))
    with pytest.raises(ValueError, match="Use `sample`"):
        joined(sb.ThreePoint(40.0, max_bytes=3e4)).density(0.5, X)
