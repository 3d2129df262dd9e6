"""Statuses, and how a failure found inside compiled code becomes an exception."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Int

from .._jax.module import Module
from .._jax.raising import raise_if_positive
from .._numerics.arrays import Flag


class Status(enum.IntEnum):
    """How a solve ended. `bridge.status` holds one of these as an integer array.

    >>> sb.Status(0)
    <Status.converged: 0>
    """

    converged = 0
    max_steps = 1
    precision = 2
    infeasible = 3
    resolution = 4
    unidentified = 5
    no_derivative = 6
    invalid_mass = 10
    invalid_points = 11
    invalid_reference = 12
    invalid_times = 13
    invalid_option = 14


class BridgeError(RuntimeError):
    """Valid input whose answer could not be computed. Invalid input raises `ValueError`.

    Under `jit` or `vmap` both reach you as JAX's own runtime error, with the same message.

    >>> sb.solve([[0.6, 0.4], [0.3, 0.7]], sb.Gibbs([[0, np.inf], [1, 0]]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    sbridge_jax._inputs.failures.BridgeError: The problem is infeasible...
    """


class Fault(NamedTuple):
    """One thing that may have gone wrong."""

    found: Any  # a flag, in NumPy if it is known
    status: Status
    message: str


def blank_if[Tree](failed: Flag, value: Tree) -> Tree:
    """`value`, or if it `failed` NaN in place of each number and -1 in place of each index."""
    return jax.tree.map(
        lambda leaf: jnp.where(failed, jnp.nan if eqx.is_inexact_array(leaf) else -1, leaf), value
    )


Outcome = tuple[Status, str]
_CLEAN = Status.converged, ""


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, jax.Array):
        return lax.select(condition, if_true, if_false)
    return if_true if condition else if_false


class Verdict(Module):
    """The first fault found in a list, if any."""

    index: Any  # into `outcomes`, of which the first is clean. It is in NumPy if it is known
    outcomes: tuple[Outcome, ...] = eqx.field(static=True)

    @staticmethod
    def of(faults: Sequence[Fault]) -> "Verdict":
        index = np.int32(0)
        for number, fault in reversed(list(enumerate(faults, 1))):
            index = _select(fault.found, np.int32(number), index)
        return Verdict(index, (_CLEAN, *((fault.status, fault.message) for fault in faults)))

    def then(self, faults: Sequence[Fault]) -> "Verdict":
        """This verdict, or if it is clean the first of `faults` that was found."""
        return self.followed_by(Verdict.of(faults))

    def followed_by(self, other: "Verdict") -> "Verdict":
        """This verdict, or if it is clean the other."""
        later = _select(other.failed, other.index + np.int32(len(self.outcomes) - 1), np.int32(0))
        return Verdict(_select(self.failed, self.index, later), self.outcomes + other.outcomes[1:])

    def first(self) -> "Verdict":
        """Of a stack of verdicts, the first failure."""
        return Verdict(
            self.index[jnp.argmax(self.failed)] if len(self.index) > 1 else self.index[0], self.outcomes
        )

    def first_named(self, names: Sequence[Sequence[str]]) -> "Verdict":
        """As `first`, where the messages of each member have fields for its own `names`."""
        offsets = (len(self.outcomes) - 1) * np.arange(len(names), dtype=np.int32)
        outcomes = [(status, message.format(*own)) for own in names for status, message in self.outcomes[1:]]
        return Verdict(jnp.where(self.failed, self.index + offsets, 0), (_CLEAN, *outcomes)).first()

    def faults(self) -> list[Fault]:
        return [Fault(self.index == k, *outcome) for k, outcome in enumerate(self.outcomes) if k]

    @property
    def failed(self) -> Any:
        return self.index > 0

    @property
    def status(self) -> Int[Array, ""]:
        return jnp.array([status for status, _ in self.outcomes], jnp.int32)[self.index]

    def enforce[Tree](self, value: Tree) -> Tree:
        """Raise if a fault was found. Under tracing the check runs only if the result is used."""
        if isinstance(self.index, Tracer):
            messages = tuple(message for _, message in self.outcomes)
            # Only the flag passes through the check, so parts of `value` that go unused cost nothing.
            return blank_if(raise_if_positive(self.index, messages), value)
        status, message = self.outcomes[int(self.index)]
        if status != Status.converged:
            raise (ValueError if status >= Status.invalid_mass else BridgeError)(message)
        return value
