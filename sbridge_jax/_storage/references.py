"""References, to and from a saved document: each as its public constructor and the arguments of that."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._jax.eager import as_array
from .._kernels.walk import Layout
from .._references.base import Reference
from .._references.diffusion.brownian import Brownian
from .._references.diffusion.linear import OrnsteinUhlenbeck
from .._references.drift.fields import SmoothField
from .._references.drift.reference import Drift
from .._references.gibbs import Gibbs
from .._references.inertial.lattice import Inertial
from .._references.inertial.three_point import ThreePoint
from .._references.jump.chains import Gravity, Jump
from .._references.known import Known
from .._references.log_linear import STAY, LogLinear
from .._references.unbalanced.birth_death import BirthDeath
from .._references.unbalanced.growth import Growth

_CLASSES = (
    BirthDeath,
    Brownian,
    Drift,
    Gibbs,
    Growth,
    Inertial,
    Jump,
    Known,
    LogLinear,
    OrnsteinUhlenbeck,
    ThreePoint,
)
_CONSTRUCTORS: dict[str, Callable] = {each.__name__: each for each in _CLASSES} | {
    "Jump.gravity": Jump.gravity
}


class WrongFunction(ValueError):
    """The fault is the caller's, and not the file's."""


def reference_record(reference: Any) -> dict[str, Any]:
    kind = "Jump.gravity" if isinstance(reference, Gravity) else type(reference).__name__
    if isinstance(reference, LogLinear):
        return {"kind": kind, "arguments": _log_linear(reference)}
    names = inspect.signature(_CONSTRUCTORS[kind]).parameters
    return {"kind": kind, "arguments": {name: _argument(reference, name) for name in names}}


def _log_linear(reference: LogLinear) -> dict[str, Any]:
    coefficients = dict(reference.coefficients)
    stay = coefficients.pop(STAY, -np.inf) if reference.same_regions else None
    named = {"covariates": reference.covariates, "coefficients": coefficients}
    return {name: {"entries": list(each.items())} for name, each in named.items()} | {"stay": stay}


def _argument(reference: Any, name: str) -> Any:
    value = getattr(reference, name)
    if isinstance(value, Reference):
        return reference_record(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, SmoothField):
        return {"smooth_field": vars(value)}
    if name in ("cost", "field") and isinstance(value, tuple):
        return {"function": list(value)}
    if (rest := getattr(reference, f"_remainder_{name}", None)) is not None and np.any(rest):
        value = np.add(np.asarray(value), np.asarray(rest), dtype=float)
    if name in ("cost", "rates") and (pattern := getattr(reference, "_pattern", None)):
        # Padding has the value of a pair that is not stored, and would be added to the first entry.
        kept = np.asarray(value) != (np.inf if name == "cost" else 0)
        kept[0] |= not kept.any()
        rows, columns, values = (np.asarray(part)[kept] for part in (pattern.rows, pattern.columns, value))
        return {"shape": pattern.shape, "rows": rows, "columns": columns, "values": values}
    return value


def reference_from(record: dict[str, Any], function: Any) -> Reference:
    arguments = {name: _value(each, function) for name, each in record["arguments"].items()}
    if record["kind"] == "Brownian" and arguments["resolution"] is not None:
        arguments["resolution"] = [Layout(*each) for each in arguments["resolution"]]
    return _CONSTRUCTORS[record["kind"]](**arguments)


def _value(record: Any, function: Any) -> Any:
    if not isinstance(record, dict):
        return record
    if "kind" in record:
        return reference_from(record, function)
    if "entries" in record:
        return dict(record["entries"])
    if "smooth_field" in record:
        return SmoothField(**{name: as_array(each) for name, each in record["smooth_field"].items()})
    if "function" in record:
        return _with_arrays(function, record["function"])
    from scipy.sparse import coo_array  # noqa: PLC0415 (slow to import)

    return coo_array((record["values"], (record["rows"], record["columns"])), tuple(record["shape"]))


def _with_arrays(function: Any, arrays: list[np.ndarray]) -> Any:
    if not callable(function):
        raise WrongFunction(
            "This was solved with a callable, which no file holds. Pass it again: sb.load(path, function)."
        )
    leaves, structure = jax.tree.flatten(function)
    shapes, expected = [each.shape for each in leaves if eqx.is_array(each)], [each.shape for each in arrays]
    if shapes != expected:
        raise WrongFunction(
            f"The callable holds arrays of shapes {shapes}, but the saved one had {expected}."
        )
    saved = map(as_array, arrays)
    return structure.unflatten(next(saved) if eqx.is_array(each) else each for each in leaves)
