"""Derivatives through the fixed point, never through the iterations.

One `custom_jvp` whose rule solves a linear system gives forward mode, reverse mode and, since the rule
calls the decorated function again, every higher order.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ..._inputs.failures import blank_if
from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._jax.module import Module
from ..._jax.rules import differentiated_by, keep
from ..._numerics.arrays import Count, Flag, Scalar, split_like
from ..._numerics.logs import unit_mass
from ..._numerics.reductions import any_of, largest, total
from ..systems.base import Linearised, Potentials, System
from .conjugate_gradient import ConjugateGradient, least_target
from .refine import newton_refine

# Steps of a linear solve. It needs about as many for each digit as the solve itself took in all.
_LEAST_BUDGET = 2000
_BUDGET_PER_SWEEP = 30

_FINEST = 0.01  # of `tol`: a linear solve that stops at this residual resolves a link of `tol` to 1%
_SHARP = 50  # a spread at which an error of `tol` in the plan can be some percent of a gradient
_NEAR_SHIFT = 5  # the residual that damping leaves shows beside a target of up to this many times it
_DAMPING = 8  # in machine epsilons. A link weaker than this is within rounding of a kink, and is left out


class FixedPoint(Module):
    """A finished solve, about which derivatives are taken. It has none of its own."""

    potentials: Potentials
    steps: Count
    tol: Scalar
    failed: Flag
    settled: Flag  # the potentials are accurate, and not only the marginals
    thorough: bool = eqx.field(static=True)  # whatever is differentiated
    throw: bool = eqx.field(static=True)

    def solver(self, system: System) -> ConjugateGradient:
        eps = float(jnp.finfo(self.tol.dtype).eps)
        # At either precision's default `tol`, the finest share reaches rounding.
        finest = jnp.minimum(_FINEST, self.tol / _FINEST)
        share = finest if self.thorough else jnp.clip(1 / _spread(system), _FINEST, 1)
        target = jnp.maximum(share * self.tol, least_target(eps))
        budget = jnp.where(self.failed, 0, _LEAST_BUDGET + _BUDGET_PER_SWEEP * self.steps)
        shift = _DAMPING * eps
        undamp = target < _NEAR_SHIFT * shift
        return ConjugateGradient(target, jnp.sqrt(target), shift, undamp, max_steps=budget)


def _spread(system: System) -> Scalar:
    """The size of the log kernel. An error reaches the gradient through its slope, and grows with it."""
    return jnp.sqrt(jnp.abs(lax.stop_gradient(system.summary.variance)))


def _masses(system: System) -> list[Any]:
    """In a tangent, those that change."""
    return [marginal.mass for marginal in system.marginals if marginal.mass is not None]


def _refined(system: System, fixed_point: FixedPoint, thorough: bool) -> FixedPoint:
    """After Newton steps, if the derivative is `thorough` or the kernel is sharp."""
    fixed_point = dataclasses.replace(fixed_point, thorough=thorough)
    solver = fixed_point.solver(system)
    wanted = ~fixed_point.settled & (thorough | (_spread(system) > _SHARP))
    solver = solver._replace(max_steps=jnp.where(wanted, solver.max_steps, 0))
    potentials = keep(newton_refine(lax.stop_gradient(system), fixed_point.potentials, solver))
    return dataclasses.replace(fixed_point, potentials=potentials)


def _refine_first(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    system, fixed_point = primals
    # A change of mass must cross the weakest link, and one of temperature moves all the mass on it.
    thorough = fixed_point.thorough or bool(_masses(tangents[0])) or tangents[0].power is not None
    return _differentiate((system, _refined(system, fixed_point, thorough)), tangents)


@differentiated_by(_refine_first)
def implicit_potentials(system: System, fixed_point: FixedPoint) -> Potentials:
    """The solution's potentials, as a differentiable function of the system."""
    return fixed_point.potentials


def _differentiate(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    # Under `shard_map`, all that a linear solve closes over must be typed alike.
    (system, fixed_point), (tangent, _) = control.varying((primals, tangents))
    potentials = _given_potentials(system, fixed_point)
    ratios, changes = eqx.filter_jvp(lambda system: system.ratios(potentials), (system,), (tangent,))
    rhs = jax.tree.map(lambda ratio, change: -(0 if change is None else change) / ratio, ratios, changes)
    # A linear solve cannot be transposed if one of its inputs is a constant zero. Joined, none is.
    rhs = split_like(rhs, jnp.concatenate(rhs))
    linearised = lax.stop_gradient(system).linearise(fixed_point.potentials)
    solve = functools.partial(_solve, linearised, fixed_point.solver(system), fixed_point)
    return potentials, lax.custom_linear_solve(
        system.jacobian(potentials), rhs, functools.partial(solve, False), functools.partial(solve, True)
    )


@differentiated_by(_differentiate)
def _given_potentials(system: System, fixed_point: FixedPoint) -> Potentials:
    return fixed_point.potentials


def _solve(
    linearised: Linearised,
    solver: ConjugateGradient,
    fixed_point: FixedPoint,
    transposed: bool,
    apply: Callable[[Potentials], Potentials],
    rhs: Potentials,
) -> Potentials:
    """Solve apply(x) = rhs, where `apply` is the Jacobian or its transpose."""
    each = jax.tree.map
    marginals = linearised.marginals
    # Dividing by a smaller marginal could overflow.
    least = float(jnp.finfo(marginals[0].dtype).tiny) ** 0.6

    def on_occupied(parts: Potentials) -> Potentials:
        return each(lambda part, marginal: jnp.where(marginal > least, part, 0), parts, marginals)

    def scaled(parts: Potentials, factor: Scalar) -> Potentials:
        return each(lambda part: part * factor, parts)

    def norm(parts: Potentials) -> Scalar:
        return unit_mass(total(jnp.abs(jnp.concatenate(parts))))

    def weighted(parts: Potentials) -> Potentials:
        return each(jnp.multiply, marginals, parts)

    def solved(source: Potentials) -> Potentials:
        mean = norm(weighted(source))
        return scaled(linearised.solve(scaled(source, 1 / mean), solver)[0], mean)

    # Tangents come in any size, so they are scaled twice: into range, and then to a mean size of 1.
    if transposed:
        # The Jacobian is the identity on massless points. One step takes them, and leaves a multiple
        # of the marginals, for which the transpose is the Jacobian itself.
        size = norm(rhs)
        first = scaled(rhs, 1 / size)
        left = each(jnp.subtract, first, apply(first))
        x = scaled(
            each(jnp.add, first, weighted(solved(on_occupied(each(jnp.divide, left, marginals))))), size
        )
    else:
        size = unit_mass(largest(jnp.abs(jnp.concatenate(on_occupied(rhs)))))
        x = scaled(on_occupied(solved(scaled(on_occupied(rhs), 1 / size))), size)
        x = each(lambda z, part, image: z + (part - image), x, rhs, apply(x))
    if fixed_point.throw:
        return x
    return blank_if(fixed_point.failed & any_of(jnp.concatenate(rhs) != 0)[0], x)


def _envelope(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    """The value is stationary in the potentials, so its first derivative needs no linear solve."""
    system, fixed_point = primals
    tangent = tangents[0]
    if _masses(tangent):
        # The derivative in the masses is the potentials themselves.
        potentials = _given_potentials(system, _refined(system, fixed_point, thorough=True))
    else:
        potentials = implicit_potentials(system, fixed_point)

    # Recomputed, and only after the loop, its matrices are held neither beside the loop's nor until the
    # backward pass.
    @jax.checkpoint
    def dual(system: System) -> Scalar:
        if system.keeps_total(tangent):
            return system.value(potentials)
        system, fixed = lax.optimization_barrier((system, potentials))
        return system.value(fixed) - system.total(fixed)

    def dual_later(system: System) -> Scalar:
        if hardware.sizes().waits_for_host:
            return dual(system)
        # On a CPU only a branch makes XLA reuse the loop's memory.
        return control.cond(batch_max(fixed_point.steps >= 0), dual, lambda system: 0 * system.power, system)

    return optimal_value(*primals), eqx.filter_jvp(dual_later, (system,), (tangent,))[1]


@differentiated_by(_envelope)
def optimal_value(system: System, fixed_point: FixedPoint) -> Scalar:
    """The least value of E[-log K] + KL(plan | product of the masses)."""
    return system.value(fixed_point.potentials)


@jax.custom_jvp
def nan_derivative_if(failed: Flag, value: Scalar) -> Scalar:
    """`value`, with a derivative that is NaN if it `failed`, unless the caller has masked it out."""
    return value


@nan_derivative_if.defjvp
def _blank_derivative(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    failed, tangent = control.varying((primals[0], tangents[1]))

    def blanked(_: Any, tangent: Scalar) -> Scalar:
        return blank_if(failed & (tangent != 0), tangent)

    # This is not linear, so JAX could not transpose it. As a "solve" it serves in both directions.
    return nan_derivative_if(*primals), lax.custom_linear_solve(lambda x: x, tangent, blanked, symmetric=True)
