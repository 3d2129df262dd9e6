"""No solve ends on the word of the fused pass.

Whatever would have ended it is a *verdict*, and the portable pass then takes the best sweep again. That one's
potentials and error are returned. If it does not bear the verdict out, the solve goes on in its form.
"""

import jax.numpy as jnp

from .._inputs.failures import Status
from .._numerics.arrays import Flag
from .stopping import SWEEP, UNRESOLVED, Progress, Settings
from .systems.base import Sweep

_AGREEMENT = 2  # the most that two passes' errors differ by, where both are mostly rounding


def reopened(verdict: Progress) -> Progress:
    """With nothing kept but the counts. The check takes the place of the last step."""
    fresh = Progress.start(verdict.error.dtype, may_resolve=verdict.roughness is not None)
    steps = jnp.maximum(verdict.steps - 1, 0)
    return fresh._replace(status=jnp.int32(SWEEP), steps=steps, stage_steps=verdict.stage_steps)


def checked(
    verdict: Progress, judged: Progress, is_check: Flag, sweep: Sweep, settings: Settings
) -> Progress:
    """`judged`, with the verdict's status if this sweep is its check and bears it out."""
    matched = judged.error <= settings.tol_at(sweep.noise)
    claims_match = (verdict.status == Status.converged) | (verdict.status == UNRESOLVED)
    as_lost = (verdict.status == Status.precision) & ~matched & (judged.error <= _AGREEMENT * verdict.error)
    upheld = is_check & jnp.where(claims_match, matched, as_lost)
    return judged._replace(status=jnp.where(upheld, verdict.status, judged.status))
