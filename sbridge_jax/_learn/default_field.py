"""Where a fit of a drift starts: the velocities of splines, and a smooth field that spans the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._jax.module import Module, replaced
from .._numerics.arrays import Scalar, dot
from .._references.drift.fields import SmoothField
from .._references.drift.flow import Point
from .samples import Census, evenly_drawn

_SPLINES = 256
_ALONG_SPLINES = 1024  # points. With many snapshots, fewer splines pass through each time
_TIMES = 4  # in each interval
_NODES = 48
_WIDTH = 2.5  # of a bump, in the data's deviations along each axis, in two dimensions
_FLATTEST = 0.1  # the least deviation along an axis, as a share of the largest
_JITTER = 1e-4  # keeps the weights small enough for float32
_CONSTANT = 1e-2  # the roughness of a constant field, where a bump or a slope has 1
_UNSEEN = 1e-2  # the share of its roughness that adds to the size of a field, so that none grows off the data


class Velocities(NamedTuple):
    times: np.ndarray
    points: np.ndarray
    velocities: np.ndarray


def spline_velocities(censuses: Sequence[Census], times: np.ndarray) -> Velocities:
    """Along cubic splines through points that are joined by optimal transport."""
    from scipy.interpolate import CubicSpline  # noqa: PLC0415 (slow to import)
    from scipy.optimize import linear_sum_assignment  # noqa: PLC0415
    from scipy.spatial.distance import cdist  # noqa: PLC0415

    rng = np.random.default_rng(0)
    knots = [each.drawn(_SPLINES, rng) for each in censuses]
    for k in range(1, len(knots)):
        knots[k] = knots[k][linear_sum_assignment(cdist(knots[k - 1], knots[k], "sqeuclidean"))[1]]
    at = np.interp(np.arange(_TIMES * (len(times) - 1) + 1) / _TIMES, np.arange(len(times)), times)
    splines = CubicSpline(times, knots)
    # A cubic spline's error grows as the fourth power of an interval, so the long ones count for less.
    lengths = np.diff(times)
    trust = np.minimum(np.median(lengths) / lengths, 1) ** 4
    chances = np.append(np.repeat(trust, _TIMES), trust[-1])
    which = evenly_drawn(chances, _ALONG_SPLINES), rng.integers(_SPLINES, size=_ALONG_SPLINES)
    return Velocities(at[which[0]], splines(at)[which], splines(at, 1)[which])


class Whitened(Module):
    """A `SmoothField` in a basis whose members are uncorrelated both on the data and in their roughness."""

    field: SmoothField
    basis: Float[Array, "features features"]
    units: Float[Array, " _"]  # of each column of weights
    coefficients: Float[Array, "features _"]

    def plain(self) -> SmoothField:
        return replaced(self.field, weights=dot(self.basis, self.coefficients) * self.units[None])

    def __call__(self, t: Scalar, x: Point) -> Array:
        return self.plain()(t, x)


def default_field(
    points: np.ndarray, scale: np.ndarray, duration: float, potential: bool, dtype: Any
) -> tuple[Whitened, np.ndarray]:
    """A field of zero over these points, and the roughness of the square of each of its coefficients.

    Roughness is the norm that goes with the bumps as a covariance, so the penalty is a Gaussian process's.
    """
    from scipy.linalg import block_diag, eigh  # noqa: PLC0415 (slow to import)

    d = points.shape[1]
    centre, widths = points.mean(axis=0), _WIDTH * (d / 2) ** 0.5 * scale
    nodes = _spread_out((points - centre) / widths)
    count = _NODES + (2 if potential else 1) * d + 1
    field = SmoothField(*(jnp.asarray(each, dtype) for each in (centre, widths, nodes, np.zeros((count, 1)))))
    design = np.asarray(_design(field, jnp.asarray(points, dtype)), float)
    units = np.array([(scale**2).mean()]) if potential else scale
    if potential:
        design = (design * (units / scale)).swapaxes(1, 2).reshape(-1, count)

    bumps = (1 + ((nodes[:, None] - nodes[None]) ** 2).sum(axis=2)) ** -0.5 + _JITTER * np.eye(_NODES)
    slopes = np.eye(count - _NODES - 1) / (widths[0] / scale[0]) ** 2
    sizes, basis = eigh(design.T @ design / len(points), block_diag(bumps, slopes, _CONSTANT))
    sizes = sizes.clip(0) + _UNSEEN
    parts = basis / np.sqrt(sizes), units / duration, np.zeros((count, len(units)))
    return Whitened(field, *(jnp.asarray(each, dtype) for each in parts)), np.repeat(1 / sizes, len(units))


def axis_scales(censuses: Sequence[Census]) -> np.ndarray:
    """The deviation of all the snapshots together, along each axis."""
    means = np.array([each.mean() for each in censuses])
    scale = np.sqrt(means.var(axis=0) + np.mean([each.variances() for each in censuses], axis=0))
    return scale.clip(_FLATTEST * scale.max()) if scale.any() else np.ones_like(scale)


@jax.jit
def _design(field: SmoothField, points: Array) -> Array:
    """What each weight adds to the drift at each point."""
    return jax.vmap(jax.jacfwd(field.features) if field.is_potential else field.features)(points)


def _spread_out(points: np.ndarray) -> np.ndarray:
    """Some of the points, each the farthest from those before."""
    chosen = [0]
    gaps = np.full(len(points), np.inf)
    for _ in range(_NODES - 1):
        gaps = np.minimum(gaps, ((points - points[chosen[-1]]) ** 2).sum(axis=1))
        chosen.append(int(gaps.argmax()))
    return points[chosen]
