"""When a stage ends, and when a solve does.

A small error in the marginals is not enough. Where a share s of a site's mass moves, an error e in its
marginal is one of about e / s in who arrives. So a solve that is *resolving* goes on until each site's step
is small beside its s, which is 1 minus the Jacobian's diagonal, or is down to rounding.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp

from .._inputs.failures import Status
from .._jax.module import Module
from .._numerics.arrays import Count, Flag, Scalar, choose
from .._numerics.reductions import largest, sums
from .methods import Method
from .systems.base import Sweep

# Statuses that are not final. The final ones are those of `Status`, and the last two here.
SWEEP = -1
ABSORB = -2  # the potentials have left the range of the absorbed kernel
LOWER_SCALE = -3
RESTART = -4  # a warm start was so poor that annealing is quicker
OUT_OF_RANGE = 100  # even straight after absorbing
UNRESOLVED = 101  # the marginals are matched, but not the few who move

_NOISE_MARGIN = 3  # a tolerance is within reach if it is this many times the rounding
_NOISE_FLOOR = 4  # an error that stalls within this many times the rounding will not fall further
_PROGRESS = 0.9  # an error must fall by this factor to count as falling
_PATIENCE = 200  # sweeps without progress, and half as many as the stage has had, before giving up
_STAGE_TOL = 1e-2  # a stage before the last only gives a start, whose error is about this anyway
_STAGE_EASING = 10  # or this many times the tolerance, if that is less: small exchanges are then set early
_STAGE_STEPS = 100  # a stage that takes more is as hard as the next
_POOR_START = 0.3  # an L1 error

# A resolved step is at most this times s to the power `_RESOLVED_POWER`. That exceeds 1 since errors add up
# along a chain of neighbours, and where few move the marginals' own error has done less to bound the sum.
_RESOLVED_STEP = 3e-3
_RESOLVED_POWER = 1.5
RESOLVING_TOL = 1.001e-4  # a larger one asks only for the marginals
_MOST_RESOLVING = 2**15  # sweeps, in which even plain steps resolve an s of 2e-4
_LEAST_RESOLVED = 1e-10  # of the mass: less than one person in the world
# Where under this share moves, steps that stay this many times too long are a failure. Elsewhere they concern
# only a faint part of the plan.
_FEW_MOVE = 0.1
_UNRESOLVED = 10
_PERSISTENCE = 4  # times the usual patience, for steps that are so long
_BRIEF_PATIENCE = 16  # sweeps without progress, for steps that are within `_NOISE_FLOOR` of resolved


class Settings(Module):
    """When to stop, and what to report on the way. The three numbers are scalars, of JAX or of NumPy."""

    method: Method
    tol: Any
    eased_tol: Any  # how far rounding may raise `tol`
    max_steps: Any
    history: int = eqx.field(static=True, default=0)  # the most steps to record
    progress: bool = eqx.field(static=True, default=False)
    thorough: bool = eqx.field(static=True, default=False)  # see `FixedPoint`
    may_resolve: bool = eqx.field(static=True, default=False)  # if not, the program is smaller
    eager: bool = eqx.field(static=True, default=False)  # the program may well be run only once
    members: int = eqx.field(static=True, default=1)  # of the batch that sweeps together

    @property
    def resolving(self) -> Flag:
        return (self.tol <= RESOLVING_TOL) & self.may_resolve

    def tol_at(self, noise: Scalar) -> Scalar:
        return jnp.clip(_NOISE_MARGIN * noise, self.tol, self.eased_tol)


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
    roughness: (
        Scalar | None
    )  # the least, over trials within the tolerance, of the longest step over its bound

    @staticmethod
    def start(dtype: Any, may_resolve: bool) -> "Progress":
        return Progress(
            status=jnp.int32(ABSORB),
            steps=jnp.int32(0),
            error=jnp.array(jnp.inf, dtype),
            stage_steps=jnp.int32(0),
            least_error=jnp.array(jnp.inf, dtype),
            stalled=jnp.int32(0),
            within=jnp.array(False),
            absorbed=jnp.array(True),
            roughness=jnp.array(jnp.inf, dtype) if may_resolve else None,
        )


class Exchange(NamedTuple):
    share: Any  # s, for each site or for all
    measured: Flag  # in this stage. Until then it is a guess, on which no solve may end


class _Standing(NamedTuple):
    """Of the present trial."""

    within: Flag  # all that is asked
    best: Flag  # so far
    stalled: Count
    matched: Flag  # some trial's error has been within the tolerance
    roughness: Scalar | None = None  # as in `Progress`
    certain: Flag | bool = True  # `within` does not rest on a guess
    exhausted: Flag | bool = False  # the best is as resolved as it will get
    unresolved: Flag | bool = False  # and that is not enough


class Judgement(NamedTuple):
    progress: Progress
    counts: Flag  # the sweep is a step of this member
    keep: Flag  # its potentials are the ones to return
    within: Flag  # the tolerance


def judge(
    before: Progress,
    sweep: Sweep,
    settings: Settings,
    last_stage: Flag,
    may_restart: Flag,
    form: Count,
    exchange: Exchange,
) -> Judgement:
    """Decide from the sweep at the present trial, which took the given `form`, whether to go on."""
    first = before.stage_steps == 0
    steps = before.steps + 1
    error = sweep.error + sweep.noise
    tol = settings.tol_at(sweep.noise)
    out_of_steps = steps >= settings.max_steps

    improved = first | (sweep.error < _PROGRESS * before.least_error)
    least_error = jnp.where(improved, sweep.error, before.least_error)
    stalled = jnp.where(improved, 0, before.stalled + 1)
    patience = _PATIENCE + before.stage_steps // 2
    within = last_stage & (error <= tol)
    # Trials may overshoot, so a solve that is cut short returns its best.
    standing = _Standing(within, best=first | (error < before.error), stalled=stalled, matched=within)
    if settings.may_resolve:
        standing = _with_movers(standing, before, sweep, settings, exchange, patience)
    within, best, stalled, matched, roughness, certain, exhausted, unresolved = standing

    # An L1 error cannot see tiny masses. One plain step at the end matches them too.
    converged = exhausted | within & (certain & (before.within | sweep.settled) | out_of_steps)
    hopeless = (sweep.noise >= tol) | (stalled > patience)
    lost_in_noise = hopeless & (least_error <= _NOISE_FLOOR * sweep.noise) & ~matched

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
        (unresolved, UNRESOLVED),
        (converged, Status.converged),
        (out_of_steps, Status.max_steps),
        (lost_in_noise, Status.precision),
        (may_restart & (steps == 1) & (sweep.error > _POOR_START), RESTART),
    )
    counts = sweeping & sweep.in_range
    keep = counts & (within | best)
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
        roughness=roughness,
    )
    return Judgement(choose(counts, after, before._replace(status=status)), counts, keep, within)


def _with_movers(
    marginals: _Standing,
    before: Progress,
    sweep: Sweep,
    settings: Settings,
    exchange: Exchange,
    patience: Count,
) -> _Standing:
    """The standing by the marginals alone, made to count each site's step as well."""
    assert before.roughness is not None
    allowed = jnp.maximum(_RESOLVED_STEP * exchange.share**_RESOLVED_POWER, sweep.step_noise)
    roughness = largest(jnp.where(sweep.weight > _LEAST_RESOLVED, jnp.abs(sweep.step) / allowed, 0))
    roughness = jnp.where(marginals.within, roughness * settings.resolving, jnp.inf)
    within = roughness <= 1
    certain = exchange.measured | ~settings.resolving
    roughness = jnp.where(certain, roughness, jnp.inf)

    improved = roughness < _PROGRESS * before.roughness
    least = jnp.where(improved, roughness, before.roughness)
    matched = least < jnp.inf
    stalled = jnp.where(matched, jnp.where(improved, 0, before.stalled + 1), marginals.stalled)
    far = least > _UNRESOLVED
    patience = jnp.where(least <= _NOISE_FLOOR, _BRIEF_PATIENCE, jnp.where(far, _PERSISTENCE, 1) * patience)
    exhausted = matched & ((stalled > patience) | (before.steps >= _MOST_RESOLVING))
    (moving,) = sums(sweep.weight * exchange.share)
    return _Standing(
        within=within,
        best=jnp.where(matched, roughness < before.roughness, marginals.best),
        stalled=stalled,
        matched=matched | within,
        roughness=least,
        certain=certain,
        exhausted=exhausted,
        unresolved=exhausted & far & (moving < _FEW_MOVE),
    )


def _first_of(*cases: tuple[Flag | bool, Any]) -> Count:
    status = jnp.int32(SWEEP)
    for condition, outcome in reversed(cases):
        status = jnp.where(condition, jnp.int32(outcome), status)
    return status
