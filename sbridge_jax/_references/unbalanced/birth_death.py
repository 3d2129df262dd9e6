"""An open population: one whose members are born and die as they move."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.conversion import as_parameters, is_finite, repair
from ..._inputs.failures import Fault, Status
from ..._inputs.snapshots import Cloud, Snapshot
from ..._jax.eager import seen
from ..._jax.module import replaced
from ..._kernels.base import Summary
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.compensated import Compensated
from ..._numerics.logs import floored_tilt, log_mass, tilted
from ..._solver.options import INFEASIBLE
from ..._solver.systems.base import Potentials
from ..._solver.systems.marginals import Leak
from ..._solver.systems.pair import Pair
from ..base import Posed, Segment, Shape, Solved, Unbalanced, moments
from ..labelled import ParameterLabels, WithLabels, noted
from ..laws import Ends, Interval, Transition
from ..markov import Markov, OverMotion

_RATES = "The problem is infeasible: the total falls without deaths, or rises without births."
_STEADY = 1e-6  # a total that changes by less than this has only been rounded
_FEWEST_SURVIVORS = 1e-15  # its square, in a derivative, must not underflow
_DEAREST = 1e15  # stands for the cost of a leak at a rate of zero. Its square must not overflow
_ROUNDINGS = 8  # of a move's cost, on its way into the kernel


class BirthDeath(OverMotion, WithLabels):
    """A population that moves under `motion`, while its members die and others appear. Totals matter.

    Over a time h a member survives with probability exp(-deaths · h), and the population is expected to grow
    by the factor exp((births - deaths) · h). Leaving and entering the picture count as deaths and births.
    A fit varies both rates by default, beside the parameters of `motion`.

    Args:
        motion: any reference but an inertial one.
        births, deaths: rates per member and per time: numbers, or one for each site of the earlier snapshot.
        birthplaces: where the newborn are found, for each site of the later snapshot or as one number:
            weights for cells and states, and a probability density for a `Cloud`. By default they are spread
            evenly over the grid, the states, or the box that holds both clouds. Under rates for each site,
            between the same cells or states, they are found where their parents started.

    >>> before, after = sb.Cloud([0.0, 5.0, 9.0]), sb.Cloud([0.1, 9.1])
    >>> bridge = sb.solve([before, after], sb.BirthDeath(sb.Brownian(0.1), births=0.01, deaths=0.1))
    >>> np.asarray(bridge.deaths(), float).round(1).tolist()
    [0.0, 1.0, 0.0]
    """

    motion: Markov
    births: Float[Array, "..."]
    deaths: Float[Array, "..."]
    birthplaces: Float[Array, "..."] | None
    labels: ParameterLabels = eqx.field(static=True, repr=False)

    def __init__(self, motion: Any, births: Any, deaths: Any, *, birthplaces: Any = None) -> None:
        if not isinstance(motion, Markov):
            raise TypeError(f"motion must be a process such as sb.Brownian, not {type(motion).__name__}.")
        self.motion = motion
        self.births, self.deaths = as_parameters(births, "births"), as_parameters(deaths, "deaths")
        self.birthplaces = (
            None if birthplaces is None else as_parameters(birthplaces, "birthplaces", masked=0.0)
        )
        self.labels = noted(births=births, deaths=deaths, birthplaces=birthplaces)

    def roles(self) -> dict[str, str]:
        return {"births": "i", "deaths": "i", "birthplaces": "j"}

    def learned(self) -> Any:
        return self.motion.learned(), self.births, self.deaths

    def positive(self) -> tuple[Any, ...]:
        return self.motion.positive(), self.births, self.deaths, self.birthplaces

    def checked(self) -> tuple["BirthDeath", list[Fault]]:
        motion, faults = self.motion.checked()
        parts: dict[str, Any] = {"motion": motion}
        for name in "births", "deaths", "birthplaces":
            if (value := getattr(self, name)) is not None:
                given = seen(value)
                valid = ((given >= 0) & is_finite(given)).all()
                parts[name] = repair(value, valid, 1)
                faults.append(
                    Fault(~valid, Status.invalid_reference, f"{name} must be finite and not negative.")
                )
        return replaced(self, **parts), faults

    def is_pairwise(self, soft: bool) -> bool:
        if soft:
            raise ValueError("BirthDeath already lets mass come and go, so its snapshots cannot be Soft.")
        return True

    def padded(self, shape: Shape, padded: Shape) -> "BirthDeath | None":
        # A motion that has to be padded itself is over states, and the newborn would be spread over them all.
        anywhere = not any(
            each.ndim for each in jax.tree.leaves((self.births, self.deaths, self.birthplaces))
        )
        return self if anywhere and self.motion.padded(shape, padded) is self.motion else None

    def pose(self, segment: Segment) -> Posed:
        """A pair that leaks, with masses in units of its first snapshot's total."""
        start, end = segment.snapshots
        transition, faults = self.motion.connect(segment, closed=False)
        kernel, epsilon = transition.kernel, transition.epsilon
        size = start.mass.sum()
        growth = end.mass.sum() / size
        a = start.probabilities()
        b = end.probabilities() * growth
        dying, breeding = (
            _by_site(self, name, start) * segment.durations[0] for name in ("deaths", "births")
        )
        # The newborn are expected to be `newborn` times exp(`top`), which might overflow.
        fertility, log_growth = -jnp.expm1(-breeding), breeding - dying
        top = lax.stop_gradient(log_growth.max())
        offspring = fertility * jnp.exp(log_growth - top)
        newborn = dot(a, offspring) if offspring.ndim else offspring
        parents = jnp.where(newborn > 0, a * offspring, a) if offspring.ndim else None

        log_totals = transition.log_totals(end)[0]
        log_birthplaces, no_volume = self._log_birthplaces(transition, start, end, parents)
        rows = transition.offsets[0] / epsilon + log_totals + dying
        columns = transition.offsets[1] / epsilon
        deaths = Leak(a, -jnp.expm1(-dying), rows, kernel.reaches(b).astype(a.dtype))
        arrivals = columns + log_birthplaces + top
        births = Leak(b, newborn, arrivals, kernel.transpose().reaches(a).astype(a.dtype))

        summary = _with_leaks(kernel.summary(a, b / b.sum()), (deaths, births))
        system = transition.pair((deaths, births), summary, segment.shared)

        def read(system: Pair, potentials: Potentials, optimum: Scalar) -> Solved:
            f, g = system.whole(potentials)
            divergence = optimum + dot(a, rows) + dot(b, columns) + newborn * jnp.exp(top)
            leaving = floored_tilt(a, f + kernel.log_apply(g, b))
            arriving = floored_tilt(b, g + kernel.transpose().log_apply(f, a))
            left, right = deaths.reached * tilted(a, leaving), births.reached * tilted(b, arriving)
            survivors = left.sum().clip(_FEWEST_SURVIVORS)
            ends = Ends(f - leaving, jnp.log(survivors) + (g - arriving), left / survivors, right / survivors)
            unbalanced = Unbalanced(
                totals=(size * survivors,),
                log_totals=(jnp.log(size * survivors),),
                deaths=((size * a * deaths.target(f).leaked).reshape(start.mass.shape),),
                births=((size * b * births.target(g).leaked).reshape(end.mass.shape),),
                divergences=(divergence,),
                sizes=(size,),
            )
            cost = size * epsilon * (divergence - (a * log_totals).sum())
            return Solved((Interval(transition, ends),), cost, unbalanced, hidden=None)

        impossible = (dying == 0).all() & (growth < 1 - _STEADY) | (newborn == 0) & (growth > 1 + _STEADY)
        stranded = [
            ((leak.rate == 0) & (leak.reached == 0) & (leak.mass > 0)).any() for leak in (deaths, births)
        ]
        faults += [
            no_volume,
            Fault(impossible, Status.infeasible, _RATES),
            Fault(stranded[0] | stranded[1], Status.infeasible, INFEASIBLE),
        ]
        return Posed(system, transition.temperature, faults, read)

    def _log_birthplaces(
        self, transition: Transition, start: Snapshot, end: Snapshot, parents: Vector | None
    ) -> tuple[Vector, Fault]:
        """Their density, in the same units as the motion's."""
        given = self.birthplaces
        if given is not None and given.shape not in [(), end.mass.shape]:
            raise ValueError(
                f"birthplaces has shape {given.shape}, but a snapshot's mass has {end.mass.shape}."
            )
        weights = None if given is None else jnp.broadcast_to(given, end.mass.shape).ravel()
        if not isinstance(viewed := transition.view(end), Cloud):
            log_volumes = viewed.log_volumes()
            if weights is None:
                at_home = parents is not None and start.mass.shape == end.mass.shape
                weights = parents if at_home else jnp.exp(log_volumes - log_volumes.max())
            assert weights is not None
            logs = log_mass(weights / weights.sum()) - log_volumes
            spread = jnp.isfinite(log_volumes).all() & (weights.sum() > 0)
        elif weights is None:
            extents = _extents(start, end)
            logs = jnp.full_like(end.mass, -log_mass(extents).sum())
            spread = (extents > 0).all()
        else:
            logs = log_mass(weights)
            spread = jnp.array(True)
        message = (
            "The newborn have no volume to appear in. Give BirthDeath `birthplaces`, or wider snapshots."
        )
        return jnp.where(spread, logs, 0), Fault(~spread, Status.invalid_reference, message)


def _by_site(reference: BirthDeath, name: str, start: Snapshot) -> Array:
    rate = getattr(reference, name)
    if rate.shape not in [(), start.mass.shape]:
        raise ValueError(f"{name} has shape {rate.shape}, but a snapshot's mass has {start.mass.shape}.")
    return rate.ravel() if rate.ndim else rate


def _with_leaks(summary: Summary, leaks: Sequence[Leak]) -> Summary:
    """No move is made that costs more than leaking, so that bounds how hard the problem is."""
    dearest = sum(
        dot(leak.mass, jnp.abs(leak.log_weight + log_mass(leak.rate)).clip(max=_DEAREST)) / leak.mass.sum()
        for leak in leaks
    )
    return summary._replace(
        variance=jnp.minimum(summary.variance, dearest**2),
        forbids=jnp.array(False),
        rounding=jnp.minimum(summary.rounding, _ROUNDINGS * dearest),
    )


def _extents(start: Snapshot, end: Snapshot) -> Float[Array, " d"]:
    origin: Compensated = moments(end, end.probabilities())[0]
    points = jnp.concatenate([each.sites(origin).points() for each in (start, end)])
    occupied = jnp.concatenate([each.mass.ravel() > 0 for each in (start, end)])[:, None]
    return jnp.where(occupied, points, -jnp.inf).max(axis=0) - jnp.where(occupied, points, jnp.inf).min(
        axis=0
    )
