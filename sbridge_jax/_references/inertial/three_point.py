"""An inertial chain on clouds in any dimension, whose state is a pair of successive points."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._inputs.conversion import as_parameter
from ..._inputs.failures import Fault
from ..._inputs.limits import MAX_BYTES, TooLarge, check_memory
from ..._inputs.snapshots import Snapshot
from ..._inputs.times import Moment
from ..._jax.alike import map_alike
from ..._jax.eager import is_eager
from ..._jax.module import replaced
from ..._kernels.dense import Dense
from ..._kernels.gaussian.entries import log_gaussian
from ..._kernels.gaussian.tree import tree_order
from ..._kernels.hidden.products import FEW_TERMS, TILE, share_term_by_term
from ..._kernels.hidden.triple import LEAST_SHARE, Features, Grouped, Groups, Triple
from ..._numerics.arrays import Scalar, Vector, dot, einsum
from ..._numerics.logs import log_mass
from ..._solver.systems.base import Potentials
from ..._solver.systems.chain import Factors
from ..._solver.systems.marginals import Matched
from ..._solver.systems.path import Path
from ..base import Shape
from . import splines
from .base import Course, Frame, Hidden, InertialLaw, Model, WithInertia
from .mixture import Mixture

_COPIES = 10  # of each matrix over two snapshots, in the result and in the loop
_DEARER = 20  # is a term that is taken by itself than one in a product
_MOST_WASTE = 2  # padding may multiply the triples of a step by this
_FEW_TRIPLES = 2**20  # or make them this many, which take a few milliseconds
_FEATURE_COPIES = 4  # of each feature of a pair, that a readout holds at once
# Between sparse clouds a path's neighbours shape its density. Among many pairs that averages out.
_MOST_GROUPS = 8
_MOST_NUMBERS = 2**17  # in the centres of a mixture that has groups


class ThreePoint(WithInertia):
    """Inertial particles in any dimension, with no lattice of velocities.

    The change of slope at an inner snapshot has variance ε(h₋ + h₊)/3 on each axis, and successive changes
    are taken to be independent. For three snapshots that is exactly `Inertial`. Beyond that it drops a
    correlation between successive changes, of 1/4 when the steps are even, and `cost` has the action of this
    chain. Between snapshots a path is the natural spline through its points, plus that spline's noise.

    Args:
        epsilon: the diffusion of the velocity, in length² per time³.
        max_terms: the most triples of points that a sweep may visit. It holds only pairs. Where ε is too
            small for products of matrices, an eager solve counts a triple as 20.
        max_bytes: the most memory that a solve or a readout may need.

    >>> clouds = [sb.Cloud([-1.0, 1.0]), sb.Cloud([0.0]), sb.Cloud([-1.0, 1.0])]
    >>> paths = sb.solve(clouds, sb.ThreePoint(0.1)).sample(jax.random.key(0), 10)
    >>> bool((paths[:, 0] == -paths[:, 2]).all())  # they keep going
    True
    """

    epsilon: Scalar
    max_terms: float | int = eqx.field(static=True)
    max_bytes: float | int = eqx.field(static=True)

    def __init__(self, epsilon: Any, *, max_terms: Any = 1e12, max_bytes: Any = MAX_BYTES) -> None:
        self.epsilon = as_parameter(epsilon, "epsilon")
        self.max_terms = max_terms
        self.max_bytes = max_bytes

    def choose_sizes(self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None) -> None:
        counts = [snapshot.mass.size for snapshot in snapshots]
        terms = 2.0 * sum(map(math.prod, zip(counts, counts[1:], counts[2:], strict=False)))
        if terms > self.max_terms:
            raise TooLarge(
                f"A sweep would visit {terms:.2g} triples of points, more than max_terms = "
                f"{self.max_terms:.2g}. Subsample, use sb.Inertial in 1 or 2 dimensions, or raise the limit."
            )
        pairs = sum(count * other for k, count in enumerate(counts) for other in counts[k + 1 : k + 3])
        check_memory(_COPIES * float(pairs), self.epsilon.dtype, self.max_bytes, "Subsample")
        if _DEARER * terms > self.max_terms and is_eager((snapshots, durations, self.epsilon)):
            dear = _DEARER * float(_terms_one_by_one(snapshots, durations, self.epsilon))
            if dear > self.max_terms:
                raise TooLarge(
                    "At so small an epsilon these clouds are too wide for products of matrices, and a sweep "
                    f"would take as long as {dear:.2g} triples, more than max_terms = {self.max_terms:.2g}. "
                    "Raise epsilon, subsample, or raise the limit."
                )

    def padded(self, shape: Shape, padded: Shape) -> "ThreePoint | None":
        triples = float(max(padded)) ** 3
        return self if triples <= max(_MOST_WASTE * math.prod(shape) ** 1.5, _FEW_TRIPLES) else None

    def model(
        self, snapshots: Sequence[Snapshot], durations: Vector, sizes: Any
    ) -> tuple[Model, list[Fault]]:
        frame = Frame.of(snapshots, durations, self.epsilon)
        rates = jnp.diff(jnp.eye(len(snapshots), dtype=durations.dtype), axis=0) / durations[:, None]
        bending = jnp.diff(rates, axis=0) / _spreads(durations)[:, None]
        return ThreePointModel(_chain(frame), frame, bending, self.max_bytes), []


def _chain(frame: Frame) -> Path:
    n, m = (sites.size for sites in frame.sites[:2])
    first = Triple(*(jnp.zeros(shape, frame.durations.dtype) for shape in [(n, 1), (m, n), (m, 1)]))
    return Path((first, *_triples(frame)), tuple(map(Matched, frame.masses)), jnp.zeros_like(frame.epsilon))


def _spreads(durations: Vector) -> Vector:
    """Of the change of slope at each inner snapshot, where ε is 1."""
    return jnp.sqrt((durations[:-1] + durations[1:]) / 3)


def _triples(frame: Frame) -> list[Triple]:
    def triple(item: tuple) -> Triple:
        clouds, spread, first, second = item
        # In distances between pairs, which for a likely path are small however wide the clouds are.
        before, here, after = (x / (spread * jnp.sqrt(frame.epsilon) * first) for x in clouds)
        ratio = first / second
        behind = (1 + ratio) * log_gaussian(here, before)
        ahead = ratio * (1 + ratio) * log_gaussian(after, here)
        order = (
            tree_order(here) if math.prod(map(len, clouds)) > FEW_TERMS and len(here) >= TILE // 4 else None
        )
        return Triple(behind, ahead, -ratio * log_gaussian(after, before), order)

    points = [sites.points() for sites in frame.sites]
    spreads = _spreads(frame.durations)
    return list(
        map_alike(
            triple,
            [(points[k : k + 3], spread, *frame.durations[k : k + 2]) for k, spread in enumerate(spreads)],
        )
    )


@jax.jit
def _terms_one_by_one(snapshots: Sequence[Snapshot], durations: Vector, epsilon: Scalar) -> Scalar:
    """About how many of a sweep's terms no product can take."""
    terms = jnp.zeros_like(epsilon)
    for step in _triples(Frame.of(snapshots, durations, epsilon)):
        for rows in step.behind, step.ahead.T:
            share = 1.0 if step.order is None else share_term_by_term(rows, step.order)
            terms += share * float(len(rows) * step.across.size)
    return terms


class ThreePointModel(Model):
    chain: Path
    frame: Frame
    bending: Array
    max_bytes: float | int = eqx.field(static=True)

    def solved(
        self, potentials: Potentials, factors: tuple[Factors, ...]
    ) -> tuple[list[InertialLaw], Hidden]:
        laws = [ThreePointLaw(course, None, k) for k, course in enumerate(self.frame.courses)]
        return [*laws], Hidden(self, factors, potentials)

    def on(self, frame: Frame) -> tuple[Model, list[Fault]]:
        return replaced(self, chain=_chain(frame), frame=frame), []


class ThreePointLaw(InertialLaw):
    course: Course
    hidden: Any  # see `sharing`
    index: int = eqx.field(static=True)

    def sharing(self, hidden: Hidden) -> "ThreePointLaw":
        return ThreePointLaw(self.course, hidden, self.index)

    @property
    def model(self) -> ThreePointModel:
        return self.hidden.model

    @property
    def factors(self) -> tuple[Factors, ...]:
        return self.hidden.factors

    @property
    def epsilon(self) -> Scalar:
        return self.model.frame.epsilon

    @property
    def kernel(self) -> Dense:
        return Dense(self._log_pairs(self.index).T)

    def finest_spread(self) -> Scalar:
        return splines.step_spread(self.epsilon, self.course.duration)

    def _log_pairs(self, interval: int) -> Float[Array, "end start"]:
        return self.factors[interval].ahead + self.factors[interval].end

    def _spline(self, moment: Moment) -> tuple[Float[Array, "2 knots"], Float[Array, "2 2"]]:
        """The weights of every snapshot's point in the position and velocity, and the noise about them."""
        weights, noise, _ = splines.between(self.model.frame.durations, self.index, moment.passed)
        return weights, self.epsilon * noise

    def _behind(self, interval: int, features: Features, groups: int = 1) -> Grouped:
        step: Any = self.model.chain.steps[interval]
        before = Groups(groups, self.model.frame.sites[interval - 1].points())
        weights = self.model.chain.hidden_weights()[interval]
        return step.mean_behind(self.factors[interval].start, weights, features, before)

    def _ahead(self, interval: int, features: Features, groups: int = 1) -> Grouped:
        step: Any = self.model.chain.steps[interval]
        after = Groups(groups, self.model.frame.sites[interval + 1].points())
        return step.mean_ahead(
            self.factors[interval].end, self.model.frame.masses[interval + 1], features, after
        )

    def _check_memory(self, features: int) -> None:
        sizes = [sites.size for sites in self.model.frame.sites]
        numbers = _FEATURE_COPIES * features * float(max(map(math.prod, itertools.pairwise(sizes))))
        check_memory(numbers, self.epsilon.dtype, self.model.max_bytes, "Use `sample` or `splines`")

    def read[Tree](self, moment: Moment, readout: Callable[[Mixture], Tree]) -> Tree:
        """One Gaussian for each pair of ends and each group of points before and after them.

        It has the exact mean and variance of the rest of the spline.
        """
        weights, noise = self._spline(moment)
        frame = self.model.frame
        k = self.index
        points = [sites.points() for sites in frame.sites]
        self._check_memory(4 * points[0].shape[1])
        sides = (k > 0) + (k + 2 < len(points))
        room = _MOST_NUMBERS / (points[k].size * len(points[k + 1]))
        groups = max(1, min(_MOST_GROUPS, int(room ** (1 / max(sides, 1)))))

        def shifted(moments: Features, knot: int, axis: int) -> Features:
            """The means of x, v, x² and x v, after a knot's share is added to x and v."""
            dx, dv = (jnp.expand_dims(weight * points[knot], 1 - axis) for weight in weights[:, knot])
            x, v, square, product = jnp.split(moments, 4, axis=2)
            return jnp.concatenate(
                [x + dx, v + dv, square + dx * (2 * x + dx), product + x * dv + dx * (v + dv)], axis=2
            )

        def nothing(knot: int) -> Grouped:
            shape = len(points[knot]), len(points[knot - 1]), 1
            return Grouped(
                jnp.ones(shape, noise.dtype), jnp.zeros((*shape, 4 * points[0].shape[1]), noise.dtype)
            )

        past = nothing(1)
        future = nothing(len(points) - 1)
        for interval in range(1, k + 1):
            count = min(groups, len(points[k - 1])) if interval == k else 1
            past = self._behind(interval, shifted(past.means[:, :, 0], interval - 1, 1), count)
        for interval in range(len(points) - 2, k, -1):
            count = min(groups, len(points[k + 2])) if interval == k + 1 else 1
            future = self._ahead(interval, shifted(future.means[:, :, 0], interval + 1, 0), count)
        # Given the pair, its past and its future are independent.
        x, v, square, product = jnp.split(past.means[:, :, :, None], 4, axis=4)
        y, w, other_square, other_product = jnp.split(future.means[:, :, None], 4, axis=4)
        variance = (square - x**2).clip(0) + (other_square - y**2).clip(0) + noise[0, 0]
        covariance = product - x * v + other_product - y * w + noise[0, 1]
        position, velocity = (
            mean + (own[k] * points[k][None] + own[k + 1] * points[k + 1][:, None])[:, :, None, None]
            for mean, own in zip((x + y, v + w), weights, strict=True)
        )
        least = splines.least_variance(frame.epsilon, frame.durations[k])
        parts = (
            part.reshape(-1, part.shape[4]) for part in (position, variance + least, velocity, covariance)
        )
        log_past, log_future = (
            log_mass(jnp.where(each.shares > LEAST_SHARE, each.shares, 0)) for each in (past, future)
        )
        log_share = self._log_pairs(k)[:, :, None, None] + log_past[..., None] + log_future[:, :, None]
        mass = jnp.broadcast_to(
            jnp.outer(frame.masses[k + 1], frame.masses[k])[:, :, None, None], log_share.shape
        )
        return readout(Mixture(mass.ravel(), log_share.ravel(), *parts))

    def velocity_sums(self, moment: Moment) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        weights, noise = self._spline(moment)
        frame = self.model.frame
        self._check_memory(frame.means.shape[1])
        shares = [weight * sites.points() for weight, sites in zip(weights[1], frame.sites, strict=True)]
        half = sum(
            (dot(x.T * mass[None], x) / 2 for x, mass in zip(shares, frame.masses, strict=True)),
            noise[1, 1] / 2 * jnp.eye(shares[0].shape[1], dtype=noise.dtype),
        )
        earlier = jnp.zeros((len(shares[1]), *shares[0].shape), noise.dtype)
        for interval in range(len(shares) - 1):
            earlier = (self._behind(interval, earlier).means[:, :, 0] if interval else earlier) + shares[
                interval
            ][None]
            given_end = jax.nn.softmax(
                self._log_pairs(interval) + log_mass(frame.masses[interval])[None], axis=1
            )
            half += dot(
                shares[interval + 1].T * frame.masses[interval + 1][None],
                einsum("ji,jid->jd", given_end, earlier),
            )
        return jnp.stack(list(map(dot, frame.masses, shares))).sum(axis=0), half + half.T
