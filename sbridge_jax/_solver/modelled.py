"""When to check a model of the kernel, and when to give it up.

A model is exact only in the first sweep after it is made, so no later one may end a solve or be returned.
Whatever would have ended it makes a new model instead, and that one's first sweep is the *check*.
"""

import jax.numpy as jnp

from .._inputs.failures import Status
from .._numerics.arrays import Count, Flag, choose
from .methods import Symmetric
from .stopping import ABSORB, LOWER_SCALE, SWEEP, UNRESOLVED, Judgement, Progress, Settings
from .systems.base import Sweep

_FIDELITY = 1e-3  # of the error where a model was made. It is not right to less than this
_MARGIN = 4  # a model is solved so far within the tolerance, that its check is within it too
_PATIENCE = 16  # sweeps without progress, on the way there
_RESOLVING_PATIENCE = 64  # and past it: a model cannot resolve moves that are rarer than its floors
_LEAST_GAIN = 0.7  # models are given up once a check keeps more than this of the last one's error


def on_model(
    before: Progress,
    judged: Judgement,
    sweep: Sweep,
    settings: Settings,
    last_stage: Flag,
    form: Count,
    starts_exact: Flag,
) -> tuple[Judgement, Flag]:
    """`judged`, amended if the sweep's `form` is the model, and whether to leave that form."""
    after, counts, keep, within = judged
    modelled = counts & (form == 0)
    opening = modelled & before.absorbed
    error = sweep.error + sweep.noise
    tol = settings.tol_at(sweep.noise)
    out_of_steps = after.steps >= settings.max_steps
    ended = after.status >= 0

    # At a check, what was learnt from the last model counts only if the marginals bear it out.
    claims = (after.status == Status.converged) | (after.status == UNRESOLVED)
    upheld = jnp.where(claims, starts_exact & (error <= tol), (after.status != Status.precision))
    status = jnp.where(ended & ~upheld, jnp.where(out_of_steps, Status.max_steps, SWEEP), after.status)
    afresh = after._replace(
        status=status,
        error=error,
        least_error=sweep.error,
        stalled=jnp.int32(0),
        roughness=None if after.roughness is None else jnp.full_like(error, jnp.inf),
    )

    well_within = (sweep.error <= tol / _MARGIN) | (after.stalled > _PATIENCE)
    finished = jnp.where(after.status == Status.converged, well_within, ended)
    finished |= last_stage & (error > tol) & (sweep.error <= _FIDELITY * before.error)
    finished |= (error <= tol) & (after.stalled > _RESOLVING_PATIENCE)
    finished |= after.steps + 1 >= settings.max_steps
    status = jnp.where(after.status == LOWER_SCALE, LOWER_SCALE, jnp.where(finished, ABSORB, SWEEP))
    status = jnp.where(out_of_steps, Status.max_steps, status)
    provisional = after._replace(status=status, error=before.error)

    progress = choose(opening, afresh, choose(modelled, provisional, after))
    stuck = (before.stage_steps > 0) & (error > _LEAST_GAIN * before.error)
    # The model of a symmetric kernel is not symmetric, and so has no solution with f = g.
    leaves = opening & (stuck | isinstance(settings.method, Symmetric))
    return Judgement(progress, counts, jnp.where(modelled, opening, keep), within), leaves
