"""The parameters that a fit varies, as one unconstrained vector of dimensionless numbers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._jax.module import Module
from .parameters import Parameters

Coordinates = Float[Array | np.ndarray, " parameters"]


class Part(NamedTuple):
    """Of a reference, by the fields and keys that lead to it."""

    path: tuple[Any, ...]

    def of(self, tree: Any) -> Any:
        for step in self.path:
            tree = tree[step] if isinstance(tree, dict | tuple | list) else getattr(tree, str(step))
        return tree


class Chart(Module):
    """Zero is the start. A positive parameter moves by factors, and any other in units of its size."""

    start: Parameters
    units: tuple[Array, ...]
    varied: tuple[int, ...] = eqx.field(static=True)  # indices among the reference's leaves
    positive: tuple[bool, ...] = eqx.field(static=True)

    @staticmethod
    def of(reference: Parameters, where: Callable[[Any], Any], dtype: Any) -> "Chart":
        leaves, structure = jax.tree.flatten(reference)
        indices: Any = jax.tree.unflatten(structure, range(len(leaves)))
        chosen = sorted(set(jax.tree.leaves(where(indices))))
        names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(reference)]
        varied = tuple(
            k for k in chosen if eqx.is_inexact_array_like(leaves[k]) and "._remainder" not in names[k]
        )
        if not varied:
            raise ValueError("where must select at least one floating-point leaf of the reference.")
        leaves = [jnp.asarray(leaf, dtype) if k in varied else leaf for k, leaf in enumerate(leaves)]
        positive = tuple(k in jax.tree.leaves(indices.positive()) for k in varied)
        typical = jax.tree.leaves(reference.typical())
        units = tuple(jnp.asarray(_size(typical[k]) or 1, dtype) for k in varied)
        return Chart(jax.tree.unflatten(structure, leaves), units, varied, positive)

    @property
    def _leaves(self) -> list[Array]:
        leaves = jax.tree.leaves(self.start)
        return [leaves[k] for k in self.varied]

    @property
    def logarithmic(self) -> np.ndarray:
        """Which coordinates are the logarithms of positive parameters."""
        return np.repeat(self.positive, [leaf.size for leaf in self._leaves])

    @property
    def scalar(self) -> np.ndarray:
        """Which coordinates are parameters by themselves, and not entries of an array."""
        return np.repeat([leaf.size == 1 for leaf in self._leaves], [leaf.size for leaf in self._leaves])

    @property
    def names(self) -> list[str]:
        """Of the coordinates."""
        paths = [jax.tree_util.keystr(path)[1:] for path, _ in jax.tree.leaves_with_path(self.start)]
        return [
            paths[k] + (str(list(entry)) if entry else "")
            for k, leaf in zip(self.varied, self._leaves, strict=True)
            for entry in np.ndindex(leaf.shape)
        ]

    @property
    def parts(self) -> list[Part]:
        """The leaves that are varied."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.start)]
        return [Part(tuple(map(_step, paths[k]))) for k in self.varied]

    def values_of(self, reference: Parameters) -> np.ndarray:
        """The entries that the coordinates stand for."""
        leaves = jax.tree.leaves(reference)
        return np.concatenate([np.ravel(leaves[k]) for k in self.varied])

    def at(self, coordinates: Coordinates) -> Parameters:
        return self._fill(
            coordinates,
            lambda leaf, unit, positive, part: leaf * jnp.exp(part) if positive else leaf + unit * part,
        )

    def errors(self, coordinates: Coordinates, errors: Coordinates) -> Parameters:
        """A tree like the reference, with the errors of the coordinates in the parameters' own units."""
        there = eqx.tree_at(lambda chart: chart.start, self, self.at(coordinates))
        return there._fill(errors, lambda leaf, unit, positive, part: part * (leaf if positive else unit))

    def _fill(self, vector: Coordinates, value: Callable[[Array, Array, bool, Array], Array]) -> Parameters:
        leaves, structure = jax.tree.flatten(self.start)
        parts = jnp.split(vector, np.cumsum([leaves[k].size for k in self.varied])[:-1])
        for k, unit, positive, part in zip(self.varied, self.units, self.positive, parts, strict=True):
            leaves[k] = value(leaves[k], unit, positive, part.reshape(leaves[k].shape).astype(unit.dtype))
        return jax.tree.unflatten(structure, leaves)


def paths_of(reference: Parameters, where: Callable[[Any], Any]) -> Any:
    """What `where` returns, with a `Part` in place of each part of the reference."""
    distinct = jax.tree.map(lambda _: object(), reference)
    parts: dict[int, Part] = {}

    def visit(node: Any, path: tuple) -> None:
        parts[id(node)] = Part(path)
        for keys, child in jax.tree.leaves_with_path(node, lambda each: each is not node):
            if keys and child is not None:
                visit(child, (*path, _step(keys[0])))

    visit(distinct, ())
    return jax.tree.map(
        lambda node: parts.get(id(node)), where(distinct), is_leaf=lambda node: id(node) in parts
    )


def _step(key: Any) -> str | int:
    return next(getattr(key, name) for name in ("name", "key", "idx") if hasattr(key, name))


def _size(leaf: Any) -> float:
    finite = np.nan_to_num(np.asarray(leaf, float), posinf=0, neginf=0)
    return float(np.sqrt((finite**2).mean()))
