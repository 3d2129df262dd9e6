"""The entry point for learning a reference."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from tqdm import tqdm

from .._inputs.failures import Status, Verdict
from .._references.drift.reference import Drift
from .._references.labelled import labelled_like
from .._solve.assembly import for_user
from .._solve.join import solve_problem
from .._solve.labelling import Legend
from .._solve.problem import Problem, as_problem
from .._solver.options import MAX_STEPS, make_settings
from .leave_out import tuned
from .likelihood import by_likelihood
from .objective import as_evidence
from .parameters import soft_penalty
from .result import Fit


def fit(
    marginals: Any,
    reference: Any,
    evidence: Any = None,
    times: Any = None,
    *,
    unit: Any = None,
    where: Callable[[Any], Any] | None = None,
    penalty: bool = False,
    tol: Any = None,
    max_steps: int = 1000,
    throw: bool = True,
    progress: bool = False,
) -> Fit:
    """Fit the reference to evidence, by maximum likelihood. It needs no learning rate, and no good start.

    With no evidence it learns from the snapshots alone: the field of a `Drift`, so that it carries each to
    the next; and any other reference's epsilon, so that its bridge predicts snapshots left out.

    It compiles what it needs, and cannot itself be put under `jit`, `vmap` or `grad`.

    Args:
        marginals, times, unit: as for `solve`.
        reference: the process to fit, holding the starting values. With no evidence it may be a list, from
            which the one that predicts best is chosen.
        evidence: `Flows`, `Holdout` or `NoDrift`, or a list of them.
        where: a function from the reference to the leaves or subtrees to vary. By default epsilon,
            or the rates that the reference names, or the arrays in a `Drift`'s field and with no evidence its
            epsilon too.
        penalty: also vary one penalty for all the `Soft` snapshots. `stderr` is then a pair, with that last.
        tol: the tolerance of each solve.
        max_steps: the most steps of the likelihood's optimiser.
        throw: raise if the fit fails, or if a scalar parameter is not pinned down. Entries of arrays,
            such as a network's weights, may be redundant without that.
        progress: show a progress bar.

    >>> rng = np.random.default_rng(0)
    >>> start = rng.uniform(0, 150, (200, 2))
    >>> end = rng.permutation(start + 0.5 * rng.normal(size=start.shape))
    >>> found = sb.fit([sb.Cloud(start), sb.Cloud(end)], sb.Brownian(25.0), sb.NoDrift())
    >>> bool(abs(found.reference.epsilon - 0.5**2) < 2 * found.stderr < 0.05)
    True
    """
    candidates = list(reference) if isinstance(reference, Sequence) else [reference]
    if not candidates or (evidence is not None and len(candidates) > 1):
        raise ValueError("fit takes one reference, or with no evidence a list of them to choose among.")
    posed = [as_problem(marginals, each, times, unit, throw=True) for each in candidates]
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(([each for each, _ in posed], evidence))):
        raise TypeError("fit cannot run under jit, vmap or grad. Differentiate through sb.solve instead.")
    for problem, _ in posed:
        Verdict.of(problem.checked()[1]).enforce(None)
    with tqdm(desc="Fitting", unit=" trials", disable=not progress) as bar:
        if evidence is None:
            return _from_snapshots(posed, where, penalty, tol, throw, bar.update)
        problem, legend = posed[0]
        if isinstance(problem.reference, Drift) and problem.reference.field is None:
            raise ValueError(
                "A Drift with no field is learnt from the snapshots alone. Give fit no evidence."
            )
        where = where or (lambda reference: reference.learned())
        evidence = as_evidence(evidence, legend)
        return by_likelihood(problem, legend, evidence, where, penalty, tol, max_steps, throw, bar)


def _from_snapshots(
    posed: Sequence[tuple[Problem, Legend]],
    where: Any,
    penalty: bool,
    tol: Any,
    throw: bool,
    tick: Callable[[], Any],
) -> Fit:
    results = [tuned(problem, where, penalty, len(posed) > 1, tick) for problem, _ in posed]
    best, (_, legend) = min(zip(results, posed, strict=True), key=lambda pair: pair[0].score)
    if best.failure is not None:
        raise best.failure
    problem = best.problem.sized()
    bridge, verdict = solve_problem(problem, make_settings(problem.dtype, None, tol, MAX_STEPS), None, throw)
    if throw:
        verdict.enforce(None)
    reference = labelled_like(problem.reference, legend.reference)
    coordinates = next((each.coordinates for each in legend.sites if each and each.coordinates), None)
    if isinstance(reference, Drift) and coordinates and not coordinates.are_default:
        reference = reference.with_coordinates(coordinates.index)
    return Fit(
        reference=reference,
        stderr=None,
        identified=False,
        status=Status(int(bridge.status)),
        loss=best.loss,
        steps=best.steps,
        penalty=soft_penalty(problem) if penalty else None,
        scores=tuple(each.score for each in results),
        bridge=for_user(bridge, problem, legend._replace(reference=reference)),
        _optimum=None,
    )
