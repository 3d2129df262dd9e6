"""Float64 inside a program that has none. A primitive hides it from that program's transformations."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from . import control


def with_float64(function: Callable[..., Array], *operands: Array) -> Array:
    """`function(*operands)`, in which float64 may be used. Its result has the first operand's dtype.

    It has no derivative. `function` must close over no array, and should be the same object each time.
    """
    return _widened.bind(*control.varying(operands), function=function)


def _evaluate(*operands: Array, function: Callable[..., Array]) -> Array:
    with jax.enable_x64(True):
        return function(*operands)


def _result(*operands: Any, function: Callable[..., Array]) -> Any:
    shapes = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands)
    result = jax.eval_shape(lambda *arrays: _evaluate(*arrays, function=function), *shapes)
    return operands[0].update(shape=result.shape)


def _batch(operands: Any, axes: Any, function: Callable[..., Array]) -> tuple[Array, int]:
    size = next(each.shape[axis] for each, axis in zip(operands, axes, strict=True) if axis is not None)
    members = [batching.bdim_at_front(each, axis, size) for each, axis in zip(operands, axes, strict=True)]
    return lax.map(lambda member: _widened.bind(*member, function=function), members), 0


_widened = Primitive("with_float64")
_widened.def_impl(_evaluate)
_widened.def_abstract_eval(_result)
mlir.register_lowering(_widened, mlir.lower_fun(_evaluate, multiple_results=False))
batching.primitive_batchers[_widened] = _batch
