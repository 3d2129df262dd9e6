"""One snapshot, put in the order of another's labels."""

from typing import Any

import jax

from .._jax.module import replaced
from .labels import Labelling, Labels, positions, realigned, transposed
from .snapshots import Cloud, Grid, Snapshot


def with_coordinates(snapshot: Any, wanted: Labels | None, name: str, other: str) -> Any:
    """With its coordinates in the order of those names. Names that have nothing in common go by position."""
    labels = snapshot.labels
    if labels is None or (given := labels.coordinates) is None or wanted is None or len(given) != len(wanted):
        return snapshot
    found = given.find(wanted)
    if all(place in (-1, k) for k, place in enumerate(found)):
        return snapshot
    order = positions(given, wanted, f"the coordinates of {name}", other)
    if order is None:
        return snapshot
    if isinstance(snapshot, Cloud):
        parts = (snapshot.points, snapshot._remainder)
        points, rest = (realigned(part, (None, given), (None, wanted), name, other) for part in parts)
        return replaced(snapshot, points=points, _remainder=rest, labels=labels._replace(coordinates=wanted))
    axes, rests, own = (
        tuple(part[k] for k in order) for part in (snapshot.axes, snapshot._remainders, labels.axes)
    )
    mass, _ = transposed(snapshot.mass, labels.axes, own, name, other)
    labels = labels._replace(axes=own, coordinates=wanted)
    return replaced(snapshot, mass=mass, axes=axes, _remainders=rests, labels=labels)


def with_sites(snapshot: Snapshot, wanted: Labelling, name: str, other: str) -> Snapshot:
    """With its sites in that order. If it has no labels it is taken to be in it already."""
    if len(wanted.axes) != snapshot.mass.ndim:
        return snapshot
    if (labels := snapshot.labels) is None:
        fits = all(
            each is None or len(each) == size
            for each, size in zip(wanted.axes, snapshot.mass.shape, strict=True)
        )
        return replaced(snapshot, labels=Labelling(wanted.axes)) if fits else snapshot

    def moved(leaf: Any, axes: slice = slice(None)) -> Any:
        return realigned(leaf, labels.axes[axes], wanted.axes[axes], name, other)

    if isinstance(snapshot, Grid):
        axes, rests = (
            tuple(moved(axis, slice(k, k + 1)) for k, axis in enumerate(part))
            for part in (snapshot.axes, snapshot._remainders)
        )
        snapshot = replaced(snapshot, mass=moved(snapshot.mass), axes=axes, _remainders=rests)
    else:
        snapshot = jax.tree.map(moved, snapshot)
    return replaced(snapshot, labels=labels._replace(axes=wanted.axes))


def same_set(one: Labelling, other: Labelling) -> bool:
    """Whether two snapshots have the same labels, in any order."""
    pairs = zip(one.axes, other.axes, strict=False)
    return len(one.axes) == len(other.axes) and all(a and b and a.same_set(b) for a, b in pairs)
