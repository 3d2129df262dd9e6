"""Kernels held as matrices, on which a sweep is two matrix-vector products."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arrays import LOG_ZERO, Scalar, dot, einsum, headroom, inverse_cdf, log_mass, map_tiles, unit_mass
from .._batching import pooled
from .._hardware import BRIEF
from .base import Absorbed, Kernel, Means, Summary, Tilted, Vector

LogMatrix = Float[Array, "n m"]


class Dense(Kernel):
    """A kernel given by its logarithm, in which -inf forbids a pair.

    A `plain` one absorbs nothing that depends on the problem, so a whole batch is one matrix product.
    """

    log_kernel: LogMatrix
    plain: bool = eqx.field(static=True, default=False)

    @property
    def covers_any_range(self) -> bool:
        return not self.plain

    @property
    def brief(self) -> bool:
        return math.prod(self.shape) <= BRIEF

    @property
    def shape(self) -> tuple[int, int]:
        return self.log_kernel.shape[-2], self.log_kernel.shape[-1]

    def log_matrix(self) -> LogMatrix:
        return self.log_kernel

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        unit = unit_mass(mass)
        logits = self.log_kernel + (potential + jnp.log(unit))[None]
        top = _finite_or_zero(lax.stop_gradient(jnp.where(mass[None] > 0, logits, -jnp.inf)).max(axis=1))
        # Only massless columns can exceed `top`. They add nothing, but have a derivative.
        terms = jnp.exp(jnp.minimum(logits - top[:, None], headroom(logits.dtype)))
        return top + jnp.log(jnp.maximum(dot(terms, mass / unit), jnp.finfo(top.dtype).eps))

    def transpose(self) -> "Dense":
        return Dense(self.log_kernel.T, self.plain)

    def heated(self, heat: Scalar) -> "Dense":
        return Dense(self.log_kernel * (1 / heat), self.plain)

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        allowed = self.log_kernel > LOG_ZERO
        values = jnp.where(allowed, self.log_kernel, 0)
        rows, columns = dot(values, b), dot(a, values)
        mean = dot(a, rows)
        variance = dot(a, dot(values**2, b)) - dot(a, rows**2) - dot(b, columns**2) + mean**2
        ever_a, ever_b = pooled(*lax.stop_gradient(((a, b), values)))
        occupied = (ever_a[:, None] > 0) & (ever_b[None] > 0)
        largest = lax.stop_gradient(jnp.where(occupied, jnp.abs(values), 0)).max()
        return Summary(mean, variance, largest, (occupied & ~allowed).any(), jnp.zeros_like(mean))

    def absorb(self, g: Float[Array, " m"], a: Float[Array, " n"], b: Float[Array, " m"]) -> Absorbed:
        if not self.plain:
            return _absorb(self.log_kernel, jnp.where(b > 0, g + log_mass(b), -jnp.inf), a > 0, a, b)
        absorbed = _absorb(self.log_kernel, jnp.zeros(b.shape, b.dtype), jnp.ones(a.shape, bool), a, b)
        # Squares would halve the range, which a plain kernel needs all of.
        return absorbed._replace(returns=None)

    def draw(
        self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]
    ) -> Int[Array, " num"]:
        uniform = jax.random.uniform(key, rows.shape, log_weight.dtype)
        return map_tiles(
            lambda tile: inverse_cdf(self.log_kernel[tile[0]] + log_weight[None], tile[1]),
            (rows, uniform),
            len(log_weight),
        )

    def shared(self) -> Kernel:
        return Dense(self.log_kernel, plain=True)

    def tilt(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Tilted:
        matrix, left, right = _balanced(self.log_kernel, f, g, a, b)
        tilted = _tilted(matrix, left, right, a, b)
        return tilted._replace(columns=lambda weights: _in_runs(weights * (a / left), matrix) / right)

    def means(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Means:
        matrix, left, right = _balanced(self.log_kernel, f, g, a, b)
        means = _tilted(matrix, left, right, a, b).means()
        scale = jnp.sqrt((b > 0) / means.ratios[1])[None]
        return means._replace(returns=lambda: ((matrix * scale) ** 2).sum(axis=1) / means.ratios[0])


def _in_runs(vector: Vector, matrix: LogMatrix) -> Vector:
    """`vector @ matrix`, adding up short runs of rows first: one long run of equal terms loses digits."""
    count = -(-len(vector) // 128)
    vector, matrix = (
        jnp.pad(part, [(0, -len(part) % count)] + [(0, 0)] * (part.ndim - 1)).reshape(
            count, -1, *part.shape[1:]
        )
        for part in (vector, matrix)
    )
    return einsum("cr,crm->cm", vector, matrix).sum(axis=0)


def _tilted(matrix: LogMatrix, left: Vector, right: Vector, a: Vector, b: Vector) -> Tilted:
    def rows(weights: Vector) -> Vector:
        return dot(matrix, weights * (b / right)) / left

    def columns(weights: Vector) -> Vector:
        return dot(weights * (a / left), matrix) / right

    return Tilted(rows, columns, (rows(jnp.ones_like(b)), columns(jnp.ones_like(a))))


def _absorb(log_kernel: LogMatrix, log_weight: Vector, counted: Array, a: Vector, b: Vector) -> Absorbed:
    """Scale the kernel so that each column, and each `counted` row, has 1 as its largest entry.

    A row's largest entry is its largest term under `log_weight`, so near those weights no sum loses
    a term that matters to underflow.
    """
    flipped = log_kernel.T  # `returns` is several times faster along the last axis
    row_top = (flipped + log_weight[:, None]).max(axis=0)
    row = -_finite_or_zero(row_top)
    column_top = (flipped + jnp.where(counted, row, -jnp.inf)[None]).max(axis=1)
    column = -_finite_or_zero(column_top)
    matrix = jnp.exp(jnp.minimum(flipped + (row[None] + column[:, None]), 1))
    tiny = jnp.finfo(matrix.dtype).tiny

    def returns(f: Vector, g: Vector, matched: Vector) -> Vector:
        return ((matrix * _scaling(f, jnp.sqrt(a))[None]) ** 2).sum(axis=1) * _scaling(g + matched, b)

    return Absorbed(
        row,
        column,
        lambda g: jnp.log(jnp.maximum(dot(_scaling(g, b), matrix), tiny)),
        lambda f: jnp.log(jnp.maximum(dot(matrix, _scaling(f, a)), tiny)),
        returns,
        0.85 * headroom(matrix.dtype),
        ((row_top == -jnp.inf) & (a > 0)).any() | ((column_top == -jnp.inf) & (b > 0)).any(),
    )


def plan_matrix(log_kernel: LogMatrix, f: Vector, g: Vector, a: Vector, b: Vector) -> LogMatrix:
    """The plan a_i b_j exp(f_i + g_j) K_ij."""
    matrix, left, right = _balanced(log_kernel, f, g, a, b)
    return matrix * (a / left)[:, None] * (b / right)[None]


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


def _scaling(potential: Vector, mass: Vector) -> Vector:
    # In two halves, since a tiny mass can bring an exponential that overflows back into range.
    half = jnp.exp(jnp.minimum(potential / 2, 2 * headroom(mass.dtype)))
    return mass * half * half


def _finite_or_zero(values: Vector) -> Vector:
    return jnp.where(jnp.isfinite(values), values, 0)
