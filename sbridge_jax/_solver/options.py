"""From a user's options to the loop's settings, and from the loop's status to a message."""

from typing import Any

import numpy as np

from .._inputs.conversion import as_parameter
from .._inputs.failures import Fault, Status
from .._jax.eager import on_host, seen
from .._numerics.arrays import Count
from .lbfgs import LBFGS
from .methods import Method
from .stopping import RESOLVING_TOL, UNRESOLVED, Settings

MAX_STEPS = 100_000
MOST_STEPS = 2**24  # the loop holds its counters in the dtype of the problem

INFEASIBLE = (
    "The problem is infeasible: no plan that avoids the forbidden moves has these marginals. "
    "Allow more moves, or check the masses and their order."
)
_FAILURES = {
    Status.max_steps: (
        "The solve did not converge within max_steps. Raise max_steps, tol or epsilon, or warm start with "
        "`init`. With throw=False, `bridge.error` shows how far it got."
    ),
    Status.precision: (
        "Rounding keeps the error above tol: the problem needs more precision than its dtype has. Use "
        "float64 (jax.config.update('jax_enable_x64', True), with float64 input), or raise tol or "
        "epsilon."
    ),
    Status.infeasible: INFEASIBLE,
}

_UNRESOLVED = (
    "Nearly everyone stays, and the solve could not resolve the few who move: they must take moves that "
    "the reference all but forbids. Use float64, a larger epsilon, or sb.Jump. tol=2e-4 asks only for the "
    "marginals."
)

_TOL_32 = 1e-4, 1e-3  # the default, and how far rounding may ease it
_TOL_64 = 1e-8, 1e-8


def make_settings(
    dtype: Any,
    method: Method | None,
    tol: Any,
    max_steps: Any,
    history: bool = False,
    progress: bool = False,
    traced: bool = False,
) -> Settings:
    """Fill in the defaults. The numbers become arrays, so that changing them compiles nothing.

    A problem that is `traced` is compiled with its caller anyway, and so may leave out what `tol` rules out.
    """
    method = LBFGS() if method is None else method
    if not isinstance(method, Method):
        raise TypeError(f"method must be sb.LBFGS(...) or sb.Sinkhorn(...), not {method!r}.")
    may_resolve = not (traced and isinstance(tol, float) and tol > RESOLVING_TOL)
    if tol is None:
        tol, eased = np.array(_TOL_32 if dtype == np.float32 else _TOL_64, dtype)
    else:
        tol = eased = on_host(as_parameter(tol, "tol")).astype(dtype)
    if isinstance(max_steps, int | float):
        max_steps = np.int32(min(max_steps, MOST_STEPS))
    rows = max(int(max_steps), 1) if history else 0
    return Settings(
        method=method,
        tol=tol,
        eased_tol=eased,
        max_steps=on_host(max_steps).astype(np.int32),
        history=rows,
        progress=progress,
        may_resolve=may_resolve,
    )


def option_faults(settings: Settings) -> list[Fault]:
    tol, max_steps = seen((settings.tol, settings.max_steps))
    return [
        Fault(~(tol > 0), Status.invalid_option, "tol must be positive."),
        Fault(max_steps < 1, Status.invalid_option, "max_steps must be at least 1."),
    ]


def status_faults(status: Count) -> list[Fault]:
    faults = [Fault((status == code).any(), code, message) for code, message in _FAILURES.items()]
    return [*faults, Fault((status == UNRESOLVED).any(), Status.precision, _UNRESOLVED)]
