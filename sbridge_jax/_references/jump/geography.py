"""Distances between places."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._inputs.conversion import as_float
from ..._numerics.arrays import Vector, dot
from .exponential import Square


def great_circle(lon: Any, lat: Any, radius: Any = 6371.0088) -> Square:
    """The distances between places given in degrees: by default on the Earth, in kilometres.

    >>> round(float(sb.great_circle(lon=[0, 90], lat=[0, 0])[0, 1]))
    10008
    """
    lon, lat = as_float(lon, "lon"), as_float(lat, "lat")
    if lon.ndim != 1 or lon.shape != lat.shape:
        raise ValueError(
            f"lon and lat must be vectors of one length, but have shapes {lon.shape} and {lat.shape}."
        )
    if isinstance(lat, np.ndarray) and not (np.abs(lat) <= 90).all():
        raise ValueError("lat must lie between -90 and 90 degrees. The order is longitude, then latitude.")
    return _great_circle(lon, lat, radius)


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
