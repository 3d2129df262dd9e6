"""The debiased loss between two snapshots."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._inputs.failures import Verdict
from .._jax import hardware
from .._jax.alike import map_alike
from .._numerics.arrays import Scalar
from .._references.markov import Markov
from .._solve.join import Task
from .._solve.problem import Problem, as_problem
from .._solver.driver import solve_symmetric
from .._solver.implicit.rule import nan_derivative_if
from .._solver.methods import Method
from .._solver.options import MAX_STEPS, make_settings, option_faults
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
    problem, faults = problem.checked()
    faults += option_faults(settings)
    reference = problem.reference
    assert isinstance(reference, Markov)
    a, b = problem.snapshots
    across, *selves = (
        Task.of(reference, dataclasses.replace(problem.whole(), snapshots=pair), faults)
        for pair in [(a, b), (a, a), (b, b)]
    )
    outcome = across.solve(settings, None, throw)
    value = outcome.solved.cost
    verdict = outcome.verdict
    # Only the loop is mapped, so a term that is not differentiated pays for no derivative.
    solutions = map_alike(
        lambda inputs: solve_symmetric(*inputs, certain=reference.symmetric),
        [task.for_loop(settings) for task in selves],
    )
    for task, (solution, equal) in zip(selves, solutions, strict=True):
        outcome = task.outcome(solution, equal, throw)
        value -= outcome.solved.cost / 2
        verdict = verdict.followed_by(outcome.verdict)
    if throw:
        return value, verdict
    return nan_derivative_if(verdict.failed, value) + jnp.where(verdict.failed, jnp.nan, 0), verdict
