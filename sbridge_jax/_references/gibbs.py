"""A kernel from any cost."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float

from .._inputs.conversion import as_float, as_parameter, repair
from .._inputs.failures import Fault, Status
from .._inputs.limits import MAX_BYTES, TooLarge, check_memory
from .._inputs.snapshots import Snapshot
from .._jax.batching import pooled
from .._jax.eager import as_array
from .._jax.module import replaced
from .._kernels.dense import Dense, raised
from .._numerics.arrays import Scalar, Vector, dot
from .._numerics.compensated import compensated
from .._numerics.logs import reach
from .._numerics.padding import both_resized, matrix_resized
from .._numerics.reductions import sums
from .base import Segment, Shape, checked_positive
from .centring import cost_points
from .costs import pairwise_costs
from .laws import Ends, Transition
from .markov import Markov

Costs = Float[Array, "n m"]

_NO_DERIVATIVE = (
    "Gibbs' cost has a derivative that is NaN or infinite at some pair of points. Smooth it there, as by "
    "sqrt(x + 1e-12), or guard the argument too: jnp.where(ok, f(jnp.where(ok, x, 1)), 0)."
)
_TOO_DEAR = (
    "Mass must make moves whose cost over epsilon is too large for this precision to tell them apart. Use "
    "float64 or a larger epsilon. If a huge cost is meant to forbid a move, the problem is infeasible."
)
_COPIES = 5  # of the matrix, that a solve holds at once
_LARGEST_PADDED = 2**24  # entries. Padding takes three more copies of the matrix
_NEGLIGIBLE = 1e-4  # in the log kernel
_MOST_ROUNDING = 0.06  # the spacing of floats at the plan's mean log kernel. A plan is then within 1%


class Gibbs(Markov):
    """The kernel exp(-cost / ε), for any cost. It gives plans, but has no times between snapshots.

    Args:
        cost: a matrix of shape `(n, m)`, in which `inf` or a mask forbids a move; or a function, or a
            callable pytree such as an Equinox module, from two points of shape `(d,)` to a scalar.
        epsilon: the temperature, in units of cost.
        max_entries: the largest cost matrix that a callable may be evaluated into.
        max_bytes: the most memory that a solve with a callable may need.

    >>> bridge = sb.solve([[0.3, 0.7], [0.6, 0.4]], sb.Gibbs([[0, np.inf], [1, 0]]))
    >>> np.asarray(bridge.plan()).round(3).tolist() == np.float32([[0.3, 0], [0.3, 0.4]]).tolist()
    True
    """

    cost: Costs | Callable[[Array, Array], Any]
    epsilon: Scalar
    max_entries: int = eqx.field(static=True)
    max_bytes: float | int = eqx.field(static=True)
    _remainder: Costs | None = eqx.field(repr=False)
    symmetric: ClassVar[bool] = False

    def __init__(
        self, cost: Any, epsilon: Any = 1.0, *, max_entries: int = 2**29, max_bytes: Any = MAX_BYTES
    ) -> None:
        self.epsilon = as_parameter(epsilon, "epsilon")
        if not callable(cost):
            cost = as_float(cost, "Gibbs' cost", masked=np.inf)
            if cost.ndim != 2 or cost.size == 0:
                raise ValueError(f"Gibbs' cost must be a matrix or a callable, but has shape {cost.shape}.")
            self.cost = as_array(cost)
            self._remainder = _needed_remainder(cost, epsilon)
        else:
            self._remainder = None
            # As a `Partial`, a plain function is structure, and can pass through `jax.jit`.
            self.cost = jax.tree_util.Partial(cost) if jax.tree_util.all_leaves([cost]) else cost
        self.max_entries = max_entries
        self.max_bytes = max_bytes

    def checked(self) -> tuple["Gibbs", list[Fault]]:
        epsilon, fault = checked_positive(self.epsilon, "epsilon")
        return replaced(self, epsilon=epsilon), [fault]

    def padded(self, shape: Shape, padded: Shape) -> "Gibbs | None":
        if math.prod(padded) > _LARGEST_PADDED:
            return None
        if callable(self.cost):
            # The limits are on the true sizes, and so are their messages.
            within = min(self.max_entries, self.max_bytes / (_COPIES * self.epsilon.dtype.itemsize))
            return self if math.prod(padded) <= within else None
        if self.cost.shape != shape:
            return None
        cost, remainder = jax.tree.map(
            lambda matrix: matrix_resized(matrix, *padded), (self.cost, self._remainder)
        )
        return replaced(self, cost=cost, _remainder=remainder)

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
        costs = repair(costs, ~undefined, 0)

        fixed = lax.stop_gradient(costs)
        a, b = pooled(masses, fixed)
        rows = _least(fixed, b[None], axis=1)
        columns = _least(fixed - rows[:, None], a[:, None], axis=0)
        allowed = costs < jnp.inf
        limit = lax.stop_gradient(self.epsilon) * reach(costs.dtype) ** 2
        reduced = jnp.where(allowed, costs, 0) - rows[:, None] - columns[None]
        if self._remainder is not None:
            reduced += lax.stop_gradient(self._remainder)
        reduced = reduced.clip(-limit, limit)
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
            raise TooLarge(
                f"Gibbs' cost matrix would have {len(x)} × {len(y)} entries, more than max_entries = "
                f"{self.max_entries}. Raise that, or use sb.Brownian, which needs no matrix."
            )
        check_memory(
            _COPIES * float(len(x) * len(y)),
            x.dtype,
            self.max_bytes,
            "Use sb.Brownian, which needs no matrix",
        )
        a, b = pooled(masses, lax.stop_gradient((x, y)))

        x, y, faults = cost_points(cost, start, end, a, b, self.epsilon)
        costs, undefined = pairwise_costs(cost, x, y)
        return costs, [*faults, Fault(undefined, Status.no_derivative, _NO_DERIVATIVE)]


def _least(costs: Costs, mass: Array, axis: int) -> Vector:
    least = jnp.where(mass > 0, costs, jnp.inf).min(axis=axis)
    return jnp.where(least < jnp.inf, least, 0)


def _needed_remainder(costs: Any, epsilon: Any) -> Costs | None:
    """What rounding took from a NumPy matrix, if even its cheap entries are so large that this matters."""
    if not isinstance(costs, np.ndarray) or isinstance(epsilon, Tracer):
        return None
    dtype = jax.dtypes.canonicalize_dtype(costs.dtype)
    cheapest = np.nan_to_num(np.concatenate([costs.min(axis=0), costs.min(axis=1)]), posinf=0, neginf=0)
    if dtype == costs.dtype or np.finfo(dtype).eps * np.abs(cheapest).max() < _NEGLIGIBLE * float(epsilon):
        return None
    return jnp.nan_to_num(compensated(costs).remainder, posinf=0, neginf=0)


class GibbsTransition(Transition):
    frozen: Dense
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar

    @property
    def resizable(self) -> bool:
        return math.prod(self.frozen.shape) <= _LARGEST_PADDED

    def resized(self, rows: int, columns: int) -> "GibbsTransition":
        frozen = replaced(self.frozen, log_kernel=matrix_resized(self.frozen.log_kernel, rows, columns))
        return replaced(self, frozen=frozen, offsets=both_resized(self.offsets, rows, columns))

    @property
    def kernel(self) -> Dense:
        return Dense(raised(self.frozen.log_kernel, self.power))

    def view(self, snapshot: Snapshot) -> Snapshot:
        return snapshot

    def doubts(self, ends: Ends) -> list[Fault]:
        (mean,) = sums((ends.a * ends.f, ends.b * ends.g))
        return [
            Fault(jnp.finfo(mean.dtype).eps * jnp.abs(mean) > _MOST_ROUNDING, Status.precision, _TOO_DEAR)
        ]

    def log_normaliser(self) -> Scalar:
        return jnp.zeros_like(self.epsilon)

    def log_totals(self, end: Snapshot) -> tuple[Vector, list[Fault]]:
        rows, columns = self.offsets
        log_sums = self.kernel.log_apply(end.log_volumes() - columns / self.epsilon, jnp.ones_like(columns))
        return log_sums - rows / self.epsilon, []
