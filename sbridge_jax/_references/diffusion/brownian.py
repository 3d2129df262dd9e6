"""Brownian motion.

The kernel is posed in a frame that moves and stretches so that both snapshots have the same mean and
spread. That changes no plan, removes most of what the potentials would have to carry, and makes zero
a good first guess. In the frame the bridge is again Brownian, on a clock of its own for each axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.conversion import as_float, as_parameter
from ..._inputs.failures import Fault
from ..._inputs.limits import MAX_BYTES
from ..._inputs.sites import Sites
from ..._inputs.snapshots import Cloud, Grid, Snapshot
from ..._inputs.times import Moment
from ..._jax.batching import pooled
from ..._jax.eager import as_array
from ..._jax.module import replaced
from ..._kernels.gaussian.base import Gaussian
from ..._kernels.gaussian.choice import as_frozen, gaussian
from ..._kernels.walk import Layout
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.compensated import Compensated
from ..._numerics.logs import reach
from ..._numerics.padding import both_resized
from ..base import Segment, Shape, checked_positive, moments, rounded_away, unknown_sizes
from ..labelled import ParameterLabels, WithLabels, noted
from ..laws import Advanced, Ends, Transition, Trip
from ..markov import Markov
from . import killed
from .base import Diffusion, brownian_step
from .pinned import Pinned

PerAxis = Float[Array, " d"]

_LEAST_VARIANCE = 1e-6  # of the two together, so that a lone point stretches the frame by 32 at most


class Brownian(Markov, WithLabels):
    """Free diffusion, dX = √ε dW. Over a time h the kernel is exp(-|x - y|² / 2εh).

    The same plan needs `epsilon = 2εh` in OTT-JAX and `reg = 2εh` in POT.

    Args:
        epsilon: the diffusion, in length² per time. It is never rescaled by the data.
        potential: a rate V at which paths are killed, per time, in each cell of the one even grid that the
            snapshots share. Paths avoid where it is high. It may be negative, and `inf` is a wall. Beyond
            the grid it keeps the value at the edge.
        walls: whether the outer edges of that grid reflect, so that no path leaves it.
        resolution: the time steps and lattice under a potential or walls. By default they are chosen from the
            values, which under `jit`, `vmap` or `grad` are unknown: see `resolution`.
        max_terms, max_bytes: the most work in one apply of the kernel, and the most memory, under either.

    >>> bridge = sb.solve([sb.Cloud([0.0]), sb.Cloud([3.0])], sb.Brownian(0.5), times=[0, 2])
    >>> round(float(bridge.cost), 4)  # the action, 3² / (2 · 2)
    2.25
    """

    epsilon: Scalar
    potential: Float[Array, "..."] | None
    walls: bool = eqx.field(static=True)
    resolution: tuple[Layout, ...] | None = eqx.field(static=True)
    max_terms: float | int = eqx.field(static=True)
    max_bytes: float | int = eqx.field(static=True)
    labels: ParameterLabels = eqx.field(static=True, repr=False)
    symmetric: ClassVar[bool] = True

    def __init__(
        self,
        epsilon: Any,
        potential: Any = None,
        *,
        walls: bool = False,
        resolution: Any = None,
        max_terms: Any = 4e9,
        max_bytes: Any = MAX_BYTES,
    ) -> None:
        self.epsilon = as_parameter(epsilon, "epsilon")
        self.walls = walls
        self.max_terms = max_terms
        self.max_bytes = max_bytes
        self.potential = None if potential is None else as_array(as_float(potential, "potential"))
        self.resolution = None if resolution is None else killed.as_layouts(resolution)
        self.labels = noted(potential=potential)

    def roles(self) -> dict[str, str]:
        return {"potential": "i"}

    @property
    def keeps_sites(self) -> bool:
        return self.has_sizes

    def checked(self) -> tuple["Brownian", list[Fault]]:
        epsilon, fault = checked_positive(self.epsilon, "epsilon")
        checked = replaced(self, epsilon=epsilon)
        if self.potential is None:
            return checked, [fault]
        potential, other = killed.checked_potential(self.potential)
        return replaced(checked, potential=potential), [fault, other]

    @property
    def has_sizes(self) -> bool:
        return self.walls or self.potential is not None

    def padded(self, shape: Shape, padded: Shape) -> "Brownian | None":
        return None if self.has_sizes else self

    def _killing(self, snapshots: Sequence[Snapshot]) -> Float[Array, "..."]:
        nothing = jnp.zeros(snapshots[0].mass.shape, self.epsilon.dtype)
        return nothing if self.potential is None else self.potential

    def choose_sizes(self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None) -> Any:
        potential = self._killing(snapshots)
        layouts = self.resolution
        if layouts is None:
            if isinstance(durations, Tracer):
                raise unknown_sizes("Under a potential or walls, Brownian")
            layouts = killed.layouts(snapshots, potential, self.walls, self.epsilon, durations, spare)
        killed.check_size(layouts, snapshots, potential, self.max_terms, self.max_bytes)
        return layouts

    def connect(self, pair: Segment, closed: bool) -> tuple[Transition, list[Fault]]:
        start, end = pair.snapshots
        duration = pair.durations[0]
        if self.has_sizes:
            return killed.connect(
                start, end, self._killing(pair.snapshots), self.walls, self.epsilon, duration, pair.sizes[0]
            )
        geometry = lax.stop_gradient((start.sites(), end.sites()))
        if start.dimension != end.dimension:
            raise ValueError(f"The snapshots differ in dimension: {start.dimension} and {end.dimension}.")
        a, b = pooled(lax.stop_gradient((start.probabilities(), end.probabilities())), geometry)
        spreads = moments(start, a), moments(end, b)
        origin, x_variance = spreads[0]
        target, y_variance = spreads[1] if closed else spreads[0]
        shift = target.minus(origin)
        temperature = self.epsilon * duration

        # Only padding lies this far out, and it must not overflow.
        limit = jnp.broadcast_to(jnp.sqrt(lax.stop_gradient(temperature)) * reach(a.dtype), shift.shape)
        x, y = start.sites(origin).map(_clip, limit), end.sites(target).map(_clip, limit)
        at, own, stretch = balanced(x, y, x_variance, y_variance)
        offsets = (
            (own[0] - x.total(jnp.multiply, shift)) / duration,
            (own[1] + y.total(lambda y, v: v * y + v**2 / 2, shift)) / duration,
        )
        kernel = at(temperature)
        frozen = as_frozen(kernel, at(lax.stop_gradient(temperature)))
        transition = BrownianTransition(
            kernel, frozen, offsets, self.epsilon, temperature, origin, shift, stretch
        )
        return transition, [
            rounded_away(list(zip(pair.snapshots, spreads, strict=True)), jnp.sqrt(temperature))
        ]


def balanced(
    x: Sites, y: Sites, x_variance: PerAxis, y_variance: PerAxis
) -> tuple[Callable[[Scalar], Gaussian], tuple[Vector, Vector], PerAxis]:
    """For the action |x - y|² / 2 on centred sites: the kernel at a temperature, offsets, and the stretch."""
    floor = _LEAST_VARIANCE * (x_variance + y_variance) + jnp.finfo(x_variance.dtype).tiny
    stretch = ((y_variance + floor) / (x_variance + floor)) ** 0.25
    offsets = (
        x.total(lambda x, k: (1 - k**2) * x**2 / 2, stretch),
        y.total(lambda y, k: (1 - k**-2) * y**2 / 2, stretch),
    )

    def at(temperature: Scalar) -> Gaussian:
        sigma = jnp.sqrt(temperature)
        return gaussian(x.scaled(stretch / sigma), y.scaled(1 / (stretch * sigma)))

    return at, offsets, stretch


def _clip(coordinate: Array, limit: Array) -> Array:
    return jnp.clip(coordinate, -limit, limit)


class _View(NamedTuple):
    """The frame at one moment."""

    pinned: Pinned
    scale: PerAxis  # from lengths to the frame's units
    dilation: PerAxis


class BrownianTransition(Diffusion):
    kernel: Gaussian
    frozen: Gaussian | None
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar  # the variance of a free step, epsilon times the duration
    origin: Compensated
    shift: PerAxis
    stretch: PerAxis

    @property
    def resizable(self) -> bool:
        return True

    def resized(self, rows: int, columns: int) -> "BrownianTransition":
        return replaced(
            self,
            kernel=self.kernel.resized(rows, columns),
            frozen=self.frozen and self.frozen.resized(rows, columns),
            offsets=both_resized(self.offsets, rows, columns),
        )

    def doubts(self, ends: Ends) -> list[Fault]:
        return []

    def log_normaliser(self) -> Scalar:
        return len(self.shift) / 2 * jnp.log(2 * math.pi * self.temperature)

    def finest_spread(self) -> Scalar:
        return jnp.sqrt(self.temperature)

    def _view(self, ends: Ends, moment: Moment) -> _View:
        passed = moment.passed * self.stretch**2
        dilation = moment.remaining + passed
        pinned = Pinned(self.kernel.x, self.kernel.y, ends, passed / dilation, moment.remaining / dilation)
        return _View(pinned, self.stretch / (dilation * jnp.sqrt(self.temperature)), dilation)

    def _comoving(self, snapshot: Snapshot, moment: Moment) -> Sites:
        return snapshot.sites(self.origin).map(jnp.subtract, moment.passed * self.shift)

    def log_factor(self, ends: Ends, moment: Moment, points: Cloud, forward: bool) -> Float[Array, " k"]:
        view = self._view(ends, moment)
        z = self._comoving(points, moment)
        # What the frame took out of the two factors. It cancels in their product.
        curvature = (self.stretch**2 - 1) / view.dilation
        frame = z.total(
            lambda z, c, v: c * z**2 / 2 + v * z + moment.passed * v**2 / 2, curvature, self.shift
        )
        log_sum = view.pinned.log_sum(z.scaled(view.scale), forward)
        half = len(self.shift) / 2
        if forward:
            return log_sum - frame / self.temperature - half * jnp.log(moment.passed)
        return log_sum + frame / self.temperature - half * jnp.log(moment.remaining) - self.log_normaliser()

    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]:
        view = self._view(ends, moment)
        return (
            view.pinned.log_density(self._comoving(points, moment).scaled(view.scale))
            + jnp.log(view.scale).sum()
        )

    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]:
        view = self._view(ends, moment)
        cells = grid.sites(self.origin).map(
            lambda z, v, s: (z - v) * s, moment.passed * self.shift, view.scale
        )
        return view.pinned.cell_masses(cells)

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        return brownian_step(key, trip, state, before, now, self.temperature)
