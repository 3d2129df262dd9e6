"""A population whose members multiply at known rates as they move."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.conversion import as_float, as_parameter, is_finite, repair
from ..._inputs.failures import Fault, Status
from ..._inputs.labels import Labelling, on_sites
from ..._inputs.snapshots import Snapshot
from ..._jax.eager import as_array, seen
from ..._jax.module import replaced
from ..._numerics.arrays import Scalar
from ..._numerics.logs import log_mass, tilted
from ..._solver.systems.base import Potentials
from ..base import Posed, Segment, Shape, Solved, checked_positive
from ..labelled import ParameterLabels, WithLabels, noted
from ..markov import Markov, OverMotion

Rates = Float[Array, "..."]


class Growth(OverMotion, WithLabels):
    """Members move under `motion`, and over a time h each leaves exp(rate · h) descendants.

    This is the growth of Waddington-OT. The snapshots are samples, so only differences between the rates
    count. A plan is the law of a member of the later snapshot and its ancestor in the earlier: its rows add
    up to the earlier snapshot, grown. For counts with births and deaths, see `BirthDeath`.

    Args:
        motion: any reference but an inertial or open one.
        rates: births less deaths, per time. A Series that has the labels of every snapshot but the last; or a
            list with an array for each of those; or one array, if they all have the same sites.
        penalty: if the rates are only guesses, how firmly to hold them, as for `Soft`. It is Waddington-OT's
            `lambda1`, and moscot's `epsilon * tau_a / (1 - tau_a)`, in the units of `cost`.
        scale: multiplies the rates. If they are only scores, fit it: `where=lambda r: r.scale`.

    >>> cells = [sb.Cloud([0.0, 9.0]), sb.Cloud([0.1, 8.9, 9.0, 9.1])]
    >>> bridge = sb.solve(cells, sb.Growth(sb.Brownian(0.1), rates=[0, np.log(3)]))
    >>> (4 * np.asarray(bridge.plan(), float)).round(2).tolist()
    [[1.0, 0.0, 0.0, 0.0], [0.0, 1.0, 1.0, 1.0]]
    """

    motion: Markov
    rates: dict[int, Rates] | Rates | None  # by snapshot. None once they are on the snapshots
    penalty: Scalar | None
    scale: Scalar
    labels: ParameterLabels = eqx.field(static=True, repr=False)

    def __init__(self, motion: Any, rates: Any, *, penalty: Any = None, scale: Any = 1.0) -> None:
        if not isinstance(motion, Markov):
            raise TypeError(f"motion must be a process such as sb.Brownian, not {type(motion).__name__}.")
        self.motion = motion
        if isinstance(rates, Sequence) and any(np.ndim(each) for each in rates):
            rates = dict(enumerate(rates))
            self.rates = {k: _as_rates(each) for k, each in rates.items()}
        else:
            self.rates = _as_rates(rates)
        hard = penalty is None or (isinstance(penalty, float) and penalty == math.inf)
        self.penalty = None if hard else as_parameter(penalty, "penalty")
        self.scale = as_parameter(scale, "scale")
        self.labels = noted(rates=rates)

    def roles(self) -> dict[str, str]:
        return {"rates": "each"}

    def aligned(self, start: Labelling, end: Labelling) -> "Growth":
        return self

    def for_each(self, snapshots: Sequence[Snapshot], names: Sequence[str]) -> "Growth":
        """With rates for each snapshot but the last, in its order."""
        given: Any = self.rates
        if isinstance(given, dict) and len(snapshots) - len(given) not in (0, 1):
            raise ValueError(f"rates has {len(given)} arrays, but there are {len(snapshots)} snapshots.")
        rates, labels = {}, []
        for k, (snapshot, name) in enumerate(zip(snapshots[:-1], names, strict=False)):
            entry = k if isinstance(given, dict) else None
            axes = dict(self.labels).get(("rates", entry))
            own, axes = on_sites(
                given if entry is None else given[k], axes, snapshot.labels, "rates", name, spare=True
            )
            if own.shape not in [(), snapshot.mass.shape]:
                raise ValueError(
                    f"rates has shape {own.shape}, but the mass of {name} has {snapshot.mass.shape}. Give a "
                    "list with an array for each snapshot, or label both."
                )
            rates[k] = own
            labels += [(("rates", k), axes)] if axes else []
        return replaced(self, rates=rates, labels=tuple(labels))

    def onto(self, snapshots: Sequence[Snapshot]) -> tuple["Growth", tuple[Snapshot, ...]]:
        """With its rates moved to the snapshots, so that they are padded and stacked with those."""
        rates: Any = self.rates

        def of(k: int, snapshot: Snapshot) -> Snapshot:
            own = rates.get(k, np.zeros((), snapshot.mass.dtype))
            own = own if own.ndim else np.zeros(snapshot.mass.size, snapshot.mass.dtype)
            return replaced(snapshot, growth=as_array(own if own.ndim == 1 else own.ravel()))

        return replaced(self, rates=None), tuple(map(of, range(len(snapshots)), snapshots))

    def learned(self) -> Any:
        return self.motion.learned()

    def positive(self) -> tuple[Any, ...]:
        return self.motion.positive(), self.penalty, self.scale

    def checked(self) -> tuple["Growth", list[Fault]]:
        motion, faults = self.motion.checked()
        given: Any = self.rates
        rates, penalty = {}, self.penalty
        for k, each in given.items():
            valid = is_finite(seen(each))
            rates[k] = repair(each, valid, 0)
            faults.append(Fault(~valid.all(), Status.invalid_reference, "Growth's rates must be finite."))
        if penalty is not None:
            penalty, fault = checked_positive(penalty, "penalty")
            faults.append(fault)
        scale, fault = checked_positive(self.scale, "scale")
        return replaced(self, motion=motion, rates=rates, penalty=penalty, scale=scale), [*faults, fault]

    def is_pairwise(self, soft: bool) -> bool:
        if soft:
            raise ValueError("Under Growth no snapshot can be Soft. Give Growth a `penalty`.")
        return True

    def padded(self, shape: Shape, padded: Shape) -> "Growth | None":
        motion = self.motion.padded(shape, padded)
        return self if motion is self.motion else motion and replaced(self, motion=motion)

    def pose(self, segment: Segment) -> Posed:
        start, end = segment.snapshots
        assert start.growth is not None
        before = start.probabilities()
        gains = start.growth * (self.scale * segment.durations[0])
        grown = tilted(before, gains - lax.stop_gradient((gains + log_mass(before)).max()))
        pair = start.with_mass(grown / grown.sum()), end.with_mass(end.probabilities())
        penalties = () if self.penalty is None else (self.penalty, None)
        posed = self.motion.pose(replaced(segment, snapshots=pair, penalties=penalties))

        def read(system: Any, potentials: Potentials, optimum: Scalar) -> Solved:
            (interval,), cost, *_ = posed.read(system, potentials, optimum)
            log_growth = jnp.where(before > 0, log_mass(interval.ends.a) - log_mass(before), 0)
            return Solved((interval._replace(log_growth=log_growth),), cost, unbalanced=None, hidden=None)

        return posed._replace(read=read)


def _as_rates(value: Any) -> Rates:
    return as_array(as_float(value, "Growth's rates"))
