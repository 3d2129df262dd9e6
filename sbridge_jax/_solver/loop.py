"""The loop that solves every system. Nothing here is differentiable.

It has three levels, so that whatever takes a branch is decided outside the innermost:

- A *stage* absorbs the potentials into the kernel. There is one for each epsilon scale, and another
  whenever they drift out of range.
- A *round* fixes the form in which the kernel is applied, and the diagonal that preconditions the step.
- A *sweep* applies the kernel both ways, and moves to the next trial.

Members of a batch that have finished hold themselves still. JAX would copy the whole state to do it for them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._jax import control, hardware
from .._jax.batching import batch_max
from .._jax.packing import Packed
from .._numerics.arrays import Count, Flag, Scalar, Vector, choose
from .checking import checked, reopened
from .implicit.conjugate_gradient import DIAGONAL_ROUNDING
from .methods import Turn
from .modelled import on_model
from .progress import Meter
from .stopping import LOWER_SCALE, RESTART, SWEEP, Exchange, Judgement, Progress, Settings, judge
from .systems.base import Iteration, Potentials, Stage, Sweep

SCALE_RATIO = 4.0  # from one stage to the next

# Sweeps between two measurements of the diagonal, each a power of two. It changes most at first, and costs
# about half a sweep of a kernel that is held, or a whole one of a kernel that streams.
_EARLY_ROUND = 4
_LATE_ROUND = 8
_EARLY = 20  # sweeps of a held kernel
_SLOW = 32  # sweeps. Until then only the last stage measures it
_NEARLY_DONE = 4  # and not once the error is within this many times the tolerance


class Solution(NamedTuple):
    potentials: Potentials  # less the anchors
    anchors: Potentials
    status: Count
    error: Scalar
    steps: Count
    history: Float[Array, "steps snapshots"]

    def whole(self) -> Potentials:
        return jax.tree.map(jnp.add, self.anchors, self.potentials)


class Schedule(NamedTuple):
    """Epsilon scales, each `last` times a power of `SCALE_RATIO`."""

    first: Scalar
    last: Scalar
    restart: Scalar | None  # where to go if the start proves poor


class _Trial(NamedTuple):
    """One member's state within a stage."""

    progress: Progress
    correction: Vector  # to the unknown that the stage absorbed
    memory: Any  # the method's
    potentials: Potentials  # the best so far
    history: Float[Array, "steps snapshots"]


class _Outset(NamedTuple):
    """Where one member's stage starts."""

    unknown: Vector
    scale: Scalar
    previous: Vector  # the answer at the scale before, times that scale


class _Stages(NamedTuple):
    tick: Count
    members: Packed  # an `_Outset` and a `_Trial`
    diagonal: Vector
    anchors: Potentials  # of the best potentials so far


class _Round(NamedTuple):
    form: Count  # of the next sweep
    trial: Packed
    linearised_at: Potentials


def iterate(iteration: Iteration, settings: Settings, start: Potentials, schedule: Schedule) -> Solution:
    """Sweep from `start`, down through the schedule's epsilon scales."""
    meter = Meter() if settings.progress else None

    def run_stage(state: _Stages) -> _Stages:
        tick, packed, diagonal, anchors = state
        outset, trial = packed.unpacked()
        # Members of a batch go down together, so that a kernel which they share stays shared.
        running = trial.progress.status < 0
        scale = batch_max(jnp.where(running, outset.scale, 1))
        due = running & (outset.scale == scale)
        unknown = iteration.centred(outset.unknown, outset.scale)
        stage = iteration.absorb(unknown, scale, settings.may_resolve)
        if iteration.anchored:
            earlier = anchors
            anchors = choose(due, stage.anchors, earlier)
            best = jax.tree.map(lambda old, new, part: (old - new) + part, earlier, anchors, trial.potentials)
            trial = trial._replace(potentials=best)
        sweeps = _Sweeps(
            stage=stage,
            settings=settings,
            last_stage=batch_max(scale <= schedule.last),
            may_restart=jnp.array(False) if schedule.restart is None else schedule.restart > schedule.last,
            terms=iteration.terms,
            meter=meter,
            opening=tick,
        )
        progress = trial.progress._replace(
            status=jnp.where(due, SWEEP, trial.progress.status), absorbed=jnp.array(True)
        )
        trial = trial._replace(progress=progress, correction=jnp.zeros_like(unknown))
        diagonal = jnp.where(progress.stage_steps == 0, 0, diagonal)
        if stage.needs_check:
            tick, trial, diagonal = sweeps.run_and_check(
                tick, trial, diagonal, due, correction_of=lambda best: iteration.unknown(best) - unknown
            )
        else:
            tick, trial, diagonal = sweeps.run(tick, trial, diagonal)
        outset = _next_outset(
            outset._replace(unknown=unknown + trial.correction), trial.progress, due, settings, schedule
        )
        return _Stages(tick, Packed((outset, trial)), diagonal, anchors)

    unknown = iteration.unknown(start)
    zeros = jnp.zeros_like(unknown)
    trial = _Trial(
        progress=Progress.start(unknown.dtype, settings.may_resolve),
        correction=zeros,
        memory=settings.method.start(unknown),
        potentials=iteration.zero_potentials(),
        history=jnp.full((settings.history, iteration.snapshots), jnp.nan, unknown.dtype),
    )
    members = Packed((_Outset(unknown, schedule.first, previous=zeros), trial))
    state = _Stages(jnp.int32(0), members, zeros, anchors=trial.potentials if iteration.anchored else ())
    state = control.while_loop(
        lambda state: batch_max(state.members.unpacked()[1].progress.status < 0), run_stage, state
    )
    trial = state.members.unpacked()[1]
    progress = trial.progress
    if meter:
        meter.close(progress.steps, progress.error)
    anchors = state.anchors or control.varying(iteration.zero_potentials())
    return Solution(trial.potentials, anchors, progress.status, progress.error, progress.steps, trial.history)


def _next_outset(
    reached: _Outset, progress: Progress, due: Flag, settings: Settings, schedule: Schedule
) -> _Outset:
    lowering = due & (progress.status == LOWER_SCALE)
    restarting = due & (progress.status == RESTART)
    highest = schedule.first if schedule.restart is None else schedule.restart
    one_step_left = progress.steps + 1 >= settings.max_steps
    lower = jnp.where(one_step_left, schedule.last, reached.scale / SCALE_RATIO)
    scale = jnp.where(lowering, lower, jnp.where(restarting, highest, reached.scale))
    # In units of cost the answer is nearly linear in the scale, so extrapolate from the last two.
    answer = reached.unknown * reached.scale
    has_two = reached.scale < highest
    trend = jnp.where(lowering & has_two, answer - reached.previous, 0)
    previous = jnp.where(lowering, answer, reached.previous)
    return _Outset((answer + trend / SCALE_RATIO) / scale, scale, previous)


class _Sweeps(NamedTuple):
    """The rounds of one stage."""

    stage: Stage
    settings: Settings
    last_stage: Flag
    may_restart: Flag
    terms: float  # see `Iteration`
    meter: Meter | None
    opening: Count  # the stage's first tick
    checking: Flag | bool = False  # form 0 is ruled out
    verdict: Progress | None = None  # of the sweeps in that form

    def run_and_check(
        self, tick: Count, trial: _Trial, diagonal: Vector, due: Flag, correction_of: Callable
    ) -> tuple[Count, _Trial, Vector]:
        """`run`, and `run` again from the best potentials of each member that has ended."""

        def turn(state: tuple[Count, _Trial, Vector], checking: Flag) -> tuple[tuple, None]:
            tick, trial, diagonal = state
            again = trial._replace(
                progress=reopened(trial.progress), correction=correction_of(trial.potentials)
            )
            ended = checking & due & (trial.progress.status >= 0)
            sweeps = self._replace(checking=checking, verdict=trial.progress)
            return sweeps.run(tick, choose(ended, again, trial), diagonal), None

        return control.scan(turn, (tick, trial, diagonal), jnp.array([False, True]))[0]

    def run(self, tick: Count, trial: _Trial, diagonal: Vector) -> tuple[Count, _Trial, Vector]:
        """`tick` counts the sweeps of the whole batch."""
        forms = self.stage.forms
        may_resolve = self.settings.may_resolve
        measure = self.stage.jacobian_diagonal if self.settings.method.uses_diagonal or may_resolve else None
        opening = self.opening
        least_form = jnp.int32(self.checking)

        def next_round(state: tuple[Count, Count, Packed, Vector]) -> tuple[Count, Count, Packed, Vector]:
            first, form, trial, diagonal = state

            def step(apply: Callable, tick: Count, now: _Round) -> _Round:
                exchange = Exchange(self.stage.exchange, measured=jnp.array(True))
                if measure and may_resolve:
                    exchange = Exchange(1 - diagonal, measured=first > opening)
                    if self.stage.model_starts_exact is not None:
                        # Each check of a model opens a stage, and the last model's measurement holds.
                        exchange = exchange._replace(measured=now.trial.unpacked().progress.stage_steps > 0)
                preconditions = measure and self.settings.method.uses_diagonal
                trial, sweep = self._advance(
                    apply, tick, form, now.trial.unpacked(), diagonal if preconditions else None, exchange
                )
                next_form = sweep.next_form if len(forms) > 1 else now.form
                if self.stage.needs_check:
                    next_form = jnp.maximum(next_form, least_form)
                return _Round(next_form, Packed(trial), sweep.linearised_at if measure else ())

            def going(tick: Count, now: _Round) -> Flag:
                return _sweeping(now.trial) & (now.form == form) & ((tick == first) | ~self._ends_round(tick))

            @jax.named_scope("sweeps")
            def repeat(apply: Callable, now: _Round) -> tuple[Count, _Round]:
                return control.counted_loop(
                    going, functools.partial(step, apply), first, now, self._between_tests
                )

            now = _Round(form, trial, trial.unpacked().potentials if measure else ())
            is_short = self._batch_terms <= hardware.sizes().dense
            if hardware.sizes().waits_for_host and (is_short or len(forms) == 1):
                tick, now = control.switch(form, [functools.partial(repeat, apply) for apply in forms], now)
            else:
                # On a CPU or beside a long sweep, a branch is free and compiling is not.
                tick = first + 1
                in_form = jax.named_scope("forms")(functools.partial(control.switch, form, forms))
                now = step(in_form, first, now)
            if measure is not None:
                wanted = self._ends_round(tick) & self._worth_measuring(tick, now.trial.unpacked().progress)
                if may_resolve:
                    wanted |= self.last_stage & (first == opening) & batch_max(self.settings.resolving)
                diagonal = control.cond(wanted, measure, lambda _: diagonal, now.linearised_at)
            return tick, now.form, now.trial, diagonal

        state = tick, jnp.maximum(self.stage.first_form, least_form), Packed(trial), diagonal
        tick, _, packed, diagonal = control.while_loop(lambda state: _sweeping(state[2]), next_round, state)
        return tick, packed.unpacked(), diagonal

    @property
    def _batch_terms(self) -> float:
        return self.terms * self.settings.members

    @property
    def _between_tests(self) -> int:
        return hardware.inner_iterations(self._batch_terms)

    def _ends_round(self, tick: Count) -> Flag:
        early = (tick < _EARLY) & (self.terms <= hardware.sizes().dense)
        length = jnp.where(early, _EARLY_ROUND, _LATE_ROUND)
        return (tick + 1) & (length - 1) < self._between_tests

    def _worth_measuring(self, tick: Count, progress: Progress) -> Flag:
        far = self.settings.resolving | (progress.least_error > _NEARLY_DONE * self.settings.tol)
        return batch_max((progress.status == SWEEP) & ((tick > _SLOW) | self.last_stage & far))

    def _advance(
        self,
        apply: Callable,
        tick: Count,
        form: Count,
        trial: _Trial,
        diagonal: Vector | None,
        exchange: Exchange,
    ) -> tuple[_Trial, Sweep]:
        """One sweep, and the move to the next trial."""
        before = trial.progress
        sweep = self.stage.sweep(
            apply, trial.correction, functools.partial(_jacobi, diagonal, before.least_error)
        )
        progress, counts, keep, within = judge(
            before, sweep, self.settings, self.last_stage, self.may_restart, form, exchange
        )
        first = before.stage_steps == 0
        if (starts_exact := self.stage.model_starts_exact) is not None:
            judged = Judgement(progress, counts, keep, within)
            (progress, counts, keep, within), leaves = on_model(
                before, judged, sweep, self.settings, self.last_stage, form, starts_exact
            )
            sweep = sweep._replace(next_form=jnp.maximum(sweep.next_form, batch_max(leaves)))
            first |= before.absorbed
        if self.verdict is not None:
            is_check = self.checking & before.absorbed
            progress = checked(
                self.verdict, progress, is_check & counts & self.last_stage, sweep, self.settings
            )
            first |= is_check
        turn = Turn(tick, counts, first=first, plain=within, anchors=self.stage.anchors)
        move, memory = self.settings.method.move(trial.memory, sweep, turn)
        # A stage ends on a plain step, which cannot overshoot.
        move = jnp.where(progress.status == SWEEP, move, sweep.step)
        history = trial.history
        if self.settings.history:
            history = history.at[jnp.where(counts, before.steps, len(history))].set(
                sweep.errors(), mode="drop"
            )
        if self.meter:
            self.meter.update(progress.steps, progress.error)
        after = _Trial(
            progress=progress,
            correction=jnp.where(counts, trial.correction + move, trial.correction),
            memory=memory,
            potentials=choose(keep, sweep.potentials, trial.potentials),
            history=history,
        )
        return after, sweep


def _sweeping(trial: Packed) -> Flag:
    return batch_max(trial.unpacked().progress.status == SWEEP)


def _jacobi(diagonal: Vector | None, error: Scalar, step: Vector) -> Vector:
    """What to add to the plain step where most of a site's mass comes from places that feed only it.

    Near the solution the sum is the step over 1 - diagonal. Far from it, the logarithm and the error keep
    it short.
    """
    if diagonal is None:
        return jnp.zeros_like(step)
    pivot = 1 - diagonal + DIAGONAL_ROUNDING * jnp.finfo(diagonal.dtype).eps + error
    return diagonal * jnp.sign(step) * jnp.log1p(jnp.abs(step) / pivot)
