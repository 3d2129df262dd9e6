"""The result of a fit."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from .._bridge.base import Bridge
from .._inputs.failures import Status
from .._inputs.labels import with_labels
from .._references.base import Reference
from .evidence.base import Evidence
from .intervals import flow_intervals
from .objective import Objective


class Curve(NamedTuple):
    """The likelihood along one parameter. `interval` covers it 95% of the time."""

    name: str
    values: np.ndarray
    log_likelihood: np.ndarray
    estimate: float
    stderr: float
    interval: tuple[float, float]


class Found(NamedTuple):
    objective: Objective
    coordinates: np.ndarray
    errors: np.ndarray
    size: float
    evidence: tuple[Evidence, ...]  # as it was given, but for its labels
    selection: Any  # what `where` returns, with the path of each part in its place


class Fit(eqx.Module):
    """The result of `fit`.

    Attributes:
        reference: the reference with the fitted parameters.
        stderr: their standard errors, in the structure that `where` returns. One is inf if the evidence
            does not pin that parameter down. It is NaN if the sample size is unknown, or if there are
            more than 100 parameters. With no evidence it is None.
        identified: whether every parameter was found to be pinned down.
        status: how the fit ended.
        loss: the negative log likelihood of an observation, on average and up to a constant. With no
            evidence it is the least of the `scores`, or if there is none a `Drift`'s misfit.
        penalty: with `penalty=True`, that of the soft snapshots.
        scores: with no evidence, each reference's distance to the snapshots that were left out, in their
            deviations. It is inf if its solves failed, and NaN if none was left out.
        steps: the optimiser's steps.
        bridge: the bridge under the fitted reference.

    >>> found = sb.fit([[1, 1], [1, 1]], sb.Gibbs([[0, 1], [1, 0]]), sb.Flows([[9, 0], [0, 9]]), throw=False)
    >>> found.status, float(found.stderr)  # nobody moved, so any small epsilon will do
    (<Status.unidentified: 5>, inf)
    """

    reference: Reference
    stderr: Any
    identified: bool
    status: Status
    loss: float
    steps: int
    penalty: float | None
    scores: tuple[float, ...]
    bridge: Bridge = eqx.field(repr=False)
    _optimum: Found | None = eqx.field(repr=False)

    def _likelihood(self, name: str) -> Found:
        if self._optimum is None:
            raise ValueError(f"{name} needs a likelihood, and a fit with no evidence has none.")
        return self._optimum

    @property
    def converged(self) -> bool:
        """Whether the fit found an optimum, and every scalar parameter is pinned down."""
        return self.status == Status.converged

    def intervals(
        self, bridge: Bridge | None = None, level: float = 0.9, *, i: int = 0, total: Any = None
    ) -> tuple[Any, Any]:
        """For each cell of `bridge.plan(i)`, the least and the most people that may really have moved so.

        They are learnt from how the fit's `Flows` scatter about their own plan, and so count chance,
        clustered sampling and the misfit of the reference. Over the cells, a share `level` should be right.
        If the bridge has labels, they are DataFrames.

        Args:
            bridge: one under the fitted reference, such as for a later year. By default the fit's own.
            total: how many people it carries. By default its first snapshot's total, if the masses are whole.

        >>> counts = np.array([[800, 150, 50], [160, 700, 140], [40, 170, 790]])
        >>> line = sb.Gibbs([[0, 1, 2], [1, 0, 1], [2, 1, 0]])
        >>> low, high = sb.fit([counts.sum(1), counts.sum(0)], line, sb.Flows(counts)).intervals()
        >>> bool(low[0, 1] < 150 < high[0, 1] < 200)
        True
        """
        bridge = self.bridge if bridge is None else bridge
        ends = flow_intervals(
            self.bridge, self._likelihood("intervals").objective.evidence, bridge, i, level, total
        )
        axes = tuple(each.labels and each.labels.flat() for each in bridge._ends(i))
        if all(each is None or each.are_default for each in axes):
            return ends
        return with_labels(ends[0], axes), with_labels(ends[1], axes)

    def curve(self, index: int = 0) -> Curve:
        """The log likelihood around the fit along parameter number `index`, with the others held still.

        Parameters are counted entry by entry, in the order of the reference's leaves. The likelihood is 0
        at the fit, and NaN where a solve fails. If the sample size is unknown, it is that of one observation.

        >>> counts = np.array([[80, 20], [20, 80]])
        >>> found = sb.fit([counts.sum(1), counts.sum(0)], sb.Gibbs([[0, 1], [1, 0]]), sb.Flows(counts))
        >>> [round(end, 1) for end in found.curve().interval]
        [0.6, 0.9]
        """
        objective, best, errors, size, *_ = self._likelihood("curve")
        if not 0 <= index < len(best):
            raise IndexError(f"index = {index} is out of range: the fit has {len(best)} parameters.")
        chart = objective.chart
        error = errors[index]
        along = np.arange(len(best)) == index
        low, high = (-4 * error, 4 * error) if np.isfinite(error) else (-1, 1)
        if error == np.inf:
            # The search may have run far along a plateau, whose edge lies back toward the start.
            low = min(-3, -best[index] - 1)
            high = max(3, -best[index] + 1)

        def value(offset: float) -> float:
            return float(chart.values_of(chart.at(best + np.where(along, offset, 0)))[index])

        # From the top down, since a larger epsilon is the better warm start.
        offsets = np.linspace(high, low, 25)
        losses = []
        warm = self.bridge
        for offset in offsets:
            objective, point = objective.evaluate(best + offset * along, warm, objective.compiled_once)
            losses = [point.loss if point.loss < math.inf else math.nan, *losses]
            warm = point.warm
        least = objective.evaluate(best, self.bridge, objective.compiled_once)[1].loss
        gains = np.nan_to_num(size, nan=1) * (least - np.array(losses))
        values = np.array([value(offset) for offset in offsets[::-1]])
        estimate = value(0.0)
        stderr = float(chart.values_of(chart.errors(best, errors))[index])
        return Curve(
            chart.names[index], values, gains, estimate, stderr, (value(-1.96 * error), value(1.96 * error))
        )
