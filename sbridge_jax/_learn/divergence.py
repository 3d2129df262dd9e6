"""The debiased loss between two snapshots."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int

from .._bridge.restart import Start
from .._inputs.failures import Fault, Status, Verdict
from .._jax import control
from .._jax.alike import alike, map_alike
from .._jax.batching import batch_max
from .._jax.eager import as_arguments, is_eager, seen
from .._jax.module import replaced
from .._jax.programs import program
from .._numerics.arrays import Flag, Scalar, choose
from .._numerics.padding import site_classes
from .._references.markov import Markov
from .._solve.grouping import reference_in_classes
from .._solve.problem import Problem, as_problem
from .._solve.task import Task
from .._solver.driver import solve_symmetric
from .._solver.implicit.rule import nan_derivative_if
from .._solver.loop import Solution
from .._solver.methods import Method
from .._solver.options import MAX_STEPS, make_settings, option_faults
from .._solver.stopping import Settings
from .._solver.systems.base import System
from .._solver.systems.pair import Pair

_ROUNDINGS = 4  # of a mass, on its way to a probability


class _SelfTerm(NamedTuple):
    """A snapshot's bridge to itself."""

    system: System
    solution: Solution
    symmetric: Flag  # its two potentials are equal


class State(eqx.Module):
    """What one `divergence` leaves for the next."""

    status: Int[Array, ""]
    steps: Int[Array, " 3"]  # on a against b, a against a, and b against b
    start: Start = eqx.field(repr=False)
    self_terms: tuple[_SelfTerm, ...] = eqx.field(repr=False)


def divergence(
    a: Any,
    b: Any,
    reference: Any,
    times: Any = None,
    *,
    unit: Any = None,
    method: Method | None = None,
    tol: Any = None,
    max_steps: Any = MAX_STEPS,
    init: State | None = None,
    return_state: bool = False,
    throw: bool = True,
) -> Any:
    """The Sinkhorn divergence, cost(a, b) - cost(a, a) / 2 - cost(b, b) / 2.

    `cost` alone is least when one snapshot is narrower than the other. This is zero when they are equal,
    and for `Brownian` positive otherwise, so it is the loss to train with. Between two `Soft` snapshots it
    also has the term ε (total of a - total of b)² / 2, which keeps it so.

    The other arguments are those of `solve`. With `throw=False` a failure gives NaN. Masked out, as by
    `jnp.where(jnp.isnan(value), 0, value)`, it adds nothing to any gradient.

    Args:
        init: the state of a call on snapshots of the same shapes. The solve starts from it, and a snapshot
            that has not changed, such as a fixed target, is not solved against itself again.
        return_state: return `(value, state)`. The state has a `status`, and the `steps` of the three solves.

    >>> x = np.array([0.0, 1.0, 2.0])
    >>> round(float(sb.divergence(sb.Cloud(x), sb.Cloud(x + 3), sb.Brownian(0.5))), 3)  # 3² / 2
    4.5
    """
    problem, _ = as_problem(
        [a, b], reference, [0.0, 1.0] if times is None else times, unit, throw=throw, names=("a", "b")
    )
    if not isinstance(reference, Markov):
        raise ValueError("divergence needs a reference with no inertia, births or deaths. Use bridge.cost.")
    if any(penalty is None for penalty in problem.penalties):
        raise ValueError("divergence treats a and b alike, so both must be Soft or neither.")
    if not isinstance(init, State | None):
        raise TypeError(
            f"init must be the state of divergence(..., return_state=True), not {type(init).__name__}."
        )
    problem = problem.sized()
    # The value is stationary in the potentials, and a derivative refines them itself.
    settings = dataclasses.replace(make_settings(problem.dtype, method, tol, max_steps), may_resolve=False)
    invalid = None
    if is_eager((problem, settings, init)):
        problem, invalid = _checked(problem, settings)
        if throw:
            invalid.enforce(None)
        # A state is for calls of these very shapes, which may be traced.
        if init is None and not return_state:
            problem = _in_classes(problem)
            settings = replaced(settings, eager=True)
    value, state, verdict = _divergence(
        problem, settings, lax.stop_gradient(init), invalid, return_state, throw
    )
    value = verdict.enforce(value) if throw else value
    return (value, state) if return_state else value


def _checked(problem: Problem, settings: Settings) -> tuple[Problem, Verdict]:
    problem, faults = problem.checked()
    faults += option_faults(settings)
    if problem.penalties:
        one, other = seen(problem.penalties)
        faults.append(
            Fault(one != other, Status.invalid_option, "divergence needs one penalty for both a and b.")
        )
    return problem, Verdict.of(faults)


def _in_classes(problem: Problem) -> Problem:
    """Padded as a solve of a against a, a against b and b against b would be."""
    a, b = problem.snapshots
    n, m = a.mass.size, b.mass.size
    rows, columns = site_classes((n, m))
    reference = reference_in_classes(problem, [(n, n, m, m)], [(rows, rows, columns, columns)])
    if reference is None:
        return problem
    padded = problem._replace(snapshots=(a.resized(rows), b.resized(columns)), reference=reference)
    return as_arguments(padded, like=problem)


@program(lambda problem, *_: problem.is_light)
def _divergence(
    problem: Problem,
    settings: Settings,
    init: State | None,
    invalid: Verdict | None,
    return_state: bool,
    throw: bool,
) -> tuple[Scalar, State | None, Verdict]:
    """The problem is checked here, unless it comes with its verdict."""
    if invalid is None:
        problem, invalid = _checked(problem, settings)
    reference = problem.reference
    assert isinstance(reference, Markov)
    a, b = problem.snapshots
    across, *selves = (
        Task.of(reference, dataclasses.replace(problem.whole(), snapshots=pair), invalid.failed)
        for pair in [(a, b), (a, a), (b, b)]
    )
    inputs = [task.for_loop(settings) for task in selves]
    known = init.self_terms if init else (None, None)
    if init and not alike([term.system for term in init.self_terms], [system for system, _ in inputs]):
        raise ValueError("init comes from snapshots of other shapes, or from another kind of reference.")

    # Only the loop is mapped, so a term that is not differentiated pays for no derivative.
    terms = map_alike(
        lambda item: _self_term(*item, certain=reference.symmetric),
        [(*each, term) for each, term in zip(inputs, known, strict=True)],
    )
    solution = across.solve(settings, init and init.start)
    settled = jnp.array(False)
    system = across.for_loop(settings)[0]
    if alike(system, terms[0].system):
        # At its minimum the loss may have a kink, whose middle slope the symmetric potentials give.
        assert isinstance(system, Pair)
        settled = _same(system, terms[0].system) & _close(system.kernel, system.kernel.transpose())
        f, g = terms[0].solution.whole()
        mean = (f + g) / 2
        symmetric = terms[0].solution._replace(potentials=(mean, mean), anchors=(jnp.zeros_like(mean),) * 2)
        solution = choose(settled, symmetric, solution)
    outcomes = [across.outcome(settings, solution, settled, throw, cost_only=True)]
    value = outcomes[0].solved.cost
    verdict = invalid.followed_by(outcomes[0].verdict)
    for task, term in zip(selves, terms, strict=True):
        outcomes.append(task.outcome(settings, term.solution, term.symmetric, throw, cost_only=True))
        value -= outcomes[-1].solved.cost / 2
        verdict = verdict.followed_by(outcomes[-1].verdict)
    if problem.penalties:
        value += outcomes[0].solved.intervals[0].law.epsilon * (a.mass.sum() - b.mass.sum()) ** 2 / 2
    if not throw:
        value = nan_derivative_if(verdict.failed, value) + jnp.where(verdict.failed, jnp.nan, 0)
    steps = jnp.stack([outcome.steps for outcome in outcomes])
    state = State(verdict.status, steps, outcomes[0].start, tuple(terms))
    return value, state if return_state else None, verdict


def _self_term(system: System, settings: Settings, known: _SelfTerm | None, certain: bool) -> _SelfTerm:
    """It takes no steps if it is `known` already. `certain` is `solve_symmetric`'s."""
    if known is None:
        return _SelfTerm(system, *solve_symmetric(system, settings, certain, None))
    same = _same(system, known.system)
    same &= (known.solution.status == Status.converged) & (known.solution.error <= settings.eased_tol)
    reused = known.solution._replace(steps=jnp.zeros_like(known.solution.steps)), known.symmetric
    fresh = control.cond(
        batch_max(~same),
        lambda: solve_symmetric(system, settings, certain, known.solution.whole()),
        lambda: reused,
    )
    return _SelfTerm(system, *choose(same, reused, fresh))


def _same(one: System, other: System) -> Flag:
    """A summary is left out. It follows from the rest, but with more rounding."""
    return _close(*(eqx.tree_at(lambda system: system.summary, each, None) for each in (one, other)))


def _close(one: Any, other: Any) -> Flag:
    """Whether two pytrees that are `alike` differ only by rounding."""
    mine, theirs = (ravel_pytree(tree)[0] for tree in (one, other))
    return jnp.allclose(mine, theirs, rtol=_ROUNDINGS * jnp.finfo(mine.dtype).eps, atol=0)
