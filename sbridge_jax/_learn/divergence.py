"""The debiased loss between two snapshots."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._inputs.failures import Verdict
from .._inputs.snapshots import Snapshot
from .._jax import hardware
from .._jax.alike import map_alike
from .._numerics.arrays import Scalar
from .._references.markov import Markov
from .._solve.join import solve_problem
from .._solve.problem import Problem, as_problem
from .._solver.implicit.rule import nan_derivative_if
from .._solver.methods import Method
from .._solver.options import MAX_STEPS, make_settings
from .._solver.stopping import Settings


def divergence(
    a: Any,
    b: Any,
    reference: Any,
    times: Any = None,
    *,
    method: Method | None = None,
    tol: Any = None,
    max_steps: Any = MAX_STEPS,
    throw: bool = True,
) -> Scalar:
    """The Sinkhorn divergence, cost(a, b) - cost(a, a) / 2 - cost(b, b) / 2.

    `cost` alone is least when one snapshot is narrower than the other. This is zero when they are equal,
    and for `Brownian` positive otherwise, so it is the loss to train with.

    The arguments are those of `solve`. With `throw=False` a failure gives NaN. Masked out, as by
    `jnp.where(jnp.isnan(value), 0, value)`, it adds nothing to any gradient.

    >>> x = np.array([0.0, 1.0, 2.0])
    >>> round(float(sb.divergence(sb.Cloud(x), sb.Cloud(x + 3), sb.Brownian(0.5))), 3)  # 3² / 2
    4.5
    """
    problem = as_problem([a, b], reference, times, names=("a", "b"))
    if problem.penalties or not isinstance(reference, Markov):
        raise ValueError(
            "divergence needs a closed population and a reference with no inertia. Otherwise use bridge.cost."
        )
    problem = problem.sized()
    value, verdict = _divergence(problem, make_settings(problem.dtype, method, tol, max_steps), throw)
    return verdict.enforce(value) if throw else value


@hardware.placed
@eqx.filter_jit
def _divergence(problem: Problem, settings: Settings, throw: bool) -> tuple[Scalar, Verdict]:
    def against_itself(snapshot: Snapshot) -> tuple[Scalar, Verdict]:
        bridge, verdict = solve_problem(
            problem._replace(snapshots=(snapshot,) * 2), settings, None, throw, True
        )
        return bridge.cost, verdict

    bridge, verdict = solve_problem(problem, settings, None, throw, False)
    value = bridge.cost
    for cost, own_verdict in map_alike(against_itself, problem.snapshots):
        value, verdict = value - cost / 2, verdict.followed_by(own_verdict)
    if throw:
        return value, verdict
    return nan_derivative_if(verdict.failed, value) + jnp.where(verdict.failed, jnp.nan, 0), verdict
