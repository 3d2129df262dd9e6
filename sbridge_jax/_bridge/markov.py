"""The result of a solve under a reference with no inertia."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._jax.eager import constant, on_host
from .._numerics.arrays import Scalar, dot
from .._references.diffusion.base import Diffusion
from .._references.diffusion.killed_transition import KilledTransition
from .._references.known import WithKnownCells
from . import lineages, readouts
from .base import Bridge
from .paths import sample_paths
from .timeline import Timeline, on_sites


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

    def sample(
        self, key: PRNGKeyArray, num: Any, times: Any = None, *, start: Any = None, weighted: bool = False
    ) -> Any:
        start = None if start is None else self._start(start)
        timeline = self._whole_lines(self._padded_timeline(key, times, start))
        return self._drawn(sample_paths, timeline, key, num, times, start, weighted)

    def _start(self, start: Any) -> Any:
        """Points, if paths can start anywhere, and else the indices of sites."""
        reader = self._reader()
        if not self.snapshots[0].dimension:
            return reader.states(start)
        points: Any = reader.starting_points(start).unlabelled()
        in_cells = isinstance(self._law, KilledTransition)
        return (
            points if isinstance(self._law, Diffusion) and not in_cells else reader.sites_at(points, in_cells)
        )

    def _whole_lines(self, timeline: Timeline) -> Timeline:
        """With each choice weighted by the lines that go on from it to the last snapshot."""
        count = len(self.intervals)
        shares = [
            lineages.passed_on(timeline._replace(snapshots=self.snapshots), self.unbalanced, k, forward=True)
            for k in range(1, count)
        ]
        if not shares or shares[0] is None:
            return timeline
        arrivals: list[Any] = [np.ones(self.snapshots[-1].mass.size, self.cost.dtype)]
        for i in reversed(range(count)):
            lines = on_host(self._step_means(arrivals[0][:, None], i, forward=True))[:, 0]
            lines = lines * shares[i - 1] if i else lines
            arrivals.insert(0, lines / constant(lines.max()))
        return lineages.weighted_by(timeline, arrivals[0], arrivals[1:])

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
