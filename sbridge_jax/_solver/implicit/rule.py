"""Derivatives through the fixed point, never through the iterations.

One `custom_jvp` whose rule solves a linear system gives forward mode, reverse mode and, since the rule
calls the decorated function again, every higher order.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ..._inputs.failures import Fault, Status, Verdict, blank_if
from ..._jax import control
from ..._jax.alike import Tree
from ..._jax.rules import differentiated_by, keep
from ..._numerics.arrays import Count, Flag, Scalar, split_like
from ..systems.base import Linearised, Potentials, System
from .conjugate_gradient import ConjugateGradient
from .refine import floor, inner, newton_refine, resolves_masses

_INACCURATE = (
    "A derivative of the bridge could not be computed accurately: parts of the plan exchange too little "
    "mass for this precision to resolve. Use float64, a smaller tol or a larger epsilon."
)

# Steps of a linear solve. It needs about as many for each digit as the solve itself took in all.
_LEAST_BUDGET = 2000
_BUDGET_PER_SWEEP = 30
_MOST_DOUBT = 0.01  # the relative error past which a derivative fails


class FixedPoint(eqx.Module):
    """A finished solve, about which derivatives are taken. It has none of its own."""

    potentials: Potentials
    steps: Count
    failed: Flag
    settled: Flag  # the potentials are accurate, and not only the marginals
    throw: bool = eqx.field(static=True)

    @property
    def budget(self) -> Count:
        """Steps for a linear solve."""
        return jnp.where(self.failed, 0, _LEAST_BUDGET + _BUDGET_PER_SWEEP * self.steps)

    def doubts(self, inaccurate: Flag) -> Flag:
        """Whether a derivative must fail. If the solve itself raises, that is the message to show."""
        return inaccurate & ~self.failed if self.throw else inaccurate | self.failed


def _refine_first(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    system, fixed_point = primals
    return _differentiate((system, _refined(system, fixed_point)), tangents)


@differentiated_by(_refine_first)
def implicit_potentials(system: System, fixed_point: FixedPoint) -> Potentials:
    """The solution's potentials, as a differentiable function of the system."""
    return fixed_point.potentials


def _differentiate(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    # Under `shard_map`, all that a linear solve closes over must be typed alike.
    (system, fixed_point), tangents = control.varying((primals, tangents))
    potentials = _refined_potentials(system, fixed_point)
    tangent = _guard_masses(tangents[0], fixed_point)
    ratios, changes = eqx.filter_jvp(lambda system: system.ratios(potentials), (system,), (tangent,))
    rhs = jax.tree.map(lambda ratio, change: -(0 if change is None else change) / ratio, ratios, changes)
    # A linear solve cannot be transposed if one of its inputs is a constant zero. Joined, none is.
    rhs = split_like(rhs, jnp.concatenate(rhs))
    solve = functools.partial(
        _solve, lax.stop_gradient(system).linearise(fixed_point.potentials), fixed_point
    )
    return potentials, lax.custom_linear_solve(
        system.jacobian(potentials), rhs, functools.partial(solve, False), functools.partial(solve, True)
    )


@differentiated_by(_differentiate)
def _refined_potentials(system: System, fixed_point: FixedPoint) -> Potentials:
    return fixed_point.potentials


def _refined(system: System, fixed_point: FixedPoint) -> FixedPoint:
    system = lax.stop_gradient(system)
    budget = jnp.where(fixed_point.settled, 0, fixed_point.budget)
    potentials, settled = keep(newton_refine(system, fixed_point.potentials, budget))
    # Only derivatives in the masses ask whether they have settled. Otherwise the test is optimised away.
    settled = fixed_point.settled | (settled & resolves_masses(system, potentials, budget))
    return FixedPoint(potentials, fixed_point.steps, fixed_point.failed, settled, fixed_point.throw)


def _guard_masses(tangent: System, fixed_point: FixedPoint) -> System:
    """A change of mass must cross the weakest link, so it alone needs every potential to be accurate."""
    inaccurate = fixed_point.doubts(~fixed_point.settled)
    guarded = jax.tree.map(lambda change: _spoil(inaccurate, fixed_point.throw, change), _masses(tangent))
    return eqx.tree_at(_masses, tangent, guarded, is_leaf=lambda leaf: leaf is None)


def _masses(system: System) -> list[Any]:
    """In a tangent, None where a mass does not change."""
    return [marginal.mass for marginal in system.marginals]


def _fail_if(inaccurate: Flag, throw: bool, derivative: Tree) -> Tree:
    if throw:
        return Verdict.of([Fault(inaccurate, Status.precision, _INACCURATE)]).enforce(derivative)
    return blank_if(inaccurate, derivative)


def _spoil(inaccurate: Flag, throw: bool, tangent: Any) -> Any:
    """A tangent that fails if it is `inaccurate`, unless it is zero: the caller has then masked it out."""

    inaccurate, tangent = control.varying((inaccurate, tangent))

    def check(_: Any, tangent: Any) -> Any:
        return _fail_if(inaccurate & (tangent != 0).any(), throw, tangent)

    # This is not linear, so JAX could not transpose it. As a "solve" it serves in both directions.
    return lax.custom_linear_solve(lambda x: x, tangent, check, symmetric=True)


def _solve(
    linearised: Linearised,
    fixed_point: FixedPoint,
    transposed: bool,
    apply: Callable[[Potentials], Potentials],
    rhs: Potentials,
) -> Potentials:
    """Solve apply(x) = rhs, where `apply` is the Jacobian or its transpose."""
    each = jax.tree.map
    marginals = linearised.marginals
    info = jnp.finfo(marginals[0].dtype)
    # Dividing by a smaller marginal could overflow.
    occupied = each(lambda marginal: marginal > float(info.tiny) ** 0.6, marginals)

    def on_occupied(parts: Potentials) -> Potentials:
        return each(lambda part, has: jnp.where(has, part, 0), parts, occupied)

    def scaled(parts: Potentials, factor: Scalar) -> Potentials:
        return each(lambda part: part * factor, parts)

    def total(parts: Potentials) -> Scalar:
        return jnp.abs(jnp.concatenate(parts)).sum()

    def weighted(parts: Potentials) -> Potentials:
        return each(jnp.multiply, marginals, parts)

    # Tangents come in any size, so scale twice: into range, and then to a mean size of 1.
    if transposed:
        # The Jacobian is the identity on massless points. One step takes them, and leaves a multiple
        # of the marginals, for which the transpose is the Jacobian itself.
        size = _positive(total(rhs))
        left = each(jnp.subtract, first := scaled(rhs, 1 / size), apply(first))
        source = on_occupied(each(jnp.divide, left, marginals))
        lost = total(left) - total(on_occupied(left))
    else:
        size = _positive(jnp.abs(jnp.concatenate(on_occupied(rhs))).max())
        first = rhs
        source = scaled(on_occupied(rhs), 1 / size)
        lost = 0
    norm = _positive(total(weighted(source)))

    # The solve runs down to rounding. Two clusters that exchange little mass give a part of the source
    # that is as small as the exchange, yet a part of the solution that is not small at all.
    eps = float(info.eps)
    solver = ConjugateGradient(2 * floor(eps), floor(eps) ** 0.5, eps, fixed_point.budget)
    unit, effort = linearised.solve(scaled(source, 1 / norm), solver)
    if transposed:
        x = scaled(each(jnp.add, first, weighted(scaled(unit, norm))), size)
    else:
        x = scaled(scaled(on_occupied(unit), norm), size)
        x = each(lambda z, part, image: z + (part - image), x, rhs, apply(x))

    # `unit` is as large as the system amplifies. It amplifies rounding, and the marginals' error, as much.
    doubt = eps * total(weighted(unit)) / len(unit) + lost
    doubt += jnp.abs(inner(marginals, unit, each(jnp.log, linearised.ratios)))
    wanted = (jnp.concatenate(rhs) != 0).any()
    return _fail_if(
        wanted & fixed_point.doubts(~(effort.solved & (doubt < _MOST_DOUBT))), fixed_point.throw, x
    )


def _positive(value: Scalar) -> Scalar:
    return jnp.where(value > 0, value, 1)


def _envelope(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    """The value is stationary in the potentials, so its first derivative needs no linear solve."""
    system, fixed_point, temperature = primals
    tangent = tangents[0]
    if jax.tree.leaves(_masses(tangent)):
        # The derivative in the masses is the potentials themselves.
        refined = _refined(system, fixed_point)
        potentials = _refined_potentials(system, refined)
        tangent = _guard_masses(tangent, refined)
    else:
        potentials = implicit_potentials(system, fixed_point)

    # Recomputed, and only after the loop, its matrices are held neither beside the loop's nor until the
    # backward pass.
    @jax.checkpoint
    def dual(system: System, varied: Scalar) -> Scalar:
        system, fixed = lax.optimization_barrier((system, potentials))
        # Fixed in units of cost, the potentials cancel the large part of the kernel's change. Otherwise
        # the marginals' error would be multiplied by it.
        scaled = tuple(potential * (temperature / varied) for potential in fixed)
        return system.value(scaled) - system.total(scaled)

    _, change = eqx.filter_jvp(dual, (system, temperature), (tangent, tangents[2]))
    return optimal_value(*primals), change


@differentiated_by(_envelope)
def optimal_value(system: System, fixed_point: FixedPoint, temperature: Scalar) -> Scalar:
    """The least value of E[-log K] + KL(plan | product of the masses).

    `temperature` is what the log kernel is inversely proportional to.
    """
    return system.value(fixed_point.potentials)


@jax.custom_jvp
def nan_derivative_if(failed: Flag, value: Scalar) -> Scalar:
    """`value`, with a derivative that is NaN if it `failed`, unless the caller has masked it out."""
    return value


nan_derivative_if.defjvp(
    lambda primals, tangents: (nan_derivative_if(*primals), _spoil(primals[0], False, tangents[1]))
)
