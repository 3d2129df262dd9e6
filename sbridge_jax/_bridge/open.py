"""Bridges of open populations, whose totals matter: soft snapshots, and births and deaths."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from .._alike import map_alike
from .._arrays import Scalar, dot, reach
from .._failures import Fault, Status, Verdict
from .._kernels.base import Kernel, Summary, Vector
from .._kernels.leaky import Leak, Leaky
from .._kernels.steps import Observed
from .._references.base import Ends, Leg, Link, Markov
from .._references.birth_death import BirthDeath
from .._references.smooth import Smooth
from .._snapshots import Snapshot
from .._solver.chain import Path
from .._solver.implicit import implicit_potentials, optimal_value
from .._solver.loop import Solution
from .._solver.pair import Pair
from .._solver.slack import Slack, tilted
from .._solver.system import Potentials
from .bridge import Bridge, Census, Start
from .join import Run, chain_bridge, worst_of
from .problem import Problem
from .times import durations

_STRANDED = "The problem is infeasible: some mass that must be matched has no allowed move."
_TOTALS = (
    "The problem is infeasible: beside a Soft snapshot totals matter, and those that must be matched differ. "
    "Divide each snapshot by its total, or make more of them Soft."
)
_RATES = "The problem is infeasible: the total falls without deaths, or rises without births."


def _with_masses(snapshots: tuple[Snapshot, ...], masses: Any) -> tuple[Snapshot, ...]:
    return tuple(
        eqx.tree_at(lambda s: s.mass, snapshot, mass.reshape(snapshot.mass.shape))
        for snapshot, mass in zip(snapshots, masses, strict=True)
    )


def _slacks(problem: Problem, epsilon: Scalar, offsets: list[Vector]) -> tuple[Slack | None, ...]:
    least = reach(problem.dtype) ** -2
    return tuple(
        None if penalty is None else Slack(epsilon / jnp.minimum(penalty, epsilon / least), offset / epsilon)
        for penalty, offset in zip(problem.penalties, offsets, strict=True)
    )


def _hard_totals(problem: Problem) -> tuple[Any, Scalar, Fault]:
    """Whether any snapshot must be matched, and if so the log of its total."""
    hard = jnp.array([True if penalty is None else penalty == jnp.inf for penalty in problem.penalties])
    logs = jnp.log(jnp.stack([snapshot.mass.sum() for snapshot in problem.snapshots]))
    first = logs[jnp.argmax(hard)]
    return hard, first, Fault((hard & (jnp.abs(logs - first) > 1e-5)).any(), Status.infeasible, _TOTALS)


def _total_and_cost(problem: Problem, epsilon: Scalar, per_unit: Scalar) -> tuple[Scalar, Scalar]:
    """The best total for paths that cost `per_unit` at a total of 1, and their whole cost."""
    (hard, fixed, _), totals = _hard_totals(problem), [snapshot.mass.sum() for snapshot in problem.snapshots]
    penalties = jnp.stack([jnp.zeros_like(epsilon) if each is None else each for each in problem.penalties])
    weights = jnp.append(jnp.where(hard, 0, penalties), epsilon)
    # The product of the snapshots has the two ends' totals, as in POT and OTT-JAX.
    logs = jnp.log(jnp.stack(totals))
    logs = jnp.append(logs, logs[0] + logs[-1])
    free = (dot(logs[None] - logs[:, None], weights) - per_unit) / weights.sum()
    gaps = jnp.where(hard.any(), fixed - logs, free)
    total = jnp.exp(logs[0] + gaps[0])
    return total, total * per_unit + dot(weights * jnp.exp(logs), gaps * jnp.exp(gaps) - jnp.expm1(gaps))


def _fitted(system: Path, potentials: Potentials) -> tuple[tuple[Vector, ...], Potentials]:
    """The marginals, and the potentials of the same paths if those were the masses."""
    shares = system.log_shares(potentials)
    marginals = tuple(
        mass if slack is None else (part := tilted(mass, share)) / part.sum()
        for mass, share, slack in zip(system.masses, shares, system.slacks, strict=True)
    )
    moved = zip(potentials, shares, system.slacks, strict=True)
    return marginals, tuple(part if slack is None else part - share for part, share, slack in moved)


def _connected(kernels: list[Kernel], masses: list[Vector]) -> list[Any]:
    """For each snapshot, the sites through which some whole path is allowed."""
    kernels, masses = lax.stop_gradient((kernels, masses))
    alive = [mass > 0 for mass in masses]
    forward = [(kernel.transpose(), k, k + 1) for k, kernel in enumerate(kernels)]
    backward = [(kernel, k + 1, k) for k, kernel in enumerate(kernels)][::-1]
    reached: list[Any] = [True] * len(masses)
    for kernel, source, target in forward + backward:
        reached[target] &= kernel.reaches(masses[source] * alive[source])
        alive[target] &= reached[target]
    return reached


def join_soft_pairs(problem: Problem, run: Run, starts: list[Start] | None) -> tuple[Bridge, Verdict]:
    """Soft snapshots tie the legs of a Markov reference together, so they are solved as one chain."""
    reference = problem.reference
    assert isinstance(reference, Markov)

    def connect(leg: tuple) -> tuple[Link, Verdict]:
        link, faults = reference.connect(*leg)
        return link, Verdict.of(faults)

    links, verdicts = zip(*map_alike(connect, problem.legs(closed=False)), strict=True)
    kernels, epsilon = [link.kernel.held() for link in links], links[0].epsilon
    given = [snapshot.probabilities() for snapshot in problem.snapshots]
    # Mass that no path can reach is lost whatever its potential, which would have to be infinite.
    kept = [mass * reached for mass, reached in zip(given, _connected(kernels, given), strict=True)]
    shares = jnp.stack([part.sum() / mass.sum() for part, mass in zip(kept, given, strict=True)])
    hard, _, unequal = _hard_totals(problem)
    lost = jnp.stack([(part != mass).any() for part, mass in zip(kept, given, strict=True)])
    stranded = Fault((hard & lost).any() | (shares == 0).any(), Status.infeasible, _STRANDED)
    masses = tuple(
        jnp.where(stranded.found, old, new / new.sum().clip(1e-30))
        for old, new in zip(given, kept, strict=True)
    )

    offsets = [links[0].offsets[0], *(link.offsets[1] for link in links)]
    for k, link in enumerate(links[1:], 1):
        offsets[k] += link.offsets[0]
    parts = [link.kernel.summary(a, b) for link, a, b in zip(links, masses, masses[1:], strict=False)]
    summary = Summary(*(jnp.stack(field).sum(dtype=field[0].dtype) for field in zip(*parts, strict=True)))
    # Far outliers dominate the estimate of rounding, yet the plan gives them up.
    summary = summary._replace(blur=jnp.minimum(summary.blur, 100))
    slacks = _slacks(problem, epsilon, offsets)
    system = Path(tuple(map(Observed, kernels)), masses, jnp.zeros_like(epsilon), summary, slacks)
    faults = [*Verdict.first_of(verdicts).faults(), unequal, stranded]
    anchor, solution, verdict = run.solve(system, faults, starts[0] if starts else None, epsilon)

    per_unit = epsilon * optimal_value(system, anchor, epsilon)
    for mass, offset, slack, share in zip(masses, offsets, slacks, shares.clip(1e-30), strict=True):
        per_unit += dot(mass, offset) if slack is None else epsilon * (1 + 1 / slack.give) * -jnp.log(share)
    total, cost = _total_and_cost(problem, epsilon, per_unit)
    potentials = implicit_potentials(system, anchor)
    marginals, factors = _fitted(system, potentials)[0], system.factors(potentials)
    legs = tuple(
        Leg(link, Ends(-leg.behind[:, 0], -leg.ahead[:, 0], a, b))
        for link, leg, a, b in zip(links, factors, marginals, marginals[1:], strict=False)
    )
    for link, ends in lax.stop_gradient(legs):
        verdict = verdict.then(link.doubts(ends))
    census = Census(jnp.full(len(legs), total), [(potentials, epsilon)])
    fitted = problem._replace(snapshots=_with_masses(problem.snapshots, marginals))
    return Bridge(legs=legs, census=census, **run.outcome(fitted, solution, verdict, cost)), verdict


def join_soft_chain(problem: Problem, run: Run, starts: list[Start] | None) -> tuple[Bridge, Verdict]:
    reference = problem.reference
    assert isinstance(reference, Smooth)
    model, faults = reference.model(problem.snapshots, durations(problem.times), problem.sizes)
    if not isinstance(model.system, Path):
        raise ValueError('Soft snapshots need objective="path".')
    epsilon = model.frame.epsilon
    slacks = _slacks(problem, epsilon, model.offsets())
    system = dataclasses.replace(model.system, slacks=slacks)
    faults.append(_hard_totals(problem)[2])
    anchor, solution, verdict = run.solve(system, faults, starts[0] if starts else None, epsilon)
    per_unit = model.mean_action() + epsilon * optimal_value(system, anchor, epsilon)
    total, cost = _total_and_cost(problem, epsilon, per_unit)
    potentials = implicit_potentials(system, anchor)
    marginals, moved = _fitted(system, potentials)
    model = eqx.tree_at(lambda m: (m.system.snapshots, m.frame.masses), model, (marginals, marginals))
    fitted = problem._replace(snapshots=_with_masses(problem.snapshots, marginals))
    census = Census(jnp.full(len(marginals) - 1, total), [(potentials, epsilon)])
    outcome = run.outcome(fitted, solution, verdict, cost)
    return chain_bridge(model, moved, model.system.factors(moved), census=census, **outcome), verdict


def join_turnover(problem: Problem, run: Run, starts: list[Start] | None) -> tuple[Bridge, Verdict]:
    """Each leg is a pair that leaks, with masses in units of its first snapshot's total."""
    reference = problem.reference
    assert isinstance(reference, BirthDeath)
    if problem.penalties:
        raise ValueError("BirthDeath already lets mass come and go, so its snapshots cannot be Soft.")

    def solve_leg(item: tuple) -> tuple[Leg, dict[str, Any], Solution, Verdict]:
        (start, end, duration, terms), warm = item
        link, faults = reference.motion.connect(start, end, duration, terms)
        size, log_totals = start.mass.sum(), link.log_totals(end)[0]
        a, b = start.probabilities(), end.probabilities() * (growth := end.mass.sum() / size)
        dying, breeding = reference.deaths * duration, reference.births * duration
        places, fault = reference.log_birthplaces(link, start, end)
        rows, columns = link.offsets[0] / link.epsilon + log_totals + dying, link.offsets[1] / link.epsilon
        leaks = (
            Leak(-jnp.expm1(-dying), rows, link.kernel.reaches(b)),
            Leak(
                -jnp.expm1(-breeding), columns + places + breeding - dying, link.kernel.transpose().reaches(a)
            ),
        )
        stuck = (dying == 0) & (growth < 1 - 1e-6) | (breeding == 0) & (growth > 1 + 1e-6)
        system = Pair(Leaky(link.kernel, leaks), a, b)
        faults += [fault, Fault(stuck, Status.infeasible, _RATES)]
        anchor, solution, verdict = run.solve(system, faults, warm, link.temperature)
        divergence = optimal_value(system, anchor, link.temperature) + dot(a, rows) + dot(b, columns)
        divergence += jnp.exp(-dying) * jnp.expm1(breeding)

        f, g = implicit_potentials(system, anchor)
        onward, back = link.kernel.log_apply(g, b), link.kernel.transpose().log_apply(f, a)
        left, right = leaks[0].reached * tilted(a, f + onward), leaks[1].reached * tilted(b, g + back)
        survivors = left.sum().clip(1e-15)
        ends = Ends(-onward, jnp.log(survivors) - back, left / survivors, right / survivors)
        counts = {
            "total": size * survivors,
            "start": ((f, g), link.temperature),
            "deaths": (size * a * leaks[0].share(f)).reshape(start.mass.shape),
            "births": (size * b * leaks[1].share(g)).reshape(end.mass.shape),
            "divergence": size * divergence,
            "cost": size * link.epsilon * (divergence - (a * log_totals).sum()),
        }
        return Leg(link, ends), counts, solution, verdict.then(link.doubts(lax.stop_gradient(ends)))

    items = list(zip(problem.legs(closed=False), starts or [None] * len(problem.snapshots), strict=False))
    legs, counts, solutions, verdicts = zip(*map_alike(solve_leg, items), strict=True)
    each = {name: [leg[name] for leg in counts] for name in counts[0]}
    cost, divergence = (jnp.stack(each[name]).sum() for name in ("cost", "divergence"))
    per_member = divergence / problem.snapshots[0].mass.sum()
    census = Census(jnp.stack(each["total"]), each["start"], each["deaths"], each["births"], per_member)
    survivors = _with_masses(problem.snapshots, [legs[0].ends.a, *(leg.ends.b for leg in legs)])
    verdict = Verdict.first_of(verdicts)
    outcome = run.outcome(problem._replace(snapshots=survivors), worst_of(solutions), verdict, cost)
    return Bridge(legs=legs, census=census, **outcome), verdict
