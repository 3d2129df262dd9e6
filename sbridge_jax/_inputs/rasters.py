"""A labelled mass, put in the order of a grid's axes."""

import itertools
from typing import Any

import numpy as np

from .labels import Axes, Labelling, Labels, labels_of, pandas, realigned


def on_axes(
    mass: np.ndarray, given: Axes, axes: tuple[Any, ...]
) -> tuple[np.ndarray, tuple[Any, ...], Labelling | None]:
    """The mass, the centres and the labels of a grid. With no `axes` the labels are the centres."""
    labels: Any = given
    if not axes:
        if text := [each.index.name for each in labels if each.index.dtype.kind not in "iuf"]:
            raise ValueError(f"The labels along {text[0]!r} are not numbers. Give Grid the cells' centres.")
        axes = tuple(each.index for each in labels)
    if len(axes) != mass.ndim or any(np.ndim(axis) != 1 for axis in axes):
        return mass, axes, None
    order = _dimension_order(labels, axes)
    mass, labels = mass.transpose(order), [labels[k] for k in order]
    wanted, centres = zip(*map(_along, labels, axes), strict=True)
    mass = realigned(mass, tuple(labels), wanted, "Grid's mass", "its axes")
    names = [each.index.name for each in wanted]
    return mass, centres, Labelling(wanted, None if None in names else Labels(pandas().Index(names)))


def _dimension_order(labels: tuple[Labels, ...], axes: tuple[Any, ...]) -> tuple[int, ...]:
    """The mass's dimension for each axis: by name, or else by the values, or else as they come."""

    def agreement(order: tuple[int, ...]) -> tuple[int, int]:
        pairs = [(labels[k], axis) for k, axis in zip(order, axes, strict=True)]
        named = sum(own.index.name is not None and own.index.name in _names(axis) for own, axis in pairs)
        return named, sum(not own.are_default and own.same_set(_values(axis)) for own, axis in pairs)

    return max(itertools.permutations(range(len(axes))), key=agreement)


def _names(axis: Any) -> tuple[Any, ...]:
    return *getattr(axis, "dims", ()), getattr(axis, "name", None)


def _values(axis: Any) -> Labels:
    return Labels(pandas().Index(np.asarray(axis)))


def _along(own: Labels, axis: Any) -> tuple[Labels, np.ndarray]:
    """The labels of an axis's cells, and their centres, sorted unless they already rise or fall."""
    values = _values(axis)
    carried: Any = labels_of(axis)
    if not own.are_default and own.same_set(values):
        labels = values
    else:
        labels = carried[0] if carried and not carried[0].are_default else own
    index, centres = labels.index.rename(own.index.name), values.index
    if len(index) == len(centres) and not (
        centres.is_monotonic_increasing or centres.is_monotonic_decreasing
    ):
        index, centres = index[centres.argsort()], centres.sort_values()
    return Labels(index), centres.to_numpy()
