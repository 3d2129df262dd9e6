"""Distances between places."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ..._inputs.conversion import as_float
from ..._inputs.labels import culprit, labels_of, realigned, with_labels
from ..._numerics.arrays import Vector, dot
from .exponential import Square


def great_circle(lon: Any, lat: Any, radius: Any = 6371.0088) -> Any:
    """The distances between places given in degrees: by default on the Earth, in kilometres.

    If the places have labels, and not only row numbers, the result is a DataFrame.

    >>> round(float(sb.great_circle(lon=[0, 90], lat=[0, 0])[0, 1]))
    10008
    """
    axes = labels_of(lon) or labels_of(lat)
    lon, lat = as_float(lon, "lon"), realigned(as_float(lat, "lat"), labels_of(lat), axes, "lat", "lon")
    if axes and (words := culprit(lon, ~np.isfinite(lon), axes) or culprit(lat, ~(np.abs(lat) <= 90), axes)):
        raise ValueError(f"lon must be finite, and lat between -90 and 90 degrees.{words}")
    if lon.ndim != 1 or lon.shape != lat.shape:
        raise ValueError(
            f"lon and lat must be vectors of one length, but have shapes {lon.shape} and {lat.shape}."
        )
    if isinstance(lat, np.ndarray) and not (np.abs(lat) <= 90).all():
        raise ValueError("lat must lie between -90 and 90 degrees. The order is longitude, then latitude.")
    distances = _great_circle(lon, lat, radius)
    if axes is None or axes[0].are_row_numbers or isinstance(distances, Tracer):  # pyright: ignore[reportOptionalMemberAccess]
        return distances
    return with_labels(distances, axes * 2)


@jax.jit
def _great_circle(lon: Vector, lat: Vector, radius: Any) -> Square:
    across, up = (jnp.sin(jnp.radians(angle[:, None] - angle[None]) / 2) for angle in (lon, lat))
    cosines = jnp.cos(jnp.radians(lat)).clip(0)
    haversine = (up**2 + dot(cosines[:, None], cosines[None]) * across**2).clip(max=1)
    return (
        2
        * radius
        * jnp.where(haversine == 0, 0, jnp.arcsin(jnp.sqrt(jnp.where(haversine == 0, 0.5, haversine))))
    )
