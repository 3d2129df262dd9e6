"""The loop that solves every system.

The outer loop absorbs the potentials into the kernel, and runs once for each stage of epsilon-scaling
and whenever they drift out of range. The inner loop sweeps, and to it the kernel is a constant.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .. import _control, _hardware
from .._arrays import Flag, Scalar, choose
from .._batching import batch_max
from .._failures import Status
from .._kernels.base import Vector
from .methods import Method, Turn
from .progress import Meter
from .system import COOLING, Potentials, Sweep, System, rung

Count = Int[Array, ""]

# Non-negative codes are final, and are those of `Status`.
SWEEP, ABSORB, COOL, REHEAT, OUT_OF_RANGE = -1, -2, -3, -4, 100

_EASY_SPREAD = 30.0  # a log kernel of this size is solved quickly from zero
_STAGE_STEPS = 100
_SKETCH_STEPS = 500
_PATIENCE = 200  # steps without progress, near the rounding floor, before giving up


class Settings(eqx.Module):
    """When to stop, and what to report on the way."""

    method: Method
    tol: Scalar
    eased_tol: Scalar  # how far rounding may raise `tol`
    max_steps: Count
    history: int = eqx.field(static=True, default=0)
    progress: bool = eqx.field(static=True, default=False)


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
    tick: Count  # the sweeps of the whole batch
    steps: Count  # at this heat
    best: Scalar
    stalled: Count
    settling: Flag  # the last trial was within tolerance


class _State(NamedTuple):
    stage: _Stage
    unknown: Vector
    heat: Scalar
    hotter: Vector  # the answer of the stage before, times its heat


def iterate(system: System, settings: Settings, start: Potentials | None) -> Solution:
    """Solve `system`, from `start` if there is one. Not differentiable."""
    prepared = system.prepare()
    zeros, one = system.blank(), jnp.ones_like(prepared.spread)
    hottest = one
    if settings.method.anneal:
        hottest = jnp.where(settings.max_steps > 1, rung(prepared.spread / _EASY_SPREAD), 1)
    first = start or zeros
    if start is None and settings.method.anneal and (sketch := system.sketch(hottest)):
        tol = jnp.maximum(settings.tol, 1e-3)
        rough = Settings(settings.method, tol, tol, jnp.minimum(settings.max_steps, _SKETCH_STEPS))
        first, hottest = sketch.refine(iterate(sketch.system, rough, None).potentials), sketch.heat
    unknown, burst = system.unknown(first), _hardware.burst(system.brief)
    meter = Meter() if settings.progress else None

    def run_stage(state: _State) -> _State:
        # Members of a batch cool together, so that a kernel they share stays shared.
        solution = state.stage.solution
        heat = batch_max(jnp.where(solution.status < 0, state.heat, 1))
        due = (solution.status < 0) & (state.heat == heat)
        sweep = prepared.absorb(state.unknown, heat)
        may_reheat = (start is not None) & (hottest > 1) & (settings.max_steps > 2)
        lost = Status.precision if system.covers_any_range else OUT_OF_RANGE

        def advance(stage: _Stage) -> _Stage:
            out_of_range = jnp.where(stage.tick == state.stage.tick, jnp.int32(lost), ABSORB)
            after = _advance(
                stage, sweep(stage.correction), settings, heat > 1, may_reheat, out_of_range, burst > 1
            )
            if meter:
                meter.update(after.solution.steps, after.solution.error)
            # The idle end of a burst must not age the method's memory.
            return after if burst == 1 else after._replace(tick=stage.tick + _sweeping(stage))

        solution = solution._replace(status=jnp.where(due, SWEEP, solution.status))
        stage = state.stage._replace(solution=solution, correction=jnp.zeros_like(unknown))
        stage = _control.while_loop(_sweeping, advance, stage, burst)

        reached = system.recentred(state.unknown + stage.correction, state.heat)
        cooling, reheating = (due & (stage.solution.status == code) for code in (COOL, REHEAT))
        # In units of cost the answer is nearly linear in the heat, so extrapolate to the next.
        answer = reached * state.heat
        guess = answer + jnp.where(cooling & (state.heat < hottest), (answer - state.hotter) / COOLING, 0)
        cooler = jnp.where(stage.solution.steps + 1 >= settings.max_steps, 1, state.heat / COOLING)
        new_heat = jnp.where(cooling, cooler, jnp.where(reheating, hottest, state.heat))
        return _State(stage, guess / new_heat, new_heat, jnp.where(cooling, answer, state.hotter))

    history = jnp.full((settings.history, len(system.masses)), jnp.nan, one.dtype)
    zero, never = jnp.int32(0), one * jnp.inf
    solution = Solution(zeros, jnp.int32(ABSORB), never, zero, history)
    stage = _Stage(
        solution, unknown, settings.method.start(unknown), zero, zero, never, zero, jnp.array(False)
    )
    state = _State(stage, unknown, hottest if start is None else one, unknown)
    # Members that have finished hold themselves still. JAX would copy the whole state to do it for them.
    state = _control.while_loop(lambda state: batch_max(state.stage.solution.status < 0), run_stage, state)
    if meter:
        meter.close(state.stage.solution.steps, state.stage.solution.error)
    return state.stage.solution


def _sweeping(stage: _Stage) -> Flag:
    return batch_max(stage.solution.status == SWEEP)


def _advance(
    stage: _Stage,
    sweep: Sweep,
    settings: Settings,
    hot: Flag,
    may_reheat: Flag,
    out_of_range: Count,
    unbroken: bool,
) -> _Stage:
    """Decide from the sweep at the present trial whether to go on, and move to the next."""
    previous, first = stage.solution, stage.steps == 0
    steps = previous.steps + 1
    error = sweep.error + sweep.noise
    tol = jnp.clip(3 * sweep.noise, settings.tol, settings.eased_tol)
    within = ~hot & (error <= tol)
    # An L1 error cannot see tiny masses. One plain step at the end matches them too.
    converged = within & (stage.settling | (sweep.longest < 1e-3))
    improved = first | (sweep.error < 0.9 * stage.best)
    best = jnp.where(improved, sweep.error, stage.best)
    stalled = jnp.where(improved, 0, stage.stalled + 1)
    hopeless = (sweep.noise >= tol) | (stalled > _PATIENCE + stage.steps // 2)
    stage_tol = jnp.maximum(jnp.minimum(1e-2, 10 * settings.tol), 3 * sweep.noise)
    stage_over = (
        (sweep.error <= stage_tol) | (stage.steps >= _STAGE_STEPS) | (steps + 1 >= settings.max_steps)
    )

    status = jnp.int32(SWEEP)
    for condition, outcome in reversed([
        (previous.status != SWEEP, previous.status),
        (sweep.infeasible, Status.infeasible),
        (~sweep.in_range, out_of_range),
        (hot & stage_over, COOL),
        (hot, SWEEP),
        (converged | (within & (steps >= settings.max_steps)), Status.converged),
        (steps >= settings.max_steps, Status.max_steps),
        (hopeless & (best <= 4 * sweep.noise) & ~within, Status.precision),
        (may_reheat & (steps == 1) & (sweep.error > 0.3), REHEAT),
    ]):  # fmt: skip
        status = jnp.where(condition, jnp.int32(outcome), status)

    # A sweep out of range tells nothing: it is repeated after absorbing.
    counts = (previous.status == SWEEP) & sweep.in_range
    history = previous.history
    if settings.history:
        history = history.at[jnp.where(counts, steps - 1, settings.history)].set(sweep.errors, mode="drop")
    move, memory = settings.method.move(
        stage.memory, sweep, Turn(stage.tick, hot, counts, first, within, unbroken)
    )
    # A stage ends on a plain step, which cannot overshoot.
    move = jnp.where(status == SWEEP, move, sweep.step)
    # Trials may overshoot, so a solve that is cut short returns its best.
    keep = counts & (within | first | (error < previous.error))
    potentials, error = choose(keep, (sweep.potentials, error), (previous.potentials, previous.error))
    solution = Solution(potentials, status, error, previous.steps + counts, history)
    at_this_heat = jnp.where((status == COOL) | (status == REHEAT), 0, stage.steps + 1)
    progress = stage.correction + move, at_this_heat, best, stalled, within
    before = stage.correction, stage.steps, stage.best, stage.stalled, stage.settling
    correction, *progress = choose(counts, progress, before)
    return _Stage(solution, correction, memory, stage.tick + 1, *progress)
