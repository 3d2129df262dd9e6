"""Names for arrays, and products and sums of them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Count = Int[Array, ""]
Vector = Float[Array, " _"]

_FEW_ENTRIES = 2**12  # of a matrix, whose product takes microseconds however it is done


def dot(left: Array, right: Array) -> Array:
    """A product at full precision. Accelerators default to less, and epsilon divides the error."""
    highest = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST)
    with_vector = left.shape[:-1] in ((), (1,)) or right.shape[1:] in ((), (1,))
    if not with_vector or max(left.ndim, right.ndim) < 2 or max(left.size, right.size) < _FEW_ENTRIES:
        return highest(left, right)
    # A CPU always has full precision. Asked for it, XLA multiplies by a vector eight times more slowly.
    plain = functools.partial(jnp.dot, precision=lax.Precision.DEFAULT)
    return lax.platform_dependent(left, right, cpu=plain, default=highest)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def split_like(parts: Sequence[Array], joined: Array) -> tuple[Array, ...]:
    """Undo `jnp.concatenate(parts)`."""
    return tuple(jnp.split(joined, np.cumsum([len(part) for part in parts])[:-1]))


def choose[Tree](condition: Flag, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda yes, no: jnp.where(condition, yes, no), if_true, if_false)


def inverse_of_definite(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """By Cholesky's factors, since a TPU has no LU decomposition in float64."""
    return cho_solve((jnp.linalg.cholesky(matrix), True), jnp.eye(len(matrix), dtype=matrix.dtype))
