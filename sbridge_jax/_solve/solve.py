"""The entry point."""

from typing import Any

import equinox as eqx
import jax
from jax.core import Tracer

from .._bridge.base import Bridge
from .._bridge.restart import Start
from .._inputs.alignment import same_set
from .._inputs.labels import Labelling, positions
from .._jax.series import Series
from .._numerics.padding import resized
from .._solver.methods import Method
from .._solver.options import MAX_STEPS, make_settings
from .assembly import for_user
from .join import solve_problem
from .labelling import Legend
from .problem import Problem, as_problem


def solve(
    marginals: Any,
    reference: Any,
    times: Any = None,
    *,
    unit: Any = None,
    method: Method | None = None,
    tol: Any = None,
    max_steps: Any = MAX_STEPS,
    init: Bridge | None = None,
    throw: bool = True,
    progress: bool = False,
    history: bool = False,
) -> Bridge:
    """Find the evolution through the snapshots that is closest to the reference, in KL divergence.

    Works under `jax.jit`, `jax.vmap` and every mode of differentiation.

    Args:
        marginals: two or more snapshots: each a `Grid`, a `Cloud` or a bare vector of masses, which
            `Soft` may wrap; or a table that `snapshots` can cut with no more said. Labels are aligned.
        reference: the process to stay close to, such as `Brownian(epsilon)`.
        times: the snapshots' times, increasing: numbers, dates or durations. By default they are those of
            the table that the snapshots came from, or else evenly spaced over [0, 1].
        unit: with dates or durations, the unit of time of ε, of rates and of velocities: a name such as
            "year" or "hour", or a duration. By default a day.
        method: how to iterate. It changes the speed, never the answer.
        tol: the largest L1 distance allowed between a snapshot and the plan's marginal. By default 1e-8
            in float64 and 1e-4 in float32, where rounding may ease it as far as 1e-3. At 1e-4 or less the
            solve also resolves the few who move, where nearly everyone stays.
        max_steps: the most sweeps to spend on each pair of snapshots.
        init: a bridge through snapshots of the same shapes, to start from.
        throw: raise if the input is invalid or the solve fails. Otherwise see `bridge.status`: a failed
            bridge holds finite numbers that mean nothing, and its derivatives are NaN.
        progress: show a progress bar.
        history: record each snapshot's error at each step in `bridge.history`.

    >>> x = np.linspace(-4, 4, 81)
    >>> before, after = sb.Grid(np.exp(-((x + 1) ** 2)), x), sb.Grid(np.exp(-((x - 1) ** 2)), x)
    >>> bridge = sb.solve([before, after], sb.Brownian(epsilon=0.5))
    >>> round(float(bridge.marginal(0.75) @ x), 3)
    0.5
    """
    problem, legend = as_problem(marginals, reference, times, unit, throw=throw)
    problem = problem.sized()
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(problem))
    settings = make_settings(problem.dtype, method, tol, max_steps, history, progress, traced)
    bridge, verdict = solve_problem(problem, settings, _starts_from(init, problem, legend), throw)
    bridge = for_user(bridge, problem, legend)
    if not throw:
        return bridge
    checked = verdict.enforce(unchecked := _outputs(bridge))
    return bridge if checked is unchecked else eqx.tree_at(_outputs, bridge, checked)


def _outputs(bridge: Bridge) -> list[Any]:
    """Every readout uses one of these, so a check on them cannot be optimised away."""
    return [bridge.status, bridge.error, bridge.steps, bridge.cost, bridge.history]


def resolution(marginals: Any, reference: Any, times: Any = None, *, unit: Any = None) -> Any:
    """The `resolution` that `Inertial`, or `Brownian` under a potential, would choose for this problem.

    Compute it outside `jit`, `vmap` or `grad`, from values like those that will occur. It serves while they
    stay within about a fifth of these. Where it does not, a solve fails with `Status.resolution`.
    For a large problem `Inertial` has four counts in place of two.

    >>> sb.resolution([sb.Cloud([-1.0, 1.0])] * 3, sb.Inertial(1.0))  # velocities and middle nodes
    (32, 56)
    """
    return as_problem(marginals, reference, times, unit, throw=False)[0].sized().sizes


def _starts_from(init: Bridge | None, problem: Problem, legend: Legend) -> Series | None:
    if init is None:
        return None
    shapes, expected = ([each.mass.shape for each in group.snapshots] for group in (init, problem))
    if shapes != expected:
        raise ValueError(f"init joins snapshots of shapes {shapes}, but marginals have shapes {expected}.")
    orders = [
        _order(old.labels, new) if old.mass.ndim == 1 else None
        for old, new in zip(init.snapshots, legend.sites, strict=True)
    ]
    if all(order is None for order in orders):
        return init.starts

    def reordered(first: int, start: Start) -> Start:
        pairs = zip(start.potentials, orders[first:], strict=False)
        parts = (part if order is None else resized(part[order], len(part)) for part, order in pairs)
        return start._replace(potentials=tuple(parts))

    return Series.of([reordered(*each) for each in enumerate(init.starts)])


def _order(old: Labelling | None, new: Labelling | None) -> Any:
    """Of a start's sites, if they have the same labels in another order. Any start gives the same answer."""
    return (
        positions(old.flat(), new.flat(), "init", "marginals") if old and new and same_set(old, new) else None
    )
