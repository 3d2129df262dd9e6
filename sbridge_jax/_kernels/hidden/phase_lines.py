"""The passes of `phase.py` along one axis of two grids, for many lines of sites by velocities at once.

At the first and last snapshot nothing is known of the velocity, so it can be summed out exactly. What is left
of that step is one pass, a *flight*: x′ has the mean x + hv and the variance εh³/3, where v is the velocity
at the inner snapshot.
"""

import functools
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._jax import control, hardware
from ..._jax.module import Module
from ..._jax.rules import differentiated_by
from ..._jax.widening import with_float64
from ..._numerics.arrays import Scalar, Vector, einsum
from ..._numerics.logs import LOG_ZERO
from ..._numerics.tiles import map_tiles
from ..gaussian.passes import Counts, gaussian_pass, underflowed

Lines = Float[Array, "lines _ _"]

FLIGHT_SPREAD = math.sqrt(8)  # in the units of `phase.py`

WIDEST_MIDDLE_GAP = 1.15
# The middle nodes are at most that far apart and the velocities 0.94, so blocks of these lengths are exact.
_MIDDLE_BLOCK, _VELOCITY_BLOCK = 11, 13

_FEW_TERMS = 2**17  # in a pass. A log-sum-exp of them takes 0.1 ms, and blocks would take seconds to compile
_MANY_LINES = 256  # repay the exponentials of whole matrices
_MOST_PLAIN_VELOCITIES = 48  # a line's range grows as their square, and with more it seldom fits a float64
_LEAST_PLAIN_SUM = 1e-280  # of a line's largest term. What underflow takes from it is then below rounding


class Axes(Module):
    start: Vector
    end: Vector
    middle: Vector
    leaving: Vector
    arriving: Vector
    shear: Scalar  # hv/2 over v, and negative if the start is the later of the two
    site_blocks: tuple[int, ...] = eqx.field(static=True)  # lengths to try, of which the last must be exact


def _counts(axis: Vector, length: int) -> int:
    return -(-len(axis) // length)


def turn_along(values: Array, new: Vector, old: Vector) -> Array:
    """The pass between two velocities, on the first axis."""
    counts = _counts(new, _VELOCITY_BLOCK), _counts(old, _VELOCITY_BLOCK)
    passed = gaussian_pass(values.reshape(len(old), -1), new, old, None, (counts,))
    return passed.reshape(len(new), *values.shape[1:])


def block_options(middle: Vector, sites: Vector, site_blocks: Sequence[int]) -> list[Counts]:
    """For a pass from the sites to the middle nodes."""
    return [(_counts(middle, _MIDDLE_BLOCK), _counts(sites, length)) for length in site_blocks]


def carry(lines: Lines, axes: Axes) -> Lines:
    """All three passes."""
    suits = len(lines) >= _MANY_LINES and len(axes.leaving) <= _MOST_PLAIN_VELOCITIES
    if suits and not hardware.sizes().waits_for_host:
        return _plain_if_exact(lines, axes)
    return _by_blocks(lines, axes)


def fly(lines: Lines, axes: Axes) -> Lines:
    """A flight. Lines with a lone velocity start at the chain's end, and any others go there."""
    to_end = lines.shape[2] > 1
    start, end = axes.start / FLIGHT_SPREAD, axes.end / FLIGHT_SPREAD
    shifts = (axes.leaving if to_end else axes.arriving) * (2 * axes.shear / FLIGHT_SPREAD)
    options = tuple(sorted({(_counts(end, length), _counts(start, length)) for length in axes.site_blocks}))

    def of_tile(lines: Lines) -> Lines:
        values = jnp.broadcast_to(jnp.moveaxis(lines, 0, 2), (len(start), len(shifts), len(lines)))
        values = gaussian_pass(
            values.reshape(len(start), -1), end, start, jnp.repeat(shifts, len(lines)), options
        )
        values = values.reshape(len(end), len(shifts), -1)
        return jnp.moveaxis(jax.nn.logsumexp(values, axis=1, keepdims=True) if to_end else values, 2, 0)

    return map_tiles(of_tile, lines, _blocked_width(axes))


def _blocked_width(axes: Axes) -> int:
    """Ten times what a line holds: tiles that stay in the cache are several times faster."""
    return max(len(axes.start), len(axes.end)) * len(axes.middle) * len(axes.leaving)


def _by_blocks(lines: Lines, axes: Axes) -> Lines:
    x, y, z, v, w, shear = jax.tree.leaves(axes)

    def of_tile(lines: Lines) -> Lines:
        inward = tuple(sorted(set(block_options(z, x, axes.site_blocks))))
        outward = tuple(sorted({(sites, middle) for middle, sites in block_options(z, y, axes.site_blocks)}))
        values = jnp.moveaxis(lines, 0, 2).reshape(len(x), -1)
        if values.size * len(z) <= _FEW_TERMS:
            inward, outward = ((len(z), len(x)),), ((len(y), len(z)),)
        values = gaussian_pass(values, z, x, jnp.repeat(shear * v, len(lines)), inward)
        values = turn_along(values.reshape(len(z), len(v), -1).swapaxes(0, 1), w, v).swapaxes(0, 1)
        values = gaussian_pass(values.reshape(len(z), -1), y, z, jnp.repeat(shear * w, len(lines)), outward)
        return jnp.moveaxis(values.reshape(len(y), len(w), -1), 2, 0)

    return map_tiles(of_tile, lines, _blocked_width(axes))


@differentiated_by(functools.partial(eqx.filter_jvp, _by_blocks))
def _plain_if_exact(lines: Lines, axes: Axes) -> Lines:
    plain = with_float64(_by_plain_products, lines, *jax.tree.leaves(axes))
    return control.cond(underflowed(plain.ravel()), lambda: _by_blocks(lines, axes), lambda: plain)


def _by_plain_products(lines: Lines, *axes: Array) -> Lines:
    """With no logarithm between the passes. It has NaN wherever underflow may have cost a digit."""
    x, y, z, v, w, shear = (axis.astype(jnp.float64) for axis in axes)

    def matrices(new: Vector, old: Vector, shifts: Vector) -> Float[Array, "shifts new old"]:
        return jnp.exp(-((new[None, :, None] - old[None, None] - shifts[:, None, None]) ** 2) / 2)

    inward, outward = matrices(z, x, shear * v), matrices(y, z, shear * w)
    turn = matrices(w, v, jnp.zeros(1))[0]

    def of_tile(lines: Lines) -> Lines:
        top = lines.max(axis=(1, 2), keepdims=True)
        values = jnp.exp((lines - top).T.astype(jnp.float64))
        values = einsum("wv,vzl->wzl", turn, einsum("vzx,vxl->vzl", inward, values))
        values = einsum("wyz,wzl->wyl", outward, values)
        logs = jnp.log(jnp.where(values < _LEAST_PLAIN_SUM, jnp.nan, values)).astype(lines.dtype).T
        return top + jnp.where(top > LOG_ZERO / 2, logs, 0)

    return map_tiles(of_tile, lines, 4 * max(len(x), len(y), len(z)) * len(v))
