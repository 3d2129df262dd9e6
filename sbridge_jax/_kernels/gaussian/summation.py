"""Gaussian sums with no matrix: through the halfway lattice wherever that pays, and otherwise in strips.

Nothing here is differentiable.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from ..._jax import hardware
from ..._jax.alike import map_alike
from ..._jax.batching import batch_max
from ..._numerics.arrays import Flag, Vector
from .entries import Points
from .halfway import Halfway
from .strips import Form, LogSums, Strips
from .tree import Blocks, Order
from .windows import Route, Tiling, route

_MOST_AXES = 3  # with more, a window has more nodes than a row has terms
_MOST_CHANNELS = 8  # of values, in one lattice pass. Each has a lattice of its own


def _may_use_lattice(points: Points) -> bool:
    # Its loops take one block at a time, and an accelerator would wait for the host at each.
    return points.shape[1] <= _MOST_AXES and not hardware.sizes().waits_for_host


class Summation(NamedTuple):
    """A kernel, ready for sums under many potentials."""

    strips: Strips
    blocks: tuple[Blocks, Blocks] | None  # of the rows and the columns

    @staticmethod
    def of(x: Points, y: Points, orders: tuple[Order, Order], form: Form) -> "Summation":
        strips = Strips(x, y, orders, form)
        if not _may_use_lattice(x):
            return Summation(strips, None)
        # So that they also suit the `squared` kernel.
        widest = Tiling.of(x).widest / 2**0.5
        rows, columns = map_alike(lambda side: Blocks.of(*side, widest), [(x, orders[0]), (y, orders[1])])
        return Summation(strips, (rows, columns))

    def transpose(self) -> "Summation":
        x, y, orders, form = self.strips
        return Summation(
            Strips(y, x, (orders[1], orders[0]), form), self.blocks and (self.blocks[1], self.blocks[0])
        )

    def squared(self) -> "Summation":
        """Entry by entry, which halves its epsilon."""
        root = 2**0.5
        strips = self.strips._replace(x=root * self.strips.x, y=root * self.strips.y)
        return Summation(strips, self.blocks and (self.blocks[0].scaled(root), self.blocks[1].scaled(root)))

    def in_form(self, form: Form) -> "Summation":
        return self._replace(strips=self.strips._replace(form=form))

    def under(self, potential: Vector, mass: Vector) -> "Conditional":
        way = self.blocks and sequential_vmap(route)(*self.blocks, potential, mass)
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
        if self.route is None:
            return self.summation.strips.log_sums(self.potential, self.mass, values)
        arguments = self.summation.blocks, self.route, self.potential, self.mass
        logs, means = sequential_vmap(_in_channels)(arguments, values)
        return LogSums(logs, means, needed=jnp.zeros((), logs.dtype))

    def mean(self, values: Vector) -> Vector:
        """P @ values."""
        return self.log_sums(values[:, None]).means[:, 0]


def _in_channels(arguments: tuple, values: Float[Array, "m k"]) -> tuple[Vector, Float[Array, "n k"]]:
    count = values.shape[1]
    if count <= _MOST_CHANNELS:
        return _on_devices(arguments, values)
    groups = jnp.pad(values, ((0, 0), (0, -count % _MOST_CHANNELS))).reshape(len(values), -1, _MOST_CHANNELS)
    logs, means = jax.lax.map(functools.partial(_on_devices, arguments), groups.swapaxes(0, 1))
    return logs[0], means.swapaxes(0, 1).reshape(logs.shape[1], -1)[:, :count]


def _on_devices(arguments: tuple, values: Float[Array, "m k"]) -> tuple[Vector, Float[Array, "n k"]]:
    def run(devices: tuple[str, ...], arguments: tuple, values: Array) -> Any:
        blocks, way, potential, mass = arguments
        return Halfway(*blocks, way, devices).log_sums(potential, mass, values)

    return hardware.on_each_device(run, arguments, values)
