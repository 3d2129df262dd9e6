"""JAX's control flow, made to work inside `shard_map` and to spare an accelerator its waits.

`shard_map` types each value by whether it differs between devices, and refuses a loop or a branch that
mixes the two kinds. Here every carry and every branch's result is taken to differ.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jaxtyping import Array


def varying[State](tree: State) -> State:
    if not (axes := jax.sharding.get_abstract_mesh().manual_axes):
        return tree

    def cast(leaf: Any) -> Any:
        already = jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(axis for axis in axes if axis not in already), to="varying")

    return jax.tree.map(cast, tree)


def _to_varying(function: Callable) -> Callable:
    return lambda *operands: varying(function(*operands))


def cond(condition: Any, if_true: Callable, if_false: Callable, *operands: Any) -> Any:
    return lax.cond(condition, _to_varying(if_true), _to_varying(if_false), *operands)


def switch(index: Any, branches: Sequence[Callable], *operands: Any) -> Any:
    return lax.switch(index, [_to_varying(branch) for branch in branches], *operands)


def scan(step: Callable, carry: Any, items: Any = None, **options: Any) -> tuple[Any, Any]:
    return lax.scan(lambda *both: varying(step(*both)), varying(carry), items, **options)


def fori_loop[State](lower: Any, upper: Any, step: Callable[[Any, State], State], state: State) -> State:
    return lax.fori_loop(lower, upper, _to_varying(step), varying(state))


def while_loop[State](going: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    return lax.while_loop(going, _to_varying(step), varying(state))


def counted_loop[State](
    going: Callable[[Array, State], Any],
    step: Callable[[Array, State], State],
    count: Array,
    state: State,
    inner_iterations: int,
) -> tuple[Array, State]:
    """Takes `inner_iterations` steps between tests, so a step after the end must change nothing."""

    def steps(carry: tuple[Array, State]) -> tuple[Array, State]:
        count, state = carry
        if inner_iterations == 1:
            return count + 1, step(count, state)
        with jax.named_scope("inner_iterations"):
            state = fori_loop(0, inner_iterations, lambda index, state: step(count + index, state), state)
        return count + inner_iterations, state

    return while_loop(lambda carry: going(*carry), steps, (count, state))
