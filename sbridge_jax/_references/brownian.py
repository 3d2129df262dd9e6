"""Brownian motion.

The kernel is posed in a frame that moves and stretches so that both snapshots have the same mean and
spread. That changes no plan, removes most of what the potentials would have to carry, and makes zero
a good first guess. In the frame the bridge is again Brownian, on a clock of its own for each axis.
"""

import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._arrays import Scalar, Split, as_parameter, reach
from .._batching import pooled
from .._failures import Fault, Status
from .._kernels.base import Vector
from .._kernels.gaussian import Pointwise, Separable, gaussian
from .._sites import Sites
from .._snapshots import Cloud, Grid, Snapshot
from .base import Ends, Link, Markov, Moment, checked_epsilon, moments
from .pinned import Pinned

PerAxis = Float[Array, " d"]


class Brownian(Markov):
    """Free diffusion, dX = √ε dW. Over a time h the kernel is exp(-|x - y|² / 2εh).

    The same plan needs `epsilon = 2εh` in OTT-JAX and `reg = 2εh` in POT.

    Args:
        epsilon: the diffusion, in length² per time. It is never rescaled by the data.

    >>> bridge = sb.solve([sb.Cloud([0.0]), sb.Cloud([3.0])], sb.Brownian(0.5), times=[0, 2])
    >>> round(float(bridge.cost), 4)  # the action, 3² / (2 · 2)
    2.25
    """

    epsilon: Scalar
    symmetric: ClassVar[bool] = True

    def __init__(self, epsilon: Any) -> None:
        self.epsilon = as_parameter(epsilon, "epsilon")

    def checked(self) -> tuple["Brownian", list[Fault]]:
        epsilon, fault = checked_epsilon(self.epsilon)
        return eqx.tree_at(lambda reference: reference.epsilon, self, epsilon), [fault]

    def connect(self, start: Snapshot, end: Snapshot, duration: Scalar) -> tuple["BrownianLink", list[Fault]]:
        geometry = lax.stop_gradient((start.sites(), end.sites()))
        if start.dimension != end.dimension:
            raise ValueError(f"The snapshots differ in dimension: {start.dimension} and {end.dimension}.")
        a, b = pooled(lax.stop_gradient((start.probabilities(), end.probabilities())), geometry)
        (origin, x_variance), (target, y_variance) = moments(start, a), moments(end, b)
        floor = 1e-6 * (x_variance + y_variance) + jnp.finfo(a.dtype).tiny
        stretch = ((y_variance + floor) / (x_variance + floor)) ** 0.25
        shift, sigma = target.minus(origin), jnp.sqrt(self.epsilon * duration)

        # Only padding lies this far out, and it must not overflow.
        limit = jnp.broadcast_to(lax.stop_gradient(sigma) * reach(a.dtype), stretch.shape)
        x = start.sites(origin).map(_clip, limit)
        y = end.sites(target).map(_clip, limit)
        offsets = (
            x.total(lambda x, k, v: (1 - k**2) * x**2 / 2 - v * x, stretch, shift) / duration,
            y.total(lambda y, k, v: (1 - k**-2) * y**2 / 2 + v * y + v**2 / 2, stretch, shift) / duration,
        )
        kernel = gaussian(x.scaled(stretch / sigma), y.scaled(1 / (stretch * sigma)))
        return BrownianLink(
            kernel, offsets, self.epsilon, self.epsilon * duration, origin, shift, stretch
        ), []


def _clip(coordinate: Array, limit: Array) -> Array:
    return jnp.clip(coordinate, -limit, limit)


class _View(NamedTuple):
    """The frame at one moment."""

    pinned: Pinned
    scale: PerAxis  # from lengths to the frame's units
    dilation: PerAxis


class BrownianLink(Link):
    kernel: Pointwise | Separable
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar  # the variance of a free step, epsilon times the duration
    origin: Split
    shift: PerAxis
    stretch: PerAxis
    has_times: ClassVar[bool] = True

    def log_normaliser(self) -> Scalar:
        return len(self.shift) / 2 * jnp.log(2 * math.pi * self.temperature)

    def log_totals(self, end: Snapshot) -> tuple[Scalar, list[Fault]]:
        if not isinstance(end, Grid):
            return self.log_normaliser(), []
        widest = jnp.concatenate(end.widths()).max()
        message = (
            "kl needs a grid that resolves the noise, but √(epsilon · duration) is under a cell. "
            "Use a finer grid or a larger epsilon, or use `cost`."
        )
        return self.log_normaliser(), [
            Fault(self.temperature < (0.7 * widest) ** 2, Status.resolution, message)
        ]

    def _view(self, ends: Ends, moment: Moment) -> _View:
        passed = moment.passed * self.stretch**2
        dilation = moment.remaining + passed
        pinned = Pinned(self.kernel.x, self.kernel.y, ends, passed / dilation, moment.remaining / dilation)
        return _View(pinned, self.stretch / (dilation * jnp.sqrt(self.temperature)), dilation)

    def _comoving(self, snapshot: Snapshot, moment: Moment) -> Sites:
        return snapshot.sites(self.origin).map(jnp.subtract, moment.passed * self.shift)

    def log_factor(self, ends: Ends, moment: Moment, points: Cloud, forward: bool) -> Float[Array, " k"]:
        view, z = self._view(ends, moment), self._comoving(points, moment)
        # What the frame took out of the two factors. It cancels in their product.
        curvature = (self.stretch**2 - 1) / view.dilation
        frame = z.total(
            lambda z, c, v: c * z**2 / 2 + v * z + moment.passed * v**2 / 2, curvature, self.shift
        )
        log_sum, half = view.pinned.log_sum(z.scaled(view.scale), forward), len(self.shift) / 2
        if forward:
            return log_sum - frame / self.temperature - half * jnp.log(moment.passed)
        return log_sum + frame / self.temperature - half * jnp.log(moment.remaining) - self.log_normaliser()

    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]:
        view = self._view(ends, moment)
        return (
            view.pinned.log_density(self._comoving(points, moment).scaled(view.scale))
            + jnp.log(view.scale).sum()
        )

    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]:
        def total(coordinates: Float[Array, "k d"]) -> Scalar:
            moved = eqx.tree_at(lambda cloud: cloud.points, points, coordinates)
            return self.log_factor(ends, moment, moved, forward=backward).sum()

        return (-self.epsilon if backward else self.epsilon) * jax.grad(total)(points.points)

    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]:
        view = self._view(ends, moment)
        cells = grid.sites(self.origin).map(
            lambda z, v, s: (z - v) * s, moment.passed * self.shift, view.scale
        )
        return view.pinned.cell_masses(cells)

    def excursions(
        self,
        key: PRNGKeyArray,
        shape: tuple[int, int],
        knots: Float[Array, " snapshots"],
        times: Float[Array, " t"],
    ) -> tuple[Float[Array, "num snapshots d"], Float[Array, "num t d"]]:
        moments = jnp.concatenate([knots, times])
        order = jnp.argsort(moments)
        gaps = jnp.diff(moments[order], prepend=moments[order[:1]])
        spreads = jnp.where(gaps > 0, jnp.sqrt(self.epsilon * jnp.where(gaps > 0, gaps, 1)), 0)
        noise = jax.random.normal(key, (shape[0], len(moments), shape[1]), spreads.dtype)
        paths = jnp.cumsum(noise * spreads[None, :, None], axis=1)[:, jnp.argsort(order)]
        return paths[:, : len(knots)], paths[:, len(knots) :]
