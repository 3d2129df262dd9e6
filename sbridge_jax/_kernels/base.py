"""What a kernel is: a non-negative matrix K, which need never be formed.

How the loop applies one is a separate matter, in `sweeper.py`.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._jax.module import Module
from .._numerics.arrays import Count, Flag, Scalar, Vector
from .._numerics.logs import headroom
from .._numerics.sampling import Draw
from .exact import Entries
from .sweeper import PlanOperator, Sweeper


class Summary(NamedTuple):
    """Statistics of log K over independent draws from two masses, leaving out forbidden pairs."""

    mean: Scalar
    variance: Scalar  # of what remains after row and column means are removed
    largest: Scalar  # a bound on |log K|
    forbids: Flag
    rounding: Scalar  # how much rounding has changed log K, in units of machine epsilon


class Variants(NamedTuple):
    """Forms of one thing, the cheapest first, each with no branch that would wait for the host."""

    cheapest_exact: Count
    options: tuple[Any, ...]
    needs_check: bool = False  # as in `Absorbed`

    @staticmethod
    def only(option: Any) -> "Variants":
        return Variants(jnp.int32(0), (option,))


class LogOperator(Module):
    """A matrix that is applied in the log domain. Every member is differentiable."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def log_matrix(self) -> Float[Array, "n m"]: ...

    @abc.abstractmethod
    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        """log Σ_j K_ij mass_j exp(potential_j), exact, and differentiable also where mass is zero."""

    @abc.abstractmethod
    def transpose(self) -> "LogOperator": ...

    @abc.abstractmethod
    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        """The plan at these potentials. Its derivatives are one-sided where a mass is zero."""


class Kernel(LogOperator):
    """A matrix on which the loop can iterate."""

    @abc.abstractmethod
    def transpose(self) -> "Kernel": ...

    @abc.abstractmethod
    def entries(self) -> Entries:
        """The log matrix, in a form from which huge potentials cancel exactly. Not differentiable."""

    @abc.abstractmethod
    def tempered(self, scale: Scalar) -> "Kernel":
        """The kernel at `scale` times its epsilon: its logarithm is this one's divided by `scale`."""

    @abc.abstractmethod
    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary: ...

    @abc.abstractmethod
    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        """The rows that have an allowed move to some column with mass."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]) -> Draw:
        """For each row i, draw a column with probability proportional to K_ij exp(log_weight_j)."""

    @abc.abstractmethod
    def variants(self) -> Variants:
        """Kernels equal to this one, to `log_apply` many times."""

    @abc.abstractmethod
    def sweeper(self, shared: bool) -> Sweeper:
        """How to sweep over it, for one problem or for a batch that has `shared` it."""


def power_of(temperature: Scalar) -> Scalar:
    """The number 1, with the relative derivative of a log kernel that is inversely proportional to this."""
    return lax.stop_gradient(temperature) / temperature


def plan_by_log_apply(
    kernel: LogOperator, f: Vector, g: Vector, a: Vector, b: Vector, in_mass: bool = False
) -> PlanOperator:
    """`LogOperator.plan_operator`, from the derivative of a log sum, which is a conditional mean.

    Where tiles of the matrix multiply the mass, a derivative `in_mass` makes many means one matrix product.
    """

    def one_way(kernel: LogOperator, f: Vector, g: Vector, a: Vector, b: Vector) -> tuple[Callable, Vector]:
        def mean(weights: Vector) -> Vector:
            # Not `linearize`, which would strip the kernel's checkpoints from any further derivative.
            if in_mass:
                return jax.jvp(lambda mass: kernel.log_apply(g, mass), (b,), (b * weights,))[1]
            return jax.jvp(lambda potential: kernel.log_apply(potential, b), (g,), (weights,))[1]

        ratio = capped_ratio(f + kernel.log_apply(g, b), a)
        return lambda weights: ratio * mean(weights), ratio

    rows, row_ratios = one_way(kernel, f, g, a, b)
    columns, column_ratios = one_way(kernel.transpose(), g, f, b, a)
    return PlanOperator.of(rows, columns, (row_ratios, column_ratios))


def capped_ratio(log_ratio: Vector, mass: Vector) -> Vector:
    """The potential of a far massless site is large, and its rounding must not overflow."""
    return jnp.exp(jnp.minimum(log_ratio, jnp.where(mass > 0, 2 * headroom(mass.dtype), 1)))


def held(kernel: Kernel) -> Kernel:
    """The form for several applies in a row, if no choice is left to make."""
    options = kernel.variants().options
    return options[0] if len(options) == 1 else kernel
