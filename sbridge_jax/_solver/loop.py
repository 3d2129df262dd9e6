"""The loop that solves every system.

The outer loop absorbs the potentials into the kernel, and runs once for each stage of epsilon-scaling
and whenever they drift out of range. The inner loop sweeps, and to it the kernel is a constant.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import Flag, Scalar, choose
from .._batching import batch_max
from .._failures import Status
from .._kernels.base import Vector
from .methods import Method
from .progress import Meter
from .system import Potentials, Sweep, System

Count = Int[Array, ""]

# Non-negative codes are final, and are those of `Status`.
SWEEP, ABSORB, COOL, REHEAT, OUT_OF_RANGE = -1, -2, -3, -4, 100

_EASY_SPREAD = 30.0  # a log kernel of this size is solved quickly from zero
_COOLING = 4.0
_STAGE_STEPS = 100
_PATIENCE = 200  # steps without progress, near the rounding floor, before giving up
_POLISH_PATIENCE = 20


class Settings(eqx.Module):
    """When to stop, and what to report on the way."""

    method: Method
    tol: Scalar
    eased_tol: Scalar  # how far rounding may raise `tol`
    max_steps: Count
    history: int = eqx.field(static=True, default=0)
    progress: bool = eqx.field(static=True, default=False)
    polish: bool = eqx.field(static=True, default=False)  # go below the noise for as long as that works


class Solution(NamedTuple):
    potentials: Potentials
    status: Count
    error: Scalar
    steps: Count
    history: Float[Array, "steps snapshots"]


class _Stage(NamedTuple):
    """The state of the inner loop."""

    solution: Solution
    correction: Vector
    memory: Any
    steps: Count  # at this heat
    best: Scalar
    stalled: Count
    settling: Flag  # the last trial was within tolerance
    fresh: Flag  # nothing has moved since the last absorbing


class _State(NamedTuple):
    stage: _Stage
    unknown: Vector
    heat: Scalar
    hotter: Vector  # the answer of the stage before, times its heat
    has_hotter: Flag


def iterate(system: System, settings: Settings, start: Potentials | None) -> Solution:
    """Solve `system`, from `start` if there is one. Not differentiable."""
    prepared = system.prepare()
    zeros = tuple(jnp.zeros_like(mass) for mass in system.masses)
    unknown = system.unknown(start or zeros)
    one = jnp.ones_like(prepared.spread)
    hottest = one
    if settings.method.anneal:
        stages = jnp.ceil(jnp.log(prepared.spread / _EASY_SPREAD) / jnp.log(_COOLING))
        hottest = jnp.ldexp(one, 2 * jnp.nan_to_num(stages).clip(0, 40).astype(jnp.int32))
        hottest = jnp.where(settings.max_steps > 1, hottest, 1)
    meter = Meter() if settings.progress else None

    def begin(solution: Solution) -> _Stage:
        memory, never = settings.method.start(unknown), jnp.array(False)
        return _Stage(
            solution,
            jnp.zeros_like(unknown),
            memory,
            jnp.int32(0),
            one * jnp.inf,
            jnp.int32(0),
            never,
            ~never,
        )

    def run_stage(state: _State) -> _State:
        # Members of a batch cool together, so that a kernel they share stays shared.
        solution = state.stage.solution
        heat = batch_max(jnp.where(solution.status < 0, state.heat, 1))
        due = (solution.status < 0) & (state.heat == heat)
        sweep = prepared.absorb(state.unknown, heat)
        may_reheat = (start is not None) & (hottest > 1) & (settings.max_steps > 2)

        def advance(stage: _Stage) -> _Stage:
            stage = _advance(stage, sweep, settings, heat > 1, may_reheat, system.covers_any_range)
            if meter:
                meter.update(stage.solution.steps, stage.solution.error)
            return stage

        solution = solution._replace(status=jnp.where(due, SWEEP, solution.status))
        stage = state.stage._replace(solution=solution, fresh=jnp.array(True))
        stage = lax.while_loop(lambda stage: stage.solution.status == SWEEP, advance, stage)

        reached = state.unknown + stage.correction
        stage = stage._replace(correction=jnp.zeros_like(reached))
        state = state._replace(stage=stage, unknown=reached)
        status = jnp.where(due, stage.solution.status, SWEEP)
        # In units of cost the answer is nearly linear in the heat, so extrapolate to the next.
        answer = reached * state.heat
        guess = jnp.where(state.has_hotter, answer + (answer - state.hotter) / _COOLING, answer)
        cooler = jnp.where(stage.solution.steps + 1 >= settings.max_steps, 1, state.heat / _COOLING)
        cooling = status == COOL
        new_heat = jnp.where(cooling, cooler, hottest)
        restarted = _State(begin(stage.solution), guess / new_heat, new_heat, answer, cooling)
        return choose(cooling | (status == REHEAT), restarted, state)

    history = jnp.full((settings.history, len(zeros)), jnp.nan, one.dtype)
    solution = Solution(zeros, jnp.int32(ABSORB), one * jnp.inf, jnp.int32(0), history)
    state = _State(begin(solution), unknown, hottest if start is None else one, unknown, jnp.array(False))
    solution = lax.while_loop(lambda state: state.stage.solution.status < 0, run_stage, state).stage.solution
    if meter:
        meter.close(solution.steps, solution.error)
    return solution


def _advance(
    stage: _Stage,
    evaluate: Callable[[Vector], Sweep],
    settings: Settings,
    hot: Flag,
    may_reheat: Flag,
    covers_any_range: bool,
) -> _Stage:
    """Sweep at the present trial, decide whether to go on, and move to the next."""
    sweep = evaluate(stage.correction)
    steps = stage.solution.steps + 1
    error = sweep.error if settings.polish else sweep.error + sweep.noise
    tol = jnp.clip(3 * sweep.noise, settings.tol, settings.eased_tol)
    within = error <= tol
    # An L1 error cannot see tiny masses. One plain step at the end matches them too.
    converged = within & (stage.settling | (jnp.abs(sweep.step).max() < 1e-3))
    improved = sweep.error < 0.9 * stage.best
    best = jnp.where(improved, sweep.error, stage.best)
    stalled = jnp.where(improved, 0, stage.stalled + 1)
    if settings.polish:
        hopeless = stalled > _POLISH_PATIENCE
    else:
        hopeless = (sweep.noise >= tol) | (stalled > _PATIENCE + stage.steps // 2)
    at_floor = hopeless & (best <= 4 * sweep.noise)
    stage_tol = jnp.maximum(jnp.minimum(1e-2, 10 * settings.tol), 3 * sweep.noise)
    stage_over = (
        (sweep.error <= stage_tol) | (stage.steps >= _STAGE_STEPS) | (steps + 1 >= settings.max_steps)
    )
    lost = Status.precision if covers_any_range else OUT_OF_RANGE

    status = jnp.int32(SWEEP)
    for condition, outcome in reversed([
        (sweep.infeasible, Status.infeasible),
        (~sweep.in_range & ~stage.fresh, ABSORB),
        (~sweep.in_range | ~jnp.isfinite(sweep.error), lost),
        (hot & stage_over, COOL),
        (hot, SWEEP),
        (converged | (within & (steps >= settings.max_steps)), Status.converged),
        (steps >= settings.max_steps, Status.max_steps),
        (at_floor & ~within, Status.precision),
        (may_reheat & (steps == 1) & (sweep.error > 0.3), REHEAT),
    ]):  # fmt: skip
        status = jnp.where(condition, jnp.int32(outcome), status)

    history = stage.solution.history
    if settings.history:
        history = history.at[steps - 1].set(sweep.errors, mode="drop")
    move, memory = settings.method.move(stage.memory, sweep.step, sweep.gradient, within & ~hot)
    # A stage ends on a plain step, which cannot overshoot.
    move = jnp.where(status == SWEEP, move, sweep.step)
    # Trials may overshoot, so a solve that is cut short returns its best.
    previous = stage.solution
    keep = within | (stage.steps == 0) | (error < previous.error)
    potentials, error = choose(keep, (sweep.potentials, error), (previous.potentials, previous.error))
    # A sweep out of range tells nothing: it is repeated, from the same memory, after absorbing.
    counts = sweep.in_range & jnp.isfinite(sweep.error)
    solution = choose(
        counts, Solution(potentials, status, error, steps, history), previous._replace(status=status)
    )
    moved = _Stage(solution, stage.correction + move, memory, stage.steps + 1, best, stalled, within, ~counts)
    return choose(counts, moved, stage._replace(solution=solution))
