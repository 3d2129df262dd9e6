"""A kernel from any cost."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._inputs.conversion import as_float, as_parameter, repair
from .._inputs.failures import Fault, Status
from .._inputs.snapshots import Snapshot
from .._jax.batching import pooled
from .._kernels.dense import Dense, raised
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.compensated import Compensated
from .._numerics.logs import reach
from .base import Segment, checked_positive
from .costs import pairwise_costs
from .laws import Ends, Transition
from .markov import Markov

Costs = Float[Array, "n m"]

_NO_DERIVATIVE = (
    "Gibbs' cost has a derivative that is NaN or infinite at some pair of points. Smooth it there, as by "
    "sqrt(x + 1e-12), or guard the argument too: jnp.where(ok, f(jnp.where(ok, x, 1)), 0)."
)
_MOST_LOST = 1e-3  # of a snapshot's extent, to the rounding of its points


class Gibbs(Markov):
    """The kernel exp(-cost / ε), for any cost. It gives plans, but has no times between snapshots.

    Args:
        cost: a matrix of shape `(n, m)`, in which `inf` forbids a move; or a function, or a callable
            pytree such as an Equinox module, from two points of shape `(d,)` to a scalar.
        epsilon: the temperature, in units of cost.
        max_entries: the largest cost matrix that a callable may be evaluated into.

    >>> bridge = sb.solve([[0.3, 0.7], [0.6, 0.4]], sb.Gibbs([[0, np.inf], [1, 0]]))
    >>> np.asarray(bridge.plan()).round(3).tolist() == np.float32([[0.3, 0], [0.3, 0.4]]).tolist()
    True
    """

    cost: Costs | Callable[[Array, Array], Any]
    epsilon: Scalar
    max_entries: int = eqx.field(static=True)
    symmetric: ClassVar[bool] = False

    def __init__(self, cost: Any, epsilon: Any = 1.0, *, max_entries: int = 2**29) -> None:
        if not callable(cost):
            self.cost = jnp.asarray(as_float(cost, "Gibbs' cost"))
            if self.cost.ndim != 2:
                raise ValueError(
                    f"Gibbs' cost must be a matrix or a callable, but has shape {self.cost.shape}."
                )
        else:
            # As a `Partial`, a plain function is structure, and can pass through `jax.jit`.
            self.cost = jax.tree_util.Partial(cost) if jax.tree_util.all_leaves([cost]) else cost
        self.epsilon = as_parameter(epsilon, "epsilon")
        self.max_entries = max_entries

    def checked(self) -> tuple["Gibbs", list[Fault]]:
        epsilon, fault = checked_positive(self.epsilon, "epsilon")
        return eqx.tree_at(lambda reference: reference.epsilon, self, epsilon), [fault]

    def connect(self, pair: Segment, closed: bool) -> tuple["GibbsTransition", list[Fault]]:
        start, end = pair.snapshots
        masses = lax.stop_gradient((start.probabilities(), end.probabilities()))
        shape = (start.mass.size, end.mass.size)
        faults = []
        if callable(self.cost):
            costs, faults = self._evaluate(self.cost, start, end, masses)
        elif self.cost.shape == shape:
            costs = self.cost
        else:
            raise ValueError(
                f"Gibbs' cost has shape {self.cost.shape}, but the snapshots have sizes {shape}."
            )

        undefined = jnp.isnan(costs) | (costs == -jnp.inf)
        # As products, so that a batch of masses needs no matrix for each member.
        starts, ends = ((mass > 0).astype(costs.dtype) for mass in masses)
        found = dot(starts, dot(undefined.astype(costs.dtype), ends)) > 0
        faults.append(Fault(found, Status.invalid_reference, "Gibbs' cost holds NaN or -inf."))
        costs = repair(costs, ~undefined, jnp.zeros_like(costs))

        fixed = lax.stop_gradient(costs)
        a, b = pooled(masses, fixed)
        rows = _least(fixed, b[None], axis=1)
        columns = _least(fixed - rows[:, None], a[:, None], axis=0)
        allowed = costs < jnp.inf
        limit = lax.stop_gradient(self.epsilon) * reach(costs.dtype) ** 2
        reduced = (jnp.where(allowed, costs, 0) - rows[:, None] - columns[None]).clip(-limit, limit)
        frozen = Dense(jnp.where(allowed, reduced * (-1 / lax.stop_gradient(self.epsilon)), -jnp.inf))
        return GibbsTransition(frozen, (rows, columns), self.epsilon, self.epsilon), faults  # pyright: ignore[reportCallIssue]

    def _evaluate(
        self,
        cost: Callable[[Array, Array], Any],
        start: Snapshot,
        end: Snapshot,
        masses: tuple[Vector, Vector],
    ) -> tuple[Costs, list[Fault]]:
        x, y = start.sites().points(), end.sites().points()
        if len(x) * len(y) > self.max_entries:
            raise ValueError(
                f"Gibbs' cost matrix would have {len(x)} × {len(y)} entries, more than max_entries = "
                f"{self.max_entries}. Raise that, or use sb.Brownian, which needs no matrix."
            )
        a, b = pooled(masses, lax.stop_gradient((x, y)))

        costs, undefined = pairwise_costs(cost, _tame(x, a), _tame(y, b))
        message = (
            "The points are too far from the origin for float32, and a Gibbs cost cannot be assumed to "
            "ignore a shift. Subtract a common centre from both snapshots, or use float64."
        )
        return costs, [
            Fault(_rounded_away(start, a) | _rounded_away(end, b), Status.precision, message),
            Fault(undefined, Status.no_derivative, _NO_DERIVATIVE),
        ]


def _least(costs: Costs, mass: Array, axis: int) -> Vector:
    least = jnp.where(mass > 0, costs, jnp.inf).min(axis=axis)
    return jnp.where(least < jnp.inf, least, 0)


def _tame(points: Float[Array, "n d"], mass: Vector) -> Float[Array, "n d"]:
    """Bring far padding within range."""
    occupied = mass[:, None] > 0
    limit = jnp.where(occupied, jnp.abs(lax.stop_gradient(points)), 0).max() * reach(points.dtype) ** 0.5
    return jnp.where(occupied, points, jnp.clip(points, -limit, limit))


def _rounded_away(snapshot: Snapshot, mass: Vector) -> Array:
    """Whether casting the points lost a noticeable part of the differences between them."""
    snapshot = lax.stop_gradient(snapshot)
    rounded = snapshot.sites().points()
    occupied = mass[:, None] > 0
    origin = rounded[jnp.argmax(mass)]
    exact = snapshot.sites(Compensated(origin, jnp.zeros_like(origin))).points()
    lost = exact - (rounded - origin[None])
    lost, exact = (
        jnp.where(occupied, jnp.abs(v - v[jnp.argmax(mass)][None]), 0).max() for v in (lost, exact)
    )
    return lost > _MOST_LOST * exact


class GibbsTransition(Transition):
    frozen: Dense
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar

    @property
    def kernel(self) -> Dense:
        return Dense(raised(self.frozen.log_kernel, self.power))

    def view(self, snapshot: Snapshot) -> Snapshot:
        return snapshot

    def doubts(self, ends: Ends) -> list[Fault]:
        return []

    def log_normaliser(self) -> Scalar:
        return jnp.zeros_like(self.epsilon)

    def log_totals(self, end: Snapshot) -> tuple[Vector, list[Fault]]:
        rows, columns = self.offsets
        log_sums = self.kernel.log_apply(end.log_volumes() - columns / self.epsilon, jnp.ones_like(columns))
        return log_sums - rows / self.epsilon, []
