"""One Gaussian pass along an axis: in the log domain, yet made of matrix products.

Cut both axes into blocks and write x - y = D + u - w, with D the offset between two blocks' centres and
u, w the offsets within them. Then

    -(x - y)²/2 = -(D + u)²/2 + (D w - w²/2) + u w.

The first term goes with the output and the second with the input, each shifted by its own maximum. Only
exp(u w) is a matrix, and its range is bounded by the blocks' widths however far the mass moves.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .. import _control
from .._arrays import LOG_ZERO, dot, einsum, headroom, map_tiles
from .._batching import batch_max

Lines = Float[Array, "_ lines"]
Axis = Float[Array, " _"]
Counts = tuple[int, int]  # of blocks on the output's axis and on the input's

# Block lengths to try in turn. Length 1 is a plain log-sum-exp, which is always exact. Each length is
# compiled for every use and derivative, so only the loop has many.
_LENGTHS, _LOOP_LENGTHS, _CHANGE_LENGTHS = (2**30, 16, 1), (32, 16, 4, 1), (16, 4, 1)
_FEW_TERMS = 2**14  # too few for blocks to repay their compilation
_LARGEST_MATRIX = 2**22  # entries, for a pass that is one plain product


@functools.partial(jax.jit, static_argnames="lengths")
def gaussian_pass(values: Lines, x: Axis, y: Axis, lengths: tuple[int, ...] = _LENGTHS) -> Lines:
    """log Σ_j exp(values_j - (x_i - y_j)²/2) for each line, with the longest blocks that are exact."""
    longest = max(len(x), len(y))
    counts = [longest] if values.size * len(x) <= _FEW_TERMS else sorted({-(-longest // n) for n in lengths})
    return shifted_pass(values, x, y, None, tuple((count, count) for count in counts))


@functools.partial(jax.jit, static_argnames="counts")
def shifted_pass(values: Lines, x: Axis, y: Axis, shifts: Axis | None, counts: tuple[Counts, ...]) -> Lines:
    """`gaussian_pass` with y + shift on each line, by the first exact `counts`. The last must be."""
    if len(counts) == 1:
        return _blocked_pass(counts[0], values, x, y, shifts)
    fixed_x, fixed_y = lax.stop_gradient((x, y))
    spans = [jnp.abs(_blocks(fixed_x, p)[1]).max() * jnp.abs(_blocks(fixed_y, q)[1]).max() for p, q in counts]
    choice = batch_max(jnp.argmax(jnp.stack(spans) <= headroom(x.dtype)))
    # Without the checkpoint a derivative would reserve the residuals of every branch.
    branches = [jax.checkpoint(functools.partial(_blocked_pass, each)) for each in counts]
    return _control.switch(choice, branches, values, x, y, shifts)


@custom_vmap
def quick_pass(values: Lines, x: Axis, y: Axis) -> Lines:
    """`gaussian_pass` for the loop, and not differentiable. A batch on shared axes becomes more lines."""
    return _hopeful_pass(values, x, y)


@quick_pass.def_vmap
def _fold_batch(size: int, batched: list[bool], values: Array, x: Array, y: Array) -> tuple[Array, bool]:
    if any(batched[1:]):
        return jax.vmap(_hopeful_pass, [0 if varies else None for varies in batched])(values, x, y), True
    passed = quick_pass(jnp.moveaxis(values, 0, 1).reshape(len(y), -1), x, y)
    return jnp.moveaxis(passed.reshape(len(x), size, -1), 1, 0), True


def _hopeful_pass(values: Lines, x: Axis, y: Axis) -> Lines:
    return linearised_pass(values, x, y)[0]


def linearised_pass(values: Lines, x: Axis, y: Axis) -> tuple[Lines, Callable[[Lines], Lines]]:
    """`gaussian_pass`, and its derivative for changes of at most 1. Neither is differentiable.

    Each is one plain matrix product, and takes blocks only if underflow may have cost it a digit.
    """
    if values.size * len(x) <= _FEW_TERMS or len(x) * len(y) > _LARGEST_MATRIX:
        return gaussian_pass(values, x, y, _LOOP_LENGTHS), functools.partial(_exact_change, values, x, y)
    # Both factors are lifted into the upper half of the exponent's range, which would otherwise go unused.
    info = jnp.finfo(values.dtype)
    lift = 2.0 ** ((info.maxexp - len(y).bit_length() - 1) // 2)

    def lifted_exp(exponent: Array) -> Array:
        half = jnp.exp(exponent / 2)
        return half * lift * half

    top = values.max(axis=0, keepdims=True)
    matrix, weights = lifted_exp(-((x[:, None] - y[None]) ** 2) / 2), lifted_exp(values - top)
    sums = dot(matrix, weights)
    unsafe = batch_max(sums.min() < len(y) * lift * float(info.tiny / info.eps))

    def derivative(change: Lines) -> Lines:
        exact = functools.partial(_exact_change, values, x, y, change)
        return _control.cond(unsafe, exact, lambda: dot(matrix, weights * change) / sums)

    exact = functools.partial(gaussian_pass, values, x, y, _LOOP_LENGTHS)
    return _control.cond(unsafe, exact, lambda: top + 2 * jnp.log(jnp.sqrt(sums) / lift)), derivative


def _exact_change(values: Lines, x: Axis, y: Axis, change: Lines) -> Lines:
    return jax.jvp(lambda values: gaussian_pass(values, x, y, _CHANGE_LENGTHS), (values,), (change,))[1]


def _blocks(axis: Float[Array, " n"], count: int) -> tuple[Array, Array, Array]:
    """The centres of at most `count` blocks, and the offsets within them."""
    length = -(-len(axis) // count)
    blocks = jnp.pad(axis, (0, -len(axis) % length), mode="edge").reshape(-1, length)
    centres = (blocks[:, 0] + blocks[:, -1]) / 2
    return centres, blocks - centres[:, None], blocks


def _blocked_pass(counts: Counts, values: Lines, x: Axis, y: Axis, shifts: Axis | None) -> Lines:
    lines = values.shape[1]
    y_centres, w, y_blocks = _blocks(y, counts[1])
    padded = jnp.pad(values, ((0, w.size - len(y)), (0, 0)), constant_values=LOG_ZERO)
    padded = padded.reshape(*w.shape, lines)

    def from_every_block(tile: tuple[Array, Array, Array]) -> Float[Array, "p u lines"]:
        x_centres, u, x_blocks = tile
        offset = (x_centres[:, None] - y_centres[None])[:, :, None, None]
        if shifts is not None:
            offset -= shifts[None, None, None]
        shift = 0 if shifts is None else shifts[None, None, None]
        from_centres = x_centres[:, None, None, None] - y_blocks[None, :, :, None] - shift
        to_centres = x_blocks[:, None, :, None] - y_centres[None, :, None, None] - shift
        inputs = (offset - w[None, :, :, None] / 2) * w[None, :, :, None]
        inputs = padded[None] + jnp.where(wide_inputs, -(from_centres**2) / 2, inputs)
        input_top = lax.stop_gradient(inputs).max(axis=2, keepdims=True)
        matrix = jnp.exp(u[:, None, :, None] * w[None, :, None, :])
        sums = einsum("pquw,pqwl->pqul", matrix, jnp.exp(inputs - input_top))
        outputs = (offset + u[:, None, :, None] / 2) * u[:, None, :, None]
        outputs = input_top - jnp.where(wide_inputs, outputs, to_centres**2 / 2)
        if len(w) == 1:
            return (outputs + jnp.log(sums))[:, 0]
        output_top = lax.stop_gradient(outputs).max(axis=1)
        terms = sums * jnp.exp(outputs - output_top[:, None])
        # XLA's CPU reduction is 30 times slower with an axis of length 1 after the one that it sums.
        return output_top + jnp.log(terms.reshape(*terms.shape[:2], -1).sum(axis=1)).reshape(output_top.shape)

    x_centres, u, x_blocks = _blocks(x, counts[0])
    wide_inputs = jnp.abs(w).max() > jnp.abs(u).max()
    width = len(w) * (max(u.shape[1], w.shape[1]) * lines + u.shape[1] * w.shape[1])
    return map_tiles(from_every_block, (x_centres, u, x_blocks), width).reshape(-1, lines)[: len(x)]
