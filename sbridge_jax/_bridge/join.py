"""From a checked problem to its bridge: pair by pair under a Markov reference, and otherwise as one chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from .._alike import map_alike
from .._arrays import Scalar, dot
from .._failures import Fault, Verdict
from .._references.base import Ends, Leg, Markov
from .._references.smooth import Model, Smooth
from .._solver.batch import run
from .._solver.chain import Factors
from .._solver.implicit import Anchor, implicit_potentials, nan_derivative_if, optimal_value
from .._solver.loop import Settings, Solution
from .._solver.mirror import run_mirrored
from .._solver.options import status_faults
from .._solver.pair import Pair
from .._solver.system import Potentials, System
from .bridge import Bridge, Start
from .inertial import InertialBridge
from .problem import Problem
from .times import durations


class Run(NamedTuple):
    """What the systems of one problem have in common."""

    settings: Settings
    faults: list[Fault]
    throw: bool
    mirror: bool  # the two snapshots are one and the same

    def solve(
        self,
        system: System,
        faults: list[Fault],
        start: Start | None,
        temperature: Scalar,
        mirror: Markov | None = None,
    ) -> tuple[Anchor, Solution, Verdict]:
        invalid, warm = Verdict.of([*self.faults, *faults]), None
        if start is not None:
            # Potentials change least with epsilon in units of cost.
            known = tuple((part * (start[1] / temperature)).astype(temperature.dtype) for part in start[0])
            warm = known + system.blank()[len(known) :]
        # A member with invalid input must not keep its batch waiting.
        most = jnp.where(invalid.failed, 1, self.settings.max_steps)
        fixed, settings, warm = lax.stop_gradient(
            (system, eqx.tree_at(lambda s: s.max_steps, self.settings, most), warm)
        )
        if mirror is None:
            solution, settled = run(fixed, settings, warm), jnp.array(False)
        else:
            solution, settled = run_mirrored(fixed, settings, mirror.symmetric)
        solution = solution._replace(error=jnp.where(invalid.failed, jnp.inf, solution.error))
        verdict = invalid.then(status_faults(solution.status))
        return (
            Anchor(solution.potentials, solution.steps, verdict.failed, settled, self.throw),
            solution,
            verdict,
        )

    def outcome(self, problem: Problem, solution: Solution, verdict: Verdict, cost: Scalar) -> dict[str, Any]:
        """The fields that every bridge has, but for its legs."""
        return {
            "snapshots": problem.snapshots,
            "status": verdict.status,
            "error": solution.error,
            "steps": solution.steps,
            "cost": cost if self.throw else nan_derivative_if(verdict.failed, cost),
            "history": solution.history,
            "clock": problem.times,
            "throw": self.throw,
        }


def join_pairs(problem: Problem, run: Run, starts: list[Start] | None) -> tuple[Bridge, Verdict]:
    snapshots, reference = problem.snapshots, problem.reference
    assert isinstance(reference, Markov)

    def solve_leg(leg: tuple) -> tuple[Leg, Scalar, Solution, Verdict]:
        (start, end, duration, terms), warm = leg
        link, faults = reference.connect(start, end, duration, terms)
        system = Pair(link.kernel, start.probabilities(), end.probabilities())
        anchor, solution, verdict = run.solve(
            system, faults, warm, link.temperature, reference if run.mirror else None
        )
        offset = dot(system.a, link.offsets[0]) + dot(system.b, link.offsets[1])
        cost = offset + link.epsilon * optimal_value(system, anchor, link.temperature)
        fixed = lax.stop_gradient((link, Ends(*anchor.potentials, *system.masses)))
        verdict = verdict.then(fixed[0].doubts(fixed[1]))
        return Leg(link, Ends(*implicit_potentials(system, anchor), *system.masses)), cost, solution, verdict

    items = list(zip(problem.legs(closed=True), starts or [None] * len(snapshots), strict=False))
    legs, costs, solutions, verdicts = zip(*map_alike(solve_leg, items), strict=True)
    verdict = Verdict.first_of(verdicts)
    outcome = run.outcome(problem, worst_of(solutions), verdict, jnp.stack(costs).sum())
    return Bridge(legs=legs, census=None, **outcome), verdict


def worst_of(solutions: Sequence[Solution]) -> Solution:
    """One record for all the legs. A snapshot between two has the larger of its two errors."""
    records = [
        jnp.pad(solution.history, ((0, 0), (index, len(solutions) - 1 - index)), constant_values=jnp.nan)
        for index, solution in enumerate(solutions)
    ]
    return solutions[0]._replace(
        error=jnp.stack([solution.error for solution in solutions]).max(),
        steps=jnp.stack([solution.steps for solution in solutions]).max(),
        history=jnp.nanmax(jnp.stack(records), axis=0),
    )


def join_chain(problem: Problem, run: Run, starts: list[Start] | None) -> tuple[Bridge, Verdict]:
    reference = problem.reference
    assert isinstance(reference, Smooth)
    model, faults = reference.model(problem.snapshots, durations(problem.times), problem.sizes)
    system, epsilon = model.system, model.frame.epsilon
    anchor, solution, verdict = run.solve(system, faults, starts[0] if starts else None, epsilon)
    potentials = implicit_potentials(system, anchor)
    factors = system.factors(potentials)
    value = optimal_value(system, anchor, epsilon) + system.surplus(factors)
    outcome = run.outcome(problem, solution, verdict, model.mean_action() + epsilon * value)
    return chain_bridge(model, potentials, factors, census=None, **outcome), verdict


def chain_bridge(model: Model, potentials: Potentials, factors: tuple[Factors, ...], **fields: Any) -> Bridge:
    masses = model.system.masses
    legs = tuple(
        Leg(link, Ends(jnp.zeros_like(a), jnp.zeros_like(b), a, b))
        for link, a, b in zip(model.links(factors), masses, masses[1:], strict=False)
    )
    return InertialBridge(
        legs=legs, model=model, factors=factors, potentials=potentials[: len(masses)], **fields
    )
