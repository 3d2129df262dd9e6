"""Kernels held as matrices, on which a sweep is two matrix-vector products."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._jax.batching import pooled
from .._numerics.arrays import Scalar, Vector, dot, einsum
from .._numerics.logs import LOG_ZERO, headroom, log_mass, unit_mass
from .._numerics.reductions import column_tops
from .._numerics.sampling import Draw, draw_from_rows
from .base import Kernel, Summary, Variants
from .exact import Entries, LogMatrix
from .scaled import Scaled, absorbed
from .sweeper import Absorbed, CoarseProblem, PlanOperator, Rows, Sweeper

_RUN = 128  # equal terms that can be added in sequence for about five rounding errors
_MASK = 1 / 8  # a log entry that is rounded by this much is not meant to be used
_CERTAIN_MASK = 1e10  # nor, at any precision, one of this size


class Dense(Kernel):
    """A kernel given by its logarithm, in which -inf forbids a pair."""

    log_kernel: LogMatrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.log_kernel.shape[-2], self.log_kernel.shape[-1]

    def log_matrix(self) -> LogMatrix:
        return self.log_kernel

    def entries(self) -> Entries:
        return Entries.of(self.log_kernel)

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        unit = unit_mass(mass)
        logits = self.log_kernel + (potential + jnp.log(unit))[None]
        top = _finite_or_zero(lax.stop_gradient(jnp.where(mass[None] > 0, logits, -jnp.inf)).max(axis=1))
        # Only massless columns can exceed `top`. They add nothing, but have a derivative.
        terms = jnp.exp(jnp.minimum(logits - top[:, None], headroom(logits.dtype)))
        return top + jnp.log(jnp.maximum(dot(terms, mass / unit), jnp.finfo(top.dtype).eps))

    def transpose(self) -> "Dense":
        return Dense(self.log_kernel.T)

    def tempered(self, scale: Scalar) -> "Dense":
        return Dense(self.log_kernel * (1 / scale))

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        allowed = self.log_kernel > LOG_ZERO
        finite = jnp.where(allowed, self.log_kernel, 0)
        values = unmasked(finite)
        rows, columns = dot(values, b), dot(a, values)
        mean = dot(a, rows)
        variance = dot(a, dot(values**2, b)) - dot(a, rows**2) - dot(b, columns**2) + mean**2
        ever_a, ever_b = pooled(*lax.stop_gradient(((a, b), values)))
        occupied = (ever_a[:, None] > 0) & (ever_b[None] > 0)
        largest = lax.stop_gradient(jnp.where(occupied, jnp.abs(finite), 0)).max()
        return Summary(mean, variance, largest, (occupied & ~allowed).any(), jnp.zeros_like(mean))

    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        allowed = (self.log_kernel > LOG_ZERO).astype(mass.dtype)
        return dot(allowed, (mass > 0).astype(mass.dtype)) > 0

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        return draw_from_rows(key, lambda some: self.log_kernel[some], rows, log_weight)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return matrix_operator(self.log_kernel, f, g, a, b, in_runs=True)

    def variants(self) -> Variants:
        return Variants.only(self)

    def sweeper(self, shared: bool) -> Sweeper:
        return Scaling(self) if shared else Absorbing(self, None)


def unmasked(logs: Array) -> Array:
    """With 0 for each huge cost. That is a mask, and says nothing of how hard the rest of the problem is."""
    return jnp.where(logs > -min(_MASK / jnp.finfo(logs.dtype).eps, _CERTAIN_MASK), logs, 0)


def raised(log_kernel: Array, power: Scalar) -> Array:
    """`power * log_kernel` at a power of 1, with a forbidden pair's infinity kept out of the derivative."""
    return log_kernel + (power - 1) * jnp.where(log_kernel > LOG_ZERO, log_kernel, 0)


class Absorbing(Sweeper):
    """Holds the kernel with the potentials absorbed into it, so that no sweep takes its exponential."""

    kernel: Kernel
    coarsen: Callable[[Any, Vector, Vector], CoarseProblem] | None = eqx.field(static=True)
    covers_any_range: ClassVar[bool] = True
    absorbs: ClassVar[bool] = True

    @property
    def terms(self) -> float:
        return float(math.prod(self.kernel.shape))

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        log_weight = jnp.where(b > 0, g + log_mass(b), -jnp.inf)
        return _absorb(self.kernel.tempered(scale), log_weight, rows.mass > 0, rows, b, resolving)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return matrix_operator(self.kernel.log_matrix(), f, g, a, b, in_runs=False)

    def coarsened(self, a: Vector, b: Vector) -> CoarseProblem | None:
        return None if self.coarsen is None else self.coarsen(self.kernel, a, b)


class Scaling(Sweeper):
    """Absorbs nothing that depends on the problem, so a sweep of a whole batch is two matrix products."""

    kernel: Kernel
    covers_any_range: ClassVar[bool] = False
    absorbs: ClassVar[bool] = True

    @property
    def terms(self) -> float:
        return float(math.prod(self.kernel.shape))

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        n, m = self.kernel.shape
        everywhere = jnp.zeros(m, b.dtype), jnp.ones(n, bool)
        ready = _absorb(self.kernel.tempered(scale), *everywhere, rows, b, resolving, shared=True)
        return ready if resolving else ready._replace(squares=None)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return matrix_operator(self.kernel.log_matrix(), f, g, a, b, in_runs=False)

    def coarsened(self, a: Vector, b: Vector) -> None:
        return None


def scalings(flipped: Float[Array, "m n"], log_weight: Vector, counted: Array) -> tuple[Vector, Vector]:
    """What to add to the rows and columns of a log kernel, so that the largest entry of each is 0.

    Only `counted` rows are looked at. A row's largest entry is its largest term under `log_weight`, so near
    those weights no sum loses a term that matters to underflow.
    """
    row = -_finite_or_zero(column_tops(flipped, log_weight))
    return row, -_finite_or_zero((flipped + jnp.where(counted, row, -jnp.inf)[None]).max(axis=1))


def _absorb(
    kernel: Kernel,
    log_weight: Vector,
    counted: Array,
    rows: Rows,
    b: Vector,
    resolving: bool,
    shared: bool = False,
) -> Absorbed:
    flipped = kernel.transpose().entries()  # `squares` is several times faster along the last axis
    row, column = scalings(flipped.rounded, log_weight, counted)
    matrix = Scaled.exp(flipped.plus(column, row))
    own = None
    if resolving and len(row) == len(column):
        own = jnp.diagonal(matrix)
        matrix = jnp.fill_diagonal(matrix, 0, inplace=False)

    def squares(roots: Vector) -> Vector:
        # As a product the squares have half the range, but a batch needs no matrix for each member.
        return dot(matrix**2, roots**2) if shared else ((matrix * roots[None]) ** 2).sum(axis=1)

    scaled = Scaled(lambda weights: dot(weights, matrix), lambda weights: dot(matrix, weights), squares, own)
    return absorbed(scaled, row, column, rows, b, resolving)


def matrix_operator(
    log_kernel: LogMatrix, f: Vector, g: Vector, a: Vector, b: Vector, in_runs: bool
) -> PlanOperator:
    matrix, left, right = _balanced(log_kernel, f, g, a, b)

    def rows(weights: Vector) -> Vector:
        weights = weights * (b / right)
        return (_in_runs(weights, matrix.T) if in_runs else dot(matrix, weights)) / left

    def columns(weights: Vector) -> Vector:
        return (_in_runs if in_runs else dot)(weights * (a / left), matrix) / right

    def diagonal(weights: Vector) -> Vector:
        return ((matrix * jnp.sqrt((b > 0) * weights)[None]) ** 2).sum(axis=1)

    ratios = rows(jnp.ones_like(b)), columns(jnp.ones_like(a))
    return PlanOperator.of(rows, columns, ratios)._replace(diagonal=diagonal)


def _in_runs(vector: Vector, matrix: LogMatrix) -> Vector:
    """`vector @ matrix`, adding up short runs of rows first: one long run of equal terms loses digits."""
    count = -(-len(vector) // _RUN)
    spare = -len(vector) % count
    vector = jnp.pad(vector, (0, spare)).reshape(count, -1)
    matrix = jnp.pad(matrix, ((0, spare), (0, 0))).reshape(*vector.shape, -1)
    return einsum("cr,crm->cm", vector, matrix).sum(axis=0)


def plan_matrix(
    log_kernel: LogMatrix, f: Vector, g: Vector, a: Vector, b: Vector, total: Scalar | int = 1
) -> LogMatrix:
    """The plan a_i b_j exp(f_i + g_j) K_ij, times `total`."""
    matrix, left, right = _balanced(log_kernel, f, g, a, b)
    return matrix * (total * a / left)[:, None] * (b / right)[None]


def _balanced(
    log_kernel: LogMatrix, f: Vector, g: Vector, a: Vector, b: Vector
) -> tuple[LogMatrix, Vector, Vector]:
    """Q_ij = exp(f_i + g_j) K_ij scaled by the roots of the masses, and those roots.

    Q overflows and the plan underflows where both masses are tiny; their geometric mean does neither.
    """
    left, right = jnp.sqrt(unit_mass(a)), jnp.sqrt(unit_mass(b))
    # A conditional probability is at most 1. Rounding breaks that for far massless points.
    caps = (
        jnp.where(mass > 0, 1 - 2 * jnp.log(root), headroom(f.dtype) / 2)
        for mass, root in ((a, left), (b, right))
    )
    return _scaled_exp(log_kernel + (f[:, None] + g[None]), left, right, *caps), left, right


@jax.custom_jvp
def _scaled_exp(
    exponent: LogMatrix, left: Vector, right: Vector, row_cap: Vector, column_cap: Vector
) -> LogMatrix:
    capped = jnp.minimum(jnp.minimum(exponent, row_cap[:, None]), column_cap[None])
    return jnp.exp(capped + jnp.log(left)[:, None] + jnp.log(right)[None])


@_scaled_exp.defjvp
def _differentiate_exp(primals: tuple, tangents: tuple) -> tuple[LogMatrix, LogMatrix]:
    # Blind to the caps, so that the backward pass holds one matrix and not two.
    matrix = _scaled_exp(*primals)
    return matrix, matrix * tangents[0]


def _finite_or_zero(values: Vector) -> Vector:
    return jnp.where(jnp.isfinite(values), values, 0)
