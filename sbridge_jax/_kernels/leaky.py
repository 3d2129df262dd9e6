"""A kernel from which mass can vanish at the start, and into which it can appear at the end."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arrays import LOG_ZERO, Scalar, dot, headroom, log_mass, unit_mass
from .base import Absorbed, Kernel, Summary, Tilted, Vector
from .steps import log_sum_hidden


class Leak(NamedTuple):
    """On one side, the term rate · exp(log_weight) that joins each sum over the other side."""

    rate: Scalar  # may be zero, and have a derivative
    log_weight: Vector
    reached: Bool[Array, " _"]  # whether that sum has any term of its own

    def joined(self, log_sum: Vector) -> Vector:
        terms = jnp.stack([jnp.where(self.reached, log_sum, LOG_ZERO), self.log_weight], axis=1)
        total = log_sum_hidden(terms, jnp.stack([jnp.ones_like(self.rate), self.rate]))
        return jnp.where(total > LOG_ZERO / 2, total, 0)

    def share(self, potential: Vector) -> Vector:
        """Of each site's mass."""
        unit = unit_mass(self.rate)
        exponent = jnp.minimum(potential + self.log_weight + jnp.log(unit), headroom(unit.dtype))
        return self.rate / unit * jnp.exp(exponent)


class Leaky(Kernel):
    inner: Kernel
    leaks: tuple[Leak, Leak]

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    @property
    def closed(self) -> bool:
        return False

    def arrivals(self, g: Vector, b: Vector) -> Scalar:
        return dot(b, self.leaks[1].share(g))

    def log_matrix(self) -> Float[Array, "n m"]:
        return self.inner.log_matrix()

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return self.leaks[0].joined(self.inner.log_apply(potential, mass))

    def transpose(self) -> "Leaky":
        return Leaky(self.inner.transpose(), (self.leaks[1], self.leaks[0]))

    def held(self) -> "Leaky":
        return Leaky(self.inner.held(), self.leaks)

    def heated(self, heat: Scalar) -> "Leaky":
        first, second = (leak._replace(log_weight=leak.log_weight / heat) for leak in self.leaks)
        return Leaky(self.inner.heated(heat), (first, second))

    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary:
        inner = self.inner.summary(a, b / b.sum())
        # No move is made that costs more than leaking, so that bounds how hard the problem is.
        dearest = sum(
            dot(mass, jnp.abs(leak.log_weight + log_mass(leak.rate)).clip(max=1e15)) / mass.sum()
            for leak, mass in zip(self.leaks, (a, b), strict=True)
        )
        variance, blur = jnp.minimum(inner.variance, dearest**2), jnp.minimum(inner.blur, 8 * dearest)
        return Summary(inner.mean, variance, jnp.full_like(blur, jnp.inf), jnp.array(True), blur)

    def absorb(self, g: Float[Array, " m"], a: Float[Array, " n"], b: Float[Array, " m"]) -> Absorbed:
        inner = self.inner.absorb(g, a, b)

        row_leak, column_leak = self.leaks
        to_die, to_appear = (-leak.log_weight - log_mass(leak.rate) for leak in self.leaks)
        # A far point's scale is huge, and its rounding would spoil the leak, which is all that point has.
        row, column = jnp.minimum(inner.row, to_die), jnp.minimum(inner.column, jnp.maximum(to_appear, g))
        row_gap, column_gap = row - inner.row, column - inner.column
        row_leak = row_leak._replace(log_weight=row_leak.log_weight + row)
        column_leak = column_leak._replace(log_weight=column_leak.log_weight + column)

        def returns(f: Vector, g: Vector, matched: Vector) -> Vector:
            assert inner.returns
            return inner.returns(f + row_gap, g + column_gap, matched + column_gap)

        stuck = [
            (leak.rate == 0) & (~leak.reached & (mass > 0)).any()
            for leak, mass in zip(self.leaks, (a, b), strict=True)
        ]
        return Absorbed(
            row,
            column,
            lambda g: row_leak.joined(inner.log_pull(g + column_gap) + row_gap),
            lambda f: column_leak.joined(inner.log_push(f + row_gap) + column_gap),
            None if inner.sweep else inner.returns and returns,
            inner.span,
            stuck[0] | stuck[1],
        )

    def tilt(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Tilted:
        inner = self.inner.tilt(f, g, a, b)
        left, right = (
            jnp.where(leak.reached, ratio, 0) + leak.share(potential)
            for leak, ratio, potential in zip(self.leaks, inner.ratios, (f, g), strict=True)
        )
        return inner._replace(ratios=(left, right))

    def draw(
        self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]
    ) -> Int[Array, " num"]:
        return self.inner.draw(key, rows, log_weight)
