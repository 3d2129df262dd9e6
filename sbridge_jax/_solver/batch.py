"""The loop under `jax.vmap`, where members that share a kernel must not each get a copy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from .. import _control
from .loop import OUT_OF_RANGE, Count, Settings, Solution, iterate
from .system import Potentials, System

# The most numbers held at once by members that need a kernel of their own.
_RETRY_SIZE = 2**24


@custom_vmap
def run(system: System, settings: Settings, start: Potentials | None) -> Solution:
    """`iterate`, which under `vmap` tries the shared kernel first and retries those that left its range."""
    return iterate(system, settings, start)


@run.def_vmap
def _run_batch(size: int, batched: list[Any], *problem: Any) -> tuple[Solution, Solution]:
    system = problem[0]
    axes = jax.tree.map(lambda varies: 0 if varies else None, tuple(batched))
    solution = jax.vmap(lambda member, *rest: iterate(member.shared(batched[0]), *rest), axes)(*problem)
    if not system.shared(batched[0]).covers_any_range:
        group = max(1, min(size, _RETRY_SIZE // system.working_size))
        pending = solution.status == OUT_OF_RANGE
        # Spare places in the last group repeat a member that is in it anyway.
        queue = jnp.flatnonzero(pending, size=size + group, fill_value=-1)
        queue = jnp.where(queue < 0, queue.max(), queue)

        def retry(index: Count, solution: Solution) -> Solution:
            members = lax.dynamic_slice_in_dim(queue, index * group, group)
            subset = jax.tree.map(
                lambda leaf, varies: leaf[members] if varies else leaf, problem, tuple(batched)
            )
            retried = jax.vmap(iterate, axes)(*subset)
            return jax.tree.map(lambda old, new: old.at[members].set(new), solution, retried)

        solution = _control.fori_loop(0, -(-pending.sum() // group), retry, solution)
    return solution, jax.tree.map(lambda _: True, solution)
