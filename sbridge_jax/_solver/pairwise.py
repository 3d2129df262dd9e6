"""The objective of Chen, Conforti, Georgiou and Ripani (arXiv:1902.08319), section 4.

It minimises the sum of each step's KL divergence, over couplings that agree on the states that they share.
At an inner snapshot the two couplings have the log scalings u + w and u - w: u(x) holds the position
marginal, and w(x, v) makes them agree. The hidden index must have unit weights.
"""

import jax
import jax.numpy as jnp
import numpy as np

from .._alike import map_alike
from .._arrays import Scalar, dot, log_mass
from .._kernels.steps import Message
from .chain import Chain, Factors, Residuals, bounded_ratio
from .system import Potentials, excess


def _over_hidden(message: Message) -> jax.Array:
    return jax.nn.logsumexp(message, axis=1)


class Pairwise(Chain):
    @property
    def damping(self) -> float:
        # Projections at every other snapshot are independent, and the two sets can be averaged.
        return 0.5

    def blank(self) -> Potentials:
        inner = zip(self.masses[1:], self.steps[1:], strict=False)
        return super().blank() + tuple(
            jnp.zeros_like(m, shape=len(m) * step.hidden_size) for m, step in inner
        )

    def _sides(self) -> np.ndarray:
        """How each potential's constant enters each step's log mass."""
        legs = np.arange(len(self.steps))[:, None]
        knots = np.arange(len(self.masses))[None]
        return np.hstack(
            [
                (knots == legs) + 1.0 * (knots == legs + 1),
                ((knots == legs + 1) - 1.0 * (knots == legs))[:, 1:-1],
            ]
        )

    def on_constants(self) -> np.ndarray:
        sides = self._sides()
        return (sides / np.abs(sides).sum(axis=0)).T @ sides

    def value(self, potentials: Potentials) -> Scalar:
        inner = [dot(mass, u) for mass, u in zip(self.masses[1:-1], potentials[1:], strict=False)]
        return sum(inner, super().value(potentials))

    def total(self, potentials: Potentials) -> Scalar:
        pairs = zip(self.masses, self.factors(potentials), strict=False)
        return jnp.stack(
            [dot(mass, bounded_ratio(_over_hidden(f.start + f.behind))) for mass, f in pairs]
        ).sum()

    def factors(self, potentials: Potentials) -> tuple[Factors, ...]:
        count, hidden = len(self.masses), self.steps[0].hidden_size
        u = [jnp.broadcast_to(part[:, None], (len(part), hidden)) for part in potentials[:count]]
        w = [-self.level, *(part.reshape(-1, hidden) for part in potentials[count:]), 0]

        def carry(leg: tuple) -> Factors:
            step, start, end, a, b = leg
            return Factors(start, end, step.backward(end, b), step.forward(start, jnp.ones_like(start[0]), a))

        legs = [
            (step, u[k] - w[k], u[k + 1] + w[k + 1], *self.masses[k : k + 2])
            for k, step in enumerate(self.steps)
        ]
        return tuple(map_alike(carry, legs))

    def residuals(self, potentials: Potentials, normalise: bool) -> Residuals:
        factors, count = self.factors(potentials), len(self.masses)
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
            sides, log_a = 1 + (0 < k < count - 1), log_mass(mass)[:, None]
            left, right, gap = _over_hidden(before), _over_hidden(after), (before - after) / 2
            log_ratio = jnp.logaddexp(left, right) - np.log(2).item()
            weight = sides * mass * (1 if normalise else bounded_ratio(log_ratio))
            observed.append(
                (log_ratio, weight, sides * excess(mass, -log_ratio), -_over_hidden((before + after) / 2))
            )
            errors.append(jnp.maximum(*(jnp.abs(excess(mass, -side)).sum() for side in (left, right))))
            if sides == 2:
                one, other = (jnp.exp(jnp.minimum(side + log_a, 1)).ravel() for side in (before, after))
                tied.append((gap.ravel(), one + other, one - other, -gap.ravel()))
                errors[-1] = jnp.maximum(errors[-1], jnp.abs(one - other).sum())
        logs, weights, gradients, projections = zip(*observed, *tied, strict=True)
        return Residuals(potentials, logs, weights, gradients, projections, tuple(errors))

    def surplus(self, factors: tuple[Factors, ...]) -> Scalar:
        # The objective counts the entropy of each inner velocity twice.
        total = jnp.zeros_like(self.level)
        for mass, leg in zip(self.masses[1:], factors[1:], strict=False):
            log_law = jax.nn.log_softmax(leg.start + leg.behind, axis=1)
            total -= dot(mass, (jnp.exp(log_law) * log_law).sum(axis=1))
        return total
