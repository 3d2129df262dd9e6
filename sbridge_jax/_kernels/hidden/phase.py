"""The kernel of an inertial particle, never formed. Its hidden index runs over a lattice of velocities.

Over a time h it factors exactly into three Gaussian passes: x → z with mean x + hv/2 and variance εh³/24;
v → v′ with variance εh; and z → x′ with mean z + hv′/2 and variance εh³/24. Positions and velocities
are held in units of those two spreads, in which hv/2 is √6 v.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.sites import Lattice, Sites
from ..._jax import hardware
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import log_mass
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from ..base import Variants
from ..gaussian.choice import whole_gaussian
from ..gaussian.entries import log_gaussian
from ..gaussian.passes import Counts, first_exact, gaussian_pass
from ..logsum import with_mass
from .base import Message, States, Step

SHEAR = math.sqrt(6)

# The middle nodes are at most 1.15 apart and the velocities 0.94, so blocks of these lengths are exact.
_MIDDLE_BLOCK, _VELOCITY_BLOCK = 11, 13
_SITE_BLOCKS = 32, 10, 1  # lengths to try in turn, since the sites may be any distance apart


_FEW_TERMS = 2**17  # in a pass. A log-sum-exp of them takes 0.1 ms, and blocks would take seconds to compile


def _counts(axis: Vector, length: int) -> int:
    return -(-len(axis) // length)


def _turn_along(values: Array, new: Vector, old: Vector) -> Array:
    counts = _counts(new, _VELOCITY_BLOCK), _counts(old, _VELOCITY_BLOCK)
    passed = gaussian_pass(values.reshape(len(old), -1), new, old, None, (counts,))
    return passed.reshape(len(new), *values.shape[1:])


def _options(middle: Vector, sites: Vector, site_blocks: Sequence[int]) -> list[Counts]:
    """For a pass from the sites to the middle nodes."""
    return [(_counts(middle, _MIDDLE_BLOCK), _counts(sites, length)) for length in site_blocks]


def _carry_along(
    lines: Float[Array, "lines _ _"], axes: tuple[Vector, ...], shear: Scalar, site_blocks: Sequence[int]
) -> Float[Array, "lines _ _"]:
    """All three passes, on the position and the velocity of one axis."""
    x, y, z, v, w = axes
    inward = tuple(sorted(set(_options(z, x, site_blocks))))
    outward = tuple(sorted({(sites, middle) for middle, sites in _options(z, y, site_blocks)}))
    values = jnp.moveaxis(lines, 0, 2).reshape(len(x), -1)
    if values.size * len(z) <= _FEW_TERMS:
        inward, outward = ((len(z), len(x)),), ((len(y), len(z)),)
    values = gaussian_pass(values, z, x, jnp.repeat(shear * v, len(lines)), inward)
    values = _turn_along(values.reshape(len(z), len(v), -1).swapaxes(0, 1), w, v).swapaxes(0, 1)
    values = gaussian_pass(values.reshape(len(z), -1), y, z, jnp.repeat(shear * w, len(lines)), outward)
    return jnp.moveaxis(values.reshape(len(y), len(w), -1), 2, 0)


class Phase(Step):
    start: Sites
    end: Sites
    middle: Lattice
    leaving: Lattice  # the velocities at the start
    arriving: Lattice
    direction: Scalar  # -1 if the start is the later of the two
    site_block: int | None = eqx.field(static=True, default=None)  # by default each pass chooses its length

    @property
    def hidden_size(self) -> int:
        return self.leaving.size

    def hidden_weights(self, mass: Vector) -> Vector:
        return jnp.ones(self.arriving.size, mass.dtype)

    def reversed(self) -> "Phase":
        return Phase(
            self.end, self.start, self.middle, self.arriving, self.leaving, -self.direction, self.site_block
        )

    def variants(self) -> Variants:
        if not hardware.sizes().waits_for_host:
            return Variants.only(self)
        if not (isinstance(self.start, Lattice) and isinstance(self.end, Lattice)):
            return Variants.only(dataclasses.replace(self, site_block=1))
        indices = [
            first_exact(z, x, _options(z, x, _SITE_BLOCKS))
            for sites in (self.start, self.end)
            for z, x in zip(self.middle.axes, sites.axes, strict=True)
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
            values = jnp.moveaxis(_turn_along(jnp.moveaxis(values, k, 0), new, old), 0, k)
        return values.reshape(self.arriving.size, -1)

    def _axis_by_axis(self, message: Message) -> Message:
        lattices: Any = self.start, self.end, self.middle, self.leaving, self.arriving
        values = message.reshape(*lattices[0].shape, *self.leaving.shape)
        d = len(self.middle.axes)
        site_blocks = _SITE_BLOCKS if self.site_block is None else (self.site_block,)
        for k, axes in enumerate(zip(*(lattice.axes for lattice in lattices), strict=True)):
            last = jnp.moveaxis(values, (k, d + k), (-2, -1))
            along = functools.partial(
                _carry_along, axes=axes, shear=SHEAR * self.direction, site_blocks=site_blocks
            )
            # Ten times what a line holds: tiles that stay in the cache are several times faster.
            width = max(map(len, axes[:2])) * len(axes[2]) * len(axes[3])
            passed = map_tiles(along, last.reshape(-1, *last.shape[-2:]), width)
            values = jnp.moveaxis(passed.reshape(*last.shape[:-2], *passed.shape[1:]), (-2, -1), (k, d + k))
        return values.reshape(self.end.size, -1)

    def carry(self, message: Message, mass: Vector) -> Message:
        if isinstance(self.start, Lattice) and isinstance(self.end, Lattice):
            masses = jnp.broadcast_to(mass[:, None], message.shape)
            return with_mass(Partial(Phase._axis_by_axis, self), message, masses)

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
        parts = self.start, self.end, self.middle, self.leaving, self.arriving
        return Phase(*jax.tree.map(lambda axis: axis / jnp.sqrt(scale), parts), direction=self.direction)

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
