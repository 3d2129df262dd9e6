"""The derivative of a random choice, which is in its probability and not in what was chosen."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

_UNWEIGHTED = (
    "sample chooses each path's ends at random, and their probabilities depend on what is being "
    "differentiated, so a derivative of the paths alone would be wrong. Use `paths, weights = "
    "bridge.sample(..., weighted=True)` and average `weights * f(paths)`. If the paths are only data, "
    "sample from jax.lax.stop_gradient(bridge)."
)


def with_weights(paths: Any, log_probability: Float[Array, " num"], weighted: bool) -> Any:
    """If `weighted`, the paths and weights of 1 that carry the derivative. If not, paths that refuse one."""
    if weighted:
        return paths, jnp.exp(log_probability - lax.stop_gradient(log_probability))
    return jax.tree.map(lambda leaf: _chosen(leaf, log_probability), paths)


@jax.custom_jvp
def _chosen(paths: Array, log_probability: Array) -> Array:
    return paths


def _differentiate(primals: tuple, tangents: tuple) -> tuple[Array, Any]:
    paths = _chosen(*primals)
    change, score = tangents
    if isinstance(score, SymbolicZero):
        return paths, change
    if not jnp.issubdtype(paths.dtype, jnp.floating):
        _refuse()
    return paths, _refusal.bind(score).sum() * jnp.ones_like(paths)


_chosen.defjvp(_differentiate, symbolic_zeros=True)


def _refuse(*_: Any) -> Any:
    raise ValueError(_UNWEIGHTED)


# A tangent that raises only if it is used, so that a later `stop_gradient` makes the paths mere data.
_refusal = Primitive("derivative_of_unweighted_samples")
_refusal.def_abstract_eval(lambda score: score)
_refusal.def_impl(_refuse)
mlir.register_lowering(_refusal, _refuse)
ad.deflinear2(_refusal, _refuse)
batching.primitive_batchers[_refusal] = lambda scores, axes: (_refusal.bind(*scores), axes[0])
