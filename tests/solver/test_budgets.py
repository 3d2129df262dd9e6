"""What each kind of problem may spend: its sweeps, and the size of its traced program.

The bounds leave up to 30% over the sweeps that a solve takes, and 10% over its equations.
"""

from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
import pytest

import sbridge_jax as sb

pytestmark = pytest.mark.cpu

RNG = np.random.default_rng(0)
LINE = np.linspace(-5, 5, 150)
CELLS = np.arange(128.0)
X, Y, Z = RNG.normal(size=(3, 1600, 2))
WIDE = RNG.normal(size=(2, 300, 32))


def bump(centre, width):
    return np.exp(-((LINE - centre) ** 2) / (2 * width**2))


def blob(centre, width):
    profiles = np.exp(-((CELLS - np.array(centre)[:, None]) ** 2) / (2 * width**2))
    return np.outer(*profiles) + 1e-4


def clouds(size, count=2):
    return [sb.Cloud(points[:size]) for points in (X, Y, Z)[:count]]


def rasters():
    masses = blob((40, 50), 8) + blob((90, 70), 12), blob((60, 30), 10) + blob((70, 100), 6)
    return [sb.Grid(mass, CELLS, CELLS) for mass in masses]


def lines():
    return [sb.Grid(bump(-2, 0.4) + bump(2, 0.5), LINE), sb.Grid(bump(0.3, 0.8), LINE)]


def soft(snapshots):
    return [sb.Soft(snapshot, 1.0) for snapshot in snapshots]


class Budget(NamedTuple):
    snapshots: Any
    reference: Any
    sweeps: int
    equations: int


BUDGETS = {
    "line": Budget(lines, sb.Brownian(0.1), 20, 2500),
    "cloud": Budget(lambda: clouds(300), sb.Brownian(0.01), 88, 2500),
    "large cloud": Budget(lambda: clouds(1600), sb.Brownian(0.01), 88, 4600),
    "features": Budget(lambda: list(map(sb.Cloud, WIDE)), sb.Brownian(0.25), 55, 2700),
    "raster": Budget(rasters, sb.Brownian(16.0), 29, 4400),
    "matrix": Budget(lambda: [bump(-1, 1), bump(1, 2)], sb.Gibbs(abs(LINE - LINE[:, None]), 0.1), 25, 2200),
    "soft pair": Budget(lambda: soft(clouds(300)), sb.Brownian(0.01), 55, 3300),
    "soft chain": Budget(lambda: soft(clouds(100, 3)), sb.Brownian(0.1), 36, 4100),
    "births": Budget(lambda: clouds(300), sb.BirthDeath(sb.Brownian(0.01), 0.1, 0.1), 21, 3000),
    "three-point": Budget(lambda: clouds(20, 3), sb.ThreePoint(10.0), 20, 3200),
    "inertial": Budget(lambda: [*lines(), lines()[0]], sb.Inertial(100.0, resolution=(32, 48)), 8, 5900),
}


def equations(jaxpr):
    """Every equation, with those of each loop, branch and call."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def traced_and_run(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    return list(equations(traced.jaxpr.jaxpr)), traced.lower().compile()(*arguments)


def assert_within(budget):
    def solve(snapshots):
        bridge = sb.solve(snapshots, budget.reference, throw=False)
        return bridge.converged, bridge.steps

    program, (converged, steps) = traced_and_run(solve, budget.snapshots())
    assert converged and steps <= budget.sweeps
    assert len(program) <= budget.equations


@pytest.mark.parametrize("kind", BUDGETS)
def test_a_solve(kind):
    assert_within(BUDGETS[kind])


def test_a_streamed_solve(streaming):
    streaming()
    assert_within(Budget(lambda: clouds(400), sb.Brownian(0.05), 33, 6100))


def test_a_batch_on_one_grid():
    def solve(a, b):
        return sb.solve([sb.Grid(a, LINE), sb.Grid(b, LINE)], sb.Brownian(0.1), throw=False).steps

    a, b = bump(np.linspace(-2, 2, 16).reshape(2, 8, 1), np.array([0.4, 0.9])[:, None, None])
    program, steps = traced_and_run(jax.vmap(solve), a + a[::-1], b)
    assert steps.max() <= 23 and len(program) <= 3500


def plan_loss(snapshots, reference):
    return (sb.solve(snapshots, reference, throw=False).push(snapshots[0].mass) ** 2).sum()


def divergence(snapshots, reference):
    return sb.divergence(*snapshots, reference, throw=False)


@pytest.mark.parametrize(
    ("loss", "kind", "most"),
    [(plan_loss, "cloud", 5900), (plan_loss, "raster", 38000), (divergence, "cloud", 8500)],
)
def test_a_gradient(loss, kind, most):
    budget = BUDGETS[kind]
    traced = jax.jit(jax.grad(loss)).trace(budget.snapshots(), budget.reference)
    assert len(list(equations(traced.jaxpr.jaxpr))) <= most
