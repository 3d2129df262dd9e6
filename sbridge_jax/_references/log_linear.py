"""A kernel whose logarithm is linear in covariates."""

from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._inputs.conversion import as_float, as_parameter, as_parameters, is_finite, repair
from .._inputs.failures import Fault, Status
from .._jax.eager import as_array, namespace, seen
from .._jax.module import replaced
from .base import Segment
from .gibbs import Gibbs, GibbsTransition
from .labelled import ParameterLabels, WithLabels, noted
from .markov import Markov

STAY = "stay"
_RARE = 8  # a covariate that is nearly always zero is measured by this share of its range


class LogLinear(Markov, WithLabels):
    """The kernel exp(Σ coefficient · covariate). It gives plans, but has no times between snapshots.

    Fitted to `Flows`, it is a Poisson regression with an effect for each origin and each destination. A fit
    varies all the coefficients by default.

    Args:
        covariates: matrices of shape `(n, m)` by name, or arrays that broadcast to it, such as
            `income[None, :]` for the destination's. One that depends on a single end has an effect only
            where some `stay`.
        coefficients: by the same names. Each is 0 by default.
        stay: for moves among one set of regions, the log weight of staying: a number, or one for each
            region. The covariates' diagonals are then ignored, and this is the coefficient `"stay"`.
            `-np.inf` forbids staying.

    >>> moves = np.array([[900, 30, 8], [28, 800, 31], [7, 29, 950]])
    >>> distance = np.array([[0, 1, 2], [1, 0, 1], [2, 1, 0]])
    >>> model = sb.LogLinear({"distance": distance}, stay=0.0)
    >>> found = sb.fit([moves.sum(1), moves.sum(0)], model, sb.Flows(moves))
    >>> round(float(found.reference.coefficients["distance"]), 1), round(float(found.stderr["distance"]), 1)
    (-1.4, 0.3)
    """

    covariates: dict[str, Float[Array, "_ _"]] = eqx.field(repr=False)
    coefficients: dict[str, Float[Array, "..."]]
    same_regions: bool = eqx.field(static=True, repr=False)
    labels: ParameterLabels = eqx.field(static=True, repr=False)
    symmetric: ClassVar[bool] = False

    def __init__(self, covariates: Any, coefficients: Any = None, *, stay: Any = None) -> None:
        if not (isinstance(covariates, Mapping) and all(isinstance(name, str) for name in covariates)):
            raise TypeError('covariates must be a dict of matrices by name, such as {"distance": distances}.')
        self.same_regions = stay is not None
        if self.same_regions and STAY in covariates:
            raise ValueError(f'With stay given, no covariate may be named "{STAY}".')
        coefficients = {} if coefficients is None else coefficients
        coefficients = dict(coefficients)
        if unknown := set(coefficients) - set(covariates):
            raise ValueError(f"coefficients has {sorted(unknown)}, which covariates does not.")
        self.covariates = {name: _covariate(value, name) for name, value in covariates.items()}
        self.coefficients = {
            name: as_parameter(coefficients.get(name, 0.0), f"The coefficient of {name!r}")
            for name in covariates
        }
        if self.same_regions and not (isinstance(stay, float) and stay == -np.inf):
            self.coefficients[STAY] = as_parameters(stay, "stay")
        self.labels = noted(covariates=dict(covariates), coefficients={STAY: stay})

    def roles(self) -> dict[str, str]:
        return {"covariates": "ij", "coefficients": "i"}

    @property
    def keeps_sites(self) -> bool:
        return self.same_regions

    def learned(self) -> Any:
        return self.coefficients

    def positive(self) -> tuple[Any, ...]:
        return ()

    def typical(self) -> "LogLinear":
        def unit(name: str) -> float:
            if name not in self.covariates:
                return 1.0
            covariate = np.asarray(self.covariates[name])
            used = covariate[~self._ignored(covariate)]
            return 1 / (float(max(used.std(), np.ptp(used) / _RARE)) or 1)

        return replaced(self, coefficients={name: unit(name) for name in self.coefficients})

    def _ignored(self, covariate: Any) -> Any:
        if self.same_regions and covariate.shape[0] == covariate.shape[1] > 1:
            return namespace(covariate).eye(len(covariate), dtype=bool)
        return namespace(covariate).zeros(covariate.shape, bool)

    def checked(self) -> tuple["LogLinear", list[Fault]]:
        covariates, coefficients, faults = {}, {}, []
        for name, covariate in self.covariates.items():
            given = seen(covariate)
            valid = is_finite(given) | self._ignored(given)
            covariates[name] = repair(covariate, valid, 0)
            message = f"The covariate {name!r} holds NaN or inf. If only on its diagonal, give `stay`."
            faults.append(Fault(~valid.all(), Status.invalid_reference, message))
        for name, coefficient in self.coefficients.items():
            valid = is_finite(seen(coefficient))
            coefficients[name] = repair(coefficient, valid, 0)
            message = f"The coefficient of {name!r} must be finite."
            faults.append(Fault(~valid.all(), Status.invalid_reference, message))
        return replaced(self, covariates=covariates, coefficients=coefficients), faults

    def connect(self, pair: Segment, closed: bool) -> tuple[GibbsTransition, list[Fault]]:
        n, m = (snapshot.mass.size for snapshot in pair.snapshots)
        if self.same_regions and n != m:
            raise ValueError(f"stay needs one set of regions, but the snapshots have sizes {n} and {m}.")
        stays = jnp.eye(n, dtype=bool) if self.same_regions else False
        logs = jnp.zeros((n, m), pair.durations.dtype)
        for name, covariate in self.covariates.items():
            if covariate.shape[0] not in (1, n) or covariate.shape[1] not in (1, m):
                raise ValueError(f"The covariate {name!r} has shape {covariate.shape}, and the plan {n, m}.")
            logs += self.coefficients[name] * jnp.where(stays, 0, covariate)
        if self.same_regions:
            stay = self.coefficients.get(STAY, jnp.array(-jnp.inf))
            if stay.shape not in [(), (n,)]:
                raise ValueError(
                    f"stay must be a number or one for each of {n} regions, not shape {stay.shape}."
                )
            logs = jnp.where(stays, stay.reshape(-1, 1), logs)
        return Gibbs(-logs, jnp.ones_like(pair.durations[0])).connect(pair, closed)


def _covariate(value: Any, name: str) -> Array:
    covariate = as_array(as_float(value, f"The covariate {name!r}", masked=np.nan))
    if covariate.ndim != 2:
        raise ValueError(
            f"The covariate {name!r} has shape {covariate.shape}, and must have two axes. Write x[:, None] "
            "for the origin's value, and x[None, :] for the destination's; for a Series, x.to_frame() and "
            "x.to_frame().T."
        )
    return covariate
