"""A user's snapshots, reference and times, in one dtype and checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._inputs import tables
from .._inputs.calendar import Calendar, as_dates, as_elapsed
from .._inputs.conversion import repair
from .._inputs.failures import Fault, Status
from .._inputs.snapshots import Snapshot, Soft, as_snapshot
from .._inputs.times import as_times, checked_times, durations
from .._jax.batching import varies_alone
from .._jax.eager import as_array, as_results, is_eager, on_host, seen
from .._jax.hardware import replicated
from .._jax.module import replaced
from .._jax.programs import LIGHT_SITES, program
from .._numerics.arrays import Scalar
from .._numerics.compensated import Compensated
from .._references import labelled
from .._references.base import Reference, Segment
from .._references.unbalanced.growth import Growth
from .labelling import Legend, aligned, refuse_by_name


class Problem(NamedTuple):
    snapshots: tuple[Snapshot, ...]
    reference: Reference
    times: Compensated
    names: tuple[str, ...]  # of the snapshots, for messages
    sizes: Any = None  # see `Reference.choose_sizes`
    penalties: tuple[Scalar | None, ...] = ()  # none, or if any snapshot is soft one for each
    shared: bool = False  # it is seen to be one of a batch whose members differ only in their masses

    @property
    def dtype(self) -> Any:
        return self.times.rounded.dtype

    def sized(self, spare: Any = None) -> "Problem":
        if not self.reference.has_sizes:
            return self
        problem = self.checked()[0] if is_eager(self) else _repaired(self)
        steps = as_array(durations(jax.tree.map(on_host, problem.times)))
        return self._replace(sizes=problem.reference.choose_sizes(problem.snapshots, steps, spare))

    @property
    def is_light(self) -> bool:
        """Whether a solve takes far less time than its compilation."""
        return not self.reference.has_sizes and max(each.mass.size for each in self.snapshots) <= LIGHT_SITES

    @property
    def segment_length(self) -> int:
        """In snapshots."""
        return 2 if self.reference.is_pairwise(soft=bool(self.penalties)) else len(self.snapshots)

    def sizes_from(self, first: int) -> Any:
        """Those of the segment that starts at this snapshot."""
        pairwise = self.reference.is_pairwise(soft=bool(self.penalties))
        return self.sizes and (self.sizes[first : first + 1] if pairwise else self.sizes)

    def with_growth_on_sites(self) -> "Problem":
        if not isinstance(self.reference, Growth):
            return self
        reference, snapshots = self.reference.onto(self.snapshots)
        return self._replace(reference=reference, snapshots=snapshots)

    def whole(self) -> Segment:
        times = self.times.rounded[:-1], durations(self.times)
        return Segment(self.snapshots, *times, self.penalties, self.sizes, self.shared)

    def checked(self) -> tuple["Problem", list[Fault]]:
        """The problem with placeholders for whatever is invalid, and its faults."""
        snapshots, faults = checked_snapshots(self.snapshots, self.names)
        problem, more = self._replace(snapshots=snapshots).with_checked_parameters()
        return problem, faults + more

    def with_checked_parameters(self) -> tuple["Problem", list[Fault]]:
        """As `checked`, for all but the snapshots."""
        reference, faults = self.reference.checked()
        with np.errstate(invalid="ignore", over="ignore"):
            times, time_faults = checked_times(self.times)
        positive = jax.tree.map(lambda each: seen(each) > 0, self.penalties)
        message = "Soft's penalty must be positive."
        faults += time_faults + [
            Fault(~each, Status.invalid_option, message) for each in jax.tree.leaves(positive)
        ]
        penalties = jax.tree.map(lambda each, valid: repair(each, valid, 1), self.penalties, positive)
        return self._replace(reference=reference, times=times, penalties=penalties), faults


def checked_snapshots(
    snapshots: Sequence[Snapshot], names: Sequence[str]
) -> tuple[tuple[Snapshot, ...], list[Fault]]:
    with np.errstate(invalid="ignore", over="ignore"):
        results = [each.checked(name) for each, name in zip(snapshots, names, strict=True)]
    return tuple(each for each, _ in results), [fault for _, faults in results for fault in faults]


@program()
def _repaired(problem: Problem) -> Problem:
    return problem.checked()[0]


def as_problem(
    marginals: Any, reference: Any, times: Any, unit: Any = None, *, throw: bool, names: Sequence[str] = ()
) -> tuple[Problem, Legend]:
    """Aligned, with no labels, and in the dtype that the snapshots and the reference promote to."""
    if not isinstance(reference, Reference):
        raise TypeError(
            f"reference must be a process such as sb.Brownian(epsilon), not {type(reference).__name__}."
        )
    if tables.is_table(marginals):
        marginals = tables.snapshots(marginals)
    if isinstance(marginals, Snapshot | Soft) or len(marginals) < 2:
        raise ValueError("marginals must be a sequence of at least two snapshots.")
    names = tuple(names or (f"marginals[{index}]" for index in range(len(marginals))))
    parts = [(each.snapshot, each.penalty) if isinstance(each, Soft) else (each, None) for each in marginals]
    snapshots, penalties = zip(*parts, strict=True)
    snapshots = tuple(map(as_snapshot, snapshots, names))
    times, calendar = _elapsed(snapshots, times, unit)
    has_labels = labelled.has_labels(reference) or any(each.labels for each in snapshots)
    if has_labels:
        snapshots, reference = aligned(snapshots, reference, names)
    if isinstance(reference, Growth):
        reference = reference.for_each(snapshots, names)
    if has_labels and throw and is_eager((snapshots, reference)):
        with np.errstate(invalid="ignore", over="ignore"):
            refuse_by_name(snapshots, reference, names)
    legend = Legend(tuple(each.labels for each in snapshots), reference, calendar)
    snapshots = tuple(each.unlabelled() for each in snapshots)
    return _in_one_dtype(snapshots, labelled.unlabelled(reference), times, names, penalties), legend


def _elapsed(snapshots: Sequence[Snapshot], times: Any, unit: Any) -> tuple[Any, Calendar | None]:
    """The times as numbers. By default they are those of the table that the snapshots came from."""
    own = [each.labels and each.labels.time for each in snapshots]
    if times is None and any(each is not None for each in own):
        if any(each is None for each in own):
            raise ValueError("Only some of the snapshots came from a table with times. Give all the `times`.")
        times = own
    if (dates := as_dates(times, "times")) is None:
        if unit is not None:
            raise ValueError("unit is for times that are dates or durations, and these are plain numbers.")
        return times, None
    calendar = Calendar.of(dates[0], unit)
    return as_elapsed(times, calendar, "times"), calendar


def _in_one_dtype(
    snapshots: tuple[Snapshot, ...],
    reference: Reference,
    times: Any,
    names: tuple[str, ...],
    penalties: tuple,
) -> Problem:
    leaves, structure = jax.tree.flatten(
        (snapshots, reference, penalties if jax.tree.leaves(penalties) else ())
    )
    dtype = jnp.promote_types(jnp.result_type(*filter(eqx.is_inexact_array, leaves)), jnp.float32)

    def cast(leaf: Any) -> Any:
        # A weak type is part of jit's key, so `1.0` and `jnp.float32(1)` would compile twice.
        differs = eqx.is_inexact_array(leaf) and (leaf.dtype != dtype or getattr(leaf, "weak_type", False))
        if differs and isinstance(known := on_host(leaf), np.ndarray):
            return as_results(known.astype(dtype), like=leaf)
        return lax.convert_element_type(leaf, dtype) if differs else leaf

    snapshots, reference, penalties = jax.tree.unflatten(structure, map(cast, map(replicated, leaves)))
    times = as_times(times, len(snapshots), dtype)
    masses = [snapshot.mass for snapshot in snapshots]
    places = [replaced(snapshot, mass=None) for snapshot in snapshots]
    shared = varies_alone(masses, eqx.filter((places, reference, times), eqx.is_array))
    return Problem(snapshots, reference, times, names, penalties=penalties, shared=shared)
