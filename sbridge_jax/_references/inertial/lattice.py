"""Inertial particles in one or two dimensions, with a lattice of velocities at each snapshot."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float

from ..._inputs.conversion import as_parameter
from ..._inputs.failures import Fault, Status
from ..._inputs.limits import MAX_BYTES, TooLarge, check_memory
from ..._inputs.sites import Lattice
from ..._inputs.snapshots import Grid, Snapshot
from ..._jax import control
from ..._jax.module import replaced
from ..._kernels.hidden.base import Indices
from ..._kernels.hidden.phase import SHEAR, Phase
from ..._kernels.hidden.phase_lines import FLIGHT_SPREAD
from ..._numerics.arrays import Scalar, Vector, dot
from ..._solver.systems.base import Potentials
from ..._solver.systems.chain import Chain, Factors
from ..._solver.systems.marginals import Matched
from ..._solver.systems.pairwise import Pairwise
from ..._solver.systems.path import Path
from ..base import unknown_sizes
from . import splines
from .base import Frame, Hidden, InertialLaw, Model, WithInertia
from .phase_law import PhaseLaw, Projected
from .side import Side, Source, site_term
from .window import Outer, Window, window_spans

# Nodes are this many standard deviations of their integrand apart, for a relative error of 4e-5. A fifth
# more gives 1e-3.
_SPACING, _STRETCH = 1.35, 1.2
_NOISE_REACH = 4.5  # standard deviations
_TAIL = 1e-4  # the share of a snapshot's mass and variance that the lattices need not reach
_COPIES = 10  # of each message, that a solve holds at once
_REPAYS_FREE_ENDS = (
    5e7  # terms in a sweep. From here they save more than the seconds that they take to compile
)
_INNER = slice(1, -1)
_OBJECTIVES = {"path": Path, "pairwise": Pairwise}

_TOO_NARROW = (
    "Inertial's resolution is too small for these snapshots at this epsilon: its lattices would be too "
    "coarse or too narrow. sb.resolution(marginals, reference, times) gives one that is large enough."
)
_TOO_FAR = (
    "A point is too far outside its snapshot for Inertial's lattices to hold its velocities. Solve with it, "
    "at a small mass, or use sb.ThreePoint."
)


class Inertial(WithInertia):
    """Particles with inertia, dX = V dt and dV = √ε dW, of which only positions are seen.

    The bridge infers their velocities, from a flat prior, and interpolates smoothly. As ε → 0 it tends to
    the measure-valued spline. It takes grids and clouds in 1 or 2 dimensions; see `ThreePoint` for more.

    Args:
        epsilon: the diffusion of the velocity, in length² per time³.
        objective: "path" minimises KL(bridge | reference). "pairwise" minimises the sum of each step's KL
            divergence, as Chen, Conforti, Georgiou and Ripani do. Its velocities are more spread.
        resolution: the numbers of velocities and of middle nodes on each axis. Two more, if given, are the
            same for the inner snapshots alone, and the solve then needs no lattice at either end. By default
            they are chosen from the values, which under `jit`, `vmap` or `grad` are unknown: see
            `resolution`.
        max_terms: the most terms that a sweep may add up.
        max_bytes: the most memory that a solve may need.

    >>> points = [sb.Cloud([0.0]), sb.Cloud([1.0]), sb.Cloud([0.0])]
    >>> mean, covariance = sb.solve(points, sb.Inertial(0.1), times=[0, 1, 2]).velocity_moments(0.0)
    >>> round(float(mean[0]), 3)  # the slope of the natural spline
    1.5
    """

    epsilon: Scalar
    objective: str = eqx.field(static=True)
    resolution: tuple[int, ...] | None = eqx.field(static=True)
    max_terms: float | int = eqx.field(static=True)
    max_bytes: float | int = eqx.field(static=True)

    def __init__(
        self,
        epsilon: Any,
        *,
        objective: str = "path",
        resolution: Any = None,
        max_terms: Any = 5e10,
        max_bytes: Any = MAX_BYTES,
    ) -> None:
        if objective not in _OBJECTIVES:
            raise ValueError(f'objective must be "path" or "pairwise", not {objective!r}.')
        if resolution is not None:
            resolution = tuple(
                map(operator.index, resolution if isinstance(resolution, Sequence) else [resolution] * 2)
            )
            if len(resolution) not in (2, 4) or min(resolution) < 4:
                raise ValueError(f"resolution must be two or four counts of at least 4, not {resolution}.")
        self.epsilon = as_parameter(epsilon, "epsilon")
        self.objective = objective
        self.resolution = resolution
        self.max_terms = max_terms
        self.max_bytes = max_bytes

    def choose_sizes(
        self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None
    ) -> tuple[int, ...]:
        if (dimension := max(snapshot.dimension for snapshot in snapshots)) > 2:
            raise ValueError(f"Inertial takes 1 or 2 dimensions, not {dimension}. Use sb.ThreePoint.")
        resolution = self.resolution
        if resolution is None:
            needed = _needed(snapshots, durations, self.epsilon)
            if isinstance(needed, Tracer):
                raise unknown_sizes("Inertial")
            if isinstance(spare, tuple) and (needed[: len(spare)] <= jnp.array(spare)).all():
                return spare
            margin = 1 if spare is None else 3 if dimension == 1 else 1.4
            resolution = tuple(4 * math.ceil(min(margin * float(count), 1e12) / 4) for count in needed)
            if self.objective != "path" or not _free_ends_pay(snapshots, *resolution[:2]):
                resolution = resolution[:2]
        if (terms := _terms(snapshots, *resolution[:2])) > self.max_terms:
            raise TooLarge(
                f"At a resolution of {resolution} a sweep would add up {terms:.2g} terms, more than "
                f"max_terms = {self.max_terms:.2g}. Use sb.ThreePoint or a larger epsilon, or raise the "
                "limit."
            )
        numbers = _numbers(snapshots, *resolution[:2])
        check_memory(numbers, self.epsilon.dtype, self.max_bytes, "Use fewer sites or a larger epsilon")
        return resolution

    def model(
        self, snapshots: Sequence[Snapshot], durations: Vector, sizes: Any
    ) -> tuple[Model, list[Fault]]:
        frame = Frame.of(snapshots, durations, self.epsilon)
        spans = _spans(frame)
        velocities, middles = (span.lattices(count) for span, count in zip(spans, sizes, strict=False))
        inner = None
        if len(sizes) == 4 and len(durations) > 1 and self.objective == "path":
            inner = [span.lattices(count) for span, count in zip(spans, sizes[2:], strict=True)]
            # A wider lattice would open ways to the faintest sites that their potentials do not allow for.
            velocities[_INNER], middles[_INNER] = (
                [_spread_over(lattice, count) for lattice in row[_INNER]]
                for row, count in zip(inner, sizes, strict=False)
            )
        chain, whole = self._chain(frame, velocities, middles, free_ends=False), None
        if inner:
            chain, whole = self._chain(frame, *inner, free_ends=True), chain
        narrow = _counts(spans)[: len(sizes)] - 1 > _STRETCH * (jnp.array(sizes, durations.dtype) - 1)
        bending = splines.bending(durations)
        model = InertialModel(chain, frame, bending, whole, tuple(velocities), self.objective == "path")
        return model, [Fault(narrow.any(), Status.resolution, _TOO_NARROW)]

    def _chain(
        self, frame: Frame, velocities: Sequence[Lattice], middles: Sequence[Lattice], *, free_ends: bool
    ) -> Chain:
        steps = []
        for k, duration in enumerate(frame.durations):
            x_unit, v_unit = (
                jnp.full_like(frame.means[0], 1 / unit) for unit in _units(self.epsilon, duration)
            )
            positions = (sites.scaled(x_unit) for sites in (*frame.sites[k : k + 2], middles[k]))
            parts: Any = *positions, *(lattice.scaled(v_unit) for lattice in velocities[k : k + 2])
            free = jnp.full_like(duration, (k == len(middles) - 1) - (k == 0)) if free_ends else None
            steps.append(Phase(*parts, direction=jnp.ones_like(duration), free=free))
        marginals = tuple(map(Matched, frame.masses))
        return _OBJECTIVES[self.objective](tuple(steps), marginals, -_log_mass_at_rest(steps))


def _spread_over(lattice: Lattice, count: int) -> Lattice:
    return Lattice(tuple(jnp.linspace(axis[0], axis[-1], count) for axis in lattice.axes))


def _units(epsilon: Scalar, duration: Scalar) -> tuple[Scalar, Scalar]:
    return jnp.sqrt(epsilon * duration**3 / 24), jnp.sqrt(epsilon * duration)


class _Span(NamedTuple):
    """What a row of lattices must cover, and how finely."""

    radius: Float[Array, "lattices d"]
    spacing: Float[Array, " lattices"]

    def needed(self, rows: slice) -> Scalar:
        return (2 * self.radius / self.spacing[:, None])[rows].max(initial=0) + 1

    def lattices(self, count: int) -> list[Lattice]:
        stretch = lax.stop_gradient(2 * self.radius / (self.spacing[:, None] * (count - 1))).clip(1, _STRETCH)
        nodes = jnp.arange(count, dtype=stretch.dtype) - (count - 1) / 2
        return [Lattice(tuple(nodes * gap for gap in gaps)) for gaps in stretch * self.spacing[:, None]]


def _spans(frame: Frame) -> tuple[_Span, _Span]:
    """For the velocities and for the middle nodes.

    Given the positions each is Gaussian about a linear function of them, so these bounds hold for any plan.
    """
    fixed = lax.stop_gradient(frame)
    durations = frame.durations
    radii = jnp.stack(
        [_radius(sites.points(), mass) for sites, mass in zip(fixed.sites, fixed.masses, strict=True)]
    )
    slopes = splines.slopes(durations)
    covariance = frame.epsilon * splines.slope_covariance(durations)
    knots = jnp.eye(len(slopes), dtype=slopes.dtype)
    # A middle node is (x + x′)/2 + h(v - v′)/4, with a variance of εh³/48.
    lean = (knots[:-1] - knots[1:]) * durations[:, None] / 4
    own = frame.epsilon * durations**3 / 48
    weights = (knots[:-1] + knots[1:]) / 2 + dot(lean, slopes)
    spread = jnp.sqrt(jnp.diag(covariance))
    middle_spread = jnp.sqrt(own + (dot(lean, covariance) * lean).sum(axis=1))
    return (
        _Span(dot(jnp.abs(slopes), radii) + _NOISE_REACH * spread[:, None], _SPACING * spread),
        _Span(dot(jnp.abs(weights), radii) + _NOISE_REACH * middle_spread[:, None], _SPACING * jnp.sqrt(own)),
    )


def _radius(points: Float[Array, "n d"], mass: Vector) -> Float[Array, " d"]:
    order = jnp.argsort(-jnp.abs(points), axis=0)
    distances = jnp.take_along_axis(jnp.where(mass[:, None] > 0, jnp.abs(points), 0), order, axis=0)
    outside, moment = (jnp.cumsum(part, axis=0) for part in (mass[order], mass[order] * distances**2))
    return jnp.where((outside > _TAIL) | (moment > 10 * _TAIL * moment[-1:]), distances, 0).max(axis=0)


@jax.jit
def _needed(snapshots: Sequence[Snapshot], durations: Vector, epsilon: Scalar) -> Float[Array, " 4"]:
    return _counts(_spans(Frame.of(snapshots, durations, epsilon)))


def _counts(spans: tuple[_Span, _Span]) -> Float[Array, " 4"]:
    """The least `resolution`."""
    return jnp.stack([span.needed(rows) for rows in (slice(None), _INNER) for span in spans])


def _free_ends_pay(snapshots: Sequence[Snapshot], velocities: int, nodes: int) -> bool:
    """Whether a sweep is long, and a flight between two snapshots shorter than the way through the middle."""
    if len(snapshots) < 3 or _terms(snapshots, velocities, nodes) < _REPAYS_FREE_ENDS:
        return False
    if all(isinstance(snapshot, Grid) for snapshot in snapshots):
        return max(max(snapshot.mass.shape) for snapshot in snapshots) < 2 * nodes + velocities
    return max(snapshot.mass.size for snapshot in snapshots) < 2 * nodes ** snapshots[0].dimension


def _terms(snapshots: Sequence[Snapshot], velocities: int, nodes: int) -> float:
    total = 0.0
    for snapshot in snapshots:
        d = snapshot.dimension
        size = snapshot.mass.size
        to_middle = (
            (size + nodes * max(snapshot.mass.shape)) * nodes
            if isinstance(snapshot, Grid) and d > 1
            else size * nodes**d
        )
        total += float(velocities) ** d * (4 * to_middle + 2 * d * velocities * nodes**d)
    return total


def _numbers(snapshots: Sequence[Snapshot], velocities: int, nodes: int) -> float:
    """About how many a solve holds at once."""
    d = snapshots[0].dimension
    sizes = [snapshot.mass.size for snapshot in snapshots]
    messages = _COPIES * sum(sizes) * float(velocities) ** d
    if all(isinstance(snapshot, Grid) for snapshot in snapshots):
        longest = max(max(snapshot.mass.shape) for snapshot in snapshots)
        return messages + _COPIES * max(longest, nodes) * float(velocities)
    return messages + _COPIES * float(nodes * velocities) ** d


def _log_mass_at_rest(steps: Sequence[Phase]) -> Scalar:
    """The kernel's value on a path that stays at zero. Dividing by it leaves exp(-action / ε)."""
    total = jnp.zeros_like(steps[0].direction)
    for k in range(len(steps[0].middle.axes)):
        parts = (
            jnp.stack([step.leaving.axes[k] for step in steps]),
            jnp.stack([step.middle.axes[k] for step in steps]),
            jnp.stack([step.arriving.axes[k] for step in steps]),
            jnp.stack([0 * step.direction if step.free is None else step.free for step in steps]),
        )

        def carry(law: Vector, step: tuple[Vector, Vector, Vector, Scalar]) -> tuple[Vector, Scalar]:
            *axes, free = step
            v, z, w = (axis[:, None] for axis in axes)
            middle = dot(
                jnp.exp(-((w - v.T) ** 2) / 2), law[:, None] * jnp.exp(-((z.T - SHEAR * v) ** 2) / 2)
            )
            through = (middle * jnp.exp(-((z.T + SHEAR * w) ** 2) / 2)).sum(axis=1)
            leaving, arriving = (jnp.exp(-((2 * SHEAR * u[:, 0] / FLIGHT_SPREAD) ** 2) / 2) for u in (v, w))
            flown = jnp.where(free < 0, law.mean() * arriving, (law * leaving).mean())
            law = jnp.where(free == 0, through, flown)
            return law / law.sum(), jnp.log(law.sum())

        total += control.scan(carry, jnp.ones_like(parts[0][0]), parts)[1].sum()
    return total


class InertialModel(Model):
    chain: Chain
    frame: Frame
    bending: Array
    whole: Chain | None  # with lattices at the two ends as well, if `chain` has none
    velocities: tuple[Lattice, ...]
    exact: bool = eqx.field(static=True)

    def solved(
        self, potentials: Potentials, factors: tuple[Factors, ...]
    ) -> tuple[list[InertialLaw], Hidden]:
        steps: Any = self.chain.steps
        plans = [Projected(step, each.start, each.end) for step, each in zip(steps, factors, strict=True)]
        model = self
        if self.whole is not None:
            whole = dataclasses.replace(self.whole, marginals=self.chain.marginals)
            model, factors = dataclasses.replace(self, chain=whole, whole=None), whole.factors(potentials)
        return model._laws(factors, plans), Hidden(model, factors, potentials)

    def on(self, frame: Frame) -> tuple[Model, list[Fault]]:
        steps = []
        for k, step in enumerate(self.chain.steps):
            unit = jnp.full_like(frame.means[0], 1 / _units(frame.epsilon, frame.durations[k])[0])
            steps.append(
                replaced(step, start=frame.sites[k].scaled(unit), end=frame.sites[k + 1].scaled(unit))
            )
        beyond = [
            new.radius > _STRETCH * old.radius
            for new, old in zip(_spans(frame), _spans(self.frame), strict=True)
        ]
        fault = Fault(jnp.concatenate(beyond).any(), Status.resolution, _TOO_FAR)
        return replaced(self, chain=replaced(self.chain, steps=tuple(steps)), frame=frame), [fault]

    def _laws(self, factors: tuple[Factors, ...], plans: Sequence[Projected]) -> list[InertialLaw]:
        frame = self.frame
        steps: Any = self.chain.steps

        spans = window_spans(frame.sites) if self.exact else []

        def window(k: int) -> Window:
            first, last = spans[k]
            inner = zip(factors[first : last - 1], factors[first + 1 : last], strict=True)
            return Window(
                points=tuple(sites.points() for sites in frame.sites[first : last + 1]),
                masses=frame.masses[first : last + 1],
                potentials=tuple(site_term(now.start, now.behind, before.ahead) for before, now in inner),
                ends=(
                    Outer(self.velocities[first], factors[first].start),
                    Outer(self.velocities[last], factors[last - 1].end),
                ),
                own=(
                    Outer(self.velocities[k], factors[k].start),
                    Outer(self.velocities[k + 1], factors[k].end),
                ),
                durations=frame.durations[first:last],
                epsilon=frame.epsilon,
                interval=k - first,
            )

        def source(k: int, forward: bool) -> Source:
            """The step that arrives at snapshot k. At an end of the chain, the one from the other side."""
            real = k > 0 if forward else k < len(steps)
            flag = jnp.full_like(frame.epsilon, real)
            if forward == real:
                return Source(steps[k - 1], factors[k - 1].start, frame.masses[k - 1], flag)
            return Source(steps[k].reversed(), factors[k].end, frame.masses[k + 1], flag)

        def side(k: int, own: Array, other: Array, forward: bool) -> Side:
            beyond = source(k, forward) if self.exact and not spans and len(frame.means[0]) == 1 else None
            return Side(frame.sites[k], self.velocities[k], frame.masses[k], own, other, beyond)

        return [
            PhaseLaw(
                frame.courses[k],
                plans[k],
                step,
                side(k, interval.start, interval.behind, forward=True),
                side(k + 1, interval.end, interval.ahead, forward=False),
                frame.epsilon,
                window(k) if spans else None,
            )
            for k, (step, interval) in enumerate(zip(steps, factors, strict=True))
        ]

    def knot_velocities(self, hidden: Sequence[Indices]) -> Float[Array, "num knots d"] | None:
        if self.exact:
            return None
        return jnp.stack(
            [lattice.points()[at] for lattice, at in zip(self.velocities, hidden, strict=True)], axis=1
        )
