"""Snapshots as plain weighted points, for the fits that treat them as samples."""

from typing import NamedTuple

import numpy as np

from .._bridge.rasters import places
from .._inputs.snapshots import Cloud, Snapshot
from .evidence.base import count


def evenly_drawn(weights: np.ndarray, size: int) -> np.ndarray:
    """Indices, each taken as nearly as can be its due number of times."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals, (np.arange(size) + 0.5) / size * totals[-1])


class Census(NamedTuple):
    """The occupied sites of a snapshot, in an order that does not depend on the one given."""

    points: np.ndarray
    shares: np.ndarray
    people: float | None  # if the sites are cells or places: how many they hold, or inf if that is not told

    @staticmethod
    def of(snapshot: Snapshot) -> "Census":
        if not snapshot.dimension:
            raise ValueError("With no evidence, fit needs positions. For states give sb.Flows or sb.Holdout.")
        points, shares = places(snapshot)
        order = np.lexsort((shares, *points.T))
        order = order[shares[order] > 0]
        people = (
            None if isinstance(snapshot, Cloud) else float(np.nan_to_num(count(snapshot.mass), nan=np.inf))
        )
        return Census(points[order], shares[order], people)

    @property
    def size(self) -> float:
        """The number of independent observations."""
        return float(self.people or 1 / (self.shares**2).sum())

    def mean(self) -> np.ndarray:
        return self.shares @ self.points

    def variances(self) -> np.ndarray:
        return self.shares @ (self.points - self.mean()) ** 2

    def drawn(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Points of equal mass."""
        order = rng.permutation(len(self.shares))
        return self.points[order[evenly_drawn(self.shares[order], size)]]

    def halves(self, rng: np.random.Generator) -> np.ndarray:
        """The shares of two independent halves. A lone point, or a density, is in both."""
        if self.people is None:
            first = self.shares * (rng.permutation(len(self.shares)) % 2)
        elif np.isfinite(self.people):
            first = rng.binomial(np.rint(self.shares * self.people).astype(int), 0.5) / self.people
        else:
            first = self.shares / 2
        parts = np.stack([first, (self.shares - first).clip(0)])
        totals = parts.sum(axis=1, keepdims=True)
        return parts / totals if totals.all() else np.stack([self.shares] * 2)
