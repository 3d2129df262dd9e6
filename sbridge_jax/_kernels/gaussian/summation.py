"""Gaussian sums with no matrix: by the fused pass, through the halfway lattice, or else in strips.

Nothing here is differentiable.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from ..._jax import hardware
from ..._jax.alike import map_alike
from ..._jax.batching import batch_max
from ..._jax.module import Module, replaced
from ..._numerics.arrays import Flag, Vector
from . import fused
from .entries import Points
from .halfway import Halfway
from .strips import LogSums, Strips
from .tree import Blocks, Order
from .windows import Route, Tiling, route

LATTICE_AXES = 3  # with more, a window has more nodes than a row has terms
_MOST_CHANNELS = 8  # of values, in one lattice pass. Each has a lattice of its own


@jax.jit
def _blocks(side: tuple[Points, Order]) -> Blocks:
    # So that they also suit the `squared` kernel.
    return Blocks.of(*side, widest=Tiling.of(side[0]).widest / 2**0.5)


class Summation(Module):
    """A kernel, ready for sums under many potentials."""

    strips: Strips
    blocks: tuple[Blocks, Blocks] | None = None  # of the rows and the columns, for the lattice
    is_fused: bool = eqx.field(static=True, default=False)

    @staticmethod
    def of(x: Points, y: Points, orders: tuple[Order, Order], may_fuse: bool) -> "Summation":
        strips = Strips(x, y, orders)
        if x.shape[1] > LATTICE_AXES or len(x) * len(y) < hardware.sizes().lattice:
            return Summation(strips, is_fused=may_fuse and fused.serves(x.dtype))
        rows, columns = map_alike(_blocks, [(x, orders[0]), (y, orders[1])])
        return Summation(strips, (rows, columns))

    def transpose(self) -> "Summation":
        return replaced(self, strips=self.strips.transpose(), blocks=self.blocks and self.blocks[::-1])

    def squared(self) -> "Summation":
        """Entry by entry, which halves its epsilon."""
        if self.strips.formula is not None:
            return Summation(self.strips._replace(formula=self.strips.formula.times(2.0)))
        root = 2**0.5
        strips = self.strips._replace(x=root * self.strips.x, y=root * self.strips.y)
        blocks = self.blocks and tuple(side.scaled(root) for side in self.blocks)
        return replaced(self, strips=strips, blocks=blocks)

    def under(self, potential: Vector, mass: Vector) -> "Conditional":
        way = self.blocks and _route(*self.blocks, potential, mass)
        return Conditional(self, way, potential, mass)


class Conditional(NamedTuple):
    """Each row's law over the columns: P_ij ∝ K_ij mass_j exp(potential_j)."""

    summation: Summation
    route: Route | None
    potential: Vector
    mass: Vector

    @property
    def pays(self) -> Flag:
        """Whether a sweep by two such sums is quicker than one in strips, for any member of a batch."""
        return jnp.array(False) if self.route is None else batch_max(self.route.pays)

    def log_sums(self, values: Float[Array, "m k"] | None = None) -> LogSums:
        values = self.mass[:, None][:, :0] if values is None else values
        if self.summation.is_fused:
            return fused.log_sums(self.summation.strips, self.potential, self.mass, values)
        if self.route is None:
            return self.summation.strips.log_sums(self.potential, self.mass, values)
        arguments = self.summation.blocks, self.route, self.potential, self.mass
        return LogSums(*_in_channels(arguments, values))

    def mean(self, values: Vector) -> Vector:
        """P @ values."""
        return self.log_sums(values[:, None]).means[:, 0]


@jax.jit
@sequential_vmap
def _route(*arguments: Any) -> Route:
    return hardware.on_each_device(lambda _, *arguments: route(*arguments), *arguments)


@jax.jit
@sequential_vmap
def _in_channels(arguments: tuple, values: Float[Array, "m k"]) -> tuple[Vector, Float[Array, "n k"]]:
    count = values.shape[1]
    if count <= _MOST_CHANNELS:
        return _on_devices(arguments, values)
    groups = jnp.pad(values, ((0, 0), (0, -count % _MOST_CHANNELS))).reshape(len(values), -1, _MOST_CHANNELS)
    logs, means = jax.lax.map(functools.partial(_on_devices, arguments), groups.swapaxes(0, 1))
    return logs[0], means.swapaxes(0, 1).reshape(logs.shape[1], -1)[:, :count]


def _on_devices(arguments: tuple, values: Float[Array, "m k"]) -> tuple[Vector, Float[Array, "n k"]]:
    def run(devices: tuple[str, ...], arguments: tuple, values: Array) -> Any:
        (rows, columns), way, potential, mass = arguments
        return Halfway(rows, columns, way, devices).log_sums(potential, mass, values)

    return hardware.on_each_device(run, arguments, values)
