"""A cost or a rate that is given for some pairs alone."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._inputs.conversion import as_float
from .._jax.module import Module

_MOST_ENTRIES = np.iinfo(np.int32).max


def is_sparse(cost: Any) -> bool:
    """Whether it is one of SciPy's or JAX's sparse matrices. Importing either to ask would be slow."""
    return hasattr(cost, "tocsr") or hasattr(cost, "nse")


def stored_entries(matrix: Any, name: str, absent: float) -> tuple["Pattern", Any]:
    """Where its entries are, and their values as `as_float` gives them. Repeated ones are added up.

    Padding is given the value that means `absent`.
    """
    if len(matrix.shape) != 2 or getattr(matrix, "n_batch", 0) or getattr(matrix, "n_dense", 0):
        raise ValueError(
            f"If sparse, {name} must be a matrix with two sparse axes, but has shape {matrix.shape}."
        )
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    if hasattr(matrix, "tocsr"):
        matrix = matrix.tocoo(copy=True)
        matrix.sum_duplicates()
        rows, columns, values = matrix.row, matrix.col, as_float(matrix.data, name)
    else:
        if hasattr(matrix, "to_bcoo"):
            matrix = matrix.to_bcoo()
        if not hasattr(matrix, "unique_indices"):
            raise TypeError(
                f"{name} takes JAX's sparse matrices as BCOO or BCSR, not {type(matrix).__name__}."
            )
        if not matrix.unique_indices:
            matrix = matrix.sum_duplicates(nse=matrix.nse, remove_zeros=False)
        # JAX pads with indices past the end.
        stored = (matrix.indices < np.array(shape)[None]).all(axis=1)
        rows, columns = jnp.where(stored[:, None], matrix.indices, 0).T
        values = jnp.where(stored, as_float(matrix.data, name), absent)
    if not 0 < len(values) <= _MOST_ENTRIES:
        raise ValueError(
            f"If sparse, {name} must store from 1 to {_MOST_ENTRIES} entries, not {len(values)}."
        )
    return Pattern(jnp.asarray(rows, jnp.int32), jnp.asarray(columns, jnp.int32), shape), values


class Pattern(Module):
    rows: Int[Array, " entries"]
    columns: Int[Array, " entries"]
    shape: tuple[int, int] = eqx.field(static=True)
