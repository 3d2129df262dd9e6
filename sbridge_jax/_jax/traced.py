"""A user's function as a pytree of arrays, which can pass into and out of any transformation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun  # pyright: ignore[reportPrivateImportUsage]
from jaxtyping import Array

from .module import Module


def as_pytree(function: Callable) -> Any:
    """As a `Partial`, a plain function is structure, and can pass through `jax.jit`."""
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


@dataclasses.dataclass(frozen=True)
class _Program:
    """Two traces of one function that read alike are equal, so that their bridges are too."""

    jaxpr: Any = dataclasses.field(compare=False)
    function: Any
    text: str


class Traced(Module):
    """Whatever the function closes over is a leaf, so that derivative rules see its tangent."""

    program: _Program = eqx.field(static=True)
    parameters: list[Array]

    @staticmethod
    def of(function: Callable[..., Array], source: Any, *examples: Array) -> "Traced":
        """`function` wraps the user's `source`, and is traced on arguments like the `examples`."""
        traced = jax.make_jaxpr(function)(*examples)
        program = _Program(traced.jaxpr, jax.tree.structure(source), str(traced.jaxpr))
        return Traced(program, list(map(jnp.asarray, traced.consts)))

    def __call__(self, *arguments: Array) -> Array:
        return jaxpr_as_fun(ClosedJaxpr(self.program.jaxpr, self.parameters))(*arguments)[0]
