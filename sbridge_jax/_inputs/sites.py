"""Where mass can sit: the nodes of a lattice, or scattered points."""

import abc
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._jax.module import Module, replaced
from .._numerics.padding import resized

_FEW_COMPARISONS = 2**21  # they take under a millisecond, and a binary search 50 ms to compile


class Sites(Module):
    """A set of positions in a fixed order."""

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def points(self) -> Float[Array, "n d"]: ...

    @abc.abstractmethod
    def map(self, function: Callable[..., Array], *per_axis: Float[Array, " d"]) -> "Sites":
        """Transform each coordinate as `function(coordinate, *parameters of its axis)`."""

    def resized(self, size: int) -> "Sites":
        """Cut or padded. Only scattered points can be."""
        assert isinstance(self, Scatter)
        return replaced(self, coordinates=resized(self.coordinates, size, -2))

    def scaled(self, factor: Float[Array, " d"]) -> "Sites":
        return self.map(jnp.multiply, factor)

    def total(self, function: Callable[..., Array], *per_axis: Float[Array, " d"]) -> Float[Array, " n"]:
        """At each site, the sum over the axes of what `map` gives."""
        return self.map(function, *per_axis).points().sum(axis=1)


class Lattice(Sites):
    """Every combination of the axes' values, in row-major order."""

    axes: tuple[Float[Array, " _"], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def points(self) -> Float[Array, "n d"]:
        return jnp.stack([mesh.ravel() for mesh in jnp.meshgrid(*self.axes, indexing="ij")], axis=1)

    def map(self, function: Callable[..., Array], *per_axis: Float[Array, " d"]) -> "Lattice":
        return Lattice(tuple(function(axis, *(p[k] for p in per_axis)) for k, axis in enumerate(self.axes)))


class Scatter(Sites):
    """Points with no structure."""

    coordinates: Float[Array, "n d"]

    @property
    def size(self) -> int:
        return len(self.coordinates)

    def points(self) -> Float[Array, "n d"]:
        return self.coordinates

    def map(self, function: Callable[..., Array], *per_axis: Float[Array, " d"]) -> "Scatter":
        return Scatter(function(self.coordinates, *(p[None] for p in per_axis)))


def cell_edges(axis: Float[Array, " n"], lone_radius: Float[Array, ""] | float) -> Float[Array, " n+1"]:
    """Edges halfway between cell centres. A lone centre has no spacing, so it takes `lone_radius`."""
    if len(axis) == 1:
        return jnp.concatenate([axis - lone_radius, axis + lone_radius])
    middles = (axis[1:] + axis[:-1]) / 2
    return jnp.concatenate([2 * axis[:1] - middles[:1], middles, 2 * axis[-1:] - middles[-1:]])


def cell_indices(sites: Sites, edges: list[Float[Array, " _"]]) -> tuple[Int[Array, " n"], ...]:
    """Along each axis, the cell of each site, counted from 1 so that both outsides have an index."""

    def along(edge: Array, coordinates: Array) -> Array:
        edge, coordinates = lax.stop_gradient((edge, coordinates))
        sign = jnp.sign(edge[1] - edge[0])
        method = "compare_all" if edge.size * coordinates.size <= _FEW_COMPARISONS else "scan"
        return jnp.searchsorted(sign * edge, sign * coordinates, side="right", method=method)

    if isinstance(sites, Lattice):
        return tuple(mesh.ravel() for mesh in jnp.meshgrid(*map(along, edges, sites.axes), indexing="ij"))
    return tuple(map(along, edges, sites.points().T))
