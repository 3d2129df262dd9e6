"""Snapshots joined by kernels with hidden coordinates, or tied together by soft ones."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._jax.alike import vmap_alike
from ..._jax.module import Module
from ..._kernels.base import Summary
from ..._kernels.hidden.base import Message, Observed, Step
from ..._numerics.arrays import Flag, Scalar, Vector, dot, split_like
from ..._numerics.reductions import sums
from ..implicit.conjugate_gradient import ConjugateGradient, Effort, visible
from .base import SHORT_STEP, Iteration, Linearised, Potentials, Stage, Sweep, System, rounding_error
from .marginals import LEAST_RATIO, Marginal, without_constant


class Factors(NamedTuple):
    """The law of one step's two states is mass · weights · exp(start) · kernel · exp(end) · mass."""

    start: Message
    end: Message
    behind: Message  # `end`, carried back to the start
    ahead: Message  # `start`, carried to the end


class Residuals(NamedTuple):
    """How far a trial is from the solution, with one entry for each potential."""

    potentials: Potentials  # the trial, with constants that make the plan's mass 1
    log_ratios: Potentials
    weights: Potentials  # under which the Jacobian is self-adjoint
    gradients: Potentials
    projections: Potentials  # each would make its own marginal right, if the others stood still
    errors: Potentials  # one scalar for each snapshot


class Chain(Module):
    """An objective on the law of a chain of states."""

    steps: eqx.AbstractVar[tuple[Step, ...]]
    marginals: eqx.AbstractVar[tuple[Marginal, ...]]

    @abc.abstractmethod
    def occupied(self) -> tuple[Array, ...]:
        """For each potential, where its site has mass. Those of the snapshots come first."""

    @abc.abstractmethod
    def factors(self, potentials: Potentials) -> tuple[Factors, ...]: ...

    @abc.abstractmethod
    def residuals(self, potentials: Potentials, normalise: bool) -> Residuals: ...

    @abc.abstractmethod
    def on_constants(self) -> np.ndarray:
        """The Jacobian, on potentials that are each a constant."""

    @property
    @abc.abstractmethod
    def damping(self) -> float:
        """The share of all the projections that can safely be made at once."""

    @abc.abstractmethod
    def value(self, potentials: Potentials) -> Scalar:
        """As `System.value`."""

    @abc.abstractmethod
    def total(self, potentials: Potentials) -> Scalar:
        """As `System.total`."""

    @abc.abstractmethod
    def path_value(self, optimum: Scalar, factors: tuple[Factors, ...], summary: Summary) -> Scalar:
        """KL(law of the path | kernel), given the objective's own optimum."""


class ChainSystem(System):
    """Its Jacobian comes from differentiating the chain's messages."""

    chain: Chain
    power: Scalar
    summary: Summary

    @property
    def marginals(self) -> tuple[Marginal, ...]:
        return self.chain.marginals

    def anchored_at(self, anchors: Potentials) -> "ChainSystem":
        return self

    def whole(self, potentials: Potentials) -> Potentials:
        return tuple(self.power * potential for potential in potentials)

    def iteration(self, batched: Any) -> "ChainIteration":
        return ChainIteration(self.chain, self.summary.rounding)

    def _log_ratios(self, potentials: Potentials) -> tuple[Potentials, Potentials]:
        found = self.chain.residuals(self.whole(potentials), normalise=False)
        return found.log_ratios, found.weights

    def ratios(self, potentials: Potentials) -> Potentials:
        return tuple(map(bounded_ratio, self._log_ratios(potentials)[0]))

    def jacobian(self, potentials: Potentials) -> Callable[[Potentials], Potentials]:
        return jax.linearize(self._log_ratios, potentials, has_aux=True)[1]

    def linearise(self, potentials: Potentials) -> Linearised:
        logs, jacobian, weights = jax.linearize(self._log_ratios, potentials, has_aux=True)
        inverse = jnp.asarray(np.linalg.pinv(self.chain.on_constants()), logs[0].dtype)

        def solve(rhs: Potentials, solver: ConjugateGradient) -> tuple[Potentials, Effort]:
            rhs = jax.tree.map(lambda weight, part: jnp.where(weight > 0, part, 0), weights, rhs)
            joined, effort = solver.solve(
                operator=lambda x: jnp.concatenate(jacobian(split_like(rhs, x))),
                rhs=jnp.concatenate(rhs),
                guess=jnp.zeros_like(jnp.concatenate(rhs)),
                blocks=weights,
                diagonal=None,
                singular=True,
                terms=math.inf,
            )
            constants = dot(inverse, jnp.stack(jax.tree.map(_mean, weights, rhs)))
            return jax.tree.map(jnp.add, split_like(rhs, joined), tuple(constants)), effort

        return Linearised(tuple(map(bounded_ratio, logs)), weights, solve)

    def complete(self, potentials: Potentials) -> Potentials:
        found = self.chain.residuals(potentials, normalise=False)

        def completed(old: Vector, occupied: Array, weight: Vector, move: Vector) -> Vector:
            return old + jnp.where(occupied, self.chain.damping * ~visible(weight), 1) * move

        return jax.tree.map(completed, potentials, self.chain.occupied(), found.weights, found.projections)

    def value(self, potentials: Potentials) -> Scalar:
        return self.chain.value(self.whole(potentials))

    def keeps_total(self, tangent: Any) -> bool:
        return False

    def total(self, potentials: Potentials) -> Scalar:
        return self.chain.total(self.whole(potentials))


_MESSAGE_ROUNDING = 4  # for each snapshot, in units of machine epsilon


class ChainIteration(Iteration):
    """Damped projections onto every marginal at once. The unknown is all the potentials, end to end."""

    chain: Chain
    rounding: Scalar  # see `Summary`

    @property
    def snapshots(self) -> int:
        return len(self.chain.marginals)

    @property
    def terms(self) -> float:
        # A chain's many passes are launched one by one, so a wait is small beside even a short sweep.
        return math.inf

    @property
    def covers_any_range(self) -> bool:
        return True

    @property
    def anchored(self) -> bool:
        return False

    def zero_potentials(self) -> Potentials:
        return tuple(jnp.zeros_like(each, self.rounding.dtype) for each in self.chain.occupied())

    def unknown(self, potentials: Potentials) -> Vector:
        return jnp.concatenate(potentials)

    def centred(self, unknown: Vector, scale: Scalar) -> Vector:
        marginals = self._tempered(scale)
        potentials = split_like(self.chain.occupied(), unknown)
        return jnp.concatenate(
            [*vmap_alike(without_constant, marginals, potentials), *potentials[len(marginals) :]]
        )

    def _tempered(self, scale: Scalar) -> tuple[Marginal, ...]:
        return vmap_alike(lambda marginal: marginal.tempered(scale), self.chain.marginals)

    def coarsened(self) -> None:
        return None

    def absorb(self, unknown: Vector, scale: Scalar, resolving: bool) -> Stage:
        marginals = self._tempered(scale)
        variants = [step.tempered(scale).variants() for step in self.chain.steps]
        exact_form = jnp.stack([each.cheapest_exact for each in variants]).max()
        occupied = self.chain.occupied()
        count = len(marginals)
        least_noise = jnp.finfo(unknown.dtype).eps * (_MESSAGE_ROUNDING * count + self.rounding / scale)

        def residuals(form: int, potentials: Potentials) -> tuple[Residuals, Flag]:
            steps = tuple(each.options[min(form, len(each.options) - 1)] for each in variants)
            chain = dataclasses.replace(self.chain, steps=steps, marginals=marginals)
            return chain.residuals(potentials, normalise=True), exact_form <= form

        def centred_move(occupied: Array, weight: Vector, move: Vector) -> Vector:
            # A constant changes no plan. Left in, rounding would drive the potentials along it.
            return jnp.where(occupied, move - _mean(weight, jnp.where(occupied, move, 0)), 0)

        def centred_gradient(weight: Vector, gradient: Vector) -> Vector:
            return gradient - weight * (gradient.sum() / weight.sum())

        def sweep(apply: Callable, correction: Vector, lengthening: Callable) -> Sweep:
            found, exact = apply(split_like(occupied, unknown + correction))
            moves = vmap_alike(centred_move, occupied, found.weights, found.projections)
            step = self.chain.damping * jnp.concatenate(moves)
            gradient = jnp.concatenate(vmap_alike(centred_gradient, found.weights, found.gradients))
            errors = jnp.stack(found.errors)
            slips = jnp.concatenate(vmap_alike(rounding_error, found.weights[:count], found.potentials))
            long_step = step + lengthening(step)
            noise, slope, unsettled = sums(slips, gradient * long_step, jnp.abs(step) >= SHORT_STEP)
            return Sweep(
                potentials=_exact_where_faint(found),
                step=step,
                long_step=long_step,
                gradient=gradient,
                slope=slope,
                weight=jnp.concatenate(found.weights) + jnp.abs(gradient),
                error=errors.max(),
                noise=noise + least_noise,
                step_noise=jnp.finfo(step.dtype).eps * jnp.abs(unknown) + least_noise,
                errors=lambda: errors,
                settled=unsettled == 0,
                in_range=jnp.isfinite(errors.sum()),
                infeasible=jnp.array(False),
                exact=exact,
                next_form=exact_form,
                linearised_at=(),
            )

        count_of_forms = max(len(each.options) for each in variants)
        forms = tuple(functools.partial(residuals, form) for form in range(count_of_forms))
        # With no hidden state, nearly everyone may stay.
        exchange = 0.0 if isinstance(self.chain.steps[0], Observed) else 1.0
        return Stage(forms, sweep, None, exchange, (), needs_check=any(each.needs_check for each in variants))


def _mean(weights: Vector, values: Vector) -> Scalar:
    return dot(weights, values) / weights.sum()


def bounded_ratio(log_ratio: Vector) -> Vector:
    return jnp.exp(log_ratio.clip(math.log(LEAST_RATIO), -math.log(LEAST_RATIO)))


def _exact_where_faint(found: Residuals) -> Potentials:
    """The potentials, made exact where there is next to no mass, since nothing else depends on them there."""

    def of(weight: Vector, old: Vector, move: Vector, gradient: Vector) -> Vector:
        return jnp.where(visible(weight + jnp.abs(gradient)), old, old + move)

    return vmap_alike(of, found.weights, found.potentials, found.projections, found.gradients)
