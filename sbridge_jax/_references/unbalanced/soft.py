"""Soft snapshots. The system finds the best law of a path, and the best total follows in closed form."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._inputs.failures import Fault, Status, Verdict
from ..._inputs.snapshots import Snapshot
from ..._jax.alike import vmap_alike
from ..._jax.series import Series
from ..._kernels.base import Kernel, Summary, held, power_of
from ..._kernels.hidden.base import Observed
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import reach
from ..._solver.systems.base import Potentials
from ..._solver.systems.chain import ChainSystem
from ..._solver.systems.marginals import KLPenalty, Marginal, Matched, by_series_if_flat
from ..._solver.systems.pair import Pair
from ..._solver.systems.path import Path
from ..base import Posed, Segment, Solved, Unbalanced
from ..laws import Ends, Interval, Steady, Transition

_STRANDED = "The problem is infeasible: some mass that must be matched has no allowed move."
_TOTALS = (
    "The problem is infeasible: beside a Soft snapshot totals matter, and those that must be matched differ. "
    "Divide each snapshot by its total, or make more of them Soft."
)
_EQUAL_TOTALS = 1e-5  # relative: about what adding up in float32 leaves
_MOST_ROUNDING = 100  # far outliers dominate the estimate of a kernel's rounding, yet the plan gives them up
_LEAST_SHARE = 1e-30  # keeps the numbers of an infeasible problem finite


def soft_marginals(
    segment: Segment, masses: Sequence[Vector], offsets: Sequence[Vector], epsilon: Scalar
) -> tuple[Marginal, ...]:
    """`offsets` is what the kernels have taken out of the action, at each snapshot."""
    hardest = epsilon * reach(epsilon.dtype) ** 2

    def of(penalty: Scalar | None, mass: Vector, offset: Vector) -> Marginal:
        if penalty is None:
            return Matched(mass)
        return KLPenalty(mass, epsilon / jnp.minimum(penalty, hardest), offset / epsilon)

    return vmap_alike(of, segment.penalties, masses, offsets)


def _hard(segment: Segment) -> Bool[Array, " snapshots"]:
    return jnp.array([True if penalty is None else penalty == jnp.inf for penalty in segment.penalties])


def _log_totals(segment: Segment) -> Vector:
    return jnp.log(jnp.stack(vmap_alike(lambda snapshot: snapshot.mass.sum(), segment.snapshots)))


def unequal_totals(segment: Segment) -> Fault:
    hard = _hard(segment)
    logs = _log_totals(segment)
    unequal = hard & (jnp.abs(logs - logs[jnp.argmax(hard)]) > _EQUAL_TOTALS)
    return Fault(unequal.any(), Status.infeasible, _TOTALS)


def at_best_total(segment: Segment, epsilon: Scalar, per_unit: Scalar) -> tuple[Unbalanced, Scalar]:
    """The best total for paths that cost `per_unit` at a total of 1, and their whole cost."""
    hard = _hard(segment)
    logs = _log_totals(segment)
    fixed = logs[jnp.argmax(hard)]
    penalties = jnp.stack([jnp.zeros_like(epsilon) if each is None else each for each in segment.penalties])
    weights = jnp.append(jnp.where(hard, 0, penalties), epsilon)
    # The product of the snapshots has the two ends' totals, as in POT and OTT-JAX.
    logs = jnp.append(logs, logs[0] + logs[-1])
    free = (dot(logs[None] - logs[:, None], weights) - per_unit) / weights.sum()
    gaps = jnp.where(hard.any(), fixed - logs, free)
    total = jnp.exp(logs[0] + gaps[0])
    cost = total * per_unit + dot(weights * jnp.exp(logs), gaps * jnp.exp(gaps) - jnp.expm1(gaps))
    count = len(segment.durations)
    return Unbalanced((total,) * count, (logs[0] + gaps[0],) * count), cost


def pose_soft(connect: Callable[[Segment], tuple[Transition, list[Fault]]], segment: Segment) -> Posed:
    """Under a Markov reference: two snapshots are a pair, and more are one chain."""

    def connected(pair: Segment) -> tuple[Transition, Verdict]:
        transition, faults = connect(pair)
        return transition, Verdict.of(faults)

    found = Series.of(segment.pairs()).map(connected)
    transitions = list(found.map_stacks(lambda stack: stack[0]))
    kernels = [transition.kernel for transition in transitions]
    epsilon = transitions[0].epsilon
    masses, shares, stranded = _reachable(kernels, segment)
    offsets = [transitions[0].offsets[0], *(transition.offsets[1] for transition in transitions)]
    for k, transition in enumerate(transitions[1:], 1):
        offsets[k] += transition.offsets[0]
    marginals = soft_marginals(segment, masses, offsets, epsilon)
    summary = _summary(kernels, masses)
    temperature = jnp.stack([transition.temperature for transition in transitions]).mean()
    if len(kernels) == 1:
        chain = None
        temperature = transitions[0].temperature
        system = transitions[0].pair((marginals[0], marginals[1]), summary, segment.shared)
    else:
        chain = Path(tuple(Observed(held(kernel)) for kernel in kernels), marginals, level=0 * epsilon)
        system = ChainSystem(chain=chain, power=power_of(temperature), summary=summary)  # pyright: ignore[reportCallIssue]

    def read(system: Pair | ChainSystem, steady: Potentials, optimum: Scalar) -> Solved:
        potentials = system.whole(steady)
        per_unit = epsilon * by_series_if_flat(optimum, summary, marginals)
        for marginal, offset, share in zip(marginals, offsets, shares, strict=True):
            if marginal.softness is None:
                per_unit += dot(marginal.mass, offset)
            else:
                per_unit -= epsilon * (1 + 1 / marginal.softness) * jnp.log(share)
        unbalanced, cost = at_best_total(segment, epsilon, per_unit)

        scalings = [potentials]
        if chain is not None:
            scalings = [(factors.start[:, 0], factors.end[:, 0]) for factors in chain.factors(potentials)]
        targets = [
            marginal.target(each).floored(marginal.mass)
            for marginal, each in zip(marginals, potentials, strict=True)
        ]
        intervals = tuple(
            Interval(transition, Ends(f - start.log_tilt, g - end.log_tilt, start.mass, end.mass))
            for transition, (f, g), start, end in zip(
                transitions, scalings, targets, targets[1:], strict=False
            )
        )
        if isinstance(system, Pair):
            f, g = (target.untilted(part, system.power) for part, target in zip(steady, targets, strict=True))
            intervals = (intervals[0]._replace(steady=Steady.of(system, f, g)),)
        return Solved(intervals, cost, unbalanced, hidden=None)

    faults = [
        *found.map_stacks(lambda stack: stack[1]).whole().first().faults(),
        unequal_totals(segment),
        stranded,
    ]
    return Posed(system, temperature, faults, read)


def _reachable(kernels: list[Kernel], segment: Segment) -> tuple[Sequence[Vector], Vector, Fault]:
    """The probabilities of the sites on some allowed path, and what share of each snapshot those hold.

    Any other mass is lost whatever its potential, which would have to be infinite.
    """
    given = vmap_alike(Snapshot.probabilities, segment.snapshots)
    kept = list(given)
    forward = [(kernel.transpose(), k, k + 1) for k, kernel in enumerate(kernels)]
    backward = [(kernel, k + 1, k) for k, kernel in enumerate(kernels)][::-1]
    for kernel, source, target in forward + backward:
        kept[target] *= kernel.reaches(kept[source])
    shares = jnp.stack(vmap_alike(lambda part, mass: part.sum() / mass.sum(), kept, given))
    lost = jnp.stack(vmap_alike(lambda part, mass: (part != mass).any(), kept, given))
    stranded = (_hard(segment) & lost).any() | (shares == 0).any()
    masses = vmap_alike(
        lambda part, mass: jnp.where(stranded, mass, part / part.sum().clip(_LEAST_SHARE)), kept, given
    )
    return masses, shares.clip(_LEAST_SHARE), Fault(stranded, Status.infeasible, _STRANDED)


def _summary(kernels: list[Kernel], masses: Sequence[Vector]) -> Summary:
    parts = vmap_alike(lambda kernel, a, b: kernel.summary(a, b), kernels, masses, masses[1:])
    total = jax.tree.map(lambda *fields: jnp.stack(fields).sum(dtype=fields[0].dtype), *parts)
    return total._replace(
        # Mass that can be given up is never infeasible, so no bound on the cost may say that it is.
        largest=jnp.where(total.forbids, jnp.inf, total.largest),
        rounding=jnp.minimum(total.rounding, _MOST_ROUNDING),
    )
