"""When a stage ends, and when a solve does."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp

from .._inputs.failures import Status
from .._numerics.arrays import Count, Flag, Scalar, choose
from .methods import Method
from .systems.base import Sweep

# Statuses that are not final. The final ones are those of `Status`, and `OUT_OF_RANGE`.
SWEEP = -1
ABSORB = -2  # the potentials have left the range of the absorbed kernel
LOWER_SCALE = -3
RESTART = -4  # a warm start was so poor that annealing is quicker
OUT_OF_RANGE = 100  # even straight after absorbing

_NOISE_MARGIN = 3  # a tolerance is within reach if it is this many times the rounding
_NOISE_FLOOR = 4  # an error that stalls within this many times the rounding will not fall further
_PROGRESS = 0.9  # an error must fall by this factor to count as falling
_PATIENCE = 200  # sweeps without progress, and half as many as the stage has had, before giving up
_STAGE_TOL = 1e-2  # a stage before the last only gives a start, whose error is about this anyway
_STAGE_EASING = 10  # or this many times the tolerance, if that is less: small exchanges are then set early
_STAGE_STEPS = 100  # a stage that takes more is as hard as the next
_POOR_START = 0.3  # an L1 error


class Settings(eqx.Module):
    """When to stop, and what to report on the way."""

    method: Method
    tol: Scalar
    eased_tol: Scalar  # how far rounding may raise `tol`
    max_steps: Count
    history: int = eqx.field(static=True, default=0)  # the most steps to record
    progress: bool = eqx.field(static=True, default=False)
    thorough: bool = eqx.field(static=True, default=False)  # see `FixedPoint`


class Progress(NamedTuple):
    """How far one member of a batch has come."""

    status: Count
    steps: Count
    error: Scalar  # of the potentials that it would return, rounding included
    stage_steps: Count  # at this epsilon scale
    least_error: Scalar  # likewise
    stalled: Count  # sweeps since that last fell
    within: Flag  # the last trial was within the tolerance
    absorbed: Flag  # there has been no sweep since

    @staticmethod
    def start(dtype: Any) -> "Progress":
        return Progress(
            status=jnp.int32(ABSORB),
            steps=jnp.int32(0),
            error=jnp.array(jnp.inf, dtype),
            stage_steps=jnp.int32(0),
            least_error=jnp.array(jnp.inf, dtype),
            stalled=jnp.int32(0),
            within=jnp.array(False),
            absorbed=jnp.array(True),
        )


class Judgement(NamedTuple):
    progress: Progress
    counts: Flag  # the sweep is a step of this member
    keep: Flag  # its potentials are the ones to return
    within: Flag  # the tolerance


def judge(
    before: Progress, sweep: Sweep, settings: Settings, last_stage: Flag, may_restart: Flag, form: Count
) -> Judgement:
    """Decide from the sweep at the present trial, which took the given `form`, whether to go on."""
    first = before.stage_steps == 0
    steps = before.steps + 1
    error = sweep.error + sweep.noise
    tol = jnp.clip(_NOISE_MARGIN * sweep.noise, settings.tol, settings.eased_tol)
    within = last_stage & (error <= tol)
    out_of_steps = steps >= settings.max_steps
    # An L1 error cannot see tiny masses. One plain step at the end matches them too.
    converged = within & (before.within | sweep.settled | out_of_steps)

    improved = first | (sweep.error < _PROGRESS * before.least_error)
    least_error = jnp.where(improved, sweep.error, before.least_error)
    stalled = jnp.where(improved, 0, before.stalled + 1)
    hopeless = (sweep.noise >= tol) | (stalled > _PATIENCE + before.stage_steps // 2)
    lost_in_noise = hopeless & (least_error <= _NOISE_FLOOR * sweep.noise) & ~within

    stage_tol = jnp.maximum(
        jnp.minimum(_STAGE_TOL, _STAGE_EASING * settings.tol), _NOISE_MARGIN * sweep.noise
    )
    stage_over = (sweep.error <= stage_tol) | (before.stage_steps >= _STAGE_STEPS)
    stage_over |= steps + 1 >= settings.max_steps

    sweeping = (before.status == SWEEP) & sweep.exact
    status = _first_of(
        (~sweeping, before.status),
        (sweep.infeasible, Status.infeasible),
        (~sweep.in_range & before.absorbed, OUT_OF_RANGE),
        (~sweep.in_range, ABSORB),
        (~last_stage & stage_over, LOWER_SCALE),
        (~last_stage, SWEEP),
        (converged, Status.converged),
        (out_of_steps, Status.max_steps),
        (lost_in_noise, Status.precision),
        (may_restart & (steps == 1) & (sweep.error > _POOR_START), RESTART),
    )
    counts = sweeping & sweep.in_range
    # Trials may overshoot, so a solve that is cut short returns its best.
    keep = counts & (within | first | (error < before.error))
    after = Progress(
        status=status,
        steps=steps,
        error=jnp.where(keep, error, before.error),
        stage_steps=jnp.where((status == LOWER_SCALE) | (status == RESTART), 0, before.stage_steps + 1),
        least_error=least_error,
        stalled=stalled,
        # A sweep that asks for a dearer form has cut some steps short.
        within=within & (sweep.next_form <= form),
        absorbed=jnp.array(False),
    )
    return Judgement(choose(counts, after, before._replace(status=status)), counts, keep, within)


def _first_of(*cases: tuple[Flag, Any]) -> Count:
    status = jnp.int32(SWEEP)
    for condition, outcome in reversed(cases):
        status = jnp.where(condition, jnp.int32(outcome), status)
    return status
