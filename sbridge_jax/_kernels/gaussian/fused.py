"""`Strips.log_sums` by one GPU kernel, which writes no entry to memory. Nothing here is differentiable.

In many dimensions x·y comes from the tensor cores. Each coordinate is split into two float16 halves, and the
three leading products of those hold 22 bits.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from ..._jax import control, hardware
from ..._numerics.arrays import Vector
from ..._numerics.logs import log_mass
from ..._numerics.tiles import map_tiles
from .dealing import Columns, Found, Layout
from .entries import FEW_AXES, widest_product
from .envelope import Envelope, matter
from .strips import LogSums, Strips

ROWS = 128  # in a tile
BLOCK = 128  # columns
_OLDEST_CARD = 80  # an A100's compute capability. Earlier tensor cores cannot take float32 values
_LIFT = 2.0**9  # the most that keeps every coordinate of a product within float16's range
_NARROWEST = 16  # side of a product on the tensor cores
_PROGRAMS = 4096  # about 30 for each of an H100's processors, so that none is left idle for long


def serves(dtype: Any) -> bool:
    """Whether a program that is being traced can use the kernel."""
    return dtype == jnp.float32 and hardware.platform() in ("gpu", "cuda") and _capability() >= _OLDEST_CARD


@functools.cache
def _capability() -> int:
    """Of the card, or 0 if it is not NVIDIA's or the extra is not installed."""
    card = jax.local_devices(backend="gpu")[0]
    if "cuda" not in card.client.platform_version or not importlib.util.find_spec("jax_triton"):
        return 0
    return round(10 * float(card.compute_capability))


class Tuning(NamedTuple):
    """The kernel's own constants. None spills a register, or needs over the 99 kB of smaller cards."""

    CHANNELS: int  # columns of values that a program takes
    CHUNK: int  # axes in one product, or 0 for none
    STEP: int  # columns whose differences are taken at once
    PRODUCT_STEP: int  # or whose products
    num_warps: int
    num_stages: int  # of loads in flight

    @staticmethod
    def of(axes: int, channels: int) -> "Tuning":
        channels = channels if channels <= 1 else _side(channels, most=64)
        # Four warps take fewer turns at a tile, where their registers hold it.
        if axes <= FEW_AXES:
            return Tuning(channels, 0, 32, 0, num_warps=4 if channels <= 32 else 8, num_stages=1)
        chunk = _side(axes, most=64) if axes <= 64 else 32
        if channels <= 1:
            return Tuning(channels, chunk, 32, 64, num_warps=8, num_stages=3)
        return Tuning(channels, chunk, 16, 32, num_warps=4 if channels <= 16 else 8, num_stages=2)


def _side(size: int, most: int) -> int:
    return min(max(_NARROWEST, 1 << (size - 1).bit_length()), most)


@jax.jit
def log_sums(strips: Strips, g: Vector, b: Vector, values: Float[Array, "m k"]) -> LogSums:
    def on_card() -> LogSums:
        run = functools.partial(_over_tiles, strips.can_skip)
        layout = Layout(strips.orders, ROWS, BLOCK)
        return layout.deal(run, None, strips.x, None, Columns(strips.y, g, b, values)).by_row

    return _if_on_card(on_card, lambda: strips.log_sums(g, b, values))


def _if_on_card(fused: Callable[[], LogSums], portable: Callable[[], LogSums]) -> LogSums:
    """A trace for the default device may yet be compiled for another."""
    return lax.platform_dependent(cuda=fused, default=portable)


class _Operands(NamedTuple):
    """As `triton_kernel.log_sums` takes them, but for the axis of members. One that is not used is empty."""

    x: Array
    y: Array
    x_halves: Array
    y_halves: Array
    by_product: Array
    weights: Array
    values: Array
    kept: Array


def _over_tiles(skips: bool, _: None, x: Float[Array, "tiles rows d"], __: None, columns: Columns) -> Found:
    count = columns.values.shape[2]
    tuning = Tuning.of(x.shape[2], count)
    # Padding may be too far away for a product, and adds nothing wherever it is.
    y = jnp.where(columns.mass[..., None] > 0, columns.points, 0)
    y_squares = (y**2).sum(axis=2)
    weights = 2 * (columns.potential + log_mass(columns.mass))
    weights = jnp.stack([weights, weights - y_squares]) if tuning.CHUNK else weights[None]
    y_halves = _halves(y, tuning.CHUNK)
    values = _in_groups(columns.values, tuning.CHANNELS)
    envelope = Envelope.of(y.swapaxes(1, 2), columns.potential, columns.mass) if skips else None

    def on_tiles(x: Float[Array, "tiles rows d"]) -> LogSums:
        x_squares = (x**2).sum(axis=2)
        fits = jnp.maximum(x_squares.max(axis=1), y_squares.max()) <= widest_product(x.dtype)
        by_product = fits & (tuning.CHUNK > 0)
        operands = _Operands(
            x=x.swapaxes(1, 2),
            y=y.swapaxes(1, 2),
            x_halves=_halves(x, tuning.CHUNK),
            y_halves=y_halves,
            by_product=by_product.astype(jnp.int8),
            weights=weights,
            values=values,
            kept=_kept(envelope, x) if envelope else jnp.zeros(0, jnp.int8),
        )
        found = _batchable(tuning)(jax.tree.map(lambda operand: operand[None], operands))
        logs, means = _merged(*(part[0] for part in control.varying(found)))
        return LogSums(logs - jnp.where(by_product[:, None], x_squares / 2, 0), means[..., :count])

    return Found(map_tiles(on_tiles, x, len(y)) if skips else on_tiles(x))


def _halves(points: Float[Array, "blocks length d"], chunk: int) -> Float[Array, "blocks length 2 _"]:
    depth = chunk and chunk * -(-points.shape[2] // chunk)
    lifted = _LIFT * jnp.pad(points, ((0, 0), (0, 0), (0, chunk)))[..., :depth]
    # XLA may drop a round trip through float16, but never this.
    high = lax.reduce_precision(lifted, exponent_bits=5, mantissa_bits=10)
    return jnp.stack([high, lifted - high], axis=2).astype(jnp.float16)


def _in_groups(values: Float[Array, "blocks length k"], channels: int) -> Float[Array, "_ blocks _ length"]:
    groups = -(-values.shape[2] // channels) if channels else 1
    padded = jnp.pad(values, ((0, 0), (0, 0), (0, groups * channels - values.shape[2])))
    return padded.reshape(*values.shape[:2], groups, channels).transpose(2, 0, 3, 1)


def _kept(envelope: Envelope, x: Float[Array, "tiles rows d"]) -> Int[Array, "tiles blocks"]:
    low, high = x.min(axis=1), x.max(axis=1)
    shares, _ = envelope.log_shares_in((low + high) / 2, (high - low) / 2, tilt=0.0)
    return matter(shares).astype(jnp.int8)


def _merged(
    tops: Float[Array, "parts tiles rows"],
    totals: Float[Array, "parts tiles rows"],
    moments: Float[Array, "parts tiles rows k"],
) -> LogSums:
    top = tops.max(axis=0)
    scales = jnp.exp((tops - top[None]) / 2)
    total = jnp.maximum((scales * totals).sum(axis=0), jnp.finfo(top.dtype).eps)
    return LogSums(top / 2 + jnp.log(total), (scales[..., None] * moments).sum(axis=0) / total[..., None])


def _batchable(tuning: Tuning) -> Callable[[_Operands], tuple[Array, Array, Array]]:
    """The launch, on operands with an axis of members, into which `vmap` folds its own."""
    launch = custom_vmap(functools.partial(_launch, tuning))

    @launch.def_vmap
    def fold(size: int, batched: list[Any], operands: _Operands) -> tuple[tuple, tuple]:
        def folded(operand: Array, varies: bool) -> Array:
            return lax.collapse(operand if varies else lax.broadcast(operand, (size,)), 0, 2)

        found = launch(jax.tree.map(folded, operands, batched[0]))
        members = len(found[0]) // size
        return tuple(part.reshape(size, members, *part.shape[1:]) for part in found), (True,) * 3

    return launch


def _launch(tuning: Tuning, operands: _Operands) -> tuple[Array, Array, Array]:
    members, tiles, axes, _ = operands.x.shape
    groups, blocks = operands.values.shape[1:3]
    parts = min(blocks, -(-_PROGRAMS // (tiles * groups)))
    sums = members, parts, tiles, ROWS
    shapes = sums, sums, (*sums, groups * tuning.CHANNELS)
    # An empty array has no address.
    arrays = [each if each.size else jnp.zeros(1, each.dtype) for each in operands]
    found = _call(
        *arrays,
        tiles,
        blocks,
        out_shape=[jax.ShapeDtypeStruct(shape if all(shape) else (1,), jnp.float32) for shape in shapes],
        grid=(members * tiles, parts, groups),
        AXES=axes,
        DEPTH=operands.x_halves.shape[-1],
        SKIPS=operands.kept.size > 0,
        ROWS=ROWS,
        BLOCK=BLOCK,
        UNIT=2 / _LIFT**2,
        **tuning._asdict(),
    )
    return found[0], found[1], found[2] if tuning.CHANNELS else jnp.zeros(shapes[2], jnp.float32)


def _call(*arguments: Any, **constants: Any) -> list[Array]:
    # These belong to an optional extra, and take a second to import.
    import jax_triton  # pyright: ignore[reportMissingImports]

    from .triton_kernel import log_sums

    return jax_triton.triton_call(*arguments, kernel=log_sums, compute_capability=_capability(), **constants)
