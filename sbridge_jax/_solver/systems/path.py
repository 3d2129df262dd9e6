"""The exact objective on a chain: the KL divergence of the law of the whole path."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._jax.alike import scan_alike, vmap_alike
from ..._kernels.base import Summary
from ..._kernels.hidden.base import Message, Step, log_sum_hidden
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import tilted
from .base import Potentials
from .chain import Chain, Factors, Residuals, bounded_ratio
from .marginals import Marginal, by_series_if_flat


class Path(Chain):
    """Messages pass backward, then forward."""

    steps: tuple[Step, ...]
    marginals: tuple[Marginal, ...]
    level: Scalar  # a constant in the log kernel

    @property
    def damping(self) -> float:
        # The first snapshot is matched exactly. By convexity the others' projections can be averaged.
        return 1 / len(self.steps)

    def occupied(self) -> tuple[Array, ...]:
        return tuple(marginal.mass > 0 for marginal in self.marginals)

    def on_constants(self) -> np.ndarray:
        return np.ones((len(self.marginals),) * 2)

    def hidden_weights(self) -> list[Vector]:
        """The measure on the hidden index at each snapshot."""
        first = jnp.ones(self.steps[0].hidden_size, self.level.dtype)
        pairs = zip(self.steps, self.marginals, strict=False)
        return [first, *(step.hidden_weights(marginal.mass) for step, marginal in pairs)]

    def _messages(
        self, potentials: Potentials, normalise: bool
    ) -> tuple[Potentials, list[Message], list[Message]]:
        """The potentials, and the messages that reach each snapshot from the start and from the end."""

        def backward(message: Message, interval: tuple) -> Message:
            step, potential, mass = interval
            return step.backward(message + potential[:, None], mass)

        def forward(message: Message, interval: tuple) -> Message:
            step, potential, weights, mass = interval
            return step.forward(message + potential[:, None], weights, mass)

        masses = [marginal.mass for marginal in self.marginals]
        weights = self.hidden_weights()
        last = jnp.zeros_like(potentials[-1], shape=(len(masses[-1]), len(weights[-1])))
        intervals = list(zip(self.steps, potentials[1:], masses[1:], strict=True))
        behind = scan_alike(backward, last, intervals[::-1])[::-1]
        if normalise:
            log_sums = log_sum_hidden(behind[0], weights[0]) + self.level
            potentials = self.marginals[0].prox(log_sums).potential, *potentials[1:]
        intervals = list(zip(self.steps, potentials, weights, masses, strict=False))
        return potentials, scan_alike(forward, jnp.zeros_like(behind[0]) + self.level, intervals), behind

    def factors(self, potentials: Potentials) -> tuple[Factors, ...]:
        _, ahead, behind = self._messages(potentials, normalise=False)
        return tuple(
            Factors(
                start=ahead[k] + potentials[k][:, None],
                end=behind[k + 1] + potentials[k + 1][:, None],
                behind=behind[k],
                ahead=ahead[k + 1],
            )
            for k in range(len(self.steps))
        )

    def _shares(self, potentials: Potentials, normalise: bool) -> tuple[Potentials, Potentials]:
        potentials, ahead, behind = self._messages(potentials, normalise)

        def log_share(potential: Vector, ahead: Message, behind: Message, weights: Vector) -> Vector:
            return log_sum_hidden((ahead + behind) + potential[:, None], weights)

        return potentials, vmap_alike(log_share, potentials, ahead, behind, self.hidden_weights())

    def log_shares(self, potentials: Potentials) -> Potentials:
        """The log of each marginal over its mass."""
        return self._shares(potentials, normalise=False)[1]

    def residuals(self, potentials: Potentials, normalise: bool) -> Residuals:
        potentials, log_shares = self._shares(potentials, normalise)

        def of(marginal: Marginal, potential: Vector, log_share: Vector) -> tuple:
            target, log_ratio, gradient, step = marginal.residual(potential, log_share)
            weight = target.mass * (1 if normalise else bounded_ratio(log_ratio))
            return log_ratio, weight, gradient, step, jnp.abs(gradient).sum()

        return Residuals(
            potentials, *zip(*vmap_alike(of, self.marginals, potentials, log_shares), strict=True)
        )

    def value(self, potentials: Potentials) -> Scalar:
        return jnp.stack(vmap_alike(lambda each, at: each.dual(at), self.marginals, potentials)).sum()

    def total(self, potentials: Potentials) -> Scalar:
        return tilted(self.marginals[0].mass, self.log_shares(potentials)[0]).sum()

    def path_value(self, optimum: Scalar, factors: tuple[Factors, ...], summary: Summary) -> Scalar:
        return by_series_if_flat(optimum, summary, self.marginals)
