"""The Gaussian kernel between lattices, which is applied one axis at a time and never formed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._inputs.sites import Lattice
from ..._jax import control, hardware
from ..._jax.alike import alike, scan_alike
from ..._jax.rules import may_be_differentiated
from ..._jax.series import stacked
from ..._numerics.arrays import Count, Flag, Scalar, Vector
from ..._numerics.logs import log_mass, unit_mass
from ..._numerics.sampling import Draw, inverse_cdf
from ..._numerics.tiles import map_tiles
from ..base import Variants, capped_ratio, plan_by_log_apply
from ..logsum import with_mass
from ..sweeper import Absorbed, CoarseProblem, PlanOperator, Rows, Sums, Sweeper
from .base import Gaussian
from .passes import (
    Axis,
    Counts,
    Lines,
    Matrix,
    first_exact,
    folded,
    gaussian_pass,
    in_runs,
    plain_matrix,
    plain_pass,
    underflowed,
)

# Lengths of block to try in turn. Each is compiled, so the loop has the most and its derivatives the fewest.
_WHOLE = 2**30
_BLOCKS = _WHOLE, 16, 1
_LOOP_BLOCKS = 32, 16, 1
_COARSE_BLOCKS = 8, 1
_MEAN_BLOCKS = 16, 1

_FEW_TERMS = 2**14  # in a pass: too few for anything but a log-sum-exp to repay its compilation
_MANY_TERMS = 2**26  # from here other forms repay it, though the pass is made only once
_LARGEST_PLAIN = 2**22  # entries of a plain pass's matrix. So long an axis nearly always underflows
_MERGED = 4  # cells along each axis, in a coarse cell
_WORTH_COARSENING = 2**14  # cells


class _Along(NamedTuple):
    """One axis of a kernel."""

    x: Axis
    y: Axis
    matrix: Matrix | None  # for a plain pass


Pass = Callable[[Vector, _Along], Vector]  # it moves its axis from the front to the back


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
        return _along_axes(_axes(self), _exact_pass(_usable(self, blocks)), log_weight)

    @property
    def working_size(self) -> int:
        """About how many numbers an apply holds."""
        return _pass_terms(self) // 4

    def transpose(self) -> "Separable":
        return Separable(self.y, self.x, self.block)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        if may_be_differentiated():
            return plan_by_log_apply(self, f, g, a, b)
        return self.sweeper(shared=False).plan_operator(f, g, a, b)

    def variants(self) -> Variants:
        if not hardware.sizes().waits_for_host:
            return Variants.only(self)
        blocks = _usable(self, _BLOCKS)
        return Variants(_first_exact(self, blocks), tuple(Separable(self.x, self.y, each) for each in blocks))

    def sweeper(self, shared: bool) -> "AxisByAxis":
        return AxisByAxis(self, few_terms=not shared and _pass_terms(self) <= _FEW_TERMS)

    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        partial_sums = self._partial_sums(log_weight)

        def draw_tile(tile: tuple[Array, Array]) -> Draw:
            # Undo the passes, last first: each turns one coordinate of a row into that of a column.
            rows, uniform = tile
            index = list(jnp.unravel_index(rows, self.x.shape))
            log_probability = jnp.zeros_like(uniform[:, 0])
            for k in reversed(range(len(index))):
                lines = partial_sums[k].reshape(*self.y.shape[k:], *self.x.shape[:k])
                line = jnp.moveaxis(lines, 0, -1)[(*index[k + 1 :], *index[:k])]
                gaps = self.x.axes[k][index[k]][:, None] - self.y.axes[k][None]
                index[k], term = inverse_cdf(jnp.atleast_2d(line) - gaps**2 / 2, uniform[:, k])
                log_probability += term
            return Draw(jnp.ravel_multi_index(tuple(index), self.y.shape, mode="clip"), log_probability)

        uniform = jax.random.uniform(key, (len(rows), len(self.x.axes)), log_weight.dtype)
        return map_tiles(draw_tile, (rows, uniform), max(self.y.shape))


class AxisByAxis(Sweeper):
    """Sweeps by plain products while those lose no digit, and otherwise by the longest exact blocks."""

    kernel: Separable
    few_terms: bool = eqx.field(static=True)
    blocks: tuple[int, ...] = eqx.field(static=True, default=_LOOP_BLOCKS)
    covers_any_range: ClassVar[bool] = True
    absorbs: ClassVar[bool] = False

    @property
    def terms(self) -> float:
        return float(_pass_terms(self.kernel))

    @property
    def _tries_plain(self) -> bool:
        lengths = zip(self.kernel.x.shape, self.kernel.y.shape, strict=True)
        return not self.few_terms and all(n * m <= _LARGEST_PLAIN for n, m in lengths)

    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        kernel = self.kernel.tempered(scale)
        blocks = (1,) if self.few_terms else self.blocks
        log_a = log_mass(rows.mass)
        log_b = log_mass(b)

        def answer(row_sums: Vector) -> Vector:
            return rows.prox(row_sums).potential + log_a

        onward = _axes(kernel, self._tries_plain)
        back = _axes(kernel.transpose(), self._tries_plain)
        both_ways = _both_ways(onward, back, answer)

        def own_squares(f: Vector, g: Vector) -> Vector:
            """The term of those who stay in their cell. It is the only one that can be near 1."""
            gaps = [(x - y) ** 2 for x, y in zip(kernel.x.axes, kernel.y.axes, strict=True)]
            squares = functools.reduce(jnp.add, jnp.ix_(*gaps)).ravel()
            return jnp.exp(2 * (f + g) + log_a + log_b - squares)

        squares = own_squares if resolving and kernel.x.shape == kernel.y.shape else None
        first_blocked = int(self._tries_plain)
        if hardware.sizes().waits_for_host:
            choices = [[block] for block in blocks]
            exact_form = first_blocked + _first_exact(kernel, blocks)
            # A loop over plain passes would add a quarter to their launches.
            plain_ways = functools.partial(_unrolled, onward, back, answer)
        else:
            # Branches are free, so each pass chooses for itself.
            choices = [blocks]
            exact_form = jnp.int32(first_blocked)
            plain_ways = both_ways

        def plain(g: Vector) -> Sums:
            row_sums, column_sums = plain_ways(_plain_pass, g + log_b)
            # The rows' answer may turn a NaN into a number, as a leak's does.
            exact = ~underflowed(jnp.concatenate([row_sums, column_sums]))
            return Sums(row_sums, g + column_sums, exact, jnp.where(exact, 0, exact_form))

        def blocked(form: int, blocks: Sequence[int], g: Vector) -> Sums:
            row_sums, column_sums = both_ways(_exact_pass(blocks, fold=True), g + log_b)
            return Sums(row_sums, g + column_sums, exact_form <= form, exact_form)

        forms = [functools.partial(blocked, *each) for each in enumerate(choices, first_blocked)]
        return Absorbed.nothing(rows.mass, b, [plain] * first_blocked + forms, squares)

    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        rows, row_ratios = self._one_way(self.kernel, f, g, a, b)
        columns, column_ratios = self._one_way(self.kernel.transpose(), g, f, b, a)
        return PlanOperator.of(rows, columns, (row_ratios, column_ratios))

    def log_sum(self, log_weight: Vector) -> Vector:
        """As `Separable.log_sum`."""
        if not self._tries_plain:
            return self._exact_sum(self.kernel, log_weight)
        log_sums, underflows = _plain_sum(_axes(self.kernel, plain=True), log_weight)
        return control.cond(underflows, lambda: self._exact_sum(self.kernel, log_weight), lambda: log_sums)

    def _exact_sum(self, kernel: Separable, log_weight: Vector) -> Vector:
        blocks = (1,) if self.few_terms else _MEAN_BLOCKS
        return _along_axes(_axes(kernel), _exact_pass(blocks), log_weight)[-1]

    def _one_way(
        self, kernel: Separable, f: Vector, g: Vector, a: Vector, b: Vector
    ) -> tuple[Callable, Vector]:
        log_weight = g + log_mass(b)

        exact_sum = functools.partial(self._exact_sum, kernel)

        def exact_mean(values: Vector) -> Vector:
            return jax.jvp(exact_sum, (log_weight,), (values,))[1]

        if not self._tries_plain:
            ratio = capped_ratio(f + exact_sum(log_weight), a)
            return lambda values: ratio * exact_mean(values), ratio
        log_sums, plain_mean, underflows = jax.linearize(
            functools.partial(_plain_sum, _axes(kernel, plain=True)), log_weight, has_aux=True
        )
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
            prolongation=Separable(self.kernel.y, x, block=1 if self.terms < _MANY_TERMS else None),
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
    count = -(-max(len(x), len(y)) // block)
    return count, count


def _exact_pass(blocks: Sequence[int], fold: bool = False) -> Pass:
    def on_lines(values: Lines, x: Axis, y: Axis) -> Lines:
        options = tuple(sorted({_counts(x, y, block) for block in blocks}))
        return gaussian_pass(values, x, y, None, options, in_loop=fold)

    def one_pass(values: Vector, along: _Along) -> Vector:
        x, y, _ = along
        return (folded(on_lines) if fold else on_lines)(values.reshape(len(y), -1), x, y).T.ravel()

    return one_pass


def _first_exact(kernel: Separable, blocks: Sequence[int]) -> Count:
    """The index of the first length that is exact along every axis."""
    indices = [first_exact(x, y, [_counts(x, y, block) for block in blocks]) for x, y, _ in _axes(kernel)]
    return functools.reduce(jnp.maximum, indices)


def _axes(kernel: Separable, plain: bool = False) -> list[_Along]:
    axes = zip(kernel.x.axes, kernel.y.axes, strict=True)
    return [_Along(x, y, plain_matrix(x, y) if plain else None) for x, y in axes]


def _keep_shape(axes: list[_Along]) -> bool:
    return all(len(along.x) == len(along.y) for along in axes)


def _along_axes(axes: list[_Along], one_pass: Pass, log_weight: Vector) -> list[Vector]:
    """The log weights, and the log sums after each pass."""
    if _keep_shape(axes):
        return scan_alike(one_pass, log_weight, axes)
    return list(itertools.accumulate(axes, one_pass, initial=log_weight))


def _plain_sum(axes: list[_Along], log_weight: Vector) -> tuple[Vector, Flag]:
    """`Separable.log_sum` by plain products, and whether they may have underflowed."""
    log_sums = functools.reduce(_plain_pass, axes, log_weight)
    return log_sums, underflowed(log_sums)


def _plain_pass(values: Vector, along: _Along) -> Vector:
    assert along.matrix is not None
    return plain_pass(values, along.matrix)


def _unrolled(
    onward: list[_Along], back: list[_Along], answer: Callable, one_pass: Pass, log_weight: Vector
) -> tuple[Vector, Vector]:
    row_sums = functools.reduce(one_pass, onward, log_weight)
    return row_sums, functools.reduce(one_pass, back, answer(row_sums))


def _both_ways(onward: list[_Along], back: list[_Along], answer: Callable) -> Callable[[Pass, Vector], tuple]:
    """From log weights to the log sums along the rows, and along the columns under the rows' `answer`."""
    if len(onward) == 1 or not _keep_shape(onward):
        return functools.partial(_unrolled, onward, back, answer)
    # The passes repeat their shapes, so one period of them is traced and looped over.
    passes = onward + back
    period = 1 if all(alike(along, onward[0]) for along in onward) else len(onward)
    periods = stacked([passes[first : first + period] for first in range(0, len(passes), period)])
    count = len(passes) // period

    def looped(one_pass: Pass, log_weight: Vector) -> tuple[Vector, Vector]:
        def advance(sums: tuple[Vector, Vector], item: tuple[Flag, list[_Along]]) -> tuple[tuple, None]:
            row_sums, values = sums
            turning, axes = item
            row_sums = jnp.where(turning, values, row_sums)
            values = jnp.where(turning, answer(values), values)
            return (row_sums, functools.reduce(one_pass, axes, values)), None

        return control.scan(advance, (log_weight, log_weight), (np.arange(count) == count // 2, periods))[0]

    return looped


def _merged_axes(lattice: Lattice) -> tuple[Lattice, Vector]:
    """The coarse lattice, and for each axis about the variance within a coarse cell."""
    groups = [in_runs(axis, _MERGED) for axis in lattice.axes]
    gaps = jnp.stack([(axis[-1] - axis[0]) / len(axis) for axis in lattice.axes])
    centres = Lattice(tuple((group[:, 0] + group[:, -1]) / 2 for group in groups))
    return centres, gaps**2 * (_MERGED**2 - 1) / 12


def _merged_cells(shape: tuple[int, ...], values: Vector) -> Vector:
    window = (_MERGED,) * len(shape)
    padding = [(0, -length % _MERGED) for length in shape]
    return lax.reduce_window(values.reshape(shape), 0.0, lax.add, window, window, padding).ravel()
