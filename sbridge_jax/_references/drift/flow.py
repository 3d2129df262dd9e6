"""Paths under a field: with no noise, with the noise linearised about those, and with the noise itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from ..._jax import control
from ..._jax.batching import batch_max
from ..._kernels.gaussian.entries import FEW_AXES
from ..._numerics.arrays import Scalar, einsum

Point = Float[Array, " d"]
Points = Float[Array, "n d"]
Matrices = Float[Array, "n d d"]
Field = Callable[[Scalar, Point], Point]


def product(left: Float[Array, "n p d"], right: Float[Array, "n d q"]) -> Float[Array, "n p q"]:
    """Of two stacks of matrices. Tiny ones are many times quicker term by term."""
    if left.shape[2] > FEW_AXES:
        return einsum("npd,ndq->npq", left, right)
    first, *others = (left[:, :, k, None] * right[:, None, k] for k in range(left.shape[2]))
    return sum(others, first)


def applied(matrices: Matrices, vectors: Points) -> Points:
    return product(matrices, vectors[:, :, None])[:, :, 0]


def congruent(matrices: Matrices, covariances: Matrices) -> Matrices:
    return product(product(matrices, covariances), matrices.mT)


def identities(points: Points) -> Matrices:
    n, d = points.shape
    return jnp.broadcast_to(jnp.eye(d, dtype=points.dtype), (n, d, d))


def whitening(covariances: Matrices) -> Matrices:
    """Lower triangular, and with each covariance's inverse as its square."""
    return solve_triangular(jnp.linalg.cholesky(covariances), identities(covariances[:, 0]), lower=True)


def log_determinants(triangles: Matrices) -> Float[Array, " n"]:
    return jnp.log(jnp.diagonal(triangles, axis1=1, axis2=2)).sum(axis=1)


class Course(NamedTuple):
    """Where each point's noiseless path ends, and the Gaussian that noise with ε = 1 leaves about that."""

    mean: Points
    sensitivity: Matrices  # of the end to the start
    covariance: Matrices
    error: Points  # an estimate of that of the mean, on the safe side

    def then(self, later: "Course") -> "Course":
        return Course(
            later.mean,
            product(later.sensitivity, self.sensitivity),
            congruent(later.sensitivity, self.covariance) + later.covariance,
            applied(later.sensitivity, self.error) + later.error,
        )

    def pinned(self, later: "Course") -> tuple[Matrices, Matrices]:
        """Given the end of the `later` course: the gain on its surprise, and the covariance, in between."""
        whiten = whitening(self.then(later).covariance)
        gain = product(product(self.covariance, product(whiten, later.sensitivity).mT), whiten)
        kept = identities(self.mean) - product(gain, later.sensitivity)
        return gain, congruent(kept, self.covariance) + congruent(gain, later.covariance)


def _runge_kutta(field: Field, t: Scalar, x: Point, step: Scalar) -> tuple[Point, Point]:
    """The classical fourth-order step, and its last stage."""
    first = field(t, x)
    second = field(t + step / 2, x + step / 2 * first)
    third = field(t + step / 2, x + step / 2 * second)
    fourth = field(t + step, x + step * third)
    return x + step / 6 * (first + 2 * (second + third) + fourth), fourth


def _one_step(field: Field, t: Scalar, points: Points, step: Scalar) -> Course:
    def from_point(x: Point) -> tuple[Array, Point, Point]:
        def moved(x: Point) -> tuple[Point, tuple[Point, Point]]:
            both = _runge_kutta(field, t, x, step)
            return both[0], both

        slope, (end, last_stage) = jax.jacfwd(moved, has_aux=True)(x)
        # The difference from the third-order formula that the step embeds.
        return slope, end, step / 6 * (last_stage - field(t + step, end))

    whole, ends, errors = jax.vmap(from_point)(points)
    one = identities(points)
    change = whole - one
    half = one + change / 2 - product(change, change) / 8
    # Simpson's rule, over the time at which the noise enters.
    covariance = step / 6 * (product(whole, whole.mT) + 4 * product(half, half.mT) + one)
    return Course(ends, whole, covariance, errors)


class Span(NamedTuple):
    """A stretch of time, in equal steps."""

    start: Scalar
    length: Scalar
    steps: Array

    def fold(self, advance: Callable[[Any, Scalar, Scalar, Array], Any], state: Any, most: int) -> Any:
        """`advance(state, time, step, index)` for each step. Reverse mode needs the `most` there can be."""

        @jax.checkpoint
        def take(state: Any, index: Array) -> tuple[Any, None]:
            due = index < self.steps
            step = self.length / jnp.maximum(self.steps, 1)
            # A member of a batch that has finished takes steps of no length.
            time, step = self.start + jnp.minimum(index, self.steps) * step, jnp.where(due, step, 0)
            return control.cond(
                batch_max(due), lambda: advance(state, time, step, index), lambda: state
            ), None

        return control.scan(take, state, jnp.arange(most, dtype=jnp.int32))[0]


def flow(field: Field, points: Points, span: Span, most: int) -> Points:
    def advance(points: Points, t: Scalar, step: Scalar, _: Array) -> Points:
        return jax.vmap(lambda x: _runge_kutta(field, t, x, step)[0])(points)

    return span.fold(advance, points, most)


def course(field: Field, points: Points, span: Span, most: int) -> Course:
    def advance(so_far: Course, t: Scalar, step: Scalar, _: Array) -> Course:
        return so_far.then(_one_step(field, t, so_far.mean, step))

    one = identities(points)
    return span.fold(advance, Course(points, one, jnp.zeros_like(one), jnp.zeros_like(points)), most)


def noisy_step(field: Field, t: Scalar, points: Points, step: Scalar, kicks: Float[Array, "2 n d"]) -> Points:
    """Half of the noise, a midpoint step, and the other half. The law has an error of second order."""
    at = jax.vmap(field, (None, 0))
    points = points + kicks[0]
    return points + step * at(t + step / 2, points + step / 2 * at(t, points)) + kicks[1]


def simulated(
    field: Field, epsilon: Scalar, key: PRNGKeyArray, points: Points, span: Span, most: int
) -> Points:
    """Where paths of dX = field dt + √ε dW end."""

    def advance(points: Points, t: Scalar, step: Scalar, index: Array) -> Points:
        noise = jax.random.normal(jax.random.fold_in(key, index), (2, *points.shape), points.dtype)
        spread = jnp.where(step > 0, jnp.sqrt(epsilon * jnp.where(step > 0, step, 1) / 2), 0)
        return noisy_step(field, t, points, step, spread * noise)

    return span.fold(advance, points, most)
