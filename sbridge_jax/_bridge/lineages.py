"""Means over the lines of descent that run from one snapshot to another.

In a closed population these are the paths. In an open one a site on the way passes on only a share of what
reaches it, or a multiple, and each line is weighted by that.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._inputs.failures import Verdict
from .._inputs.snapshots import Cloud
from .._jax.eager import as_results, namespace, on_host
from .._jax.programs import program
from .._jax.series import Members, stacked
from .._kernels.hidden.base import Message, Step
from .._numerics.arrays import Vector
from .._numerics.logs import log_mass
from .._numerics.padding import resized
from .._references.base import Unbalanced
from .._references.inertial.base import Hidden
from .._references.laws import Interval
from .readouts import point_faults
from .timeline import Timeline, readout

Columns = Float[Array, "_ k"]

_LEAST_LOG = -80.0  # of a weight, so that a row can still be drawn from when none of its lines goes on


@readout
def step_means(interval: Interval, values: Columns, forward: bool) -> Columns:
    """For each site at the start if `forward`, and else at the end, the mean of `values` across."""
    if interval.steady is None:
        plan = interval.plan_operator()
        return jax.vmap(plan.rows if forward else plan.columns, 1, 1)(values)
    frozen, f, g = interval.steady.parts(interval.law)
    _, _, a, b = interval.ends
    return (
        frozen.row_means(f, g, a, b, values) if forward else frozen.transpose().row_means(g, f, b, a, values)
    )


@readout
def means_at(
    timeline: Timeline, values: Columns, points: Cloud, i: int, forward: bool
) -> tuple[Columns, Verdict]:
    """As `step_means` for interval `i` of a diffusion, but from any points. A mean is a slope of a factor."""
    law, ends, *_ = timeline.intervals[i]
    name = "g" if forward else "f"
    potential = getattr(ends, name)

    def log_factor(potential: Vector) -> Vector:
        return law.log_factor_across(ends._replace(**{name: potential}), points, forward=not forward)

    def mean(column: Vector) -> Vector:
        return jax.jvp(log_factor, (potential,), (resized(column, len(potential)),))[1]

    return jax.vmap(mean, 1, 1)(values), Verdict.of(point_faults(timeline, None, points))


def passed_on(timeline: Timeline, unbalanced: Unbalanced | None, k: int, forward: bool) -> Any:
    """For each site of an inner snapshot, its lines onward for each member: or back, if not `forward`."""
    size = timeline.snapshots[k].mass.size
    if unbalanced is not None and unbalanced.deaths:
        ends = timeline.intervals.map_stacks(lambda stack: stack.ends)
        leaving, arriving = (
            on_host(total) * on_host(resized(shares, size))
            for total, shares in (
                (unbalanced.totals[k], ends[k].a),
                (unbalanced.totals[k - 1], ends[k - 1].b),
            )
        )
        everyone = leaving + on_host(unbalanced.deaths[k]).ravel()
        return (leaving if forward else arriving) / namespace(everyone).where(everyone > 0, everyone, 1)
    if forward and timeline.intervals.stacks[0].log_growth is not None:
        logs = on_host(resized(timeline.intervals[k].log_growth, size))
        return namespace(logs).exp(logs)
    return None


def weighted_by(timeline: Timeline, first: Any, arrivals: Sequence[Any]) -> Timeline:
    """With the chance of each start multiplied by `first`, and of each interval's ends by its `arrivals`."""

    def weighted(stack: Interval, group: Members) -> Interval:
        rows, columns = stack.shape
        starts = stacked([resized(first if k == 0 else 1 + 0 * first, rows) for k in group])
        ends = stacked([resized(arrivals[k], columns) for k in group])
        return _weighted(stack, *as_results((starts, ends), like=stack))

    return timeline._replace(intervals=timeline.intervals.map_stacks(weighted, timeline.intervals.groups))


@program()
def _weighted(stack: Interval, starts: Array, ends: Array) -> Interval:
    _, g, a, _ = stack.ends
    return stack._replace(
        ends=stack.ends._replace(a=a * starts, g=g + jnp.maximum(log_mass(ends), _LEAST_LOG))
    )


@program()
def hidden_means(hidden: Hidden, values: Columns, of: int, given: int) -> Columns:
    """The means of `values` through an inertial chain, whose next site depends on more than the last."""
    chain, factors = hidden.model.chain, hidden.factors
    masses = hidden.model.frame.masses
    weights = [jnp.ones(chain.steps[0].hidden_size, values.dtype)]
    weights += [step.hidden_weights(mass) for step, mass in zip(chain.steps, masses, strict=False)]

    def carried(step: Step, k: int, tangent: Message) -> Message:
        """The slope of a message is a conditional mean."""
        if of > given:
            message, carry = factors[k].end, lambda each: step.backward(each, masses[k + 1])
        else:
            message, carry = factors[k].start, lambda each: step.forward(each, weights[k], masses[k])
        return jax.jvp(carry, (message,), (jnp.broadcast_to(tangent, message.shape),))[1]

    if of > given:
        log_law = factors[given].start + factors[given].behind
    else:
        log_law = factors[given - 1].end + factors[given - 1].ahead
    chances = jax.nn.softmax(log_law + log_mass(weights[given])[None], axis=1)

    def mean(column: Vector) -> Vector:
        means = resized(column, len(masses[of]))[:, None]
        for k in range(of - 1, given - 1, -1) if of > given else range(of, given):
            means = carried(chain.steps[k], k, means)
        return (chances * means).sum(axis=1)

    return lax.map(mean, values.T).T
