"""The entry point."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from .._arrays import Scalar, dot
from .._failures import Verdict
from .._references.base import Ends
from .._solver.batch import run
from .._solver.implicit import Anchor, implicit_potentials, nan_derivative_if, optimal_value
from .._solver.loop import Settings, Solution
from .._solver.methods import Method
from .._solver.mirror import run_mirrored
from .._solver.options import MAX_STEPS, make_settings, option_faults, status_faults
from .._solver.pair import Pair
from .._solver.system import Potentials
from .bridge import Bridge
from .legs import Leg, map_alike
from .problem import Problem, as_problem
from .times import durations


def solve(
    marginals: Any,
    reference: Any,
    times: Any = None,
    *,
    method: Method | None = None,
    tol: Any = None,
    max_steps: Any = MAX_STEPS,
    init: Bridge | None = None,
    throw: bool = True,
    progress: bool = False,
    history: bool = False,
) -> Bridge:
    """Find the evolution through the snapshots that is closest to the reference, in KL divergence.

    Works under `jax.jit`, `jax.vmap` and every mode of differentiation.

    Args:
        marginals: two or more snapshots: each a `Grid`, a `Cloud` or a bare vector of masses.
        reference: the process to stay close to, such as `Brownian(epsilon)`.
        times: the snapshots' times, increasing. By default they are evenly spaced over [0, 1].
        method: how to iterate. It changes the speed, never the answer.
        tol: the largest L1 distance allowed between a snapshot and the plan's marginal. By default 1e-8
            in float64 and 1e-4 in float32, where rounding may ease it as far as 1e-3.
        max_steps: the most sweeps to spend on each pair of snapshots.
        init: a bridge through snapshots of the same shapes, to start from.
        throw: raise if the input is invalid or the solve fails. Otherwise see `bridge.status`: a failed
            bridge holds finite numbers that mean nothing, and its derivatives are NaN.
        progress: show a progress bar.
        history: record each snapshot's error at each step in `bridge.history`.

    >>> x = np.linspace(-4, 4, 81)
    >>> before, after = sb.Grid(np.exp(-((x + 1) ** 2)), x), sb.Grid(np.exp(-((x - 1) ** 2)), x)
    >>> bridge = sb.solve([before, after], sb.Brownian(epsilon=0.5))
    >>> round(float(bridge.marginal(0.75) @ x), 3)
    0.5
    """
    problem = as_problem(marginals, reference, times)
    settings = make_settings(problem.dtype, method, tol, max_steps, history, progress)
    bridge, verdict = solve_problem(problem, settings, starts_from(init, problem), throw)
    if not throw:
        return bridge
    checked = verdict.enforce(unchecked := _outputs(bridge))
    return bridge if checked is unchecked else eqx.tree_at(_outputs, bridge, checked)


def _outputs(bridge: Bridge) -> list[Any]:
    """Every readout uses one of these, so a check on them cannot be optimised away."""
    return [bridge.status, bridge.error, bridge.steps, bridge.cost, bridge.history]


def starts_from(init: Bridge | None, problem: Problem) -> list[tuple[Potentials, Scalar]] | None:
    if init is None:
        return None
    shapes, expected = ([each.mass.shape for each in group.snapshots] for group in (init, problem))
    if shapes != expected:
        raise ValueError(f"init joins snapshots of shapes {shapes}, but marginals have shapes {expected}.")
    return [((leg.ends.f, leg.ends.g), leg.link.temperature) for leg in init.legs]


@eqx.filter_jit
def solve_problem(
    problem: Problem,
    settings: Settings,
    starts: list[tuple[Potentials, Scalar]] | None,
    throw: bool,
    mirror: bool = False,
) -> tuple[Bridge, Verdict]:
    """The bridge, and the verdict that the caller must enforce. `mirror` is for equal snapshots."""
    (snapshots, reference, times, _), faults = problem.checked()
    faults += option_faults(settings)

    def solve_leg(leg: tuple) -> tuple[Leg, Scalar, Solution, Verdict]:
        start, end, duration, warm = leg
        link, link_faults = reference.connect(start, end, duration)
        system = Pair(link.kernel, start.probabilities(), end.probabilities())
        invalid = Verdict.of([*faults, *link_faults]).failed
        if warm is not None:
            # Potentials change least with epsilon in units of cost.
            warm = tuple((part * (warm[1] / link.temperature)).astype(duration.dtype) for part in warm[0])
        # A member with invalid input must not keep its batch waiting.
        limits = eqx.tree_at(lambda s: s.max_steps, settings, jnp.where(invalid, 1, settings.max_steps))
        fixed, limits, warm = lax.stop_gradient((system, limits, warm))
        if mirror:
            solution, settled = run_mirrored(fixed, limits, reference.symmetric)
        else:
            solution, settled = run(fixed, limits, warm), jnp.array(False)
        solution = solution._replace(error=jnp.where(invalid, jnp.inf, solution.error))
        verdict = Verdict.of([*faults, *link_faults, *status_faults(solution.status)])
        anchor = Anchor(solution.potentials, solution.steps, verdict.failed, settled, throw)
        offset = dot(system.a, link.offsets[0]) + dot(system.b, link.offsets[1])
        cost = offset + link.epsilon * optimal_value(system, anchor, link.temperature)
        return Leg(link, Ends(*implicit_potentials(system, anchor), *system.masses)), cost, solution, verdict

    problems = zip(
        snapshots[:-1], snapshots[1:], durations(times), starts or [None] * len(snapshots), strict=False
    )
    legs, costs, solutions, verdicts = zip(*map_alike(solve_leg, list(problems)), strict=True)
    verdict = Verdict.first_of(verdicts)
    cost = jnp.stack(costs).sum()
    # A snapshot between two legs has the larger of its two errors.
    records = [
        jnp.pad(solution.history, ((0, 0), (index, len(legs) - 1 - index)), constant_values=jnp.nan)
        for index, solution in enumerate(solutions)
    ]
    bridge = Bridge(
        snapshots=snapshots,
        status=verdict.status,
        error=jnp.stack([solution.error for solution in solutions]).max(),
        steps=jnp.stack([solution.steps for solution in solutions]).max(),
        cost=cost if throw else nan_derivative_if(verdict.failed, cost),
        history=jnp.nanmax(jnp.stack(records), axis=0),
        legs=legs,
        clock=times,
        throw=throw,
    )
    return bridge, verdict
