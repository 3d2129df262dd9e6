"""Raising from compiled code, which takes a call to the host."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Int

from .batching import batch_max
from .host import call_host


@functools.partial(jax.jit, static_argnames="messages")
def raise_if_positive(index: Int[Array, ""], messages: tuple[str, ...]) -> Bool[Array, ""]:
    """`index > 0`, after raising with `messages[index]` if that holds for any member of a batch.

    The check runs only if the result is used. A back end that swallows the exception still returns the flag.
    """
    worst = batch_max(index)
    flag = jax.ShapeDtypeStruct((), bool)

    def fail(index: Any, *_: Any) -> Any:
        raise RuntimeError(messages[int(index)])

    def on_cpu() -> Array:
        return call_host(_line_of, worst.astype(jnp.float32), "\n".join(messages))

    def on_accelerator() -> Array:
        if has_cpu():
            return jax.pure_callback(fail, flag, worst)
        # Under JAX_PLATFORMS=cuda a callback cannot be handed a value, so each message has its own.
        callbacks = [buffer_callback(functools.partial(fail, each), flag) for each in range(len(messages))]
        return lax.switch(worst, callbacks)

    def report() -> Array:
        return lax.platform_dependent(cpu=on_cpu, default=on_accelerator)

    return (index > 0) | lax.cond(worst > 0, report, lambda: jnp.array(False))


def _line_of(number: float, text: str) -> str:
    return text.split("\n")[int(number)]


def has_cpu() -> bool:
    """Whether a callback to the host can be handed values."""
    platforms = jax.config.values["jax_platforms"]
    return not platforms or "cpu" in platforms.split(",")
