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
from jaxtyping import Array

from .._inputs.conversion import as_float, as_parameter, repair
from .._inputs.failures import Fault, Status
from .._inputs.limits import MAX_BYTES
from .._inputs.snapshots import Snapshot
from .._jax.batching import pooled
from .._jax.eager import as_array, seen
from .._jax.module import replaced
from .._jax.traced import as_pytree
from .._kernels.base import Kernel
from .._kernels.dense import Dense, raised
from .._numerics.arrays import Scalar, Vector
from .._numerics.compensated import compensated
from .._numerics.padding import both_resized, matrix_resized
from .._numerics.reductions import sums
from .base import Segment, Shape, checked_positive
from .centring import cost_points
from .costs import TracedCost
from .labelled import ParameterLabels, WithLabels, noted
from .laws import Ends, Transition
from .markov import Markov
from .reduced import from_entries, from_matrix, held, streamed
from .sparse_costs import Pattern, is_sparse, stored_entries

_NO_DERIVATIVE = (
    "Gibbs' cost has a derivative that is NaN or infinite at some pair of points. Smooth it there, as by "
    "sqrt(x + 1e-12), or guard the argument too: jnp.where(ok, f(jnp.where(ok, x, 1)), 0)."
)
_TOO_DEAR = (
    "Mass must make moves whose cost over epsilon is too large for this precision to tell them apart. Use "
    "float64 or a larger epsilon. If a huge cost is meant to forbid a move, the problem is infeasible."
)
_UNDEFINED = "Gibbs' cost holds NaN or -inf."
_COPIES = 5  # of the matrix, that a solve holds at once
LARGEST_PADDED = 2**24  # entries. Padding takes three more copies of the matrix
_NEGLIGIBLE = 1e-4  # in the log kernel
_MOST_ROUNDING = 0.06  # the spacing of floats at the plan's mean log kernel. A plan is then within 1%


class Gibbs(Markov, WithLabels):
    """The kernel exp(-cost / ε), for any cost. It gives plans, but has no times between snapshots.

    Args:
        cost: a matrix of shape `(n, m)`, in which `inf` or a mask forbids a move; a sparse one, of SciPy or
            JAX, in which every pair that is not stored is forbidden, and a stored zero is free; or a
            function, or a callable pytree such as an Equinox module, from two points of shape `(d,)` to a
            scalar.
        epsilon: the temperature, in units of cost.
        max_entries, max_bytes: the most entries of a callable's matrix that a solve holds, and the most
            memory for them. Past either it evaluates the cost again at each pass, in memory linear in the
            points.

    >>> bridge = sb.solve([[0.3, 0.7], [0.6, 0.4]], sb.Gibbs([[0, np.inf], [1, 0]]))
    >>> np.asarray(bridge.plan()).round(3).tolist() == np.float32([[0.3, 0], [0.3, 0.4]]).tolist()
    True
    """

    cost: Array | Callable[[Array, Array], Any]
    epsilon: Scalar
    max_entries: int = eqx.field(static=True)
    max_bytes: float | int = eqx.field(static=True)
    _pattern: Pattern | None = eqx.field(repr=False)  # if the cost is sparse, where its values are
    _remainder_cost: Array | None = eqx.field(repr=False)
    labels: ParameterLabels = eqx.field(static=True, repr=False)
    symmetric: ClassVar[bool] = False

    def __init__(
        self, cost: Any, epsilon: Any = 1.0, *, max_entries: int = 2**29, max_bytes: Any = MAX_BYTES
    ) -> None:
        self.epsilon = as_parameter(epsilon, "epsilon")
        self._pattern = self._remainder_cost = None
        self.labels = noted(cost=cost)
        if callable(cost):
            self.cost = as_pytree(cost)
        else:
            if is_sparse(cost):
                self._pattern, cost = stored_entries(cost, "Gibbs' cost", absent=np.inf)
            else:
                cost = as_float(cost, "Gibbs' cost", masked=np.inf)
                if cost.ndim != 2 or cost.size == 0:
                    raise ValueError(
                        f"Gibbs' cost must be a matrix or a callable, but has shape {cost.shape}."
                    )
            self.cost = as_array(cost)
            self._remainder_cost = _needed_remainder(cost, epsilon)
        self.max_entries = max_entries
        self.max_bytes = max_bytes

    def roles(self) -> dict[str, str]:
        return {"cost": "ij"}

    def checked(self) -> tuple["Gibbs", list[Fault]]:
        epsilon, fault = checked_positive(self.epsilon, "epsilon")
        if not self.labels:
            return replaced(self, epsilon=epsilon), [fault]
        # The kernel would find this too, but could not say where.
        valid = seen(self.cost) > -np.inf
        undefined = Fault(~valid.all(), Status.invalid_reference, _UNDEFINED)
        return replaced(self, epsilon=epsilon, cost=repair(self.cost, valid, 0)), [fault, undefined]  # pyright: ignore[reportArgumentType]

    def padded(self, shape: Shape, padded: Shape) -> "Gibbs | None":
        if self._pattern or math.prod(padded) > LARGEST_PADDED:
            return None
        if callable(self.cost):
            return self if self._holds(padded) else None
        if self.cost.shape != shape:
            return None
        cost, remainder = jax.tree.map(
            lambda matrix: matrix_resized(matrix, *padded), (self.cost, self._remainder_cost)
        )
        return replaced(self, cost=cost, _remainder_cost=remainder)

    def connect(self, pair: Segment, closed: bool) -> tuple["GibbsTransition", list[Fault]]:
        start, end = pair.snapshots
        masses = lax.stop_gradient((start.probabilities(), end.probabilities()))
        shape = (start.mass.size, end.mass.size)
        epsilon, faults = lax.stop_gradient(self.epsilon), []
        if callable(self.cost):
            x, y = start.sites().points(), end.sites().points()
            a, b = pooled(masses, lax.stop_gradient((x, y)))
            x, y, faults = cost_points(self.cost, start, end, a, b, self.epsilon)
            form = held if self._holds(shape) else streamed
            reduced = form(TracedCost.of(self.cost, x, y), x, y, masses, epsilon)
        elif (given := (self._pattern or self.cost).shape) != shape:
            raise ValueError(f"Gibbs' cost has shape {given}, but the snapshots have sizes {shape}.")
        elif self._pattern:
            reduced = from_entries(self._pattern, self.cost, self._remainder_cost, masses, epsilon)
        else:
            reduced = from_matrix(self.cost, self._remainder_cost, masses, epsilon)
        faults += [
            Fault(reduced.underivable, Status.no_derivative, _NO_DERIVATIVE),
            Fault(reduced.undefined, Status.invalid_reference, _UNDEFINED),
        ]
        return GibbsTransition(reduced.kernel, reduced.offsets, self.epsilon, self.epsilon), faults  # pyright: ignore[reportCallIssue]

    def _holds(self, shape: Shape) -> bool:
        """Whether a callable's matrix is within the limits."""
        return math.prod(shape) <= min(
            self.max_entries, self.max_bytes / (_COPIES * self.epsilon.dtype.itemsize)
        )


def _needed_remainder(costs: Any, epsilon: Any) -> Array | None:
    """What rounding took from a NumPy matrix, if even its cheap entries are so large that this matters."""
    if not isinstance(costs, np.ndarray) or isinstance(epsilon, Tracer):
        return None
    dtype = jax.dtypes.canonicalize_dtype(costs.dtype)
    cheapest = costs if costs.ndim == 1 else np.concatenate([costs.min(axis=0), costs.min(axis=1)])
    cheapest = np.nan_to_num(cheapest, posinf=0, neginf=0)
    if dtype == costs.dtype or np.finfo(dtype).eps * np.abs(cheapest).max() < _NEGLIGIBLE * float(epsilon):
        return None
    return jnp.nan_to_num(compensated(costs).remainder, posinf=0, neginf=0)


class GibbsTransition(Transition):
    fixed: Kernel  # with no derivative in epsilon
    offsets: tuple[Vector, Vector]
    epsilon: Scalar
    temperature: Scalar

    @property
    def resizable(self) -> bool:
        return self.frozen is not None and math.prod(self.fixed.shape) <= LARGEST_PADDED

    def resized(self, rows: int, columns: int) -> "GibbsTransition":
        fixed: Any = self.fixed
        fixed = replaced(fixed, log_kernel=matrix_resized(fixed.log_kernel, rows, columns))
        return replaced(self, fixed=fixed, offsets=both_resized(self.offsets, rows, columns))

    @property
    def frozen(self) -> Dense | None:
        return self.fixed if isinstance(self.fixed, Dense) else None

    @property
    def kernel(self) -> Kernel:
        if self.frozen is None:
            return self.fixed.tempered(1 / self.power)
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
