"""How the loop applies a kernel. Nothing here is differentiable.

A *sweep* goes both ways. From a potential g on the columns it takes the log sum along each row, lets the
rows answer with a potential f, and takes the log sum along each column under that f.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._jax.module import Module
from .._numerics.arrays import Count, Flag, Scalar, Vector


class Answer(NamedTuple):
    """How some rows answer their log sums."""

    potential: Vector
    log_share: Vector  # log(marginal / mass), which is the potential plus the log sum
    log_total: Scalar  # what has been taken off both, if the rows' marginal must total 1


class Rows(Module):
    """The side of a plan that a sweep solves exactly. Each leaf is a scalar, or has one entry a row."""

    mass: eqx.AbstractVar[Vector]

    @abc.abstractmethod
    def prox(self, log_sums: Vector) -> Answer:
        """The best potential, given each row's log Σ_j K_ij b_j exp(g_j)."""


class Sums(NamedTuple):
    """What a sweep finds, under the absorbed kernel."""

    rows: Vector  # the log sums
    columns: Vector  # likewise, plus g: the log of the marginal over the mass
    exact: Flag  # if not, the sums mean nothing. It is the same across a batch
    next_form: Count  # the form that the next sweep should take; also the same across a batch

    @staticmethod
    def of_only_form(rows: Vector, columns: Vector) -> "Sums":
        return Sums(rows, columns, jnp.array(True), jnp.int32(0))


class Absorbed(NamedTuple):
    """The kernel exp(row_i) K_ij exp(column_j), ready for many sweeps.

    They are exact while no log of a mass-weighted input exceeds `span`, and no log sum falls below `-span`.
    """

    row: Vector
    column: Vector
    span: float
    forms: tuple[Callable[[Vector], Sums], ...]  # ways to sweep from g, the cheapest first
    squares: Callable[[Vector, Vector], Vector] | None  # Σ_i a_i b_j (exp(f_i + g_j) K_ij)², or less
    exchange: Scalar | float = 1.0  # with no `squares`, about the least share of a site's mass that moves
    first_form: int = 0
    # If given, form 0 is only a model of the kernel, which at best is exact at the absorbed potential.
    model_starts_exact: Flag | None = None
    needs_check: bool = False  # form 0 is the fused pass, and only another may report an error
    # Given the share of an error that the marginals retain, what a plain step lacks at long range.
    smooth_step: Callable[[Scalar | float], Callable[[Vector], Vector]] | None = None

    @staticmethod
    def nothing(a: Vector, b: Vector, forms: Sequence[Callable], squares: Callable | None) -> "Absorbed":
        """For sweeps in the log domain, which have no range to leave."""
        return Absorbed(jnp.zeros_like(a), jnp.zeros_like(b), math.inf, tuple(forms), squares)


class PlanOperator(NamedTuple):
    """The plan a_i b_j Q_ij, with Q_ij = exp(f_i + g_j) K_ij. At a solution it gives conditional means."""

    rows: Callable[[Vector], Vector]  # Q @ (b w)
    columns: Callable[[Vector], Vector]  # (a w) @ Q
    ratios: tuple[Vector, Vector]  # those two at w = 1: the plan's marginals over the masses
    round_trip: Callable[[Vector, Vector], Vector]  # from v and w, rows(w · columns(v))
    diagonal: Callable[[Vector], Vector] | None  # from w, the diagonal of that map, if it is cheap

    @staticmethod
    def of(rows: Callable, columns: Callable, ratios: tuple[Vector, Vector]) -> "PlanOperator":
        return PlanOperator(rows, columns, ratios, lambda v, w: rows(w * columns(v)), None)


class CoarseProblem(NamedTuple):
    """The kernel between clusters of sites."""

    sweeper: "Sweeper"
    prolongation: Any  # the `Kernel` from the columns of the whole problem to the clusters of rows
    merge_rows: Callable[[Vector], Vector]  # the sum over each cluster
    merge_columns: Callable[[Vector], Vector]
    cluster_variance: Scalar  # along an axis, summed over the two sides, in units of the kernel's own


class Sweeper(Module):
    """One way to apply a kernel many times."""

    # Whether a sweep straight after absorbing is in range, however large the potential.
    covers_any_range: eqx.AbstractClassVar[bool]
    absorbs: eqx.AbstractClassVar[bool]  # anything at all

    @property
    @abc.abstractmethod
    def terms(self) -> float:
        """About how many terms a sweep adds up."""

    @abc.abstractmethod
    def absorb(self, g: Vector, scale: Scalar, rows: Rows, b: Vector, resolving: bool) -> Absorbed:
        """Prepare for sweeps at `scale` times the kernel's epsilon, whose potential stays near `g`.

        Sweeps that are `resolving` must also see the few who move where nearly everyone stays.
        """

    @abc.abstractmethod
    def plan_operator(self, f: Vector, g: Vector, a: Vector, b: Vector) -> PlanOperator:
        """The kernel's `plan_operator`, for the many products of a linear solve."""

    @abc.abstractmethod
    def coarsened(self, a: Vector, b: Vector) -> CoarseProblem | None:
        """A smaller problem, if it pays to solve one first."""


def map_sites[Tree](function: Callable[[Array], Array], tree: Tree) -> Tree:
    """Apply `function` to each leaf that has an entry for every site."""
    return jax.tree.map(lambda leaf: function(leaf) if leaf.ndim else leaf, tree)
