"""One Gaussian pass along an axis: in the log domain, yet made of matrix products.

A pass takes log Σ_j exp(values_j - (x_i - y_j)²/2) for each of many lines. As one plain product it can
underflow. So cut both axes into blocks and write x - y = D + u - w, with D the offset between two blocks'
centres and u, w the offsets within them. Then

    -(x - y)²/2 = -(D + u)²/2 + (D w - w²/2) + u w.

The first term goes with the output and the second with the input, each shifted by its own maximum. Only
exp(u w) is a matrix, and its range is bounded by the blocks' widths however far the mass moves. Where w is
the wider offset the two swap roles, or the terms would be large and cancel. Blocks of one are a plain
log-sum-exp, which is always exact.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._numerics.arrays import Count, Flag, Scalar, Vector, einsum
from ..._numerics.logs import LOG_ZERO, headroom
from ..._numerics.reductions import largest, total
from ..._numerics.tiles import map_tiles

Lines = Float[Array, "_ lines"]
Axis = Float[Array, " _"]
Matrix = Float[Array, "_ _"]  # from the input's axis to the output's
Counts = tuple[int, int]  # of blocks on the output's axis and on the input's


_FEWEST_LINES = 32  # in a tile, for its products to be quick
_FUSED_TILES = 8  # taken as one. Even if they were stored, they would fill no more than a streamed strip
_UNCUT_TILES = 4  # lines that fill no more than this many do not repay another loop


def plain_matrix(x: Axis, y: Axis) -> Matrix:
    return _lifted_exp(-((y[:, None] - x[None]) ** 2) / 2)


def plain_pass(values: Vector, matrix: Matrix) -> Vector:
    """The pass as one product. It has NaN wherever underflow may have cost a digit, as later ones then do.

    `values` is flat, with this axis first. The result has it last.
    """
    # A lone line stays a vector, so that a batch of them is a matrix and needs no copy.
    lines = values if len(values) == len(matrix) else values.reshape(len(matrix), -1)
    top = largest(lines)[None]
    totals = einsum("m...,mn->...n", _lifted_exp(lines - top), matrix)
    info = jnp.finfo(values.dtype)
    lift = _lift(matrix)
    totals = jnp.where(totals < len(matrix) * lift * float(info.tiny / info.eps), jnp.nan, totals)
    return (top.T + 2 * jnp.log(jnp.sqrt(totals) / lift)).ravel()


def underflowed(log_sums: Vector) -> Flag:
    """After plain passes, for any member of a batch."""
    return batch_max(jnp.isnan(total(lax.stop_gradient(log_sums))))


def _lift(factor: Array) -> float:
    """Lifts both factors of a product into the upper half of the exponent's range, which would go unused."""
    return 2.0 ** ((jnp.finfo(factor.dtype).maxexp - len(factor).bit_length() - 1) // 2)


def _lifted_exp(exponent: Array) -> Array:
    half = jnp.exp(exponent / 2)
    return half * _lift(exponent) * half


def first_exact(x: Axis, y: Axis, options: Sequence[Counts]) -> Count:
    """The index of the first of `options` whose blocks are narrow enough. The last must be."""
    # The product of the two blocks' half widths. It falls from each option to the next.
    spans = [_half_width(x, p) * _half_width(y, q) for p, q in options[:-1]]
    return batch_max(sum((span > headroom(x.dtype) for span in spans), jnp.int32(0)))


def _half_width(axis: Axis, count: int) -> Scalar:
    """Of the widest of `count` blocks."""
    blocks = in_runs(axis, -(-len(axis) // count))
    return largest(jnp.abs(blocks[:, -1] - blocks[:, 0])) / 2


@functools.partial(jax.jit, static_argnames=("options", "in_loop"))
def gaussian_pass(
    values: Lines, x: Axis, y: Axis, shifts: Axis | None, options: tuple[Counts, ...], in_loop: bool = False
) -> Lines:
    """The pass with y + shift on each line, by the first exact one of `options`."""
    if in_loop and hardware.sizes().waits_for_host and options == ((max(len(x), len(y)),) * 2,):
        # With no derivative to keep them for, an accelerator stores no terms. A tile takes five launches.
        return _log_sum_exp(values, x, y, shifts, _FUSED_TILES)
    if len(options) == 1:
        return _blocked_pass(options[0], values, x, y, shifts)
    # Without the checkpoint a derivative would reserve the residuals of every branch.
    branches = [jax.checkpoint(functools.partial(_blocked_pass, counts)) for counts in options]
    return control.switch(first_exact(x, y, options), branches, values, x, y, shifts)


def folded(one_pass: Callable[[Lines, Axis, Axis], Lines]) -> Callable[[Lines, Axis, Axis], Lines]:
    """A pass for the loop, which is not differentiable. A batch on shared axes becomes more lines."""
    batchable = custom_vmap(one_pass)

    @batchable.def_vmap
    def fold(size: int, batched: list[bool], values: Array, x: Array, y: Array) -> tuple[Array, bool]:
        if any(batched[1:]):
            return jax.vmap(one_pass, [0 if varies else None for varies in batched])(values, x, y), True
        passed = batchable(jnp.moveaxis(values, 0, 1).reshape(len(y), -1), x, y)
        return jnp.moveaxis(passed.reshape(len(x), size, -1), 1, 0), True

    return batchable


def in_runs(axis: Axis, length: int) -> Float[Array, "blocks length"]:
    """The last block is filled out with its own end."""
    return jnp.concatenate([axis, jnp.broadcast_to(axis[-1], -len(axis) % length)]).reshape(-1, length)


def _log_sum_exp(values: Lines, x: Axis, y: Axis, shifts: Axis | None, tiles: int = 1) -> Lines:
    shift = 0 if shifts is None else shifts[None, None]

    def at(x: Axis) -> Lines:
        return _log_sum(values[None] - (x[:, None, None] - y[None, :, None] - shift) ** 2 / 2)

    return map_tiles(at, x, -(-values.size // tiles))


def _log_sum(terms: Array, factors: Array | int = 1) -> Array:
    """log Σ factors · exp(terms), along the second axis."""
    if terms.shape[-1] == 1 and terms.ndim > 2:
        # XLA's CPU reduction is 30 times slower with an axis of length 1 after the one that it sums.
        return _log_sum(terms[..., 0], factors if isinstance(factors, int) else factors[..., 0])[..., None]
    top = lax.stop_gradient(terms).max(axis=1)
    return top + jnp.log((factors * jnp.exp(terms - top[:, None])).sum(axis=1))


def _blocked_pass(counts: Counts, values: Lines, x: Axis, y: Axis, shifts: Axis | None) -> Lines:
    if counts[0] >= len(x) or counts[1] >= len(y):
        return _log_sum_exp(values, x, y, shifts)
    # On 1,024 lines at once a CPU takes six times as long, since their rows collide in its cache.
    width = min(max(counts[0] * len(y), counts[1] * len(x)), hardware.sizes().tile // _FEWEST_LINES)
    if values.shape[1] * width <= _UNCUT_TILES * hardware.sizes().tile:
        return _on_lines(counts, values, x, y, shifts)
    return map_tiles(lambda tile: _on_lines(counts, tile[0].T, x, y, tile[1]).T, (values.T, shifts), width).T


def _on_lines(counts: Counts, values: Lines, x: Axis, y: Axis, shifts: Axis | None) -> Lines:
    """Axes are (p, q, u or w, line): the output's block, the input's, and the place within one."""
    x_blocks, y_blocks = in_runs(x, -(-len(x) // counts[0])), in_runs(y, -(-len(y) // counts[1]))
    lines = values.shape[1]
    padded = jnp.pad(values, ((0, y_blocks.size - len(y)), (0, 0)), constant_values=LOG_ZERO)
    padded = padded.reshape(1, *y_blocks.shape, lines)
    shift = 0 if shifts is None else shifts[None, None, None]
    y_here = y_blocks[None, :, :, None]
    y_centre = (y_here[:, :, :1] + y_here[:, :, -1:]) / 2
    w = y_here - y_centre

    def from_every_block(x_blocks: Float[Array, "p u"]) -> Float[Array, "p u lines"]:
        x_here = x_blocks[:, None, :, None]
        x_centre = (x_here[:, :, :1] + x_here[:, :, -1:]) / 2
        u = x_here - x_centre
        offset = x_centre - y_centre - shift
        w_wider = jnp.abs(w[:, :, :1]) > jnp.abs(u[:, :, :1])
        on_input = jnp.where(w_wider, -((x_centre - y_here - shift) ** 2) / 2, (offset - w / 2) * w)
        on_output = jnp.where(w_wider, -(offset + u / 2) * u, -((x_here - y_centre - shift) ** 2) / 2)

        inputs = padded + on_input
        top = lax.stop_gradient(inputs).max(axis=2, keepdims=True)
        totals = einsum("pquw,pqwl->pqul", jnp.exp(u * w.swapaxes(2, 3)), jnp.exp(inputs - top))
        return _log_sum(top + on_output, totals)

    lengths = x_blocks.shape[1], y_blocks.shape[1]
    width = len(y_blocks) * (max(lengths) * lines + math.prod(lengths))
    return map_tiles(from_every_block, x_blocks, width).reshape(-1, lines)[: len(x)]
