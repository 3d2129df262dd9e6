"""Derivatives of every order, of sums that `Summation` takes in loops of unknown length.

All rest on one linear map, A[v]_i = Σ_j exp(f_i + g_j - |x_i - y_j|²/2) v_j. Its transpose is the same map
with the sides exchanged. Along a tangent the exponent changes by

    (df_i - x_i·dx_i) + (dg_j - y_j·dy_j) + dx_i·y_j + x_i·dy_j,

in which each term is a function of i times one of j. So its derivative is again A, on more columns of v.
There are d + 1 times as many. For several columns in many dimensions JAX differentiates strips instead.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from ..._jax import control
from ..._jax.rules import differentiated_by
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import headroom, unit_mass
from . import dealing
from .entries import Points, log_gaussian, widened, with_columns
from .summation import Summation
from .tree import MOST_AXES, Order

Columns = Float[Array, "_ k"]


class Side(NamedTuple):
    """The rows or the columns. In a tangent, a field that does not change is None."""

    points: Any
    order: Any
    potential: Any


def plan_product(rows: Side, columns: Side, values: Columns, power: Any, may_fuse: bool) -> Columns:
    """A[values], with its exponent multiplied by a `power` of 1: see `Frozen`.

    What an entry leaves out is within rounding of the sum of its row of A[|values|].
    """
    return _product.bind(*control.varying((*rows, *columns, power, values)), may_fuse=may_fuse)


def _evaluate(*operands: Array, may_fuse: bool) -> Columns:
    rows, columns, _, values = _parts(operands)
    sizes = jnp.abs(values).sum(axis=0, keepdims=True)
    values = jnp.where(jnp.isfinite(sizes), values / unit_mass(sizes), 0)
    mass = jnp.abs(values).sum(axis=1)

    def product() -> Columns:
        summation = Summation.of(rows.points, columns.points, (rows.order, columns.order), may_fuse)
        found = summation.under(columns.potential, mass).log_sums(values / unit_mass(mass)[:, None])
        exponent = jnp.minimum(rows.potential + found.logs, _largest_exponent(rows.potential))
        return jnp.exp(exponent)[:, None] * found.means

    nothing = functools.partial(jnp.zeros_like, values, shape=(len(rows.points), values.shape[1]))
    return sizes * control.cond(mass.sum() > 0, product, nothing)


def _largest_exponent(potential: Vector) -> Vector:
    """The potential of far padding has no digits left, and its rounding must not overflow."""
    rounded_away = jnp.finfo(potential.dtype).eps * jnp.abs(potential) > 1
    return jnp.where(rounded_away, 0, 2 * headroom(potential.dtype)).astype(potential.dtype)


def _in_strips(rows: Side, columns: Side, power: Scalar, values: Columns) -> Columns:
    """A[values], with no block left out, in operations that JAX can differentiate."""
    sizes = unit_mass(jnp.abs(values).sum(axis=0, keepdims=True))
    mass = lax.stop_gradient(jnp.abs(values / sizes).sum(axis=1))
    shares = values / sizes / unit_mass(mass)[:, None]

    def run(power: Scalar, x: Array, f: Array, blocks: dealing.Columns) -> dealing.Found:
        y, g, mass, shares = blocks.in_line()
        wide = lax.stop_gradient(widened(y))
        # A massless column adds nothing, but has a derivative in its values.
        column_caps = jnp.where(mass > 0, jnp.inf, jnp.minimum(_largest_exponent(g), headroom(g.dtype)))

        # Without the checkpoint a derivative would keep every strip.
        @jax.checkpoint
        def one_strip(_: None, strip: tuple[Points, Vector]) -> tuple[None, Columns]:
            x, f = strip
            logits = power * (log_gaussian(x, y, wide) + (f[:, None] + g[None]))
            caps = jnp.minimum(_largest_exponent(f)[:, None], column_caps[None])
            return None, dot(jnp.exp(jnp.minimum(logits + jnp.log(unit_mass(mass))[None], caps)), shares)

        return dealing.Found(control.scan(one_strip, None, (x, f))[1])

    every = dealing.Columns(columns.points, columns.potential, mass, shares)
    height = dealing.strip_height(rows.points, rows.potential, every)
    layout = dealing.Layout((rows.order, columns.order), height, block=1)
    return sizes * layout.deal(run, power, rows.points, rows.potential, every).by_row


def _parts(operands: Any) -> tuple[Side, Side, Any, Any]:
    return Side(*operands[:3]), Side(*operands[3:6]), operands[6], operands[7]


Product = Callable[[Columns], Columns]


def _from_columns(product: Product, x: Points, y: Points, values: Columns, moved: Side, change: Any) -> Any:
    """The tangent of A[values] as the columns are `moved` and the values `change`."""
    dy, _, dg = moved
    if dg is not None:
        change = _plus(change, values * dg[:, None])
    if dy is None:
        return None if change is None else product(change)
    change = _plus(change, -values * (y * dy).sum(axis=1, keepdims=True))
    plain, along = _with_moments(product, change, values[:, None] * dy[..., None])
    return plain + (x[..., None] * along).sum(axis=1)


def _with_moments(
    product: Product, values: Columns, moments: Float[Array, "m d k"]
) -> tuple[Columns, Float[Array, "n d k"]]:
    """A of both, in one pass, so that they share their rounding and it cancels in a difference."""
    both = jnp.concatenate([values[:, None], moments], axis=1)
    found = product(both.reshape(len(both), -1)).reshape(-1, *both.shape[1:])
    return found[:, 0], found[:, 1:]


def _plus(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second


def _differentiate(operands: Any, tangents: Any, *, may_fuse: bool) -> tuple[Columns, Any]:
    rows, columns, power, values = _parts(operands)
    tangents = _parts([None if isinstance(each, ad.Zero) else each for each in tangents])
    *moves, raised, change = tangents
    takes_moments = any(each is not None for each in (moves[0].points, moves[1].points, raised))
    if takes_moments and rows.points.shape[1] > MOST_AXES and values.shape[1] > 1:
        return eqx.filter_jvp(_in_strips, (rows, columns, power, values), tangents)
    (dx, _, df), moved = jax.tree.map(lambda each: power * each, moves)
    (x, _, f), (y, _, g) = rows, columns
    product = functools.partial(plan_product, rows, columns, power=power, may_fuse=may_fuse)
    change = _from_columns(product, x, y, values, moved, change)
    if dx is None and raised is None:
        result = product(values)
    else:
        # The exponent is the product of these terms of j with [x_i, 1], plus a term of i.
        terms = y if raised is None else with_columns(y, g - (y**2).sum(axis=1) / 2)
        result, moments = _with_moments(product, values, values[:, None] * terms[..., None])
        if dx is not None:
            pulls = moments[:, : x.shape[1]] - x[..., None] * result[:, None]
            change = _plus(change, (dx[..., None] * pulls).sum(axis=1))
        if raised is not None:
            exponent = (with_columns(x, 1)[..., None] * moments).sum(axis=1)
            exponent += (f - (x**2).sum(axis=1) / 2)[:, None] * result
            change = _plus(change, raised * exponent)
    return result, change if df is None else _plus(change, df[:, None] * result)


def _transpose(cotangent: Any, *operands: Any, may_fuse: bool) -> list[Any]:
    rows, columns, power, _ = _parts(operands)
    return [*[None] * 7, plan_product(columns, rows, ad.instantiate_zeros(cotangent), power, may_fuse)]


def _batch(operands: Any, axes: Any, *, may_fuse: bool) -> tuple[Array, int]:
    if all(axis is None for axis in axes[:-1]):
        values = jnp.moveaxis(operands[-1], axes[-1], 1)
        found = _product.bind(*operands[:-1], values.reshape(len(values), -1), may_fuse=may_fuse)
        return found.reshape(-1, *values.shape[1:]), 1

    def one(member: list[Any]) -> Columns:
        whole = [shared if own is None else own for shared, own in zip(operands, member, strict=True)]
        return _product.bind(*whole, may_fuse=may_fuse)

    members = [
        axis if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in zip(operands, axes, strict=True)
    ]
    return lax.map(one, members), 0


_product = Primitive("plan_product")
_product.def_impl(jax.jit(_evaluate, static_argnames="may_fuse"))
_product.def_abstract_eval(lambda x, *rest, may_fuse: rest[-1].update(shape=(x.shape[0], rest[-1].shape[1])))
mlir.register_lowering(_product, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_product] = _differentiate
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch


def log_apply(x: Points, order: Order, columns: Side, mass: Vector, may_fuse: bool) -> Vector:
    """`LogOperator.log_apply`."""

    def found(values: Any, x: Points, order: Order, columns: Side, mass: Vector) -> Any:
        summation = Summation.of(x, columns.points, (order, columns.order), may_fuse)
        return summation.under(columns.potential, mass).log_sums(values)

    def conditional(x: Points, order: Order, columns: Side, logs: Vector) -> Product:
        return functools.partial(
            plan_product, Side(x, order, -logs), columns, power=jnp.ones_like(logs[0]), may_fuse=may_fuse
        )

    def logs_change(primals: tuple, tangents: tuple, logs: Vector, means: Any) -> Vector:
        (x, order, columns, mass), (dx, _, moved, added) = primals, tangents
        added = None if added is None else added[:, None]
        change = _from_columns(
            conditional(x, order, columns, logs), x, columns.points, mass[:, None], moved, added
        )
        return _plus(change, None if dx is None else (dx * (means - x)).sum(axis=1, keepdims=True))[:, 0]

    def differentiate_logs(primals: tuple, tangents: tuple) -> tuple[Vector, Vector]:
        logs, means = (log_sums(*primals), None) if tangents[0] is None else with_means(*primals)
        return logs, logs_change(primals, tangents, logs, means)

    def differentiate_both(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        logs, means = with_means(*primals)

        def as_ratio(x: Points, order: Order, columns: Side, mass: Vector) -> Points:
            weights = mass[:, None]
            total, moments = _with_moments(
                conditional(x, order, columns, logs), weights, (weights * columns.points)[..., None]
            )
            return moments[..., 0] / jnp.where(total > 0, total, 1)

        changes = logs_change(primals, tangents, logs, means), eqx.filter_jvp(as_ratio, primals, tangents)[1]
        return (logs, means), changes

    @differentiated_by(differentiate_logs)
    def log_sums(*arguments: Any) -> Vector:
        return found(None, *arguments).logs

    # Each row's mean arrival is taken apart from A, whose rounding of a huge log sum would show in a drift.
    @differentiated_by(differentiate_both)
    def with_means(x: Points, order: Order, columns: Side, mass: Vector) -> tuple[Vector, Points]:
        return tuple(found(columns.points, x, order, columns, mass))

    return log_sums(x, order, columns, mass)
