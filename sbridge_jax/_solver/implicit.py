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

from .._arrays import Flag, Scalar, Tree, choose, dot
from .._failures import Fault, Status, Verdict
from .batch import run
from .krylov import conjugate_gradients
from .loop import Settings, Solution
from .methods import LBFGS
from .system import Linearised, Potentials, System

_INACCURATE = (
    "A derivative of the bridge could not be computed accurately: parts of the plan exchange too little "
    "mass for this precision to resolve. Use float64, a smaller tol or a larger epsilon."
)


class Anchor(eqx.Module):
    """A finished solve, about which derivatives are taken. It has none of its own."""

    solution: Solution
    settings: Settings
    verdict: Verdict
    throw: bool = eqx.field(static=True)


@eqx.filter_custom_jvp
def implicit_potentials(system: System, anchor: Anchor) -> Potentials:
    """The solution's potentials, as a differentiable function of the system."""
    return anchor.solution.potentials


@implicit_potentials.def_jvp
def _polish_first(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    system, anchor = primals
    return _differentiate((system, _polish(system, anchor)), tangents)


@eqx.filter_custom_jvp
def _polished_potentials(system: System, anchor: Anchor) -> Potentials:
    return anchor.solution.potentials


def _differentiate(primals: tuple, tangents: tuple) -> tuple[Potentials, Potentials]:
    system, anchor = primals
    potentials = _polished_potentials(system, anchor)
    ratios, changes = eqx.filter_jvp(lambda system: system.ratios(potentials), (system,), tangents[:1])
    rhs = tuple(-change / ratio for change, ratio in zip(changes, ratios, strict=True))
    linearised = system.linearise(potentials)
    solve = functools.partial(_solve, linearised, system.masses, anchor)
    return potentials, lax.custom_linear_solve(
        linearised.jacobian, rhs, functools.partial(solve, False), functools.partial(solve, True)
    )


_polished_potentials.def_jvp(_differentiate)


def _polish(system: System, anchor: Anchor) -> Anchor:
    """Iterate past the tolerance, because a derivative can amplify the error that it allows.

    If two clusters exchange less mass than `tol`, a converged plan may have that exchange wrong many
    times over, and the derivative with it.
    """
    system, anchor = lax.stop_gradient(system), _enforced(anchor)
    solution, eps = anchor.solution, jnp.finfo(anchor.settings.tol.dtype).eps
    tol = jnp.maximum(anchor.settings.tol / 1000, 2 * eps)
    budget = jnp.where(anchor.verdict.failed, 1, jnp.maximum(200, 2 * solution.steps))
    polished = run(system, Settings(LBFGS(anneal=False), tol, tol, budget, polish=True), solution.potentials)
    potentials = choose(polished.error <= solution.error, polished.potentials, solution.potentials)
    return eqx.tree_at(lambda anchor: anchor.solution.potentials, anchor, system.complete(potentials))


def _enforced(anchor: Anchor) -> Anchor:
    """The anchor, checked again: a gradient may be all that is used of a solve."""
    if not anchor.throw:
        return anchor
    checked = anchor.verdict.enforce(anchor.solution.potentials)
    return eqx.tree_at(lambda anchor: anchor.solution.potentials, anchor, checked)


def _solve(
    linearised: Linearised,
    masses: Potentials,
    anchor: Anchor,
    transposed: bool,
    apply: Callable[[Potentials], Potentials],
    rhs: Potentials,
) -> Potentials:
    """Solve apply(x) = rhs, where `apply` is the Jacobian or its transpose."""
    each = jax.tree.map
    marginals = each(jnp.multiply, masses, linearised.ratios)
    occupied = each(lambda marginal: marginal > 0, marginals)

    def inner(left: Potentials, right: Potentials) -> Scalar:
        return jnp.stack(each(lambda weight, x, y: dot(weight * x, y), marginals, left, right)).sum()

    # Tangents come in any size, so scale twice: into range, and then to unit norm.
    size = jnp.stack([jnp.abs(part).sum() for part in rhs]).sum()
    size_or_one = jnp.where(size > 0, size, 1)
    if transposed:
        # The Jacobian is the identity on massless points. One step takes them, and leaves a multiple
        # of the marginals, for which the transpose is the Jacobian itself.
        rhs = each(lambda part: part / size_or_one, rhs)
        left = each(jnp.subtract, rhs, apply(rhs))
        source = each(
            lambda part, weight, has: part / jnp.where(has, weight, jnp.inf), left, marginals, occupied
        )
    else:
        source = each(lambda part, has: jnp.where(has, part, 0), rhs, occupied)
        size_or_one = jnp.stack([jnp.abs(part).max() for part in source]).max()
        size_or_one = jnp.where(size_or_one > 0, size_or_one, 1)
        source = each(lambda part: part / size_or_one, source)
    norm = jnp.sqrt(inner(source, source))
    norm = jnp.where(norm > 0, norm, 1)

    unknowns = sum(len(mass) for mass in masses)
    budget = jnp.where(
        anchor.verdict.failed, 0, jnp.minimum(1000 + 10 * unknowns, 1000 + 50 * anchor.solution.steps)
    )
    krylov = functools.partial(conjugate_gradients, max_steps=budget)
    unit, solved = linearised.solve(each(lambda part: part / norm, source), krylov)

    # `unit` is as long as the system amplifies. It amplifies rounding, and the marginals' error, as much.
    eps = jnp.finfo(norm.dtype).eps
    doubt = eps * jnp.sqrt(inner(unit, unit)) + jnp.abs(inner(unit, each(jnp.log, linearised.ratios)))
    if transposed:
        x = each(lambda part, weight, z: (part + weight * z * norm) * size_or_one, rhs, marginals, unit)
    else:
        x = each(lambda z, has: jnp.where(has, z * norm * size_or_one, 0), unit, occupied)
        x = each(lambda z, part, image: z + (part - image), x, rhs, apply(x))

    inaccurate = ~(solved & (doubt < 0.01)) & (size > 0)
    if anchor.throw:
        return Verdict.of([Fault(inaccurate, Status.precision, _INACCURATE)]).enforce(x)
    return _nan_if((anchor.verdict.failed & (size != 0)) | inaccurate, x)


def _nan_if(condition: Flag, values: Tree) -> Tree:
    return jax.tree.map(lambda value: jnp.where(condition, jnp.nan, value), values)


def optimal_value(system: System, anchor: Anchor, temperature: Scalar) -> Scalar:
    """The least value of E[-log K] + KL(plan | product of the masses).

    `temperature` is what the log kernel is inversely proportional to.
    """
    value = _dual_value(system, anchor, temperature)
    if (expansion := system.expansion()) is not None:
        value = jnp.where(expansion[1], expansion[0], value)
    return value


@eqx.filter_custom_jvp
def _dual_value(system: System, anchor: Anchor, temperature: Scalar) -> Scalar:
    return _pairing(system, anchor.solution.potentials)


@_dual_value.def_jvp
def _envelope(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    """The value is stationary in the potentials, so its first derivative needs no linear solve."""
    system, anchor, temperature = primals
    if jax.tree.leaves(tangents[0].masses):
        # The derivative in the masses is the potentials themselves.
        potentials = _polished_potentials(system, _polish(system, anchor))
    else:
        potentials = implicit_potentials(system, _enforced(anchor))

    def dual(system: System, varied: Scalar) -> Scalar:
        # Fixed in units of cost, the potentials cancel the large part of the kernel's change. Otherwise
        # the marginals' error would be multiplied by it.
        scaled = tuple(potential * (temperature / varied) for potential in potentials)
        return _pairing(system, scaled) - dot(system.masses[0], system.ratios(scaled)[0])

    _, tangent = eqx.filter_jvp(dual, (system, temperature), (tangents[0], tangents[2]))
    return _dual_value(*primals), tangent


def _pairing(system: System, potentials: Potentials) -> Scalar:
    return jnp.stack(jax.tree.map(dot, system.masses, potentials)).sum()


@jax.custom_jvp
def nan_derivative_if(failed: Flag, value: Scalar) -> Scalar:
    """`value`, with a derivative that is NaN if it `failed`, unless the caller has masked it out."""
    return value


@nan_derivative_if.defjvp
def _poison(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    failed = primals[0]

    def spoil(_: Any, tangent: Scalar) -> Scalar:
        return _nan_if(failed & (tangent != 0), tangent)

    # This is not linear, so JAX could not transpose it. As a "solve" it serves in both directions.
    return nan_derivative_if(*primals), lax.custom_linear_solve(
        lambda x: x, tangents[1], spoil, symmetric=True
    )
