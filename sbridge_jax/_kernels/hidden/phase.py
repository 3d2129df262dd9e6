"""The kernel of an inertial particle, never formed. Its hidden index runs over a lattice of velocities.

Over a time h it factors exactly into three Gaussian passes: x → z with mean x + hv/2 and variance εh³/24;
v → v′ with variance εh; and z → x′ with mean z + hv′/2 and variance εh³/24. Positions and velocities
are held in units of those two spreads, in which hv/2 is √6 v.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.sites import Lattice, Sites
from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._jax.module import replaced
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import log_mass
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from ..base import Variants
from ..gaussian.choice import whole_gaussian
from ..gaussian.entries import log_gaussian
from ..gaussian.passes import first_exact
from ..logsum import with_mass
from . import phase_lines
from .base import Message, States, Step
from .phase_lines import FLIGHT_SPREAD, WIDEST_MIDDLE_GAP

SHEAR = math.sqrt(6)

_SITE_BLOCKS = 32, 10, 1  # lengths to try in turn, since the sites may be any distance apart
_REPAYS_HALVING = 64  # velocities on an axis. With fewer, the stages before the last are too few or too quick


def _halved(axis: Vector) -> Vector:
    return (axis[:-1:2] + axis[1::2]) / 2


class Phase(Step):
    start: Sites
    end: Sites
    middle: Lattice
    leaving: Lattice  # the velocities at the start
    arriving: Lattice
    direction: Scalar  # -1 if the start is the later of the two
    # -1 or 1 for a flight (see `phase_lines.py`), whose start or end has a free velocity. The nodes there
    # share each site's weight equally. This is data, so that all the steps of a chain are one program.
    free: Scalar | None = None
    site_block: int | None = eqx.field(static=True, default=None)  # by default each pass chooses its length

    @property
    def hidden_size(self) -> int:
        return self.leaving.size

    def hidden_weights(self, mass: Vector) -> Vector:
        return jnp.ones(self.arriving.size, mass.dtype)

    def reversed(self) -> "Phase":
        free = None if self.free is None else -self.free
        turned = {"start": self.end, "end": self.start, "leaving": self.arriving, "arriving": self.leaving}
        return replaced(self, **turned, direction=-self.direction, free=free)

    def variants(self) -> Variants:
        variants = self._by_site_block()
        if self.free is None or max(self.leaving.shape) < _REPAYS_HALVING:
            return variants
        # Tempering draws the nodes together, and past the last stage every other one will do.
        lattices = {"middle": self.middle, "leaving": self.leaving, "arriving": self.arriving}
        coarse = replaced(self, **jax.tree.map(_halved, lattices))
        suffices = batch_max(coarse.middle.axes[0][1] - coarse.middle.axes[0][0]) <= WIDEST_MIDDLE_GAP
        return Variants(jnp.where(suffices, 0, variants.cheapest_exact + 1), (coarse, *variants.options))

    def _by_site_block(self) -> Variants:
        if not hardware.sizes().waits_for_host:
            return Variants.only(self)
        if not self._on_grids:
            return Variants.only(dataclasses.replace(self, site_block=1))
        indices = [
            first_exact(z, x, phase_lines.block_options(z, x, _SITE_BLOCKS))
            for sites in (self.start, self.end)
            for z, x in zip(self.middle.axes, sites.axes, strict=True)  # pyright: ignore[reportAttributeAccessIssue]
        ]
        options = tuple(dataclasses.replace(self, site_block=length) for length in _SITE_BLOCKS)
        return Variants(jnp.stack(indices).max(), options)

    def _each_velocity(
        self, function: Callable[[Array, Vector], Vector], velocities: Lattice, values: Array, sites: Sites
    ) -> Array:
        shifts = velocities.points() * (SHEAR * self.direction)
        width = whole_gaussian(self.middle, sites).working_size
        return map_tiles(lambda tile: jax.vmap(function)(*tile), (shifts, values), width)

    def _to_middle(self, message: Message, mass: Vector) -> Float[Array, "leaving middle"]:
        def spread(shift: Array, values: Vector) -> Vector:
            return whole_gaussian(self.middle, self.start.map(jnp.add, shift), self.site_block).log_apply(
                values, mass
            )

        return self._each_velocity(spread, self.leaving, message.T, self.start)

    def _turn(self, values: Float[Array, "leaving middle"]) -> Float[Array, "arriving middle"]:
        values = values.reshape(*self.leaving.shape, -1)
        for k, (new, old) in enumerate(zip(self.arriving.axes, self.leaving.axes, strict=True)):
            values = jnp.moveaxis(phase_lines.turn_along(jnp.moveaxis(values, k, 0), new, old), 0, k)
        return values.reshape(self.arriving.size, -1)

    @property
    def _on_grids(self) -> bool:
        return isinstance(self.start, Lattice) and isinstance(self.end, Lattice)

    def _each_axis(self, message: Message, along: Callable) -> Message:
        lattices: Any = self.start, self.end, self.middle, self.leaving, self.arriving
        d = len(self.middle.axes)
        velocities = self.leaving.shape if message.shape[1] > 1 else (1,) * d
        values = message.reshape(*lattices[0].shape, *velocities)
        site_blocks = _SITE_BLOCKS if self.site_block is None else (self.site_block,)
        for k in range(d):
            axes = phase_lines.Axes(
                *(lattice.axes[k] for lattice in lattices),
                shear=SHEAR * self.direction,
                site_blocks=site_blocks,
            )
            last = jnp.moveaxis(values, (k, d + k), (-2, -1))
            passed = along(last.reshape(-1, *last.shape[-2:]), axes)
            values = jnp.moveaxis(passed.reshape(*last.shape[:-2], *passed.shape[1:]), (-2, -1), (k, d + k))
        return values.reshape(self.end.size, -1)

    def _between_grids(self, message: Message) -> Message:
        return self._by_ends(
            message,
            from_free=lambda given: self._each_axis(given, phase_lines.fly),
            through=lambda given: self._each_axis(given, phase_lines.carry),
            to_free=lambda given: self._each_axis(given, phase_lines.fly),
        )

    def _by_ends(
        self, message: Message, from_free: Callable, through: Callable, to_free: Callable
    ) -> Message:
        """Carry it in the way that `free` calls for. At a free end those ways have one column."""
        if self.free is None:
            return through(message)

        def gathered(message: Message) -> Message:
            return from_free(jax.nn.logsumexp(message, axis=1, keepdims=True) - math.log(self.leaving.size))

        def shared(message: Message) -> Message:
            return jnp.repeat(to_free(message) - math.log(self.arriving.size), self.arriving.size, axis=1)

        # Without the checkpoint a derivative would reserve the residuals of every branch.
        ways = [jax.checkpoint(way) for way in (gathered, through, shared)]
        return control.switch(self.free.astype(jnp.int32) + 1, ways, message)

    def carry(self, message: Message, mass: Vector) -> Message:
        if self._on_grids:
            masses = jnp.broadcast_to(mass[:, None], message.shape)
            return with_mass(Partial(Phase._between_grids, self), message, masses)
        return self._by_ends(
            message,
            from_free=lambda given: self._fly(jnp.repeat(given, self.arriving.size, 1), mass, self.arriving),
            through=lambda given: self._by_velocity(given, mass),
            to_free=lambda given: jax.nn.logsumexp(self._fly(given, mass, self.leaving), 1, keepdims=True),
        )

    def _fly(self, message: Message, mass: Vector, velocities: Lattice) -> Message:
        start, end = (sites.map(lambda x: x / FLIGHT_SPREAD) for sites in (self.start, self.end))
        shifts = velocities.points() * (2 * SHEAR * self.direction / FLIGHT_SPREAD)

        def at(shift: Vector, values: Vector) -> Vector:
            return whole_gaussian(end, start.map(jnp.add, shift)).log_apply(values, mass)

        width = whole_gaussian(end, start).working_size
        return map_tiles(lambda tile: jax.vmap(at)(*tile), (shifts, message.T), width).T

    def _by_velocity(self, message: Message, mass: Vector) -> Message:
        def gather(shift: Array, values: Vector) -> Vector:
            return whole_gaussian(self.end.map(jnp.subtract, shift), self.middle, self.site_block).log_sum(
                values
            )

        return self._each_velocity(
            gather, self.arriving, self._turn(self._to_middle(message, mass)), self.end
        ).T

    def forward(self, message: Message, weights: Vector, mass: Vector) -> Message:
        return self.carry(message, mass)

    def backward(self, message: Message, mass: Vector) -> Message:
        return self.reversed().carry(message, mass)

    def tempered(self, scale: Scalar) -> "Phase":
        parts = {name: getattr(self, name) for name in ("start", "end", "middle", "leaving", "arriving")}
        return replaced(self, **jax.tree.map(lambda axis: axis / jnp.sqrt(scale), parts))

    def draw(self, key: PRNGKeyArray, state: States, message: Message, mass: Vector) -> States:
        arriving = self.reversed()._to_middle(message, mass)
        leaving = self.reversed()._turn(arriving)
        by_velocity = (message + log_mass(mass)[:, None]).T
        x, y, z, v, w = (
            each.points() for each in (self.start, self.end, self.middle, self.leaving, self.arriving)
        )
        shear = SHEAR * self.direction

        def through_the_passes(tile: tuple[States, Array]) -> States:
            (site, old, so_far), uniform = tile
            node, first = inverse_cdf(leaving[old] + log_gaussian(x[site] + shear * v[old], z), uniform[:, 0])
            new, second = inverse_cdf(arriving.T[node] + log_gaussian(v[old], w), uniform[:, 1])
            site, third = inverse_cdf(
                by_velocity[new] + log_gaussian(z[node] + shear * w[new], y), uniform[:, 2]
            )
            return States(site, new, so_far + first + second + third)

        uniform = jax.random.uniform(key, (len(state.site), 3), mass.dtype)
        return map_tiles(through_the_passes, (state, uniform), max(len(y), len(z), len(w)))
