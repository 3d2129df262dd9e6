"""Custom derivative rules that survive `lax.scan`."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax


def differentiated_by(rule: Callable[[tuple, tuple], Any]) -> Callable[[Callable], Callable]:
    """A decorator that gives a function of array pytrees the JVP `rule`. Tangents of zero are None.

    Differentiating a scan inlines a bare `custom_jvp` in its body, and a second derivative then silently
    misses the rule. A checkpoint that saves everything recomputes nothing, and keeps the rule intact.
    """

    def decorate(function: Callable) -> Callable:
        custom = eqx.filter_custom_jvp(function)
        custom.def_jvp(rule)
        kept = jax.checkpoint(lambda *args: custom(*args), policy=jax.checkpoint_policies.everything_saveable)
        return functools.wraps(function)(kept)

    return decorate
