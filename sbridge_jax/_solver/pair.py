"""The Schrödinger system of two snapshots."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .. import _control
from .._arrays import Flag, Scalar, dot, log_mass, reduce_together
from .._batching import batch_max
from .._hardware import burst
from .._kernels.base import Kernel, Vector
from .krylov import Effort, Krylov, visible
from .system import (
    Linearised,
    Potentials,
    Prepared,
    Sketch,
    Sweep,
    System,
    excess,
    flat_value,
    rounding_error,
    rung,
)


class Pair(System):
    """Find f and g such that a_i b_j exp(f_i + g_j) K_ij has marginals a and b.

    The unknown is g. Each sweep takes the f that matches a, so the error is all in b.
    """

    kernel: Kernel
    a: Vector
    b: Vector

    @property
    def masses(self) -> tuple[Any, ...]:
        return self.a, self.b

    def unknown(self, potentials: Potentials) -> Vector:
        return potentials[1] - self.kernel.closed * dot(self.b, potentials[1])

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
                if absorbed.sweep:
                    f, matched = absorbed.sweep(g)
                else:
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
                if not self.kernel.closed:
                    drift = surplus = 0
                in_range = ~low & ~high & jnp.isfinite(error)
                row_error = jnp.abs(excess(a, -f - absorbed.log_pull(matched))).sum()
                unbounded = in_range & (row_dual + dual > ceiling)
                return Sweep(
                    # A constant changes no plan. Left in, rounding would drive the potentials along it.
                    step=jnp.where(b > 0, step - drift, 0),
                    gradient=gradient - b * surplus,
                    weight=b + jnp.maximum(gradient, 0),
                    returns=absorbed.returns and functools.partial(absorbed.returns, f, g, matched),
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
        return self.kernel.tilt(*potentials, *self.masses).means().ratios

    def jacobian(self, potentials: Potentials) -> Callable[[Potentials], Potentials]:
        means = self.kernel.tilt(*potentials, *self.masses).means()
        return lambda x: (x[0] + means.of_rows(x[1]), x[1] + means.of_columns(x[0]))

    def linearise(self, potentials: Potentials) -> Linearised:
        means = self.kernel.means(*potentials, *self.masses)

        def solve(rhs: Potentials, krylov: Krylov) -> tuple[Potentials, Effort]:
            # Eliminating g halves the iterations.
            f, effort = krylov.solve(
                lambda f: (
                    f - (means.round_trip(f) if means.round_trip else means.of_rows(means.of_columns(f)))
                ),
                rhs[0] - means.of_rows(rhs[1]),
                (self.a * means.ratios[0],),
                means.returns,
                self.kernel.closed,
                burst(self.brief),
            )
            return (f, rhs[1] - means.of_columns(f)), effort

        return Linearised(means.ratios, (self.a * means.ratios[0], self.b * means.ratios[1]), solve)

    def complete(self, potentials: Potentials) -> Potentials:
        (f, g), (a, b), kernel = potentials, self.masses, self.kernel.held()

        def fill() -> Potentials:
            exact_f = jnp.where(visible(a), f, -kernel.log_apply(g, b))
            return exact_f, jnp.where(visible(b), g, -kernel.transpose().log_apply(exact_f, a))

        return _control.cond(batch_max(~(visible(a).all() & visible(b).all())), fill, lambda: potentials)

    def value(self, potentials: Potentials) -> Scalar:
        return super().value(potentials) - self.kernel.arrivals(potentials[1], self.b)

    def expansion(self) -> tuple[Scalar, Flag]:
        return flat_value(self.kernel.summary(*self.masses))

    def shared(self, batched: "Pair") -> "Pair":  # pyright: ignore[reportIncompatibleMethodOverride]
        if any(jax.tree.leaves(batched.kernel)):
            return self
        return eqx.tree_at(lambda pair: pair.kernel, self, self.kernel.shared())

    def sketch(self, hottest: Scalar) -> Sketch | None:
        if (coarse := self.kernel.coarsened(self.a, self.b)) is None:
            return None
        heat = batch_max(jnp.minimum(rung(coarse.blur / 2), hottest))

        def refine(potentials: Potentials) -> Potentials:
            return jnp.zeros_like(self.a), -coarse.lift.heated(heat).log_apply(potentials[0], coarse.a)

        return Sketch(Pair(coarse.kernel.heated(heat), coarse.a, coarse.b), heat, refine)

    @property
    def brief(self) -> bool:
        return self.kernel.brief

    @property
    def covers_any_range(self) -> bool:
        return self.kernel.covers_any_range

    @property
    def working_size(self) -> int:
        return self.a.shape[-1] * self.b.shape[-1]
