"""The segments of a problem, in a few groups that each compile once."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._bridge.restart import Start
from .._inputs.snapshots import stack_of
from .._jax.series import Members, Series, grouped, shape_of, stacked
from .._kernels.gaussian.choice import starts_to_stream
from .._numerics.padding import shared_shapes, site_classes
from .._references.base import Reference, Shape
from .problem import Problem

Sizes = tuple[int, ...]  # one for each snapshot of a segment


_SHORT_CHAIN = 4  # snapshots. With hidden states, the steps at its ends have shapes of their own anyway


class Grouping(NamedTuple):
    """Segment k starts at snapshot k."""

    members: tuple[Members, ...]
    sizes: tuple[Sizes, ...]  # what each group's snapshots are padded to
    reference: Reference  # for those sizes

    @staticmethod
    def of(problem: Problem) -> "Grouping":
        """With only the padding that lets segments share a group."""
        length = problem.segment_length
        segments = [problem.snapshots[k : k + length] for k in range(len(problem.snapshots) - length + 1)]
        sizes = [tuple(snapshot.mass.size for snapshot in segment) for segment in segments]
        shared = sizes if problem.reference.has_sizes and length <= _SHORT_CHAIN else _shared(sizes)
        if _padded_reference(problem, sizes, shared) is problem.reference:
            keys = [
                (size, *((type(one), one.dimension) for one in segment))
                for size, segment in zip(shared, segments, strict=True)
            ]
            sizes = shared
        else:
            keys = [(shape_of(segment), problem.sizes_from(k)) for k, segment in enumerate(segments)]
        members = grouped(keys)
        return Grouping(members, tuple(sizes[group[0]] for group in members), problem.reference)

    def in_classes(self, problem: Problem) -> "Grouping":
        """With more padding, so that problems of about this size share a program too."""
        classes = tuple(map(site_classes, self.sizes))
        uneven_chain = len(self.sizes[0]) > 2 and len(set(self.sizes[0])) > 1
        fixed = uneven_chain or problem.reference.has_sizes
        reference = None if fixed else reference_in_classes(problem, self.sizes, classes)
        return self if reference is None else Grouping(self.members, classes, reference)

    def snapshots(self, problem: Problem) -> Series:
        """Each segment's."""

        def stack(group: Members, sizes: Sizes) -> tuple[Any, ...]:
            return tuple(
                stack_of([problem.snapshots[k + place] for k in group], size)
                for place, size in enumerate(sizes)
            )

        return Series(tuple(map(stack, self.members, self.sizes)), self.members)

    def starts(self, starts: Series | None) -> Series:
        """Each segment's, from those of a bridge through snapshots of the same shapes."""
        if starts is None:
            return Series((None,) * len(self.members), self.members)
        if len(starts) != sum(map(len, self.members)):
            raise ValueError("init must come from the same kind of problem: inertial or soft, or neither.")
        if starts.groups == self.members:
            return starts.map_stacks(Start.resized, self.sizes)
        stacks = (
            stacked([starts[k].resized(sizes) for k in group])
            for group, sizes in zip(self.members, self.sizes, strict=True)
        )
        return Series(tuple(stacks), self.members)


def _shared(segments: list[Sizes]) -> Sequence[Sizes]:
    if len(segments[0]) == 2:
        return shared_shapes(segments)
    # A chain is traced once for all of its steps only if they have one size.
    (chain,) = segments
    shapes = set(shared_shapes(list(itertools.pairwise(chain))))
    return [(max(chain),) * len(chain)] if len(shapes) == 1 else segments


def reference_in_classes(
    problem: Problem, sizes: Sequence[Sizes], classes: Sequence[Sizes]
) -> Reference | None:
    """As `_padded_reference`, unless the padding would make a kernel too large to hold."""
    streams = any(starts_to_stream(*pair) for pair in _pairs(sizes, classes))
    return None if streams else _padded_reference(problem, sizes, classes)


def _pairs(sizes: Sequence[Sizes], padded: Sequence[Sizes]) -> set[tuple[Shape, Shape]]:
    """The shapes of the plans, before and after."""
    return {
        pair
        for old, new in zip(sizes, padded, strict=True)
        for pair in zip(itertools.pairwise(old), itertools.pairwise(new), strict=True)
    }


def _padded_reference(problem: Problem, sizes: Sequence[Sizes], padded: Sequence[Sizes]) -> Reference | None:
    """The reference that serves all of these segments once they are padded, if there is one."""
    if not all(snapshot.paddable for snapshot in problem.snapshots):
        return None
    first, *others = (problem.reference.padded(*pair) for pair in _pairs(sizes, padded))
    return first if all(other is first for other in others) else None
