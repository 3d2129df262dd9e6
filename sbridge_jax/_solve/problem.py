"""A user's snapshots, reference and times, in one dtype and checked."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.conversion import repair
from .._inputs.failures import Fault, Status
from .._inputs.snapshots import Snapshot, Soft, as_snapshot
from .._inputs.times import as_times, checked_times, durations
from .._jax.batching import varies_alone
from .._jax.hardware import replicated
from .._numerics.arrays import Scalar, Vector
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
        snapshots, reference, steps = _valid_parts(self)
        return self._replace(sizes=reference.choose_sizes(snapshots, steps, spare))

    def whole(self) -> Segment:
        return Segment(self.snapshots, durations(self.times), self.penalties, self.sizes, self.shared)

    def checked(self) -> tuple["Problem", list[Fault]]:
        """The problem with placeholders for whatever is invalid, and its faults."""
        snapshots, found = zip(
            *(each.checked(name) for each, name in zip(self.snapshots, self.names, strict=True)), strict=True
        )
        reference, reference_faults = self.reference.checked()
        times, time_faults = checked_times(self.times)
        faults = [*(fault for faults in found for fault in faults), *reference_faults, *time_faults]
        message = "Soft's penalty must be positive."
        faults += [
            Fault(~(each > 0), Status.invalid_option, message) for each in jax.tree.leaves(self.penalties)
        ]
        penalties = jax.tree.map(lambda each: repair(each, each > 0, jnp.ones_like(each)), self.penalties)
        return self._replace(
            snapshots=snapshots, reference=reference, times=times, penalties=penalties
        ), faults


@eqx.filter_jit
def _valid_parts(problem: Problem) -> tuple[tuple[Snapshot, ...], Reference, Vector]:
    problem, _ = problem.checked()
    return problem.snapshots, problem.reference, durations(problem.times)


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
        return lax.convert_element_type(leaf, dtype) if differs else leaf

    snapshots, reference, penalties = jax.tree.unflatten(structure, map(cast, map(replicated, leaves)))
    times = as_times(times, len(snapshots), dtype)
    masses = [snapshot.mass for snapshot in snapshots]
    places = eqx.tree_at(lambda each: [snapshot.mass for snapshot in each], snapshots, [None] * len(masses))
    shared = varies_alone(masses, eqx.filter((places, reference, times), eqx.is_array))
    return Problem(snapshots, reference, times, names, penalties=penalties, shared=shared)
