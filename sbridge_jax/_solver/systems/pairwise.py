"""The objective of Chen, Conforti, Georgiou and Ripani (arXiv:1902.08319), section 4.

It minimises the sum of each step's KL divergence, over couplings that agree on the states that they share.
At an inner snapshot the two couplings have the log scalings u + w and u - w: u(x) holds the position
marginal, and w(x, v) makes them agree. The hidden index must have unit weights.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._jax.alike import map_alike
from ..._kernels.base import Summary
from ..._kernels.hidden.base import Message, Step
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import log_mass
from .base import Potentials
from .chain import Chain, Factors, Residuals, bounded_ratio
from .marginals import Marginal, excess


def _over_hidden(message: Message) -> jax.Array:
    return jax.nn.logsumexp(message, axis=1)


class Pairwise(Chain):
    steps: tuple[Step, ...]
    marginals: tuple[Marginal, ...]  # each `Matched`
    level: Scalar  # a constant in the log kernel

    @property
    def masses(self) -> tuple[Vector, ...]:
        return tuple(marginal.mass for marginal in self.marginals)

    @property
    def damping(self) -> float:
        # Projections at every other snapshot are independent, and the two sets can be averaged.
        return 0.5

    def occupied(self) -> tuple[Array, ...]:
        sites = [mass > 0 for mass in self.masses]
        return *sites, *(jnp.repeat(inner, self.steps[0].hidden_size) for inner in sites[1:-1])

    def _sides(self) -> np.ndarray:
        """How each potential's constant enters each step's log mass."""
        intervals = np.arange(len(self.steps))[:, None]
        knots = np.arange(len(self.masses))[None]
        return np.hstack(
            [
                (knots == intervals) + 1.0 * (knots == intervals + 1),
                ((knots == intervals + 1) - 1.0 * (knots == intervals))[:, 1:-1],
            ]
        )

    def on_constants(self) -> np.ndarray:
        sides = self._sides()
        return (sides / np.abs(sides).sum(axis=0)).T @ sides

    def value(self, potentials: Potentials) -> Scalar:
        means = jnp.stack(list(map(dot, self.masses, potentials)))
        return means.sum() + means[1:-1].sum()

    def total(self, potentials: Potentials) -> Scalar:
        pairs = zip(self.masses, self.factors(potentials), strict=False)
        return jnp.stack(
            [dot(mass, bounded_ratio(_over_hidden(f.start + f.behind))) for mass, f in pairs]
        ).sum()

    def factors(self, potentials: Potentials) -> tuple[Factors, ...]:
        count = len(self.masses)
        hidden = self.steps[0].hidden_size
        u = [jnp.broadcast_to(part[:, None], (len(part), hidden)) for part in potentials[:count]]
        w = [-self.level, *(part.reshape(-1, hidden) for part in potentials[count:]), 0]

        def carry(interval: tuple) -> Factors:
            step, start, end, a, b = interval
            return Factors(start, end, step.backward(end, b), step.forward(start, jnp.ones_like(start[0]), a))

        intervals = [
            (step, u[k] - w[k], u[k + 1] + w[k + 1], *self.masses[k : k + 2])
            for k, step in enumerate(self.steps)
        ]
        return tuple(map_alike(carry, intervals))

    def residuals(self, potentials: Potentials, normalise: bool) -> Residuals:
        factors = self.factors(potentials)
        count = len(self.masses)
        leaving, arriving = [f.start + f.behind for f in factors], [f.end + f.ahead for f in factors]
        if normalise:
            totals = [
                jax.nn.logsumexp(m + log_mass(a)[:, None]) for m, a in zip(leaving, self.masses, strict=False)
            ]
            leaving, arriving = (jax.tree.map(jnp.subtract, side, totals) for side in (leaving, arriving))
            # Each step's constant goes to the scaling at its end.
            halves = [total / 2 for total in totals[:-1]]
            potentials = jax.tree.map(jnp.subtract, potentials, (0, *halves, totals[-1], *halves))
        # An end has one coupling, which stands for both.
        knots = zip(self.masses, [leaving[0], *arriving], [*leaving, arriving[-1]], strict=True)
        observed, tied, errors = [], [], []
        for k, (mass, before, after) in enumerate(knots):
            sides = 1 + (0 < k < count - 1)
            log_a = log_mass(mass)[:, None]
            left = _over_hidden(before)
            right = _over_hidden(after)
            gap = (before - after) / 2
            log_ratio = jnp.logaddexp(left, right) - math.log(2)
            weight = sides * mass * (1 if normalise else bounded_ratio(log_ratio))
            observed.append(
                (log_ratio, weight, sides * excess(mass, log_ratio), -_over_hidden((before + after) / 2))
            )
            errors.append(jnp.maximum(*(jnp.abs(excess(mass, side)).sum() for side in (left, right))))
            if sides == 2:
                one, other = (jnp.exp(jnp.minimum(side + log_a, 1)).ravel() for side in (before, after))
                tied.append((gap.ravel(), one + other, one - other, -gap.ravel()))
                errors[-1] = jnp.maximum(errors[-1], jnp.abs(one - other).sum())
        logs, weights, gradients, projections = zip(*observed, *tied, strict=True)
        return Residuals(potentials, logs, weights, gradients, projections, tuple(errors))

    def path_value(self, optimum: Scalar, factors: tuple[Factors, ...], summary: Summary) -> Scalar:
        # The objective counts the entropy of each inner velocity twice.
        for mass, interval in zip(self.masses[1:], factors[1:], strict=False):
            log_law = jax.nn.log_softmax(interval.start + interval.behind, axis=1)
            optimum -= dot(mass, (jnp.exp(log_law) * log_law).sum(axis=1))
        return optimum
