"""What runs the loop: its schedule, a coarse level before it, a second try after it, and the symmetric case.

Nothing here is differentiable.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from .._inputs.failures import Status
from .._jax import control
from .._jax.batching import batch_max
from .._numerics.arrays import Count, Flag, Scalar, choose
from .loop import SCALE_RATIO, Schedule, Solution, iterate
from .methods import Symmetric
from .stopping import OUT_OF_RANGE, Settings
from .systems.base import CoarseLevel, Potentials, System

_EASY_SPREAD = 30.0  # a log kernel of this typical size is solved quickly from zero
_MOST_STAGES = 40  # 4⁴⁰ is within float32's range
_COARSE_TOL = 1e-3  # merging the sites leaves a larger error anyway
_COARSE_STEPS = 200  # they cost about as much as three of the whole problem's
_REPAYS_COMPILING = (
    2**24
)  # terms. A coarse level compiles in 2 s, and from here saves a tenth of that a solve
_SYMMETRIC_STEPS = 60  # each leaves at most 0.4 of the error, so these reach any tolerance from any start
_RETRY_TERMS = 2**24  # the most numbers held at once by members that need a kernel of their own


def solve_system(system: System, settings: Settings, start: Potentials | None) -> Solution:
    """Solve `system`, from `start` if there is one. That may leave out the potentials of hidden states."""
    solution = _solve_batchable(system, settings, start)
    lost = solution.status == OUT_OF_RANGE
    return solution._replace(status=jnp.where(lost, jnp.int32(Status.precision), solution.status))


def solve_symmetric(
    pair: System, settings: Settings, certain: bool, start: Potentials | None
) -> tuple[Solution, Flag]:
    """Solve a pair whose masses are equal, and say whether its potentials came out equal too.

    Unless the kernel is `certain` to be symmetric, the usual method takes over wherever they do not.
    """
    steps = jnp.minimum(settings.max_steps, _SYMMETRIC_STEPS)
    solution = solve_system(pair, dataclasses.replace(settings, method=Symmetric(), max_steps=steps), start)
    equal = solution.status == Status.converged
    if certain:
        return solution, equal
    general = control.cond(batch_max(~equal), lambda: solve_system(pair, settings, None), lambda: solution)
    return choose(equal, solution, general), equal


def _solve_one(
    batched: Any, members: int, system: System, settings: Settings, start: Potentials | None
) -> Solution:
    settings = dataclasses.replace(settings, members=members)
    iteration = system.iteration(batched)
    zeros = iteration.zero_potentials()
    one = jnp.ones((), zeros[0].dtype)
    highest = one
    if settings.method.anneal:
        spread = jnp.sqrt(jnp.abs(system.summary.variance))
        highest = jnp.where(settings.max_steps > 1, _stage_above(spread / _EASY_SPREAD), 1)
    if start is not None:
        restart = jnp.where(settings.max_steps > 2, highest, 1)
        return iterate(
            iteration, settings, start + zeros[len(start) :], Schedule(one, last=one, restart=restart)
        )
    repays = not settings.eager or iteration.terms >= _REPAYS_COMPILING
    if settings.method.anneal and repays and (coarse := iteration.coarsened()):
        start, handover = _coarse_start(coarse, settings, highest)
        return iterate(iteration, settings, start, Schedule(first=handover, last=one, restart=None))
    return iterate(iteration, settings, zeros, Schedule(first=highest, last=one, restart=None))


def _coarse_start(coarse: CoarseLevel, settings: Settings, highest: Scalar) -> tuple[Potentials, Scalar]:
    """A start, and its epsilon scale. It takes the place of stages whose noise is wider than a cluster."""
    handover = batch_max(jnp.minimum(_stage_above(coarse.cluster_variance / 2), highest))
    tol = jnp.maximum(settings.tol, _COARSE_TOL)
    steps = jnp.minimum(settings.max_steps, _COARSE_STEPS)
    rough = Settings(settings.method, tol, eased_tol=tol, max_steps=steps, members=settings.members)
    schedule = Schedule(first=jnp.maximum(highest, handover), last=handover, restart=None)
    solution = iterate(coarse.iteration, rough, coarse.iteration.zero_potentials(), schedule)
    return coarse.prolong(solution.whole(), handover), handover


def _stage_above(scale: Scalar) -> Scalar:
    """The least power of `SCALE_RATIO` that is at least `scale`, and at least 1."""
    powers = jnp.asarray(SCALE_RATIO ** np.arange(_MOST_STAGES + 1), scale.dtype)
    stages = jnp.nan_to_num(jnp.ceil(jnp.log(scale) / math.log(SCALE_RATIO))).clip(0, _MOST_STAGES)
    return powers[stages.astype(jnp.int32)]


_solve_batchable = custom_vmap(functools.partial(_solve_one, None, 1))


@_solve_batchable.def_vmap
def _solve_batch(size: int, batched: list[Any], *problem: Any) -> tuple[Solution, Solution]:
    """Members that share a kernel sweep on one copy. Those that leave its range try again on their own."""
    axes = jax.tree.map(lambda varies: 0 if varies else None, tuple(batched))
    solution = jax.vmap(functools.partial(_solve_one, batched[0], size), axes)(*problem)
    member = jax.tree.map(lambda leaf, varies: leaf[0] if varies else leaf, problem[0], batched[0])
    iteration = member.iteration(batched[0])
    if not iteration.covers_any_range:
        group = max(1, min(size, int(_RETRY_TERMS // iteration.terms)))
        pending = solution.status == OUT_OF_RANGE
        # Spare places in the last group repeat a member that is in it anyway.
        queue = jnp.flatnonzero(pending, size=size + group, fill_value=-1)
        queue = jnp.where(queue < 0, queue.max(), queue)

        def retry(index: Count, solution: Solution) -> Solution:
            members = lax.dynamic_slice_in_dim(queue, index * group, group)
            subset = jax.tree.map(
                lambda leaf, varies: leaf[members] if varies else leaf, problem, tuple(batched)
            )
            retried = jax.vmap(functools.partial(_solve_one, None, group), axes)(*subset)
            return jax.tree.map(lambda old, new: old.at[members].set(new), solution, retried)

        solution = control.fori_loop(0, -(-pending.sum() // group), retry, solution)
    return solution, jax.tree.map(lambda _: True, solution)
