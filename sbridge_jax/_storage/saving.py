"""The entry points."""

from typing import Any

import jax

from .._bridge.base import Bridge
from .._learn.result import Fit
from . import archive
from .bridges import bridge_from, bridge_record, problem_from
from .fits import fit_from, fit_record
from .references import WrongFunction


def save(path: Any, result: Bridge | Fit) -> None:
    """Write a bridge or a fit to one file, which every later release can `load`.

    The file holds the problem, its labels and its potentials as plain arrays, with no pickle. An old file at
    `path` is replaced only once the new one is whole.

    >>> import pathlib, tempfile
    >>> bridge = sb.solve([[0.7, 0.3], [0.4, 0.6]], sb.Gibbs([[0, 1], [1, 0]]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sb.save(pathlib.Path(folder, "bridge.npz"), bridge)
    ...     again = sb.load(pathlib.Path(folder, "bridge.npz"))
    >>> np.allclose(again.plan(), bridge.plan())
    True
    """
    if not isinstance(result, Bridge | Fit):
        raise TypeError(f"save takes a path and then a Bridge or a Fit, not {type(result).__name__}.")
    if isinstance(result, Fit):
        archive.write(path, {"bridge": bridge_record(result.bridge), "fit": fit_record(result)})
    else:
        archive.write(path, {"bridge": bridge_record(result), "fit": None})


def load(path: Any, function: Any = None) -> Any:
    """The `Bridge` or the `Fit` that `save` wrote. It takes about as long as a solve of one sweep.

    Args:
        path: the file. One that is damaged, or is from a newer release, raises `ValueError`.
        function: if the reference had a callable cost or field, that callable. Any arrays in it, such as
            the weights of an Equinox module, are replaced by the saved ones.

    >>> import pathlib, tempfile
    >>> def distance(p, q):
    ...     return jnp.abs(p - q).sum()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "bridge.npz")
    ...     sb.save(path, sb.solve([sb.Cloud([0.0]), sb.Cloud([3.0])], sb.Gibbs(distance)))
    ...     round(float(sb.load(path, distance).transport_cost()), 3)
    3.0
    """
    document = archive.read(path)
    try:
        record, fit = document["bridge"], document["fit"]
        wide = record["dtype"] == "float64"
    except (KeyError, TypeError) as error:
        raise archive.damaged(path, error) from None
    if wide and not jax.config.values["jax_enable_x64"]:
        raise ValueError(f"{path} is in float64. First call jax.config.update('jax_enable_x64', True).")
    try:
        with jax.enable_x64(wide):
            problem, legend = problem_from(record, function)
            bridge = bridge_from(record, problem, legend)
            return bridge if fit is None else fit_from(fit, bridge, problem, legend)
    except WrongFunction:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise archive.damaged(path, error) from error
