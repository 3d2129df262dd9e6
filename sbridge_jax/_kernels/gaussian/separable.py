"""The Gaussian kernel between lattices, which is applied one axis at a time and never formed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._inputs.sites import Lattice
from ..._jax import control, hardware
from ..._jax.alike import scan_alike
from ..._jax.batching import batch_max
from ..._numerics.arrays import Count, Flag, Scalar, Vector
from ..._numerics.logs import log_mass, unit_mass
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from ..base import Variants, capped_ratio, plan_by_log_apply
from ..logsum import with_mass
from ..sweeper import Absorbed, CoarseProblem, PlanOperator, Rows, Sums, Sweeper
from .base import Gaussian
from .passes import Axis, Counts, Lines, first_exact, folded, gaussian_pass, in_runs, plain_pass

# Lengths of block to try in turn. Each is compiled, so the loop has the most and its derivatives the fewest.
_WHOLE = 2**30
_BLOCKS = _WHOLE, 16, 1
_LOOP_BLOCKS = 32, 16, 1
_COARSE_BLOCKS = 8, 1
_MEAN_BLOCKS = 16, 1

_FEW_TERMS = 2**14  # in a pass: too few for anything but a log-sum-exp to repay its compilation
_LARGEST_PLAIN = 2**22  # entries of a plain pass's matrix. So long an axis nearly always underflows
_MERGED = 4  # cells along each axis, in a coarse cell
_WORTH_COARSENING = 2**14  # cells

Pass = Callable[[Lines, Axis, Axis], Lines]


class Separable(Gaussian):
    """One pass for each axis."""

    x: Lattice
    y: Lattice
    block: int | None = eqx.field(static=True, default=None)  # by default each pass chooses its length

    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        return with_mass(Partial(Separable.log_sum, self), potential, mass)

    def log_sum(self, log_weight: Float[Array, " m"]) -> Float[Array, " n"]:
        """`log_apply` with a mass of 1 everywhere."""
        return self._partial_sums(log_weight)[-1]

    def _partial_sums(self, log_weight: Vector) -> list[Vector]:
        blocks = _BLOCKS if self.block is None else (self.block,)
        return _along_axes(self, _exact_pass(_usable(self, blocks)), log_weight)

    @property
    def working_size(self) -> int:
        """About how many numbers an apply holds."""
        return _pass_terms(self) // 4

    def transpose(self) -> "Separable":
        return Separable(self.y, self.x, self.block)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        return plan_by_log_apply(self, f, g, a, b)

    def variants(self) -> Variants:
        if not hardware.sizes().waits_for_host:
            return Variants.only(self)
        blocks = _usable(self, _BLOCKS)
        return Variants(_first_exact(self, blocks), tuple(Separable(self.x, self.y, each) for each in blocks))

    def sweeper(self, shared: bool) -> Sweeper:
        return AxisByAxis(self, few_terms=not shared and _pass_terms(self) <= _FEW_TERMS)

    def draw(
        self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]
    ) -> Int[Array, " num"]:
        partial_sums = self._partial_sums(log_weight)

        def draw_tile(tile: tuple[Array, Array]) -> Array:
            # Undo the passes, last first: each turns one coordinate of a row into that of a column.
            rows, uniform = tile
            index = list(jnp.unravel_index(rows, self.x.shape))
            for k in reversed(range(len(index))):
                lines = partial_sums[k].reshape(*self.y.shape[k:], *self.x.shape[:k])
                line = jnp.moveaxis(lines, 0, -1)[(*index[k + 1 :], *index[:k])]
                gaps = self.x.axes[k][index[k]][:, None] - self.y.axes[k][None]
                index[k] = inverse_cdf(jnp.atleast_2d(line) - gaps**2 / 2, uniform[:, k])
            return jnp.ravel_multi_index(tuple(index), self.y.shape, mode="clip")

        uniform = jax.random.uniform(key, (len(rows), len(self.x.axes)), log_weight.dtype)
        return map_tiles(draw_tile, (rows, uniform), max(self.y.shape))


class AxisByAxis(Sweeper):
    """Sweeps by plain products while those lose no digit, and otherwise by the longest exact blocks."""

    kernel: Separable
    few_terms: bool = eqx.field(static=True)
    blocks: tuple[int, ...] = eqx.field(static=True, default=_LOOP_BLOCKS)
    covers_any_range: ClassVar[bool] = True

    @property
    def terms(self) -> float:
        return float(_pass_terms(self.kernel))

    @property
    def _tries_plain(self) -> bool:
        lengths = zip(self.kernel.x.shape, self.kernel.y.shape, strict=True)
        return not self.few_terms and all(n * m <= _LARGEST_PLAIN for n, m in lengths)

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector) -> Absorbed:
        kernel = self.kernel.tempered(scale)
        blocks = (1,) if self.few_terms else self.blocks
        log_a, log_b = log_mass(rows.mass), log_mass(b)

        def answer(row_sums: Vector) -> Vector:
            return rows.prox(row_sums).potential + log_a

        def adaptive_pass(values: Lines, x: Axis, y: Axis) -> Lines:
            if not self._tries_plain:
                return folded(_exact_pass(blocks))(values, x, y)
            passed, underflows = plain_pass(values, x, y)
            return control.cond(
                batch_max(underflows), folded(_exact_pass(blocks)), lambda *_: passed, values, x, y
            )

        def adaptive(g: Vector) -> Sums:
            return Sums.of_only_form(*_both_ways(kernel, adaptive_pass, g + log_b, answer))

        if not hardware.sizes().waits_for_host:
            return Absorbed.nothing(rows.mass, b, [adaptive], None)

        first_blocked = int(self._tries_plain)
        exact_form = first_blocked + _first_exact(kernel, blocks)

        def plain(g: Vector) -> Sums:
            row_sums, row_underflows = _plain_sum(kernel, g + log_b)
            column_sums, column_underflows = _plain_sum(kernel.transpose(), answer(row_sums))
            exact = ~batch_max(row_underflows | column_underflows)
            return Sums(row_sums, column_sums, exact, jnp.where(exact, 0, exact_form))

        def blocked(form: int, block: int, g: Vector) -> Sums:
            found = _both_ways(kernel, folded(_exact_pass([block])), g + log_b, answer)
            return Sums(*found, exact_form <= form, exact_form)

        forms = [functools.partial(blocked, *each) for each in enumerate(blocks, first_blocked)]
        return Absorbed.nothing(rows.mass, b, [plain] * first_blocked + forms, None)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        rows, row_ratios = self._one_way(self.kernel, f, g, a, b)
        columns, column_ratios = self._one_way(self.kernel.transpose(), g, f, b, a)
        return PlanOperator.of(rows, columns, (row_ratios, column_ratios))

    def _one_way(
        self, kernel: Separable, f: Vector, g: Vector, a: Vector, b: Vector
    ) -> tuple[Callable, Vector]:
        log_weight = g + log_mass(b)

        def exact_sum(log_weight: Vector) -> Vector:
            return _along_axes(kernel, _exact_pass((1,) if self.few_terms else _MEAN_BLOCKS), log_weight)[-1]

        def exact_mean(values: Vector) -> Vector:
            return jax.jvp(exact_sum, (log_weight,), (values,))[1]

        if not self._tries_plain:
            ratio = capped_ratio(f + exact_sum(log_weight), a)
            return lambda values: ratio * exact_mean(values), ratio
        log_sums, plain_mean, underflows = jax.linearize(
            functools.partial(_plain_sum, kernel), log_weight, has_aux=True
        )
        underflows = batch_max(underflows)
        ratio = capped_ratio(f + control.cond(underflows, exact_sum, lambda _: log_sums, log_weight), a)

        def mean(values: Vector) -> Vector:
            # A plain product has no room to spare for values larger than 1.
            size = unit_mass(jnp.abs(values).max())
            return ratio * size * control.cond(underflows, exact_mean, plain_mean, values / size)

        return mean, ratio

    def coarsened(self, a: Vector, b: Vector) -> CoarseProblem | None:
        if min(self.kernel.shape) < _WORTH_COARSENING:
            return None
        x, x_variances = _merged_axes(self.kernel.x)
        y, y_variances = _merged_axes(self.kernel.y)
        return CoarseProblem(
            sweeper=AxisByAxis(Separable(x, y), False, _COARSE_BLOCKS),
            prolongation=Separable(self.kernel.y, x, block=1),
            merge_rows=functools.partial(_merged_cells, self.kernel.x.shape),
            merge_columns=functools.partial(_merged_cells, self.kernel.y.shape),
            cluster_variance=(x_variances + y_variances).max(),
        )


def _pass_terms(kernel: Separable) -> int:
    return max(kernel.shape) * max(*kernel.x.shape, *kernel.y.shape)


def _usable(kernel: Separable, blocks: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) if _pass_terms(kernel) <= _FEW_TERMS else blocks


def _counts(x: Axis, y: Axis, block: int) -> Counts:
    """The longer axis has blocks of length `block`, and the other as many."""
    return (-(-max(len(x), len(y)) // block),) * 2


def _exact_pass(blocks: Sequence[int]) -> Pass:
    def one_pass(values: Lines, x: Axis, y: Axis) -> Lines:
        return gaussian_pass(values, x, y, None, tuple(sorted({_counts(x, y, block) for block in blocks})))

    return one_pass


def _first_exact(kernel: Separable, blocks: Sequence[int]) -> Count:
    """The index of the first length that is exact along every axis."""
    axes = zip(kernel.x.axes, kernel.y.axes, strict=True)
    return functools.reduce(
        jnp.maximum, [first_exact(x, y, [_counts(x, y, block) for block in blocks]) for x, y in axes]
    )


def _along_axes(kernel: Separable, one_pass: Pass, log_weight: Vector) -> list[Vector]:
    """The log weights, and the log sums after each pass. A pass moves its axis from the front to the back."""

    def advance(values: Vector, axes: tuple[Axis, Axis]) -> Vector:
        x, y = axes
        return one_pass(values.reshape(len(y), -1), x, y).T.ravel()

    axes = list(zip(kernel.x.axes, kernel.y.axes, strict=True))
    if kernel.x.shape == kernel.y.shape:
        return scan_alike(advance, log_weight, axes)
    return list(itertools.accumulate(axes, advance, initial=log_weight))


def _plain_sum(kernel: Separable, log_weight: Vector) -> tuple[Vector, Flag]:
    """`Separable.log_sum` by plain products, and whether they may have underflowed."""
    underflows = jnp.array(False)
    for x, y in zip(kernel.x.axes, kernel.y.axes, strict=True):
        lines, here = plain_pass(log_weight.reshape(len(y), -1), x, y)
        log_weight = lines.T.ravel()
        underflows |= here
    return log_weight, underflows


def _both_ways(
    kernel: Separable, one_pass: Pass, log_weight: Vector, answer: Callable
) -> tuple[Vector, Vector]:
    """The log sums along the rows, and along the columns under the rows' `answer`. It is traced once if it can be."""

    def one_way(log_weight: Vector, kernel: Separable) -> tuple[Vector, Vector]:
        log_sums = _along_axes(kernel, one_pass, log_weight)[-1]
        return answer(log_sums), log_sums

    if kernel.x.shape == kernel.y.shape and len(kernel.x.axes) > 1:
        directions = jax.tree.map(lambda *both: jnp.stack(both), kernel, kernel.transpose())
        return tuple(control.scan(one_way, log_weight, directions)[1])
    log_weight, row_sums = one_way(log_weight, kernel)
    return row_sums, _along_axes(kernel.transpose(), one_pass, log_weight)[-1]


def _merged_axes(lattice: Lattice) -> tuple[Lattice, Vector]:
    """The coarse lattice, and for each axis about the variance within a coarse cell."""
    groups = [in_runs(axis, _MERGED) for axis in lattice.axes]
    gaps = jnp.stack([(axis[-1] - axis[0]) / len(axis) for axis in lattice.axes])
    return Lattice(tuple((group[:, 0] + group[:, -1]) / 2 for group in groups)), gaps**2 * (
        _MERGED**2 - 1
    ) / 12


def _merged_cells(shape: tuple[int, ...], values: Vector) -> Vector:
    window = (_MERGED,) * len(shape)
    padding = [(0, -length % _MERGED) for length in shape]
    return lax.reduce_window(values.reshape(shape), 0.0, lax.add, window, window, padding).ravel()
