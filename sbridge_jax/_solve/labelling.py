"""Where labelled snapshots meet each other, and the reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._inputs.alignment import same_set, with_coordinates, with_sites
from .._inputs.calendar import Calendar
from .._inputs.failures import Fault, Verdict
from .._inputs.labels import Labelling, culprit, positions
from .._inputs.snapshots import Cloud, Snapshot
from .._jax.module import replaced
from .._references import labelled
from .._references.base import Reference


class Legend(NamedTuple):
    """The labels that were taken off a problem."""

    sites: tuple[Labelling | None, ...]
    reference: Reference  # aligned, and still labelled
    calendar: Calendar | None

    def on(self, snapshots: Sequence[Snapshot]) -> tuple[Snapshot, ...]:
        pairs = zip(snapshots, self.sites, strict=True)
        return tuple(each if labels is None else replaced(each, labels=labels) for each, labels in pairs)


def aligned(
    snapshots: Sequence[Snapshot], reference: Reference, names: Sequence[str]
) -> tuple[tuple[Snapshot, ...], Reference]:
    """In the order of the first snapshot that has labels. One with none takes any that it must follow."""
    orders = [(getattr(labelled.layers(reference)[-1], "fixed_coordinates", None), "the reference")]
    orders += [
        (each.labels and each.labels.coordinates, name) for each, name in zip(snapshots, names, strict=True)
    ]
    coordinates, owner = next((each for each in orders if each[0]), (None, ""))
    snapshots = [
        with_coordinates(each, coordinates, name, owner) for each, name in zip(snapshots, names, strict=True)
    ]
    rows, columns = _declared(reference)
    square = bool(rows and columns and same_set(rows, columns))
    declared = rows or columns
    if reference.keeps_sites or square or (declared and len(snapshots) > 2):
        snapshots = _on_one_set(snapshots, names, declared)
    else:
        snapshots = _each_on_its_own(snapshots, names, rows, columns)
    return tuple(snapshots), on_snapshots(reference, snapshots)


def on_snapshots(reference: Reference, snapshots: Sequence[Snapshot]) -> Reference:
    """In their order, and with their labels."""
    start, end = (each.labels or Labelling((None,) * each.mass.ndim) for each in snapshots[:2])
    start = start._replace(coordinates=start.coordinates or _declared_coordinates(reference))
    return labelled.map_layers(lambda layer: layer.aligned(start, end), reference)


def _declared(reference: Reference) -> tuple[Labelling | None, Labelling | None]:
    """The reference's labels for the earlier snapshot, and for the later. A matrix's come first."""
    found: dict[str, Labelling] = {}
    for each in sorted(labelled.parameters(reference), key=lambda each: each.role != "ij"):
        if each.axes and each.role == "ij":
            for role, labels in zip("ij", each.axes, strict=True):
                if labels and len(labels) > 1:
                    found.setdefault(role, Labelling((labels,)))
        elif each.axes:
            found.setdefault(each.role, Labelling(each.axes))
    return found.get("i"), found.get("j")


def _declared_coordinates(reference: Reference) -> Any:
    return next(
        (each.axes[0] for each in labelled.parameters(reference) if each.role == "d" and each.axes), None
    )


def _says_nothing(snapshot: Snapshot, declared: Labelling | None) -> bool:
    """Whether it has no labels, or beside the reference's only the numbers of its rows."""
    if snapshot.labels is None:
        return True
    numbered = all(each is None or each.are_default for each in snapshot.labels.axes)
    return numbered and declared is not None and not same_set(snapshot.labels, declared)


def _on_one_set(
    snapshots: list[Snapshot], names: Sequence[str], declared: Labelling | None
) -> list[Snapshot]:
    first = next((k for k, each in enumerate(snapshots) if not _says_nothing(each, declared)), None)
    common, owner = (declared, "the reference") if first is None else (snapshots[first].labels, names[first])
    if common is None:
        return snapshots
    return [with_sites(each, common, name, owner) for each, name in zip(snapshots, names, strict=True)]


def _each_on_its_own(
    snapshots: list[Snapshot], names: Sequence[str], rows: Labelling | None, columns: Labelling | None
) -> list[Snapshot]:
    """Clouds keep their own order. Other snapshots take that of the one before, if they have its labels."""
    for k, declared in enumerate((rows, columns)):
        if declared and _says_nothing(snapshots[k], declared):
            snapshots[k] = with_sites(snapshots[k], declared, names[k], "the reference")
    for k in range(1, len(snapshots)):
        before, own = snapshots[k - 1].labels, snapshots[k].labels
        if (
            before is None
            or own is None
            or isinstance(snapshots[k], Cloud)
            or isinstance(snapshots[k - 1], Cloud)
        ):
            continue
        if same_set(own, before):
            snapshots[k] = with_sites(snapshots[k], before, names[k], names[k - 1])
        elif not (snapshots[k].dimension or columns):
            _refuse_near_match(own.flat(), before.flat(), names[k], names[k - 1])
    return snapshots


def _refuse_near_match(own: Any, before: Any, name: str, other: str) -> None:
    """States of which most have the same labels are meant to be the same states."""
    if own and before and len(own) == len(before) and (own.find(before) >= 0).mean() >= 0.5:
        positions(own, before, name, other)


def refuse_by_name(snapshots: Sequence[Snapshot], reference: Reference, names: Sequence[str]) -> None:
    """Raise what a solve would for invalid values, with the label of the first."""
    for snapshot, name in zip(snapshots, names, strict=True):
        if snapshot.labels:
            refuse_snapshot(snapshot, name)
    if not labelled.has_labels(reference):
        return
    repaired, faults = reference.checked()
    if fault := _first(faults):
        pairs = zip(labelled.parameters(reference), labelled.parameters(repaired), strict=True)
        words = next(filter(None, (_replaced_entry(given, mended.value) for given, mended in pairs)), "")
        Verdict.of([fault._replace(message=fault.message + words)]).enforce(None)


def refuse_snapshot(snapshot: Snapshot, name: str) -> None:
    if not (fault := _first(snapshot.checked(name)[1])):
        return
    words = ""
    if labels := snapshot.labels:
        mass = np.asarray(snapshot.mass)
        words = culprit(mass, ~(mass >= 0) | np.isinf(mass), labels.axes)
        if isinstance(snapshot, Cloud) and not words:
            points = np.asarray(snapshot.points)
            words = culprit(points, ~np.isfinite(points), (*labels.axes, labels.coordinates))
        if labels.time is not None:
            words += f" Its time is {labels.time}."
    Verdict.of([fault._replace(message=fault.message + words)]).enforce(None)


def _first(faults: Sequence[Fault]) -> Fault | None:
    return next((fault for fault in faults if fault.found), None)


def _replaced_entry(given: labelled.Parameter, mended: Any) -> str:
    """A check replaces the entries that are at fault, or else all of them."""
    if given.value is None or mended is given.value:
        return ""
    values, mended = np.asarray(given.value), np.asarray(mended)
    changed = (values != mended) & ~(np.isnan(values) & np.isnan(mended))
    suspects = (changed & bad for bad in (np.isnan(values), values < 0, np.isinf(values), True))
    words = culprit(values, next((each for each in suspects if each.any()), changed), given.axes)
    return words and f" In {given.name},{words}"
