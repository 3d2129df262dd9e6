"""What a fit may vary: the reference, and beside it one penalty for all the soft snapshots."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.module import Module, replaced
from .._numerics.arrays import Scalar
from .._references.base import Reference
from .._solve.problem import Problem


class Softened(Module):
    reference: Reference
    penalty: Scalar

    def positive(self) -> tuple[Any, ...]:
        return self.reference.positive(), self.penalty

    def typical(self) -> "Softened":
        return replaced(self, reference=self.reference.typical())


Parameters = Reference | Softened


def soft_penalty(problem: Problem) -> float:
    """The geometric mean of the finite ones."""
    finite = [float(each) for each in jax.tree.leaves(problem.penalties) if np.isfinite(each)]
    if not finite:
        raise ValueError(
            "penalty=True varies the penalty of Soft snapshots, and no snapshot has a finite one."
        )
    return float(np.exp(np.log(finite).mean()))


def parameters_of(problem: Problem, penalty: bool) -> Parameters:
    if not penalty:
        return problem.reference
    return Softened(problem.reference, jnp.asarray(soft_penalty(problem), problem.dtype))


def with_penalty(where: Callable[[Any], Any], penalty: bool) -> Callable[[Any], Any]:
    """From a selection of the reference to one of the `parameters_of` its problem."""
    return (lambda each: (where(each.reference), each.penalty)) if penalty else where


def problem_at(problem: Problem, parameters: Parameters) -> Problem:
    if not isinstance(parameters, Softened):
        return problem._replace(reference=parameters)
    penalties = jax.tree.map(
        lambda each: jnp.where(each < jnp.inf, parameters.penalty, each), problem.penalties
    )
    return problem._replace(reference=parameters.reference, penalties=penalties)
