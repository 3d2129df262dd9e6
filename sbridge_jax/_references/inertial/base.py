"""What the inertial references share.

They are posed about the natural spline through the snapshots' means. The action is quadratic, so that
changes no plan, and takes the mean motion out of the potentials and off the lattice of velocities.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.failures import Fault
from ..._inputs.sites import Sites
from ..._inputs.snapshots import Cloud, Grid, Snapshot
from ..._inputs.times import Moment
from ..._jax.alike import vmap_alike
from ..._jax.module import Module, replaced
from ..._kernels.base import LogOperator, Summary, power_of
from ..._kernels.hidden.base import Indices
from ..._numerics.arrays import Scalar, Vector, dot, einsum
from ..._numerics.compensated import Compensated
from ..._numerics.logs import reach
from ..._solver.systems.base import Potentials
from ..._solver.systems.chain import Chain, ChainSystem, Factors
from ..._solver.systems.marginals import Marginal, Matched
from ..._solver.systems.path import Path
from ..base import Posed, Reference, Segment, Solved, checked_positive, moments, rounded_away
from ..laws import Ends, Interval, SpatialLaw
from ..unbalanced.soft import at_best_total, soft_marginals, unequal_totals
from . import splines
from .mixture import Mixture

Position = Float[Array, " d"]


class Course(Module):
    """The mean motion over one interval."""

    origin: Compensated  # near the mean at the start
    knots: Float[Array, "4 d"]  # x, v, x′ and v′, from the origin
    duration: Scalar

    def at(self, moment: Moment) -> Float[Array, "2 d"]:
        return dot(splines.hermite(moment.passed, self.duration), self.knots)

    def acceleration(self, moment: Moment) -> Position:
        (x, v, y, w), s, h = self.knots, moment.passed, self.duration
        return (6 * (1 - 2 * s) * (y - x) / h + (6 * s - 4) * v + (6 * s - 2) * w) / h

    def relative(self, snapshot: Snapshot, moment: Moment) -> Sites:
        return snapshot.sites(self.origin).map(jnp.subtract, self.at(moment)[0])


class Frame(Module):
    """The snapshots about their means."""

    epsilon: Scalar
    durations: Vector
    masses: tuple[Vector, ...]
    sites: tuple[Sites, ...]
    means: Float[Array, "knots d"]  # from the first
    courses: tuple[Course, ...]

    @staticmethod
    def of(snapshots: Sequence[Snapshot], durations: Vector, epsilon: Scalar) -> "Frame":
        if len(dimensions := {snapshot.dimension for snapshot in snapshots}) > 1:
            raise ValueError(f"The snapshots differ in dimension: {sorted(dimensions)}.")
        # Only padding lies this far out, and it must not overflow.
        limit = lax.stop_gradient(jnp.sqrt(epsilon * durations.min() ** 3)) * reach(epsilon.dtype)

        def centred(snapshot: Snapshot) -> tuple[Vector, Compensated, Position, Sites]:
            mass = snapshot.probabilities()
            origin = moments(snapshot, lax.stop_gradient(mass))[0]
            nearby = snapshot.sites(origin).map(lambda x: x.clip(-limit, limit))
            # This is zero but for rounding, and carries the derivative of the mean.
            rest = dot(mass, nearby.points())
            return mass, origin, rest, nearby.map(jnp.subtract, rest)

        masses, origins, rests, sites = zip(*vmap_alike(centred, snapshots), strict=True)
        means = jnp.stack(
            [origin.minus(origins[0]) + rest for origin, rest in zip(origins, rests, strict=True)]
        )
        velocities = dot(splines.slopes(durations), means)
        courses = tuple(
            Course(
                origins[k],
                jnp.stack(
                    [
                        rests[k],
                        velocities[k],
                        origins[k + 1].minus(origins[k]) + rests[k + 1],
                        velocities[k + 1],
                    ]
                ),
                duration,
            )
            for k, duration in enumerate(durations)
        )
        return Frame(epsilon, durations, masses, sites, means, courses)

    def summary(self, bending: Array) -> Summary:
        """Of the log kernel -|bending @ path|² / 2ε."""
        form = dot(bending.T, bending) / self.epsilon

        def spread(mass: Vector, sites: Sites) -> tuple[Array, Scalar]:
            x = sites.points()
            return dot(x.T * mass[None], x), jnp.where(mass > 0, (x**2).sum(axis=1), 0).max()

        covariances, squares = map(jnp.stack, zip(*vmap_alike(spread, self.masses, self.sites), strict=True))
        overlaps = einsum("jab,kab->jk", covariances, covariances)
        radii = jnp.sqrt(lax.stop_gradient(squares))
        mean = -dot(jnp.diag(form), jnp.trace(covariances, axis1=1, axis2=2)) / 2
        largest = dot(radii, dot(jnp.abs(lax.stop_gradient(form)), radii)) / 2
        rounding = jnp.sqrt(jnp.abs(lax.stop_gradient(mean)))
        return Summary(mean, jnp.triu(form**2 * overlaps, 1).sum(), largest, jnp.array(False), rounding)


class InertialLaw(SpatialLaw):
    """One interval of a solved chain. Its kernel is the plan, divided by the two masses."""

    course: eqx.AbstractVar[Course]

    @property
    @abc.abstractmethod
    def kernel(self) -> LogOperator: ...

    @abc.abstractmethod
    def read[Tree](self, moment: Moment, readout: Callable[[Mixture], Tree]) -> Tree:
        """Apply `readout` to the law at this moment, about the course."""

    @abc.abstractmethod
    def velocity_sums(self, moment: Moment) -> tuple[Position, Float[Array, "d d"]]:
        """The means of the velocity about the course, and of its outer square."""

    def sharing(self, hidden: "Hidden") -> "InertialLaw":
        """Ready to be read. A law that needs the whole chain is kept without it, or each would copy it."""
        return self

    def log_phase_density(self, moment: Moment, points: Cloud, velocities: Float[Array, "k d"]) -> Vector:
        raise ValueError(NO_PHASE_SPACE)

    def log_velocity_law(self, moment: Moment, points: Cloud, velocities: Float[Array, "k d"]) -> Vector:
        """At the nearer snapshot, the log density of the velocities given the sites nearest to the points."""
        raise ValueError(NO_PHASE_SPACE)

    def control(self, moment: Moment, points: Cloud, velocities: Float[Array, "k d"]) -> Float[Array, "k d"]:
        raise ValueError(NO_PHASE_SPACE)

    def entropies(self, start: Snapshot, end: Snapshot) -> tuple[Float[Array, " 5"], list[Fault]]:
        """KL from free motion forward and backward, ∫μ log μ at both ends, and ∫ρ log ρ at the start."""
        raise ValueError(NO_PHASE_SPACE)

    def doubts(self, ends: Ends) -> list[Fault]:
        return []

    def log_density(self, ends: Ends, moment: Moment, points: Cloud) -> Float[Array, " k"]:
        return self.read(moment, lambda law: law.log_density(self.course.relative(points, moment).points()))

    def drift(self, ends: Ends, moment: Moment, points: Cloud, backward: bool) -> Float[Array, "k d"]:
        relative = self.course.relative(points, moment).points()
        return self.course.at(moment)[1][None] + self.read(moment, lambda law: law.mean_velocity(relative))

    def marginal(self, ends: Ends, moment: Moment, grid: Grid) -> tuple[Float[Array, "..."], list[Fault]]:
        cells: Any = self.course.relative(grid, moment)
        return self.read(moment, lambda law: law.cell_masses(cells)), []


NO_PHASE_SPACE = "This needs the law in phase space, which ThreePoint does not have. Use sb.Inertial."


class Model(Module):
    """An inertial reference, posed on its snapshots."""

    chain: eqx.AbstractVar[Chain]
    frame: eqx.AbstractVar[Frame]
    bending: eqx.AbstractVar[Array]  # a path's action is |bending @ path|² / 2

    def mean_action(self) -> Scalar:
        return (dot(self.bending, self.frame.means) ** 2).sum() / 2

    def offsets(self) -> list[Vector]:
        """What the frame has taken out of the action, beside `mean_action`. Each has a mean of zero."""
        forces = dot(self.bending.T, dot(self.bending, self.frame.means))
        return [
            sites.total(jnp.multiply, force) for sites, force in zip(self.frame.sites, forces, strict=True)
        ]

    @abc.abstractmethod
    def solved(
        self, potentials: Potentials, factors: tuple[Factors, ...]
    ) -> tuple[list[InertialLaw], "Hidden"]:
        """The law of each interval and of the whole path, given the `factors` that `chain` has."""

    @abc.abstractmethod
    def on(self, frame: Frame) -> tuple["Model", list[Fault]]:
        """With the chain's steps between the sites of another frame, which has the same courses."""

    def knot_velocities(self, hidden: Sequence[Indices]) -> Float[Array, "num knots d"] | None:
        """The velocities of drawn states, unless given the positions they are those of a free particle."""
        return None


class WithInertia(Reference):
    """A process with inertia, of which only positions are seen."""

    epsilon: eqx.AbstractVar[Scalar]

    @property
    def has_sizes(self) -> bool:
        return True

    def checked(self) -> tuple["WithInertia", list[Fault]]:
        epsilon, fault = checked_positive(self.epsilon, "epsilon")
        return replaced(self, epsilon=epsilon), [fault]

    @abc.abstractmethod
    def model(
        self, snapshots: Sequence[Snapshot], durations: Vector, sizes: Any
    ) -> tuple[Model, list[Fault]]: ...

    def is_pairwise(self, soft: bool) -> bool:
        return False

    def pose(self, segment: Segment) -> Posed:
        model, faults = self.model(segment.snapshots, segment.durations, segment.sizes)
        chain = model.chain
        if segment.penalties:
            if not isinstance(chain, Path):
                raise ValueError('Soft snapshots need objective="path".')
            marginals = soft_marginals(segment, model.frame.masses, model.offsets(), self.epsilon)
            chain = dataclasses.replace(chain, marginals=marginals)
            faults.append(unequal_totals(segment))
        spreads = vmap_alike(moments, segment.snapshots, model.frame.masses)
        noise = splines.step_spread(self.epsilon, segment.durations.min())
        faults.append(rounded_away(list(zip(segment.snapshots, spreads, strict=True)), noise))
        summary = model.frame.summary(model.bending)
        temperature = self.epsilon * segment.durations.mean() ** 3
        system = ChainSystem(chain=chain, power=power_of(temperature), summary=summary)  # pyright: ignore[reportCallIssue]

        def read(system: ChainSystem, potentials: Potentials, optimum: Scalar) -> Solved:
            potentials = system.whole(potentials)
            fitted = model
            unbalanced = None
            if segment.penalties:
                fitted, potentials = _on_targets(model, chain.marginals, potentials)
            factors = fitted.chain.factors(potentials)
            cost = model.mean_action() + self.epsilon * chain.path_value(optimum, factors, summary)
            if segment.penalties:
                unbalanced, cost = at_best_total(segment, self.epsilon, cost)
            masses = fitted.frame.masses
            laws, hidden = fitted.solved(potentials, factors)
            intervals = tuple(
                Interval(law, Ends(jnp.zeros_like(a), jnp.zeros_like(b), a, b))
                for law, a, b in zip(laws, masses, masses[1:], strict=False)
            )
            return Solved(intervals, cost, unbalanced, hidden)

        return Posed(system, temperature, faults, read)


class Hidden(NamedTuple):
    """The solved law of the whole chain, hidden states included."""

    model: Model
    factors: tuple[Factors, ...]
    potentials: Potentials

    def through(self, points: Cloud, k: int) -> tuple["Hidden", list[Fault]]:
        """With other points as snapshot `k`. Given one of them, the law of a path is as it was."""
        frame = self.model.frame
        if not isinstance(self.model.chain, Path):
            raise ValueError('Points that were not in the solve need objective="path".')
        ends = jnp.array([0, 1] if k < len(frame.courses) else [1, 0], frame.epsilon.dtype)
        sites = frame.courses[min(k, len(frame.courses) - 1)].relative(points, Moment(*ends))
        mass = jnp.full_like(points.mass, 1 / len(points.mass))

        def put(items: tuple, item: Any) -> tuple:
            return *items[:k], item, *items[k + 1 :]

        model, faults = self.model.on(
            replaced(frame, sites=put(frame.sites, sites), masses=put(frame.masses, mass))
        )
        model = replaced(
            model, chain=replaced(model.chain, marginals=tuple(map(Matched, model.frame.masses)))
        )
        potentials = put(self.potentials, jnp.zeros_like(mass))
        return Hidden(model, model.chain.factors(potentials), potentials), faults


def _on_targets(
    model: Model, marginals: Sequence[Marginal], potentials: Potentials
) -> tuple[Model, Potentials]:
    """The same paths, as if the marginals that they have were the snapshots."""
    targets = [
        marginal.target(each).floored(marginal.mass)
        for marginal, each in zip(marginals, potentials, strict=True)
    ]
    masses = tuple(target.mass for target in targets)
    model = eqx.tree_at(
        lambda m: (m.chain.marginals, m.frame.masses), model, (tuple(map(Matched, masses)), masses)
    )
    return model, tuple(each - target.log_tilt for each, target in zip(potentials, targets, strict=True))
