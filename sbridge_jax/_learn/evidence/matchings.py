"""The exact likelihood of unlabelled particles, which is a sum over all the ways to pair them.

Every pairing uses each Schrödinger factor once, so that sum is exp(-n KL) times the sum of the pairings'
products under the plan. Pairings drawn at one value of the parameters give the second factor at values
nearby, as an importance-weighted mean. Where the weights grow uneven, they are drawn again.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import softmax

from ..._bridge.base import Bridge
from ..._jax.eager import as_array
from ..._numerics.arrays import Scalar
from ..._numerics.logs import LOG_ZERO, log_mass
from ..._solve.problem import Problem
from .base import Appraisal, Evidence, Optimum
from .pairings import draw_pairings

MOST_PARTICLES = 4096  # in a snapshot. Their plan is formed, and differentiated twice
_EVEN_ENOUGH = 0.7  # the effective share of the draws, under their weights


class _Draws(NamedTuple):
    """Pairings over one interval, as cells of `_log_weights`: one for each start, then one for each end."""

    cells: Int[Array, "draws particles"]
    logs: Float[Array, "draws particles"]  # their values when they were drawn

    def gains(self, log_weights: Array) -> Float[Array, " draws"]:
        return (log_weights.ravel()[self.cells] - self.logs).sum(axis=1)


class Matchings(Evidence):
    """`NoDrift`, for particles of equal mass."""

    draws: tuple[_Draws, ...]
    particles: Scalar  # in the first snapshot
    size: np.ndarray

    @staticmethod
    def of(bridge: Bridge, problem: Problem, size: float) -> "Matchings":
        occupied = [np.flatnonzero(np.asarray(snapshot.mass)) for snapshot in problem.snapshots]
        draws = []
        for i in range(len(bridge.intervals)):
            log_weights = np.asarray(_log_weights(bridge, i))
            rows, columns = (np.append(occupied[i + k], log_weights.shape[k] - 1) for k in (0, 1))
            partners = draw_pairings(log_weights[np.ix_(rows, columns)].astype(float))
            # Padding, and an end that has a partner, take the last cell, which is zero.
            cells = np.full((len(partners), sum(log_weights.shape)), log_weights.size - 1, np.int32)
            cells[:, rows[:-1]] = rows[None, :-1] * log_weights.shape[1] + columns[partners]
            newborn = np.ones((len(partners), len(columns)), bool)
            np.put_along_axis(newborn, partners, False, axis=1)
            births = np.where(newborn, rows[-1] * log_weights.shape[1] + columns[None], log_weights.size - 1)
            cells[:, log_weights.shape[0] + columns] = births
            draws.append(_Draws(as_array(cells), as_array(log_weights.ravel()[cells])))
        return Matchings(tuple(draws), jnp.asarray(len(occupied[0]), bridge.cost.dtype), np.array(size))

    def loss(self, bridge: Bridge) -> Scalar:
        gain = 0.0
        for i, draws in enumerate(self.draws):
            gain += jax.nn.logsumexp(draws.gains(_log_weights(bridge, i))) - math.log(len(draws.cells))
            if bridge.unbalanced:
                gain -= bridge.births(i).sum()
        return bridge._cross_entropy() - gain / self.particles

    def sample_size(self, problem: Problem) -> float:
        return float(self.size)

    def appraise(self, optimum: Optimum) -> Appraisal:
        for i, draws in enumerate(self.draws):
            weights = softmax(np.asarray(draws.gains(_log_weights(optimum.bridge, i)), float))
            if 1 / (weights @ weights) < _EVEN_ENOUGH * len(weights):
                return Appraisal(better=Matchings.of(optimum.bridge, optimum.problem, float(self.size)))
        return Appraisal()


def _log_weights(bridge: Bridge, i: int) -> Float[Array, "starts ends"]:
    """The log plan, with a last column for deaths and a last row for births."""
    logs = jnp.pad(jnp.maximum(bridge.log_plan(i), LOG_ZERO), (0, 1), constant_values=LOG_ZERO)
    if bridge.unbalanced:
        logs = logs.at[:-1, -1].set(log_mass(bridge.deaths(i).ravel()))
        logs = logs.at[-1, :-1].set(log_mass(bridge.births(i).ravel()))
    return logs.at[-1, -1].set(0)
