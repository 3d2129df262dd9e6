"""A user's snapshots, reference and times, in one dtype and checked."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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
from .._references.base import Reference, Segment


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

    def whole(self) -> Segment:
        return Segment(self.snapshots, durations(self.times), self.penalties, self.sizes, self.shared)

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


def _check_labels(marginals: Any, names: Sequence[str]) -> None:
    """pandas would align these by label, and a solve goes by position."""
    series = [
        (name, each.index) for name, each in zip(names, marginals, strict=True) if hasattr(each, "iloc")
    ]
    for (first, labels), (second, others) in itertools.pairwise(series):
        if not labels.equals(others) and set(labels) == set(others):
            raise ValueError(
                f"{first} and {second} have the same labels in different orders, but states are matched by "
                "position. Put both in the reference's order with reindex, or drop the labels with to_numpy."
            )


def as_problem(marginals: Any, reference: Any, times: Any, names: Sequence[str] = ()) -> Problem:
    """Everything in the dtype that the snapshots and the reference promote to."""
    if not isinstance(reference, Reference):
        raise TypeError(
            f"reference must be a process such as sb.Brownian(epsilon), not {type(reference).__name__}."
        )
    if hasattr(marginals, "columns"):
        raise TypeError(
            "marginals is a table. Pass a list of its columns, such as [table.before, table.after]."
        )
    if isinstance(marginals, Snapshot | Soft) or len(marginals) < 2:
        raise ValueError("marginals must be a sequence of at least two snapshots.")
    names = tuple(names or (f"marginals[{index}]" for index in range(len(marginals))))
    _check_labels(marginals, names)
    parts = [(each.snapshot, each.penalty) if isinstance(each, Soft) else (each, None) for each in marginals]
    snapshots, penalties = zip(*parts, strict=True)
    snapshots = tuple(map(as_snapshot, snapshots, names))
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
