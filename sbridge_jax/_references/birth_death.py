"""An open population: one whose members are born and die as they move."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Scalar, Split, as_float, as_parameter, log_mass, repair
from .._failures import Fault, Status
from .._kernels.base import Vector
from .._snapshots import Cloud, Snapshot
from .base import Link, Markov, Reference, moments


class BirthDeath(Reference):
    """A population that moves under `motion`, while its members die and others appear. Totals matter.

    Over a time h a member survives with probability exp(-deaths · h), and the population is expected to grow
    by the factor exp((births - deaths) · h). Leaving and entering the picture count as deaths and births.
    A fit varies both rates by default, beside the parameters of `motion`.

    Args:
        motion: any reference but an inertial one.
        births, deaths: rates per member and per time.
        birthplaces: where the newborn are found, for each site of the later snapshot or as one number:
            weights for cells and states, and a probability density for a `Cloud`. By default they are spread
            evenly over the grid, the states, or the box that holds both clouds.

    >>> before, after = sb.Cloud([0.0, 5.0, 9.0]), sb.Cloud([0.1, 9.1])
    >>> bridge = sb.solve([before, after], sb.BirthDeath(sb.Brownian(0.1), births=0.01, deaths=0.1))
    >>> np.asarray(bridge.deaths(), float).round(1).tolist()
    [0.0, 1.0, 0.0]
    """

    motion: Markov
    births: Scalar
    deaths: Scalar
    birthplaces: Float[Array, "..."] | None
    family: ClassVar[str] = "turnover"

    def __init__(self, motion: Any, births: Any, deaths: Any, *, birthplaces: Any = None) -> None:
        if not isinstance(motion, Markov):
            raise TypeError(f"motion must be a process such as sb.Brownian, not {type(motion).__name__}.")
        self.motion = motion
        self.births, self.deaths = as_parameter(births, "births"), as_parameter(deaths, "deaths")
        if birthplaces is not None:
            number = type(birthplaces) in (int, float)
            birthplaces = (as_parameter if number else as_float)(birthplaces, "birthplaces")
        self.birthplaces = None if birthplaces is None else jnp.asarray(birthplaces)

    def learned(self) -> Any:
        return self.motion.learned(), self.births, self.deaths

    def positive(self) -> tuple[Any, ...]:
        return self.motion.positive(), self.births, self.deaths, self.birthplaces

    @property
    def has_sizes(self) -> bool:
        return self.motion.has_sizes

    def choose_sizes(self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None) -> Any:
        return self.motion.choose_sizes(snapshots, durations, spare)

    def checked(self) -> tuple["BirthDeath", list[Fault]]:
        motion, faults = self.motion.checked()
        checked = eqx.tree_at(lambda reference: reference.motion, self, motion)
        for name in "births", "deaths", "birthplaces":
            if (value := getattr(self, name)) is not None:
                valid = ((value >= 0) & (value < jnp.inf)).all()
                repaired = repair(value, valid, jnp.ones_like(value))
                checked = eqx.tree_at(
                    lambda reference, name=name: getattr(reference, name), checked, repaired
                )
                faults.append(
                    Fault(~valid, Status.invalid_reference, f"{name} must be finite and not negative.")
                )
        return checked, faults

    def log_birthplaces(self, link: Link, start: Snapshot, end: Snapshot) -> tuple[Vector, Fault]:
        """Their density, in the same units as the motion's."""
        given = self.birthplaces
        if given is not None and given.shape not in [(), end.mass.shape]:
            raise ValueError(
                f"birthplaces has shape {given.shape}, but a snapshot's mass has {end.mass.shape}."
            )
        weights = None if given is None else jnp.broadcast_to(given, end.mass.shape).ravel()
        if link.on_states or not isinstance(end, Cloud):
            log_volumes = link.log_volumes(end)
            weights = jnp.exp(log_volumes - log_volumes.max()) if weights is None else weights
            logs = log_mass(weights / weights.sum()) - log_volumes
            spread = jnp.isfinite(log_volumes).all() & (weights.sum() > 0)
        elif weights is None:
            extents = _extents(start, end)
            logs, spread = jnp.full_like(end.mass, -log_mass(extents).sum()), (extents > 0).all()
        else:
            logs, spread = log_mass(weights), jnp.array(True)
        message = (
            "The newborn have no volume to appear in. Give BirthDeath `birthplaces`, or wider snapshots."
        )
        return jnp.where(spread, logs, 0), Fault(~spread, Status.invalid_reference, message)


def _extents(start: Snapshot, end: Snapshot) -> Float[Array, " d"]:
    origin: Split = moments(end, end.probabilities())[0]
    points = jnp.concatenate([each.sites(origin).points() for each in (start, end)])
    occupied = jnp.concatenate([each.mass.ravel() > 0 for each in (start, end)])[:, None]
    return jnp.where(occupied, points, -jnp.inf).max(axis=0) - jnp.where(occupied, points, jnp.inf).min(
        axis=0
    )
