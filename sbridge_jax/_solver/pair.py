"""The Schrödinger system of two snapshots."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._arrays import Flag, Scalar, dot, log_mass, reduce_together
from .._batching import batch_max
from .._kernels.base import Kernel, Tilted, Vector
from .system import Krylov, Linearised, Potentials, Prepared, Sweep, System, excess, rounding_error


class Pair(System):
    """Find f and g such that a_i b_j exp(f_i + g_j) K_ij has marginals a and b.

    The unknown is g. Each sweep takes the f that matches a, so the error is all in b.
    """

    kernel: Kernel
    a: Vector
    b: Vector

    @property
    def masses(self) -> tuple[Vector, ...]:
        return self.a, self.b

    def unknown(self, potentials: Potentials) -> Vector:
        return potentials[1] - dot(self.b, potentials[1])

    def prepare(self) -> Prepared:
        a, b = self.masses
        summary = self.kernel.summary(a, b)

        def absorb(start: Vector, heat: Scalar) -> Callable[[Vector], Sweep]:
            absorbed = self.kernel.heated(heat).absorb(start, a, b)
            base = start - absorbed.column
            # No plan costs more than this, so by weak duality a larger dual value proves there is none.
            ceiling = 1.01 * summary.largest / heat + math.log(len(a)) + 1

            def sweep(correction: Vector) -> Sweep:
                # f and g are the small parts here: rounding the whole would make the iteration noisy.
                g = base + correction
                f = -absorbed.log_pull(g)
                matched = -absorbed.log_push(f)
                step = jnp.where(b > 0, matched - g, 0)
                gradient = excess(b, step)
                whole_f = absorbed.row + f
                whole_g = jnp.where(b > 0, start + correction, absorbed.column + matched)
                row_noise, row_dual, low = reduce_together(
                    sums=[rounding_error(a, whole_f), a * whole_f], flags=[(f > absorbed.span) & (a > 0)]
                )
                noise, dual, error, surplus, drift, longest, high = reduce_together(
                    sums=[rounding_error(b, whole_g), b * whole_g, jnp.abs(gradient), gradient, b * step],
                    maxima=[jnp.abs(step)],
                    flags=[g + log_mass(b) > absorbed.span],
                )
                in_range = ~low & ~high & jnp.isfinite(error)
                row_error = jnp.abs(excess(a, -f - absorbed.log_pull(matched))).sum()
                unbounded = in_range & (row_dual + dual > ceiling)
                return Sweep(
                    # A constant changes no plan. Left in, rounding would drive the potentials along it.
                    step=jnp.where(b > 0, step - drift, 0),
                    gradient=gradient - b * surplus,
                    weight=b + jnp.maximum(gradient, 0),
                    returns=lambda: absorbed.returns(f, g, matched),
                    longest=longest,
                    potentials=(whole_f, whole_g),
                    error=error,
                    noise=row_noise + noise + jnp.finfo(a.dtype).eps * (8 + summary.blur / 8),
                    errors=jnp.stack([row_error, error]),
                    in_range=in_range,
                    infeasible=summary.forbids & (absorbed.stranded | unbounded),
                )

            return sweep

        return Prepared(jnp.sqrt(jnp.abs(summary.variance)), absorb)

    def ratios(self, potentials: Potentials) -> Potentials:
        return _ratios(self.kernel.tilt(*potentials, *self.masses), self.a, self.b)

    def linearise(self, potentials: Potentials) -> Linearised:
        tilted = self.kernel.tilt(*potentials, *self.masses)
        row_ratio, column_ratio = ratios = _ratios(tilted, self.a, self.b)

        def row_mean(values: Vector) -> Vector:
            return tilted.rows(values) / row_ratio

        def column_mean(values: Vector) -> Vector:
            return tilted.columns(values) / column_ratio

        def solve(rhs: Potentials, krylov: Krylov) -> tuple[Potentials, Flag]:
            # Eliminating f halves the iterations.
            g, solved = krylov(
                lambda g: g - column_mean(row_mean(g)), rhs[1] - column_mean(rhs[0]), self.b * column_ratio
            )
            return (rhs[0] - row_mean(g), g), solved

        return Linearised(ratios, lambda x: (x[0] + row_mean(x[1]), x[1] + column_mean(x[0])), solve)

    def complete(self, potentials: Potentials) -> Potentials:
        (f, g), (a, b) = potentials, self.masses

        def fill() -> Potentials:
            exact_f, exact_g = -self.kernel.log_apply(g, b), -self.kernel.transpose().log_apply(f, a)
            return jnp.where(a > 0, f, exact_f), jnp.where(b > 0, g, exact_g)

        return lax.cond(batch_max((a == 0).any() | (b == 0).any()), fill, lambda: potentials)

    def expansion(self) -> tuple[Scalar, Flag]:
        # When the kernel is nearly flat the potentials are lost in the rounding of log 1.
        summary = self.kernel.summary(*self.masses)
        flat = ~summary.forbids & (summary.largest < 3 * float(jnp.finfo(self.a.dtype).eps) ** (1 / 3))
        return -summary.mean - summary.variance / 2, flat

    def shared(self, batched: "Pair") -> "Pair":  # pyright: ignore[reportIncompatibleMethodOverride]
        if any(jax.tree.leaves(batched.kernel)):
            return self
        return eqx.tree_at(lambda pair: pair.kernel, self, self.kernel.shared())

    @property
    def covers_any_range(self) -> bool:
        return self.kernel.covers_any_range

    @property
    def working_size(self) -> int:
        return self.a.shape[-1] * self.b.shape[-1]


def _ratios(tilted: Tilted, a: Vector, b: Vector) -> Potentials:
    # Near 1 at a solution. The bound keeps the derivatives of a failed solve finite.
    return jnp.maximum(tilted.rows(jnp.ones_like(b)), 1e-3), jnp.maximum(
        tilted.columns(jnp.ones_like(a)), 1e-3
    )
