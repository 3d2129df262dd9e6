"""The labels of pandas' and xarray's objects, and their alignment.

Labels are static, so that they survive a user's transformation. They are taken off before any program of
ours. pandas is slow to import, and is needed only once the user has imported it.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._jax.eager import as_results, on_host

_MOST_NAMED = 5  # labels in a message


class Labels:
    """A `pandas.Index` that compares by value."""

    def __init__(self, index: Any) -> None:
        self.index = index

    def __len__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels):
            return False
        return self.index is other.index or bool(
            self.index.names == other.index.names and self.index.equals(other.index)
        )

    def __hash__(self) -> int:
        return hash((len(self), self.index.name))

    def __repr__(self) -> str:
        return f"Labels({listed(self.index)})"

    @functools.cached_property
    def are_row_numbers(self) -> bool:
        """Such as a table has by default, and keeps when it is filtered."""
        index = self.index
        return self.are_default or (
            index.name is None and index.dtype.kind == "i" and index.is_monotonic_increasing
        )

    @functools.cached_property
    def are_default(self) -> bool:
        return self.index.dtype.kind == "i" and np.array_equal(self.index, np.arange(len(self)))

    def find(self, wanted: "Labels") -> np.ndarray:
        """Where each of `wanted` is among these, or -1. Repeated ones are found first."""
        mine, theirs = self.index, wanted.index
        if mine.dtype.kind == theirs.dtype.kind == "f" and mine.dtype != theirs.dtype:
            mine, theirs = mine.astype(np.float32), theirs.astype(np.float32)
        if mine.nlevels != theirs.nlevels:
            return np.full(len(theirs), -1)
        first = np.flatnonzero(~mine.duplicated())
        return np.append(first, -1)[mine[first].get_indexer(theirs)]

    def same_set(self, other: "Labels") -> bool:
        return len(self) == len(other) and bool(
            self.index.equals(other.index) or (self.find(other) >= 0).all()
        )


Axes = tuple[Labels | None, ...]


class Labelling(NamedTuple):
    """Of a snapshot."""

    axes: Axes  # of its mass
    coordinates: Labels | None = None  # their names
    time: Any = None  # a number or a date, if it was cut from a table

    def flat(self) -> Labels | None:
        """Of the sites, in the order of a plan's rows."""
        if len(self.axes) == 1 or None in self.axes:
            return self.axes[0] if len(self.axes) == 1 else None
        return Labels(pandas().MultiIndex.from_product([each.index for each in self.axes if each]))


def pandas() -> Any:
    import pandas  # noqa: PLC0415

    return pandas


def is_of(value: Any, package: str, *classes: str) -> bool:
    """`isinstance`, without importing the package."""
    module = sys.modules.get(package)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in classes))


def labels_of(value: Any) -> Axes | None:
    """Along each axis of a Series, a DataFrame or a DataArray."""
    if is_of(value, "pandas", "Series", "DataFrame"):
        return tuple(map(Labels, value.axes))
    if is_of(value, "xarray", "DataArray") and value.ndim:
        return tuple(Labels(_named(value.get_index(dim), dim)) for dim in value.dims)
    return None


def _named(index: Any, name: Any) -> Any:
    return index if index.nlevels > 1 else index.rename(name)


def listed(labels: Any) -> str:
    shown = ", ".join(map(repr, labels[:_MOST_NAMED].tolist()))
    return shown + (f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else "")


def positions(
    given: Labels | None, wanted: Labels | None, name: str, other: str, spare: bool = False
) -> np.ndarray | None:
    """Where each of `wanted` is among those `given`, or None if nothing need move.

    `name` and `other` own the two. With `spare`, more may be given than are wanted.
    """
    if given is None or wanted is None or given.index.equals(wanted.index):
        return None
    found = given.find(wanted)
    if (found < 0).any() and len(given) == len(wanted) and _go_by_position(given, wanted, found):
        return None
    for labels, owner in (given, name), (wanted, other):
        if not labels.index.is_unique:
            repeated = labels.index[labels.index.duplicated()].unique()
            raise ValueError(
                f"{name} cannot be aligned with {other}, since {owner} repeats {listed(repeated)}."
            )
    missing, extra = wanted.index[found < 0], given.index.delete(found[found >= 0])
    if len(missing) or (len(extra) and not spare):
        faults = [f"it lacks {listed(missing)}"] * bool(len(missing))
        faults += [f"it alone has {listed(extra)}"] * bool(len(extra))
        raise ValueError(
            f"The labels of {name} do not match those of {other}: {', and '.join(faults)}. Rename or "
            "reindex it, or drop its labels with to_numpy() to go by position."
        )
    return found


def _go_by_position(one: Labels, other: Labels, found: np.ndarray) -> bool:
    """Whether labels that differ only count the rows, and so say nothing against each other."""
    if one.are_default or other.are_default:
        return all(each.are_row_numbers or each.index.dtype.kind != "i" for each in (one, other))
    return one.are_row_numbers and other.are_row_numbers and bool((found < 0).all())


def realigned(
    array: Any, given: Axes | None, wanted: Axes | None, name: str, other: str, spare: bool = False
) -> Any:
    """`array`, with its leading axes in the order of `wanted`. If it has too few it is unchanged."""
    if given is None or wanted is None or len(given) < len(wanted):
        return array
    result = array
    for axis, pair in enumerate(zip(given, wanted, strict=False)):
        if (order := positions(*pair, name, other, spare)) is not None:
            result = on_host(result)[(*[slice(None)] * axis, order)]
    return result if isinstance(array, np.ndarray) else as_results(result, like=array)


def transposed(array: Any, given: Axes, wanted: Axes, name: str, other: str) -> tuple[Any, Axes]:
    """With the dimensions that `wanted` names first, and in its order. A lone one may go by another name."""
    have, need = ([each and each.index.name for each in axes] for axes in (given, wanted))
    if None in need or None in have or len(set(need)) < len(need):
        return array, given
    if not set(need) <= set(have):
        if len(need) == 1:
            return array, given
        raise ValueError(f"{name} has the dimensions {have}, but {other} has {need}. Rename them.")
    order = [*map(have.index, need), *(k for k, each in enumerate(have) if each not in need)]
    result = on_host(array).transpose(order)
    return result if isinstance(array, np.ndarray) else as_results(result, like=array), tuple(
        given[k] for k in order
    )


def on_sites(
    array: Any, given: Axes | None, sites: Labelling | None, name: str, other: str, spare: bool = False
) -> tuple[Any, Axes]:
    """An array whose leading axes are a snapshot's sites, put in its order, and that array's labels."""
    if given is None or sites is None:
        return array, given or ()
    if len(given) == 1 < len(sites.axes):
        return realigned(array, given, (sites.flat(),), name, other, spare), (sites.flat(),)
    array, given = transposed(array, given, sites.axes, name, other)
    return realigned(array, given, sites.axes, name, other, spare), (*sites.axes, *given[len(sites.axes) :])


def culprit(values: Any, bad: Any, axes: Sequence[Labels | None] | None) -> str:
    """A sentence that names the first `bad` entry, such as " Sejong is NaN.", or nothing if none can."""
    if axes is None or len(axes) != np.ndim(bad) or not np.any(bad):
        return ""
    place = np.unravel_index(np.argmax(bad), np.shape(bad))
    names = [str(k if each is None else each.index[k]) for each, k in zip(axes, place, strict=True)]
    value = np.asarray(values)[place]
    others = int(np.count_nonzero(bad)) - 1
    entry = names[0] if len(names) == 1 else f"({', '.join(names)})"
    return (
        f" {entry} is {'NaN' if np.isnan(value) else f'{value:g}'}"
        + f", with {others} more at fault" * bool(others)
        + "."
    )


def with_labels(array: Any, axes: Axes, as_xarray: bool = False) -> Any:
    """A Series or a DataFrame, or a DataArray if that is asked for or there are more axes."""
    pd, values = pandas(), np.asarray(array)
    indexes = [
        pd.RangeIndex(size) if each is None else each.index
        for each, size in zip(axes, values.shape, strict=True)
    ]
    if values.ndim <= 2 and not as_xarray:
        return (pd.Series if values.ndim == 1 else pd.DataFrame)(values, *indexes)
    import xarray  # noqa: PLC0415

    names = [f"dim_{k}" if index.name is None else index.name for k, index in enumerate(indexes)]
    return xarray.DataArray(values, list(zip(names, indexes, strict=True)))
