"""What a kernel provides, with the defaults that follow from its log-domain apply."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arrays import Flag, Scalar, headroom

Vector = Float[Array, " _"]


class Summary(NamedTuple):
    """Statistics of log K over independent draws from two masses, leaving out forbidden pairs."""

    mean: Scalar
    variance: Scalar  # of what remains after row and column means are removed
    largest: Scalar  # a bound on |log K|
    forbids: Flag
    blur: Scalar  # how much rounding has changed log K, in units of machine epsilon


class Absorbed(NamedTuple):
    """The kernel exp(row_i) K_ij exp(column_j) between two masses, ready for many cheap applies.

    `log_pull` maps a potential on the columns to the log of its mass-weighted sum along each row, and
    `log_push` goes the other way. Both are exact while no log of a mass-weighted input exceeds `span`
    and no log of a row's sum falls below `-span`. `returns` takes f, g and the g that would match b.
    A kernel that has a `sweep` does both applies at the price of one, and its `returns` needs that f.
    """

    row: Vector
    column: Vector
    log_pull: Callable[[Vector], Vector]
    log_push: Callable[[Vector], Vector]
    returns: Callable[[Vector, Vector, Vector], Vector] | None  # Σ_i plan_ij² / a_i b_j, if that is cheap
    span: float
    stranded: Flag  # some mass has nowhere to go, or nowhere to come from
    sweep: Callable[[Vector], tuple[Vector, Vector]] | None = None  # from g, the f and the g that match


class Coarse(NamedTuple):
    """A problem on fewer sites, whose answer is a good start."""

    kernel: "Kernel"
    a: Vector
    b: Vector
    lift: "Kernel"  # from its rows to the columns of the whole problem
    blur: Scalar  # the heat below which merging the sites shows


# Ratios are near 1 at a solution. The bound keeps the derivatives of a failed solve finite.
LEAST_RATIO = 1e-3


class Means(NamedTuple):
    """A plan's conditional means: for each row the mean of a vector on the columns, and the reverse."""

    of_rows: Callable[[Vector], Vector]
    of_columns: Callable[[Vector], Vector]
    ratios: tuple[Vector, Vector]  # of the plan's marginals to the masses
    returns: Callable[[], Vector] | None = None  # the diagonal of `of_rows` after `of_columns`, if cheap
    round_trip: Callable[[Vector], Vector] | None = None  # that product itself, if it costs less than the two


class Tilted(NamedTuple):
    """The plan a_i b_j Q_ij, with Q_ij = exp(f_i + g_j) K_ij, as two linear maps.

    `rows(w)` is Q @ (b w) and `columns(w)` is (a w) @ Q. At a solution they are conditional means.
    Both are differentiable, one-sidedly where a mass is zero.
    """

    rows: Callable[[Vector], Vector]
    columns: Callable[[Vector], Vector]
    ratios: tuple[Vector, Vector]  # those two at w = 1

    def means(self) -> Means:
        left, right = (jnp.maximum(ratio, LEAST_RATIO) for ratio in self.ratios)
        return Means(
            lambda values: self.rows(values) / left,
            lambda values: self.columns(values) / right,
            (left, right),
        )


class Coupling(eqx.Module):
    """A non-negative matrix K, which need never be formed."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def log_matrix(self) -> Float[Array, "n m"]: ...

    @abc.abstractmethod
    def log_apply(self, potential: Float[Array, " m"], mass: Float[Array, " m"]) -> Float[Array, " n"]:
        """log Σ_j K_ij mass_j exp(potential_j), exact, and differentiable also where mass is zero."""

    @abc.abstractmethod
    def transpose(self) -> "Coupling": ...

    def tilt(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Tilted:
        """The plan at potentials `f` and `g`, as linear maps."""
        (rows, left), (columns, right) = (
            _conditional(self, f, g, a, b),
            _conditional(self.transpose(), g, f, b, a),
        )
        return Tilted(rows, columns, (left, right))


class Kernel(Coupling):
    """A matrix on which the loop can iterate."""

    @abc.abstractmethod
    def heated(self, heat: Scalar) -> "Kernel":
        """The kernel whose logarithm is this one's divided by `heat`."""

    @abc.abstractmethod
    def summary(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Summary: ...

    @abc.abstractmethod
    def absorb(self, g: Float[Array, " m"], a: Float[Array, " n"], b: Float[Array, " m"]) -> Absorbed:
        """Prepare for sweeps whose column potential stays near `g`."""

    @abc.abstractmethod
    def draw(
        self, key: PRNGKeyArray, rows: Int[Array, " num"], log_weight: Float[Array, " m"]
    ) -> Int[Array, " num"]:
        """For each row i, draw a column with probability proportional to K_ij exp(log_weight_j)."""

    @abc.abstractmethod
    def transpose(self) -> "Kernel": ...

    def reaches(self, mass: Float[Array, " m"]) -> Bool[Array, " n"]:
        """The rows that have an allowed move to some column with mass."""
        kernel, mass = lax.stop_gradient((self, mass))
        zeros = jnp.zeros_like(mass)
        # The sum of any other row stands at a constant.
        return jax.jvp(lambda potential: kernel.log_apply(potential, mass), (zeros,), (zeros + 1,))[1] > 0.5

    @property
    def closed(self) -> bool:
        """Whether all mass moves, so that a constant can pass between the potentials."""
        return True

    def arrivals(self, g: Vector, b: Vector) -> Scalar:
        """The mass in the columns that came from no row."""
        return jnp.zeros_like(b[0])

    def held(self) -> "Kernel":
        """The form to use for several applies in a row."""
        return self

    def shared(self) -> "Kernel":
        """The form to iterate on when many problems use this kernel at once."""
        return self

    def coarsened(self, a: Vector, b: Vector) -> Coarse | None:
        """A smaller problem, if it pays to solve one first."""
        return None

    @property
    def brief(self) -> bool:
        """Whether an apply is so short that an accelerator should do several between tests."""
        return False

    @property
    def covers_any_range(self) -> bool:
        """Whether `absorb` is exact at the potential it is given, however large."""
        return True

    def means(self, f: Vector, g: Vector, a: Vector, b: Vector) -> Means:
        """`tilt(...).means()` in the form that is fastest to apply many times. Not differentiable."""
        return self.tilt(f, g, a, b).means()


def _conditional(
    kernel: Coupling, f: Vector, g: Vector, a: Vector, b: Vector
) -> tuple[Callable[[Vector], Vector], Vector]:
    def mean(weights: Vector) -> Vector:
        # Not `linearize`, which would strip the kernel's checkpoints from any further derivative.
        return jax.jvp(lambda potential: kernel.log_apply(potential, b), (g,), (weights,))[1]

    # The potential of a far massless row is large, and its rounding must not overflow.
    total = jnp.exp(jnp.minimum(f + kernel.log_apply(g, b), jnp.where(a > 0, 2 * headroom(f.dtype), 1)))
    return lambda weights: total * mean(weights), total


def unabsorbed(
    pull: Callable[[Vector, Vector], Vector], push: Callable[[Vector, Vector], Vector], a: Vector, b: Vector
) -> Absorbed:
    """`Absorbed` for a kernel whose log-domain applies are all it has."""
    return Absorbed(
        jnp.zeros_like(a),
        jnp.zeros_like(b),
        lambda g: pull(g, b),
        lambda f: push(f, a),
        None,
        math.inf,
        jnp.array(False),
    )
