"""The labels of a reference's parameters, and their alignment with the snapshots.

A parameter that has a value for each site or coordinate has a *role*: "i" for the sites of the earlier
snapshot, "j" for those of the later, "ij" for pairs of them, and "d" for coordinates.
"""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx

from .._inputs.labels import Axes, Labelling, Labels, labels_of, on_sites, positions, realigned
from .._jax.module import replaced
from .base import Reference

Key = tuple[str, Any]  # a field, and an entry of it if it is a dict
ParameterLabels = tuple[tuple[Key, Axes], ...]


class Parameter(NamedTuple):
    key: Key
    role: str
    value: Any
    axes: Axes | None

    @property
    def name(self) -> str:
        field, entry = self.key
        return field if entry is None else f"{field}[{entry!r}]"


class WithLabels(Reference):
    """A reference with parameters that may have come with labels."""

    labels: eqx.AbstractVar[ParameterLabels]

    @abc.abstractmethod
    def roles(self) -> dict[str, str]:
        """Of its fields. A field `_remainder_x` is kept in the order of `x`."""

    @property
    def fixed_coordinates(self) -> Labels | None:
        """The order that the snapshots' coordinates must take, if its parameters cannot take theirs."""
        return None

    def parameters(self) -> Iterator[Parameter]:
        """Those with a role and more than one value. A sparse matrix, or a callable, has no `value`."""
        labels = dict(self.labels)
        for field, role in self.roles().items():
            held = getattr(self, field)
            for entry, value in held.items() if isinstance(held, dict) else [(None, held)]:
                if eqx.is_array(value) and value.ndim:
                    whole = role != "ij" or value.ndim == 2
                    yield Parameter(
                        (field, entry), role, value if whole else None, labels.get((field, entry))
                    )

    def aligned(self, start: Labelling, end: Labelling) -> "WithLabels":
        """With each parameter in the order of these snapshots, and with their labels."""
        fields: dict[str, Any] = {}
        labels, bare, moved = [], [], []
        for each in self.parameters():
            field, entry = each.key
            if each.axes is None and each.role != "d":
                bare.append(each.name)
            if each.value is None:
                continue
            value, axes = _aligned(each, start, end)
            labels += [(each.key, axes)] if axes else []
            if value is not each.value:
                moved.append(each.name)
                fields[field] = (
                    value if entry is None else {**fields.get(field, getattr(self, field)), entry: value}
                )
                if (rest := getattr(self, f"_remainder_{field}", None)) is not None:
                    fields[f"_remainder_{field}"] = _aligned(each._replace(value=rest), start, end)[0]
        for (argument, _), axes in self.labels:
            # An argument that went into another field has left only its labels.
            if (
                not hasattr(self, argument)
                and positions(axes[0], start.flat(), argument, "the snapshots") is not None
            ):
                moved.append(argument)
        if bare and moved:
            raise ValueError(
                f"{moved[0]} is in another order than the snapshots, and {bare[0]} has no labels to tell "
                f"which of the two it follows. Give {bare[0]} labels, or put all three in one order."
            )
        return replaced(self, **fields, labels=tuple(labels))


def _aligned(parameter: Parameter, start: Labelling, end: Labelling) -> tuple[Any, Axes]:
    _, role, value, given = parameter
    name = parameter.name
    if role in ("i", "j"):
        sites = start if role == "i" else end
        own = sites.axes if value.ndim == len(sites.axes) else (sites.flat(),)
        value = on_sites(value, given, sites, name, "the snapshots")[0]
    else:
        own = (start.flat(), end.flat()) if role == "ij" else (start.coordinates,) * value.ndim
        # An axis of one entry is broadcast.
        own = tuple(None if size == 1 else each for each, size in zip(own, value.shape, strict=True))
        value = realigned(value, given, own, name, "the snapshots")
    fits = [each is None or len(each) == size for each, size in zip(own, value.shape, strict=False)]
    return value, own if len(own) == value.ndim and all(fits) and any(own) else ()


def noted(**values: Any) -> ParameterLabels:
    """The labels of a constructor's arguments, by field."""
    labels = []
    for field, held in values.items():
        for entry, value in held.items() if isinstance(held, dict) else [(None, held)]:
            labels += [((field, entry), axes)] if (axes := labels_of(value)) else []
    return tuple(labels)


def layers(reference: Any) -> list[Any]:
    """A reference, and the motions that it wraps."""
    return [reference, *(layers(reference.motion) if hasattr(reference, "motion") else [])]


def map_layers(function: Callable[..., Any], reference: Any, *others: Any) -> Any:
    """Apply `function` to each of the `layers` that has labels, and to the like layer of any `others`."""
    if hasattr(reference, "motion"):
        motion = map_layers(function, reference.motion, *(each.motion for each in others))
        reference = reference if motion is reference.motion else replaced(reference, motion=motion)
    return function(reference, *others) if isinstance(reference, WithLabels) else reference


def parameters(reference: Any) -> list[Parameter]:
    return [
        each for layer in layers(reference) if isinstance(layer, WithLabels) for each in layer.parameters()
    ]


def has_labels(reference: Any) -> bool:
    return any(isinstance(layer, WithLabels) and layer.labels for layer in layers(reference))


def unlabelled(reference: Any) -> Any:
    return map_layers(lambda layer: replaced(layer, labels=()) if layer.labels else layer, reference)


def labelled_like(reference: Any, other: Any) -> Any:
    return map_layers(lambda layer, like: replaced(layer, labels=like.labels), reference, other)
