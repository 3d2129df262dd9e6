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

from .. import _control
from .._arrays import Flag, Scalar, Tree, split_like
from .._batching import batch_max
from .._failures import Fault, Status, Verdict, blank_if
from .._rules import differentiated_by, keep
from .krylov import Krylov
from .loop import Count
from .polish import floor, inner, polish, resolves_masses
from .system import Linearised, Potentials, System

_INACCURATE = (
    "A derivative of the bridge could not be computed accurately: parts of the plan exchange too little "
    "mass for this precision to resolve. Use float64, a smaller tol or a larger epsilon."
)


class Anchor(eqx.Module):
    """A finished solve, about which derivatives are taken. It has none of its own."""

    potentials: Potentials
    steps: Count
    failed: Flag
    settled: Flag  # the potentials are accurate, and not only the marginals
    throw: bool = eqx.field(static=True)

    @property
    def budget(self) -> Count:
        """Steps for a linear solve. It needs about as many as the solve itself did for each digit."""
        return jnp.where(self.failed, 0, 2000 + 30 * self.steps)

    def doubts(self, inaccurate: Flag) -> Flag:
        """Whether a derivative must fail. If the solve itself raises, that is the message to show."""
        return inaccurate & ~self.failed if self.throw else inaccurate | self.failed


def _polish_first(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    system, anchor = primals
    return _differentiate((system, _polished(system, anchor)), tangents)


@differentiated_by(_polish_first)
def implicit_potentials(system: System, anchor: Anchor) -> Potentials:
    """The solution's potentials, as a differentiable function of the system."""
    return anchor.potentials


def _differentiate(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    # Under `shard_map`, all that a linear solve closes over must be typed alike.
    (system, anchor), tangents = _control.varying((primals, tangents))
    potentials = _polished_potentials(system, anchor)
    tangent = _guard_masses(tangents[0], anchor)
    ratios, changes = eqx.filter_jvp(lambda system: system.ratios(potentials), (system,), (tangent,))
    rhs = jax.tree.map(lambda ratio, change: -(0 if change is None else change) / ratio, ratios, changes)
    # A linear solve cannot be transposed if one of its inputs is a constant zero. Joined, none is.
    rhs = split_like(rhs, jnp.concatenate(rhs))
    solve = functools.partial(_solve, lax.stop_gradient(system).linearise(anchor.potentials), anchor)
    return potentials, lax.custom_linear_solve(
        system.jacobian(potentials), rhs, functools.partial(solve, False), functools.partial(solve, True)
    )


@differentiated_by(_differentiate)
def _polished_potentials(system: System, anchor: Anchor) -> Potentials:
    return anchor.potentials


def _polished(system: System, anchor: Anchor) -> Anchor:
    system, budget = lax.stop_gradient(system), jnp.where(anchor.settled, 0, anchor.budget)
    potentials, settled = keep(polish(system, anchor.potentials, budget))
    # Only derivatives in the masses ask whether they have settled. Otherwise the test is optimised away.
    settled = anchor.settled | (settled & resolves_masses(system, potentials, budget))
    return Anchor(potentials, anchor.steps, anchor.failed, settled, anchor.throw)


def _guard_masses(tangent: System, anchor: Anchor) -> System:
    """A change of mass must cross the weakest link, so it alone needs every potential to be accurate."""
    inaccurate = anchor.doubts(~anchor.settled)
    guarded = jax.tree.map(lambda change: _spoil(inaccurate, anchor.throw, change), tangent.masses)
    return eqx.tree_at(lambda system: system.masses, tangent, guarded, is_leaf=lambda leaf: leaf is None)


def _fail_if(inaccurate: Flag, throw: bool, derivative: Tree) -> Tree:
    if throw:
        return Verdict.of([Fault(inaccurate, Status.precision, _INACCURATE)]).enforce(derivative)
    return blank_if(inaccurate, derivative)


def _spoil(inaccurate: Flag, throw: bool, tangent: Any) -> Any:
    """A tangent that fails if it is `inaccurate`, unless it is zero: the caller has then masked it out."""

    inaccurate, tangent = _control.varying((inaccurate, tangent))

    def check(_: Any, tangent: Any) -> Any:
        return _fail_if(inaccurate & (tangent != 0).any(), throw, tangent)

    # This is not linear, so JAX could not transpose it. As a "solve" it serves in both directions.
    return lax.custom_linear_solve(lambda x: x, tangent, check, symmetric=True)


def _solve(
    linearised: Linearised,
    anchor: Anchor,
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
        first, source, lost = rhs, scaled(on_occupied(rhs), 1 / size), 0
    norm = _positive(total(weighted(source)))

    # The solve runs down to rounding. Two clusters that exchange little mass give a part of the source
    # that is as small as the exchange, yet a part of the solution that is not small at all.
    eps = float(info.eps)
    krylov = Krylov(2 * floor(eps), floor(eps) ** 0.5, eps, anchor.budget)
    unit, effort = linearised.solve(scaled(source, 1 / norm), krylov)
    if transposed:
        x = scaled(each(jnp.add, first, weighted(scaled(unit, norm))), size)
    else:
        x = scaled(scaled(on_occupied(unit), norm), size)
        x = each(lambda z, part, image: z + (part - image), x, rhs, apply(x))

    # `unit` is as large as the system amplifies. It amplifies rounding, and the marginals' error, as much.
    doubt = eps * total(weighted(unit)) / len(unit) + lost
    doubt += jnp.abs(inner(marginals, unit, each(jnp.log, linearised.ratios)))
    wanted = (jnp.concatenate(rhs) != 0).any()
    return _fail_if(wanted & anchor.doubts(~(effort.solved & (doubt < 0.01))), anchor.throw, x)


def _positive(value: Scalar) -> Scalar:
    return jnp.where(value > 0, value, 1)


def optimal_value(system: System, anchor: Anchor, temperature: Scalar) -> Scalar:
    """The least value of E[-log K] + KL(plan | product of the masses).

    `temperature` is what the log kernel is inversely proportional to.
    """
    value = _dual_value(system, anchor, temperature)
    if (expansion := system.expansion()) is not None:
        value = jnp.where(expansion[1], expansion[0], value)
    return value


def _envelope(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    """The value is stationary in the potentials, so its first derivative needs no linear solve."""
    (system, anchor, temperature), tangent = primals, tangents[0]
    if jax.tree.leaves(tangent.masses):
        # The derivative in the masses is the potentials themselves.
        polished = _polished(system, anchor)
        potentials, tangent = _polished_potentials(system, polished), _guard_masses(tangent, polished)
    else:
        potentials = implicit_potentials(system, anchor)

    def dual(system: System, varied: Scalar) -> Scalar:
        # Fixed in units of cost, the potentials cancel the large part of the kernel's change. Otherwise
        # the marginals' error would be multiplied by it.
        scaled = tuple(potential * (temperature / varied) for potential in potentials)
        return system.value(scaled) - system.total(scaled)

    def dual_later(system: System, varied: Scalar) -> Scalar:
        # In a branch, and recomputed, its matrices are held neither beside the loop's nor until the
        # backward pass.
        return _control.cond(
            batch_max(anchor.steps >= 0), jax.checkpoint(dual), lambda _, t: 0 * t, system, varied
        )

    return _dual_value(*primals), eqx.filter_jvp(dual_later, (system, temperature), (tangent, tangents[2]))[1]


@differentiated_by(_envelope)
def _dual_value(system: System, anchor: Anchor, temperature: Scalar) -> Scalar:
    return system.value(anchor.potentials)


@jax.custom_jvp
def nan_derivative_if(failed: Flag, value: Scalar) -> Scalar:
    """`value`, with a derivative that is NaN if it `failed`, unless the caller has masked it out."""
    return value


nan_derivative_if.defjvp(
    lambda primals, tangents: (nan_derivative_if(*primals), _spoil(primals[0], False, tangents[1]))
)
