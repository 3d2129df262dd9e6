"""Snapshots joined by kernels with hidden coordinates, and the exact system on them."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._alike import scan_alike
from .._arrays import Flag, Scalar, dot, split_like
from .._kernels.base import LEAST_RATIO, Summary, Vector
from .._kernels.steps import Message, Step, log_sum_hidden
from .krylov import Effort, Krylov, visible
from .slack import Slack, tilted
from .system import Linearised, Potentials, Prepared, Sweep, System, excess, flat_value, rounding_error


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


class Chain(System):
    """What the two objectives have in common."""

    steps: tuple[Step, ...]
    snapshots: tuple[Any, ...]  # their masses
    level: Scalar  # a constant in the log kernel
    summary: Summary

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

    def surplus(self, factors: tuple[Factors, ...]) -> Scalar:
        """How far KL(law of the path | kernel) exceeds the system's optimal value."""
        return jnp.zeros_like(self.level)

    @property
    def masses(self) -> tuple[Any, ...]:
        return self.snapshots

    def hidden_weights(self) -> list[Vector]:
        first = jnp.ones(self.steps[0].hidden_size, self.level.dtype)
        return [
            first,
            *(step.hidden_weights(mass) for step, mass in zip(self.steps, self.masses, strict=False)),
        ]

    def unknown(self, potentials: Potentials) -> Vector:
        centred = [part - dot(mass, part) for mass, part in zip(self.masses, potentials, strict=False)]
        return jnp.concatenate([*centred, *potentials[len(centred) :]])

    def _heated(self, heat: Scalar) -> "Chain":
        return eqx.tree_at(lambda chain: chain.steps, self, tuple(step.heated(heat) for step in self.steps))

    def prepare(self) -> Prepared:
        blank, count = self.blank(), len(self.masses)
        eps = jnp.finfo(self.level.dtype).eps

        def absorb(start: Vector, heat: Scalar) -> Callable[[Vector], Sweep]:
            chain = self._heated(heat)

            def sweep(correction: Vector) -> Sweep:
                found = chain.residuals(split_like(blank, start + correction), normalise=True)
                occupied = self._occupied()
                moves = jax.tree.map(lambda has, move: jnp.where(has, move, 0), occupied, found.projections)
                # A constant changes no plan. Left in, rounding would drive the potentials along it.
                centred = jax.tree.map(
                    lambda has, w, move: jnp.where(has, move - dot(w, move) / w.sum(), 0),
                    occupied,
                    found.weights,
                    moves,
                )
                step, errors = self.damping * jnp.concatenate(centred), jnp.stack(found.errors)
                gradient = jnp.concatenate(
                    jax.tree.map(lambda g, w: g - w * (g.sum() / w.sum()), found.gradients, found.weights)
                )
                noise = sum(
                    rounding_error(*both).sum()
                    for both in zip(found.weights[:count], found.potentials[:count], strict=True)
                )
                return Sweep(
                    step=step,
                    gradient=gradient,
                    weight=jnp.concatenate(found.weights) + jnp.abs(gradient),
                    returns=None,
                    longest=jnp.abs(step).max(),
                    potentials=_exact_where_faint(found),
                    error=errors.max(),
                    noise=noise + eps * (4 * count + self.summary.blur / heat),
                    errors=errors,
                    in_range=jnp.isfinite(errors.sum()),
                    infeasible=jnp.array(False),
                )

            return sweep

        return Prepared(jnp.sqrt(jnp.abs(self.summary.variance)), absorb)

    def _occupied(self) -> tuple[Any, ...]:
        """For each potential, where its site has mass."""
        hidden = zip(self.masses[1:], self.blank()[len(self.masses) :], strict=False)
        return *(mass > 0 for mass in self.masses), *(jnp.repeat(m > 0, len(w) // len(m)) for m, w in hidden)

    def _log_ratios(self, potentials: Potentials) -> Potentials:
        return self.residuals(potentials, normalise=False).log_ratios

    def ratios(self, potentials: Potentials) -> Potentials:
        return tuple(map(bounded_ratio, self._log_ratios(potentials)))

    def jacobian(self, potentials: Potentials) -> Callable[[Potentials], Potentials]:
        return jax.linearize(self._log_ratios, potentials)[1]

    def linearise(self, potentials: Potentials) -> Linearised:
        def log_ratios(potentials: Potentials) -> tuple[Potentials, Potentials]:
            return self.residuals(potentials, normalise=False)[1:3]

        logs, jacobian, weights = jax.linearize(log_ratios, potentials, has_aux=True)
        inverse = jnp.asarray(np.linalg.pinv(self.on_constants()), self.level.dtype)

        def solve(rhs: Potentials, krylov: Krylov) -> tuple[Potentials, Effort]:
            means = jnp.stack(
                jax.tree.map(lambda w, part: dot(w, jnp.where(w > 0, part, 0)) / w.sum(), weights, rhs)
            )
            joined, effort = krylov.solve(
                lambda x: jnp.concatenate(jacobian(split_like(rhs, x))),
                jnp.where(jnp.concatenate(weights) > 0, jnp.concatenate(rhs), 0),
                weights,
                None,
            )
            return jax.tree.map(jnp.add, split_like(rhs, joined), tuple(dot(inverse, means))), effort

        return Linearised(tuple(map(bounded_ratio, logs)), weights, solve)

    def complete(self, potentials: Potentials) -> Potentials:
        found = self.residuals(potentials, normalise=False)
        shares = zip(self._occupied(), found.weights, strict=True)
        moves = [jnp.where(has, self.damping * ~visible(weights), 1) for has, weights in shares]
        return jax.tree.map(
            lambda old, share, move: old + share * move, potentials, tuple(moves), found.projections
        )


def bounded_ratio(log_ratio: Vector) -> Vector:
    return jnp.exp(log_ratio.clip(np.log(LEAST_RATIO).item(), -np.log(LEAST_RATIO).item()))


def _exact_where_faint(found: Residuals) -> Potentials:
    """The potentials, made exact where there is next to no mass, since nothing else depends on them there."""
    parts = zip(found.weights, found.potentials, found.projections, found.gradients, strict=True)
    return tuple(jnp.where(visible(w + jnp.abs(g)), old, old + move) for w, old, move, g in parts)


class Path(Chain):
    """Minimise the KL divergence of the law of the whole path. Messages pass backward, then forward."""

    slacks: tuple[Slack | None, ...] = ()  # none, or one for each snapshot

    def _each_slack(self) -> tuple[Slack | None, ...]:
        return self.slacks or (None,) * len(self.masses)

    def _heated(self, heat: Scalar) -> "Path":
        steps = tuple(step.heated(heat) for step in self.steps)
        slacks = tuple(slack and slack.heated(heat) for slack in self.slacks)
        return Path(steps, self.snapshots, self.level, self.summary, slacks)

    def unknown(self, potentials: Potentials) -> Vector:
        return self._centred(potentials)

    def recentred(self, unknown: Vector, heat: Scalar) -> Vector:
        return self._heated(heat)._centred(split_like(self.masses, unknown)) if self.slacks else unknown

    def _centred(self, potentials: Potentials) -> Vector:
        # Where mass is given up a potential is huge, and must not enter the mean.
        parts = zip(potentials, self.masses, self._each_slack(), strict=True)
        return jnp.concatenate(
            [u - dot(tilted(a, -slack.softmin(u, a)[1]) if slack else a, u) for u, a, slack in parts]
        )

    @property
    def damping(self) -> float:
        # The first snapshot is matched exactly. By convexity the others' projections can be averaged.
        return 1 / len(self.steps)

    def on_constants(self) -> np.ndarray:
        return np.ones((len(self.masses),) * 2)

    def _messages(
        self, potentials: Potentials, normalise: bool
    ) -> tuple[Potentials, list[Message], list[Message]]:
        weights = self.hidden_weights()
        last = jnp.zeros_like(potentials[-1], shape=(len(self.masses[-1]), len(weights[-1])))
        legs = list(zip(self.steps, potentials[1:], self.masses[1:], strict=True))
        behind = scan_alike(lambda m, leg: leg[0].backward(m + leg[1][:, None], leg[2]), last, legs[::-1])[
            ::-1
        ]
        if normalise:
            first = exact = -log_sum_hidden(behind[0], weights[0]) - self.level
            if slack := self._each_slack()[0]:
                first = (exact - slack.give * slack.offset) / (1 + slack.give)
                first -= log_sum_hidden((first - exact)[None], self.masses[0])
            potentials = first, *potentials[1:]
        legs = list(zip(self.steps, potentials, weights, self.masses, strict=False))
        first = jnp.zeros_like(behind[0]) + self.level
        return (
            potentials,
            scan_alike(lambda m, leg: leg[0].forward(m + leg[1][:, None], *leg[2:]), first, legs),
            behind,
        )

    def factors(self, potentials: Potentials) -> tuple[Factors, ...]:
        _, ahead, behind = self._messages(potentials, normalise=False)
        return tuple(
            Factors(
                ahead[k] + potentials[k][:, None],
                behind[k + 1] + potentials[k + 1][:, None],
                behind[k],
                ahead[k + 1],
            )
            for k in range(len(self.steps))
        )

    def _shares(self, potentials: Potentials, normalise: bool) -> tuple[Potentials, Potentials]:
        potentials, ahead, behind = self._messages(potentials, normalise)
        parts = zip(potentials, ahead, behind, self.hidden_weights(), strict=True)
        return potentials, tuple(log_sum_hidden((one + other) + u[:, None], w) for u, one, other, w in parts)

    def log_shares(self, potentials: Potentials) -> Potentials:
        """Each marginal over its mass."""
        return self._shares(potentials, normalise=False)[1]

    def residuals(self, potentials: Potentials, normalise: bool) -> Residuals:
        potentials, shares = self._shares(potentials, normalise)
        rows = []
        for mass, potential, log, slack in zip(
            self.masses, potentials, shares, self._each_slack(), strict=True
        ):
            if slack:
                tilt = slack.softmin(potential, mass)[1]
                target = tilted(mass, -tilt)
                gradient, log, projection = (
                    tilted(mass, log) - target,
                    log + tilt,
                    -(log + tilt) / (1 + slack.give),
                )
            else:
                target, gradient, projection = mass, excess(mass, -log), -log
            weight = target if normalise else target * bounded_ratio(log)
            rows.append((log, weight, gradient, projection, jnp.abs(gradient).sum()))
        return Residuals(potentials, *zip(*rows, strict=True))

    def value(self, potentials: Potentials) -> Scalar:
        parts = zip(potentials, self.masses, self._each_slack(), strict=True)
        return jnp.stack([slack.softmin(u, a)[0] if slack else dot(a, u) for u, a, slack in parts]).sum()

    def total(self, potentials: Potentials) -> Scalar:
        return tilted(self.masses[0], self.log_shares(potentials)[0]).sum()

    def expansion(self) -> tuple[Scalar, Flag]:
        value, flat = flat_value(self.summary)
        for mass, slack in zip(self.masses, self._each_slack(), strict=True):
            if slack:
                # Here the series is only of first order.
                size = self.summary.largest + jnp.where(mass > 0, jnp.abs(slack.offset), 0).max()
                value, flat = (
                    value + dot(mass, slack.offset),
                    flat & (size < 3 * jnp.finfo(mass.dtype).eps ** 0.5),
                )
        return value, flat
