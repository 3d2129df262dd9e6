"""What only large chains use: free ends, halved lattices, and plain products in the plane."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from sbridge_jax._inputs.sites import Lattice
from sbridge_jax._kernels.hidden import phase_lines
from sbridge_jax._kernels.hidden.phase import Phase
from tests.inertial.oracles import SPREADS, enumerated, gaussian_chain, spline_action, table
from tests.inertial.test_small_chains import MASSES, POINTS, TIMES
from tests.oracles import nodes


@pytest.mark.parametrize("kind", [sb.Cloud, lambda x, mass: sb.Grid(mass, x)], ids=["clouds", "grids"])
def test_plans_cost_and_derivative_against_enumeration(kind):
    points = [*POINTS[:3], np.array([1.0, 1.5, 2.5])]
    masses = [*MASSES[:3], np.array([0.3, 0.7, 0.0])]

    def solve(epsilon):
        bridge = sb.solve(
            list(map(kind, points, masses)), sb.Inertial(epsilon, resolution=(64, 96, 56, 96)), TIMES
        )
        return bridge.cost + (bridge.plan(0) ** 2).sum(), (bridge.error, [bridge.plan(i) for i in range(3)])

    def exact(epsilon):
        plans, cost = enumerated(points, masses, TIMES, epsilon, spline_action)
        return cost + (plans[0] ** 2).sum(), plans

    if kind is sb.Cloud:
        (value, (error, plans)), slope = jax.jit(jax.value_and_grad(solve, has_aux=True))(0.5)
        assert slope == pytest.approx((exact(0.501)[0] - exact(0.499)[0]) / 0.002, 1e-2)
    else:
        value, (error, plans) = solve(0.5)
    assert value == pytest.approx(exact(0.5)[0], 1e-3)
    for found, wanted, mass in zip(plans, exact(0.5)[1], masses[1:], strict=True):
        assert np.abs(found - wanted).sum() < 1e-3
        assert np.abs(np.asarray(found, float).sum(0) - mass).sum() <= error


def test_a_small_epsilon_against_the_closed_form():
    times, epsilon = np.arange(4.0), 0.03
    assert len(sb.resolution(table(), sb.Inertial(epsilon), times)) == 4
    bridge = sb.solve(table(), sb.Inertial(epsilon), times)
    for t in 0.0, 0.4, 1.0, 3.0:
        wanted = gaussian_chain(times, SPREADS**2, epsilon, t)[1, 1]
        assert bridge.velocity_moments(t)[1][0, 0] == pytest.approx(wanted, 1e-2)


@pytest.mark.parametrize(("tilt", "underflows"), [(0.1, False), (300.0, True)])
def test_plain_products_are_exact_or_give_way(tilt, underflows):
    def lattice(count, gap):
        return Lattice(((jnp.arange(count) - (count - 1) / 2) * gap,) * 2)

    sites, velocities = lattice(22, 0.7 if tilt < 1 else 6.0), lattice(12, 0.5)
    step = Phase(sites, sites, lattice(24, 1.0), velocities, velocities, jnp.ones(()))
    message = np.float32(tilt * np.random.default_rng(0).normal(size=(sites.size, velocities.size)))
    mass = jnp.float32(nodes(*sites.axes)[:, 1] > -3)
    axes = (each.axes[0] for each in (sites, sites, step.middle, velocities, velocities))
    with jax.enable_x64(True):
        plain = phase_lines._by_plain_products(jnp.asarray(message).reshape(-1, 22, 12), *axes, jnp.sqrt(6.0))
    assert np.isnan(plain).any() == underflows
    found, wanted = (jax.jit(way)(step, message, mass) for way in (Phase.carry, Phase._by_velocity))
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-3)
