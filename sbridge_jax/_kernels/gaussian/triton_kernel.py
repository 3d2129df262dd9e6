"""The fused pass as a Triton kernel. `fused.py` lays out its operands.

A program keeps one tile of rows on the chip, and adds up its terms over a part of the blocks of columns.
Each row's terms are scaled by the largest so far. Logits are doubled throughout, which saves a product.
"""

import triton
import triton.language as tl

_EXP2_SCALE = tl.constexpr(0.7213475204444817)  # log2(e) / 2
_BELOW_ALL = tl.constexpr(-3e38)  # finite, so that it can be subtracted from itself


@triton.jit
def log_sums(
    x: tl.tensor,  # [members, tiles, AXES, ROWS]
    y: tl.tensor,  # [members, blocks, AXES, BLOCK]
    x_halves: tl.tensor,  # [members, tiles, ROWS, 2, DEPTH]
    y_halves: tl.tensor,  # [members, blocks, BLOCK, 2, DEPTH]
    by_product: tl.tensor,  # [members, tiles]
    weights: tl.tensor,  # [members, 1 or 2, blocks, BLOCK]: for differences, and for products
    values: tl.tensor,  # [members, groups, blocks, CHANNELS, BLOCK]
    kept: tl.tensor,  # [members, tiles, blocks]
    tiles: int,
    blocks: int,
    tops: tl.tensor,  # [members, parts, tiles, ROWS]
    totals: tl.tensor,  # likewise
    moments: tl.tensor,  # [members, parts, tiles, ROWS, groups, CHANNELS]
    AXES: tl.constexpr,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SKIPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PRODUCT_STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    UNIT: tl.constexpr,  # of a product of halves
):
    tile, part, group = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    parts, groups = tl.num_programs(1), tl.num_programs(2)
    member = tile // tiles
    first = member * blocks * BLOCK
    weights += first * (2 if DEPTH > 0 else 1)
    values += (member * groups + group) * blocks * CHANNELS * BLOCK
    walk = part, parts, blocks, kept + tile * blocks

    if DEPTH > 0 and tl.load(by_product + tile) != 0:
        halves = x_halves + tile * ROWS * 2 * DEPTH, y_halves + first * 2 * DEPTH, weights + blocks * BLOCK
        sums = _add_up(halves, values, walk, DEPTH, CHUNK, CHANNELS, SKIPS, ROWS, BLOCK, PRODUCT_STEP, UNIT)
    else:
        whole = x + tile * ROWS * AXES, y + first * AXES, weights
        sums = _add_up(whole, values, walk, AXES, 0, CHANNELS, SKIPS, ROWS, BLOCK, STEP, UNIT)

    top, total, moment = sums
    rows = ((member * parts + part) * tiles + tile % tiles) * ROWS + tl.arange(0, ROWS)
    if group == 0:
        tl.store(tops + rows, top)
        tl.store(totals + rows, total)
    if CHANNELS > 0:
        starts = (rows * groups + group) * CHANNELS
        tl.store(moments + starts[:, None] + tl.arange(0, CHANNELS)[None, :], moment)


@triton.jit
def _add_up(
    sites,
    values,
    walk,
    AXES: tl.constexpr,
    CHUNK: tl.constexpr,
    CHANNELS: tl.constexpr,
    SKIPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    UNIT: tl.constexpr,
):
    x, y, weights = sites
    part, parts, blocks, kept = walk
    top = tl.full((ROWS,), _BELOW_ALL, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    moment = tl.zeros((ROWS, max(CHANNELS, 1)), tl.float32)
    if CHUNK == AXES:
        resident = _load_halves(x, ROWS, AXES, CHUNK)
    STEPS: tl.constexpr = BLOCK // STEP
    for turn in range(0, (blocks - part + parts - 1) // parts * STEPS):
        block = (part + turn // STEPS * parts).to(tl.int64)
        start = turn % STEPS * STEP
        if (not SKIPS) or tl.load(kept + block) != 0:
            column = block * BLOCK + start
            if CHUNK > 0:
                near = y + column * 2 * AXES
                if CHUNK == AXES:
                    products = _products(resident, _load_halves(near, STEP, AXES, CHUNK))
                else:
                    products = _long_products(x, near, AXES, CHUNK, ROWS, STEP)
                logits = products * UNIT + tl.load(weights + column + tl.arange(0, STEP))[None, :]
            else:
                logits = _differences(
                    x, y + block * AXES * BLOCK + start, weights + column, AXES, ROWS, BLOCK, STEP
                )
            new_top = tl.maximum(top, tl.max(logits, 1))
            terms = tl.exp2((logits - new_top[:, None]) * _EXP2_SCALE)
            shrink = tl.exp2((top - new_top) * _EXP2_SCALE)
            top = new_top
            total = total * shrink + tl.sum(terms, 1)
            if CHANNELS > 0:
                here = values + block * CHANNELS * BLOCK + start
                moment = moment * shrink[:, None] + _moments(terms, here, CHANNELS, BLOCK, STEP)
    return top, total, moment


@triton.jit
def _differences(
    x, y, weights, AXES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
):
    rows = tl.arange(0, ROWS)[None, :]
    columns = tl.arange(0, STEP)[:, None]
    logits = tl.broadcast_to(tl.load(weights + columns), (STEP, ROWS))
    for axis in tl.range(AXES, loop_unroll_factor=min(AXES, 4)):
        gaps = tl.load(x + axis * ROWS + rows) - tl.load(y + axis * BLOCK + columns)
        logits -= gaps * gaps
    return tl.trans(logits)


@triton.jit
def _load_halves(halves, COUNT: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    places = halves + tl.arange(0, COUNT)[:, None] * 2 * DEPTH + tl.arange(0, CHUNK)[None, :]
    return tl.load(places), tl.load(places + DEPTH)


@triton.jit
def _long_products(x, y, DEPTH: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    # The tensor cores round toward zero, so chunks are added up outside them.
    products = tl.zeros((ROWS, STEP), tl.float32)
    for start in range(0, DEPTH, CHUNK):
        left = _load_halves(x + start, ROWS, DEPTH, CHUNK)
        products += _products(left, _load_halves(y + start, STEP, DEPTH, CHUNK))
    return products


@triton.jit
def _products(left, right):
    x_high, x_low = left
    y_high, y_low = right
    small = tl.dot(x_high, y_low.T, tl.dot(x_low, y_high.T))
    return tl.dot(x_high, y_high.T, small)


@triton.jit
def _moments(terms, values, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr):
    if CHANNELS == 1:
        found = tl.sum(terms * tl.load(values + tl.arange(0, STEP))[None, :], 1, keep_dims=True)
    else:
        places = tl.arange(0, CHANNELS)[None, :] * BLOCK + tl.arange(0, STEP)[:, None]
        found = tl.dot(terms, tl.load(values + places), input_precision="tf32x3")
    return found
