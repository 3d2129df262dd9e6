"""What readouts are computed from, and the padding that lets bridges of many sizes share them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from .._inputs.snapshots import Cloud, Snapshot, as_series
from .._inputs.times import Place
from .._jax.eager import as_arguments, as_results, is_eager, on_host
from .._jax.programs import LIGHT_SITES, program
from .._jax.rules import values_apart
from .._jax.series import Series
from .._numerics.compensated import Compensated
from .._numerics.padding import matrix_resized, resized, site_classes
from .._references.diffusion.killed_transition import KilledTransition
from .._references.laws import Interval, Transition


class Timeline(NamedTuple):
    """What a readout at some time needs of a bridge. Its intervals may be padded."""

    snapshots: tuple[Snapshot, ...]
    intervals: Series
    clock: Compensated

    @property
    def laws(self) -> Series:
        return self.intervals.map_stacks(lambda stack: stack.law)

    def unpadded(self) -> list[Interval]:
        return list(map(self.least_interval, range(len(self.intervals))))

    def least_interval(self, i: int) -> Interval:
        """With as little padding as its law allows."""
        interval = self.intervals[i]
        if interval.resizable:
            interval = interval.resized(self.snapshots[:-1][i].mass.size, self.snapshots[1:][i].mass.size)
        return as_arguments(interval, like=self.intervals)

    def pads(self, *others: Any) -> bool:
        """Whether a readout of it and the `others` should be `in_classes`, as an eager solve is."""
        resizable = all(stack.resizable for stack in self.intervals.stacks)
        return (
            resizable and all(each.paddable for each in self.snapshots) and is_eager((self.intervals, others))
        )

    def in_classes(self) -> "Timeline":
        (size,) = site_classes([max(snapshot.mass.size for snapshot in self.snapshots)])
        snapshots = tuple(snapshot.resized(size) for snapshot in self.snapshots)
        intervals = self.intervals.map_stacks(lambda stack: stack.resized(*site_classes(stack.shape)))
        return as_results(Timeline(snapshots, intervals, self.clock), like=self.intervals)

    def observed_density(self, place: Place, points: Cloud) -> Float[Array, " k"]:
        """That of the nearest snapshot."""
        return as_series(self.snapshots).apply(lambda snapshot: snapshot.density(points), place.nearest)


def first_rows[Tree](value: Tree, count: int) -> Tree:
    return as_results(jax.tree.map(lambda leaf: resized(leaf, count, axis=0), value), like=value)


def on_sites(snapshot: Snapshot, values: Array, extra: tuple[int, ...] = ()) -> Array:
    """Values for each site of a padded snapshot, in the shape of its mass."""
    shape = *snapshot.mass.shape, *extra
    cut = resized(values, snapshot.mass.size, axis=0)
    return as_results(cut if cut.shape == shape else on_host(cut).reshape(shape), like=values)


def between(start: Snapshot, end: Snapshot, matrix: Array) -> Array:
    """A matrix between padded snapshots, on their true sites."""
    return as_results(matrix_resized(matrix, start.mass.size, end.mass.size), like=matrix)


def _stacks(source: Interval | Timeline) -> Sequence[Interval]:
    return [source] if isinstance(source, Interval) else source.intervals.stacks


def is_light(source: Interval | Timeline, *_: Any) -> bool:
    """As `Problem.is_light`."""
    stacks = _stacks(source)
    held = all(
        isinstance(stack.law, Transition) and not isinstance(stack.law, KilledTransition) for stack in stacks
    )
    return held and max(max(stack.shape) for stack in stacks) <= LIGHT_SITES


def readout[Function: Callable](function: Function) -> Function:
    """Compile a readout of an interval or a timeline. Its options come by keyword."""

    @program(is_light)
    def compiled(source: Interval | Timeline, arguments: tuple, options: dict[str, int]) -> Any:
        bound = functools.partial(function, **options)
        # A kernel that is held has no quicker form for values alone.
        held = all(stack.steady is not None for stack in _stacks(source))
        return (bound if held else values_apart(bound))(source, *arguments)

    @functools.wraps(function)
    def call(source: Interval | Timeline, *arguments: Any, **options: int) -> Any:
        return compiled(source, arguments, options)

    return call  # pyright: ignore[reportReturnType]
