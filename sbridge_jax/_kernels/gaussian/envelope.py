"""A bound on what a block of points can add to a Gaussian sum."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._jax import control
from ..._numerics.arrays import dot, einsum
from ..._numerics.logs import LOG_ZERO, exp_below, log_mass, unit_mass
from ..._numerics.tiles import map_tiles

PerPoint = Float[Array, "blocks length"]

_PASSES = 4  # arrays of the size of the points, that making an envelope holds
_ROUNDINGS = 16  # of the largest term, that a bound may have suffered
_RIDGE = 1e-5  # a hundred roundings, so that points on a line still get a moderate slope across it


class Envelope(NamedTuple):
    """Bounds on the terms exp(potential_j - |x - y_j|²/2) of each block, for any x.

    A plane lies over the block's potentials, and a box around its points. A plane rather than a constant
    keeps the upper bound tight where mass moves far. The lower bound is Jensen's.
    """

    centres: Float[Array, "d blocks"]
    low: Float[Array, "d blocks"]  # corners of the box, relative to the centre
    high: Float[Array, "d blocks"]
    slopes: Float[Array, "d blocks"]
    ceiling: Float[Array, " blocks"]  # the plane at the centre, plus the log of all the mass
    floor: Float[Array, " blocks"]  # of the log of the block's weighted sum, at its centre

    @staticmethod
    def of(points: Float[Array, "blocks d length"], potential: PerPoint, mass: PerPoint) -> "Envelope":
        """Points with no mass are left out."""
        parts = map_tiles(lambda some: _bounds(*some), (points, potential, mass), _PASSES * points[0].size)
        centres, low, high, slopes, ceiling, floor = (part.T for part in parts)
        return Envelope(centres, low, high, slopes, ceiling + jnp.log(mass.sum()), floor)

    def ceilings(self, x: Float[Array, "rows d"]) -> Float[Array, "rows blocks"]:
        """A bound on the log of each block's largest term, plus the log of all the mass."""
        return sum((self._rise(k, gap) for k, gap in enumerate(self._gaps(x))), self.ceiling[None])

    def log_shares(self, x: Float[Array, "rows d"]) -> Float[Array, " blocks"]:
        """For each block, a bound on the share of any row's sum that it would hold with all of the mass."""
        return (self.ceilings(x) - self._floors(x).max(axis=1, keepdims=True)).max(axis=0)

    def log_shares_in(
        self, centres: Float[Array, "boxes d"], radii: Float[Array, "boxes d"], tilt: float
    ) -> tuple[Float[Array, "boxes blocks"], list[Float[Array, "boxes blocks"]]]:
        """Likewise, for any row in each of some boxes. With it come bounds on the shares times
        exp(tilt (u + v)), where u and v are the offsets from the two centres, down and then up each axis.

        Plus |x|²/2, a ceiling is convex in x and the log sum is above its tangent at the box's centre. Their
        difference is therefore largest at a corner, which can be chosen axis by axis.
        """
        floors = self._floors(centres)
        top = floors.max(axis=1, keepdims=True)
        weights = exp_below(floors, top)
        moments = dot(weights, jnp.concatenate([jnp.ones_like(self.floor)[None], self.centres]).T)
        pulls = moments[:, 1:] / moments[:, :1] - centres
        gaps = self._gaps(centres)

        def along(k: int, tilt: float) -> Float[Array, "boxes blocks"]:
            radius, pull = radii[:, k, None], pulls[:, k, None]
            below, above = (self._rise(k, gaps[k] + u, tilt) + u * (tilt - pull) for u in (-radius, radius))
            # A box that reaches out to far padding loses every digit.
            rounding = _ROUNDINGS * jnp.finfo(radius.dtype).eps * (radius + jnp.abs(pull)) ** 2
            return jnp.maximum(below, above) + radius**2 / 2 + rounding

        parts = [along(k, 0.0) for k in range(len(gaps))]
        shares = sum(parts, self.ceiling[None] - (top + jnp.log(moments[:, :1])))
        return shares, [
            shares + (along(k, each) - part) for each in (-tilt, tilt) for k, part in enumerate(parts)
        ]

    def _gaps(self, x: Float[Array, "rows d"]) -> list[Float[Array, "rows blocks"]]:
        return [column[:, None] - centre[None] for column, centre in zip(x.T, self.centres, strict=True)]

    def _floors(self, x: Float[Array, "rows d"]) -> Float[Array, "rows blocks"]:
        return self.floor[None] - sum(gap**2 for gap in self._gaps(x)) / 2

    def _rise(
        self, axis: int, gap: Float[Array, "rows blocks"], tilt: float = 0.0
    ) -> Float[Array, "rows blocks"]:
        """The most that an axis adds to a ceiling, anywhere in the box."""
        slope = self.slopes[axis, None] + tilt
        best = jnp.clip(gap + slope, self.low[axis, None], self.high[axis, None])
        return slope * best - (gap - best) ** 2 / 2


def matter(log_shares: Float[Array, "*rows blocks"]) -> Bool[Array, "*rows blocks"]:
    """The blocks to keep. The best is, even if rounding has spoilt the bounds, as it can for far padding."""
    negligible = math.log(jnp.finfo(log_shares.dtype).eps)
    return ~(log_shares < jnp.minimum(negligible, log_shares.max(axis=-1, keepdims=True)))


def _bounds(points: Array, potential: PerPoint, mass: PerPoint) -> tuple[Array, ...]:
    """The fields of an `Envelope`, block by block, and with a total mass of 1."""
    counted = mass > 0
    total = mass.sum(axis=1)
    shares = mass / unit_mass(total)[:, None]
    centres = (shares[:, None] * points).sum(axis=2)
    offsets = jnp.where(counted[:, None], points - centres[..., None], 0)
    mean = (shares * jnp.where(counted, potential, 0)).sum(axis=1)
    rise = jnp.where(counted, potential - mean[:, None], 0)
    slopes = _fitted_slopes(offsets, rise)
    plane = sum(offsets[:, k] * slopes[:, k, None] for k in range(points.shape[1]))
    ceiling = mean + jnp.where(counted, rise - plane, LOG_ZERO).max(axis=1)
    floor = log_mass(total) + mean - (shares[:, None] * offsets**2).sum(axis=(1, 2)) / 2
    return centres, offsets.min(axis=2), offsets.max(axis=2), slopes, ceiling, floor


def _fitted_slopes(offsets: Float[Array, "blocks d length"], rise: PerPoint) -> Float[Array, "blocks d"]:
    """By least squares. Any slopes give a bound, and better ones a tighter one."""
    dimension = offsets.shape[1]
    equations = einsum("bkl,bjl->bkj", offsets, jnp.concatenate([offsets, rise[:, None]], axis=1))
    equations *= 1 + _RIDGE * np.eye(dimension, dimension + 1, dtype=rise.dtype)[None]

    def eliminate(k: Array | int, equations: Array) -> Array:
        row = jnp.nan_to_num(equations[:, k] / equations[:, k, k, None], posinf=0, neginf=0)[:, None]
        is_pivot = (jnp.arange(dimension) == k)[None, :, None]
        return jnp.where(is_pivot, row, equations - equations[:, :, k, None] * row)

    return control.fori_loop(0, dimension, eliminate, equations)[:, :, -1]
