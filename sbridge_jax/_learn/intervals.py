"""Intervals on the cells of a plan, from how the flows of a fit scattered about theirs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._bridge.base import Bridge
from .._references.known import WithKnownCells
from .evidence.base import Evidence, count
from .evidence.flows import Flows
from .scatter import Scatter

Cells = tuple[np.ndarray, np.ndarray, Any]  # counts, their means, and where they are in a plan


def flow_intervals(
    fitted: Bridge, evidence: Sequence[Evidence], bridge: Bridge, i: int, level: float, total: Any
) -> tuple[np.ndarray, np.ndarray]:
    """As `Fit.intervals`."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}.")
    tables = [each for each in evidence if isinstance(each, Flows)]
    if not tables or any(math.isnan(each.size) for each in tables):
        raise ValueError("Intervals need a fit to sb.Flows whose counts are whole numbers, or have a size.")
    if not bridge.converged:
        raise ValueError("This bridge did not converge, so its plan has no intervals.")
    means = np.asarray(bridge.plan(i), float)
    if bridge.unbalanced is None:
        if math.isnan(people := count(bridge.snapshots[:-1][i].mass, total)):
            raise ValueError(
                "The snapshot's masses are not whole numbers. Say how many they are, as `total`."
            )
        means *= people

    seen = [_Table(*table.against(fitted), _estimated(fitted, table.i)) for table in tables]
    wanted = _Table(means, means, _estimated(bridge, i))
    low, high = means.copy(), means.copy()

    moves = _scatter([table.moves() for table in seen], cluster=None)
    _, expected, places = wanted.moves()
    low[places], high[places] = moves.interval(expected, level)

    _, expected, places = wanted.leavers()
    if len(expected):
        least, most = _scatter([table.leavers() for table in seen], moves.cluster).interval(expected, level)
        everyone = means[places] + expected
        low[places], high[places] = (everyone - most).clip(0), everyone - least
    return low, high


def _scatter(tables: Sequence[Cells], cluster: float | None) -> Scatter:
    counts, means = (np.concatenate([cells[part] for cells in tables]) for part in (0, 1))
    if not len(counts):
        raise ValueError("The fit's flows have no cells like this plan's from which to learn their scatter.")
    return Scatter.of(counts, means, cluster)


def _estimated(bridge: Bridge, i: int) -> np.ndarray | bool:
    law = bridge.intervals[i].law
    return ~np.asarray(law.known) if isinstance(law, WithKnownCells) else True


class _Table(NamedTuple):
    counts: np.ndarray  # NaN where unknown
    means: np.ndarray
    estimated: np.ndarray | bool  # and not given

    def _usable(self) -> np.ndarray:
        return self.estimated & ~np.isnan(self.counts) & (self.means > 0)

    def _mostly_stay(self) -> bool:
        rows, columns = self.means.shape
        return bool(rows == columns and self.means.trace() > self.means.sum() / 2)

    def moves(self) -> Cells:
        places = self._usable()
        if self._mostly_stay():
            np.fill_diagonal(places, False)
        return self.counts[places], self.means[places], places

    def leavers(self) -> Cells:
        """Of each region, at the place of its stayers. Those are what is left over, and scatter no more."""
        if not self._mostly_stay():
            return np.zeros(0), np.zeros(0), None
        expected = self.means.sum(axis=1) - self.means.diagonal()
        left = np.where(np.isnan(self.counts), self.means, self.counts).sum(axis=1) - self.counts.diagonal()
        (regions,) = np.nonzero(self._usable().diagonal() & (expected > 0))
        return left[regions], expected[regions], (regions, regions)
