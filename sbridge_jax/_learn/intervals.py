"""Intervals on the cells of a plan, from how the flows of a fit scattered about theirs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from .._bridge.base import Bridge
from .._references.known import WithKnownCells
from .evidence.base import Evidence, count
from .evidence.flows import Flows
from .scatter import Cells, Scatter

_MOST_MISSES = 1.5  # times as many as the level allows, beyond chance
_ROUNDINGS = 8  # of a cell on its way through the plan, which an interval must allow for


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
    moves = Cells(*map(np.concatenate, zip(*(table.cells(table.moves()) for table in seen), strict=True)))
    if not len(moves.means):
        raise ValueError("The fit's flows have no estimated moves from which to learn their scatter.")
    scatter = Scatter.of(moves)
    _check_own_coverage(seen, moves, scatter, level)

    low, high = means.copy(), means.copy()
    places = wanted.moves()
    low[places], high[places] = scatter.interval(wanted.cells(places), level)
    places = wanted.stayers()
    if places.any():
        spreads = _inflation(seen, scatter) * wanted.stayer_spreads(scatter)
        margins = ndtri((1 + level) / 2) * spreads
        low[places], high[places] = (means[places] - margins).clip(0), means[places] + margins
    slack = _ROUNDINGS * float(np.finfo(bridge.cost.dtype).eps)
    return low * (1 - slack), high * (1 + slack)


def _check_own_coverage(tables: Sequence["_Table"], moves: Cells, scatter: Scatter, level: float) -> None:
    low, high = scatter.interval(moves, level)
    missed = np.count_nonzero((moves.counts < low) | (moves.counts > high))
    missed += sum(np.count_nonzero((table.counts > 0) & (table.means == 0)) for table in tables)
    expected = (1 - level) * len(low)
    if missed > _MOST_MISSES * expected + 3 * math.sqrt(expected) + 1:
        raise ValueError(
            "The reference is too far from its flows for intervals: they would miss many of its own cells. "
            "Fit a closer one, such as sb.Jump.gravity or sb.LogLinear."
        )


def _inflation(tables: Sequence["_Table"], scatter: Scatter) -> float:
    """Of the stayers' errors over their `stayer_spreads`. It is 1 if a fit has matched each region's."""
    errors = []
    for table in tables:
        if (places := table.stayers()).any() and not (cells := table.cells(places)).fit_too_closely():
            errors.append((cells.counts - cells.means) / table.stayer_spreads(scatter))
    return math.sqrt((np.concatenate(errors) ** 2).mean()) if errors else 1.0


def _estimated(bridge: Bridge, i: int) -> np.ndarray | bool:
    law = bridge.intervals[i].law
    return ~np.asarray(law.known) if isinstance(law, WithKnownCells) else True


class _Table(NamedTuple):
    counts: np.ndarray  # NaN where unknown
    means: np.ndarray
    estimated: np.ndarray | bool  # and not given

    def _usable(self) -> np.ndarray:
        return self.estimated & ~np.isnan(self.counts) & (self.means > 0)

    def _own_places(self) -> np.ndarray:
        """The diagonal, if most people stay."""
        rows, columns = self.means.shape
        return np.eye(rows, columns, dtype=bool) & (
            rows == columns and self.means.trace() > self.means.sum() / 2
        )

    def moves(self) -> np.ndarray:
        return self._usable() & ~self._own_places()

    def stayers(self) -> np.ndarray:
        return self._usable() & self._own_places() & self.moves().any(axis=1, keepdims=True)

    def cells(self, places: np.ndarray) -> Cells:
        return Cells(self.counts[places], self.means[places], self.means[places] / self.means.sum())

    def stayer_spreads(self, scatter: Scatter) -> np.ndarray:
        """Those who stay are what is left over, and so scatter as the sum of their region's moves."""
        variances = scatter.variances(np.where(self.estimated & ~self._own_places(), self.means, 0))
        return np.sqrt(variances.sum(axis=1))[self.stayers().diagonal()]
