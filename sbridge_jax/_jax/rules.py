"""Custom derivative rules that survive `lax.scan`."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.ad_checkpoint import checkpoint_name

_KEPT = "sbridge_jax.kept"


def keep[Tree](value: Tree) -> Tree:
    """Mark a result inside a rule as too dear to recompute."""
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, _KEPT), value)


def differentiated_by(rule: Callable[[tuple, tuple], Any]) -> Callable[[Callable], Callable]:
    """A decorator that gives a function of array pytrees the JVP `rule`. Tangents of zero are None.

    Differentiating a scan inlines a bare `custom_jvp` in its body, and a second derivative then silently
    misses the rule. A checkpoint keeps the rule intact, and recomputes what `keep` has not marked.
    """

    def decorate(function: Callable) -> Callable:
        custom = eqx.filter_custom_jvp(function)
        custom.def_jvp(rule)
        policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
        kept = jax.checkpoint(lambda *args: custom(*args), policy=policy, prevent_cse=False)
        return functools.wraps(function)(kept)

    return decorate


_VALUES_ONLY = jax.make_user_context(False)  # a part of the key of every cache of traces


def may_be_differentiated() -> bool:
    """Whether a caller's derivative may pass through what is being traced. See `values_apart`."""
    return not _VALUES_ONLY.value


def values_apart(function: Callable) -> Callable:
    """A function of array pytrees, traced once for its values alone and again for any derivative."""

    @differentiated_by(functools.partial(eqx.filter_jvp, function))
    def values(*arguments: Any) -> Any:
        with _VALUES_ONLY(True):
            return function(*arguments)

    return values
