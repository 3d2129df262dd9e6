"""The result of a solve under a reference with no inertia."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics.arrays import Scalar, dot
from .._references.known import WithKnownCells
from . import readouts
from .base import Bridge
from .paths import sample_paths
from .timeline import on_sites


class MarkovBridge(Bridge):
    """The `Bridge` of a process whose whole state is observed."""

    @property
    def kl(self) -> Scalar:
        return self._settle(*readouts.kl(self._closed("kl")._timeline(), self.cost))

    def transport_cost(self, i: int = 0) -> Scalar:
        return self._counted(readouts.mean_action(self._factored("transport_cost")._interval(i)), i)

    def log_factors(self, i: int = 0) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        forward, backward = self._vouch(
            readouts.log_factors(self._factored("log_factors")._interval(i), self._log_total(i))
        )
        start, end = self._ends(i)
        return on_sites(start, forward), on_sites(end, backward)

    def log_factors_at(self, t: Any, points: Any) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
        return self._at_points(readouts.log_factors_at, t, points)

    def drift(self, t: Any, points: Any) -> Float[Array, "k d"]:
        return self._at_points(readouts.drift, t, points, backward=False)

    def backward_drift(self, t: Any, points: Any) -> Float[Array, "k d"]:
        return self._at_points(readouts.drift, t, points, backward=True)

    def sample(self, key: PRNGKeyArray, num: Any, times: Any = None, *, weighted: bool = False) -> Any:
        if self.unbalanced and self.unbalanced.deaths and len(self.intervals) > 1:
            raise ValueError("Under BirthDeath each pair of snapshots has its own survivors. Solve one pair.")
        return self._drawn(sample_paths, self._padded_timeline(key, times), key, num, times, weighted)

    def _factored(self, name: str) -> "MarkovBridge":
        if isinstance(self._law, WithKnownCells):
            raise ValueError(
                f"{name} needs a plan that is the kernel times two factors. Known cells are not."
            )
        return self

    def _cross_entropy(self) -> Scalar:
        if self.unbalanced and self.unbalanced.divergences:
            sizes = jnp.stack(self.unbalanced.sizes)
            return self._vouch(dot(sizes / sizes[0], jnp.stack(self.unbalanced.divergences)))
        return self._settle(*readouts.cross_entropy(self._closed("NoDrift")._timeline(), self.cost))
