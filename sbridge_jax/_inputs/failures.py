"""Statuses, and how a failure found inside compiled code becomes an exception."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Int

from .._jax.alike import Tree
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

    found: Flag
    status: Status
    message: str


def blank_if(failed: Flag, value: Tree) -> Tree:
    """`value`, or if it `failed` NaN in place of each number and -1 in place of each index."""
    return jax.tree.map(
        lambda leaf: jnp.where(failed, jnp.nan if eqx.is_inexact_array(leaf) else -1, leaf), value
    )


class Verdict(eqx.Module):
    """The first fault found in a list, if any."""

    index: Int[Array, ""]
    outcomes: tuple[tuple[Status, str], ...] = eqx.field(static=True)

    @staticmethod
    def of(faults: Sequence[Fault]) -> "Verdict":
        return Verdict(jnp.int32(0), ((Status.converged, ""),)).then(faults)

    def then(self, faults: Sequence[Fault]) -> "Verdict":
        """This verdict, or if it is clean the first of `faults` that was found."""
        later = jnp.int32(0)
        for index, fault in reversed(list(enumerate(faults, len(self.outcomes)))):
            later = lax.select(fault.found, jnp.int32(index), later)
        outcomes = (*self.outcomes, *((fault.status, fault.message) for fault in faults))
        return Verdict(jnp.where(self.failed, self.index, later), outcomes)

    def followed_by(self, other: "Verdict") -> "Verdict":
        """This verdict, or if it is clean the other."""
        later = jnp.where(other.failed, other.index + len(self.outcomes) - 1, 0)
        return Verdict(jnp.where(self.failed, self.index, later), self.outcomes + other.outcomes[1:])

    @staticmethod
    def first_of(verdicts: Sequence["Verdict"]) -> "Verdict":
        """The first failure among verdicts on the same list of faults."""
        index = verdicts[0].index
        for verdict in verdicts[1:]:
            index = jnp.where(index > 0, index, verdict.index)
        return Verdict(index, verdicts[0].outcomes)

    def faults(self) -> list[Fault]:
        return [Fault(self.index == k, *outcome) for k, outcome in enumerate(self.outcomes) if k]

    @property
    def failed(self) -> Flag:
        return self.index > 0

    @property
    def status(self) -> Int[Array, ""]:
        return jnp.array([status for status, _ in self.outcomes], jnp.int32)[self.index]

    def enforce(self, value: Tree) -> Tree:
        """Raise if a fault was found. Under tracing the check runs only if the result is used."""
        if isinstance(self.index, Tracer):
            messages = tuple(message for _, message in self.outcomes)
            # Only the flag passes through the check, so parts of `value` that go unused cost nothing.
            return blank_if(raise_if_positive(self.index, messages), value)
        status, message = self.outcomes[int(self.index)]
        if status != Status.converged:
            raise (ValueError if status >= Status.invalid_mass else BridgeError)(message)
        return value
