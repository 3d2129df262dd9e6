"""Minimising a smooth loss with no learning rate, where each value costs a solve and may fail."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

_SCAN_FACTOR = math.log(4)
_SCAN_NEAR = 4
_SCAN_LOW = -2
_SCAN_FAR = 20
_LONGEST_LOG_MOVE = 2.0
_WINDOW, _LEAST_GAIN = 20, 1e-3  # over this many steps, in nats for each observation

_LBFGS = optax.scale_by_lbfgs(memory_size=20)
_precondition = jax.jit(_LBFGS.update)

_MOST_TRIALS = 16  # along one line
_WOLFE = 0.9  # the strong Wolfe condition: a step must cut the slope to this share, as is usual for BFGS


class Point(NamedTuple):
    coordinates: np.ndarray
    loss: float  # inf if the loss or its gradient could not be computed
    gradient: np.ndarray
    warm: Any  # what makes the next evaluation cheap


class Search(NamedTuple):
    evaluate: Callable[..., Point]  # of the coordinates and a warm start
    logarithmic: np.ndarray
    eps: float

    def _noise(self, point: Point) -> float:
        return self.eps**0.7 * (1 + abs(point.loss))

    def scan(self, start: np.ndarray, warm: Any, axis: int, from_below: bool) -> Point:
        """Roughly the best value of one logarithmic coordinate.

        Far from its optimum a likelihood is flat, and at small epsilon also rough, so slopes cannot be
        trusted there. Coming down from above meets the smooth optimum first, and warms each solve.
        Where large values are the dear ones, the scan starts `from_below` and climbs.
        """

        def at(rung: int, warm: Any) -> Point:
            return self.evaluate(start + rung * _SCAN_FACTOR * (np.arange(len(start)) == axis), warm)

        first = _SCAN_LOW if from_below else _SCAN_NEAR
        best = top = last = at(first, warm)
        for rung in range(first - 1, -_SCAN_FAR, -1):
            last = at(rung, last.warm)
            gain = best.loss - last.loss
            best = last if gain > 0 else best
            if best.loss < math.inf and gain < self._noise(best) * (-1 if rung > -_SCAN_NEAR else 1):
                break
            if last.loss == math.inf and rung <= -_SCAN_NEAR:
                break
        for rung in range(first + 1, _SCAN_FAR) if best is top else ():
            last = at(rung, best.warm)
            if best.loss < math.inf and last.loss > best.loss - self._noise(best):
                break
            best = last
        return best

    def flat_at(self, point: Point) -> np.ndarray:
        """Which logarithmic coordinates can move a whole rung, one way or the other, at no loss."""
        flat = np.zeros_like(self.logarithmic)
        for axis in np.flatnonzero(self.logarithmic):
            move = _SCAN_FACTOR * (np.arange(len(flat)) == axis)
            losses = [self.evaluate(point.coordinates + sign * move, point.warm).loss for sign in (1, -1)]
            flat[axis] = min(losses) < point.loss + self._noise(point)
        return flat

    def descend(self, point: Point, max_steps: int) -> tuple[Point, int]:
        """L-BFGS until it stops gaining. It returns `max_steps` only if it had not."""
        state = _LBFGS.init(point.gradient)
        losses = [point.loss]
        for step in range(max_steps):
            update, state = _precondition(
                point.gradient, state, point.coordinates.astype(point.gradient.dtype)
            )
            moved = self.along(point, -np.asarray(update, float))
            if moved is None:
                return point, step
            short = np.abs(moved.coordinates - point.coordinates).max() < self.eps**0.45
            point = moved
            losses.append(point.loss)
            if short or (step >= _WINDOW and losses[-_WINDOW] - point.loss < _LEAST_GAIN):
                return point, step
        return point, max_steps

    def along(self, point: Point, direction: np.ndarray) -> Point | None:
        """A point on the line where the slope has flattened, or None if nothing is better.

        Near the optimum values differ by less than their rounding, so slopes decide.
        """
        slope = point.gradient @ direction
        found = None
        if not slope < 0:
            return None
        longest = _LONGEST_LOG_MOVE / np.abs(direction[self.logarithmic]).max(initial=1e-30)
        low = 0.0
        high = math.inf
        length = min(1.0, longest)
        for _ in range(_MOST_TRIALS):
            trial = self.evaluate(point.coordinates + length * direction, point.warm)
            flattened = (trial.gradient @ direction) / slope
            if not (trial.loss <= point.loss + self._noise(point) and flattened > -_WOLFE):
                high = length
            elif flattened > _WOLFE and length < longest:
                low, found = length, trial
            else:
                return trial
            if (high - low) * np.abs(direction).max() < self.eps**0.5:
                break
            length = min(8 * length, longest) if high == math.inf else (low + high) / (2 if low else 4)
        return found
