"""How the functions that users reach are compiled."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.core import Tracer

from . import hardware
from .eager import home, is_eager

# With this XLA's CPU compiler takes less time. Products of matrices and vectors run as fast as
# before, and long runs of exponentials at half the speed.
QUICK: dict[str, Any] = {"xla_backend_optimization_level": 1}

LIGHT_SITES = 4608  # with more, the time that is lost in running may exceed what was saved


def program[Function: Callable](
    light: Callable[..., bool] = lambda *_: False,
) -> Callable[[Function], Function]:
    """`eqx.filter_jit` for where the arguments are committed. If they are `light`, it compiles quickly.

    A trace cannot see where it will run. It can see the default device, which is also part of its cache key.
    """

    def decorate(function: Function) -> Function:
        thorough = eqx.filter_jit(function)
        quick = functools.cache(lambda: eqx.filter_jit(function, compiler_options=QUICK))  # pyright: ignore[reportCallIssue]

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            device = home(arguments)
            if device is not None and device.platform != hardware.platform():
                with jax.default_device(device.platform):
                    return call(*arguments)
            hurried = QUICK and hardware.platform() == "cpu" and _outermost(arguments) and light(*arguments)
            return (quick() if hurried else thorough)(*arguments)

        return call  # pyright: ignore[reportReturnType]

    return decorate


def _outermost(arguments: tuple) -> bool:
    """Only such a call may set the compiler's options. A derivative may later become part of a `jit`."""
    leaves = jax.tree.leaves(arguments)
    return not any(isinstance(leaf, Tracer) for leaf in leaves) and is_eager(leaves)
