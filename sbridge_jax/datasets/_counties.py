"""US county populations."""

from typing import NamedTuple

import numpy as np

from ._tables import columns

_EARTH_RADIUS = 6371.0


class Counties(NamedTuple):
    """One entry for each of the 3,142 counties. `points` are in kilometres, on an equal-area map.

    >>> sb.datasets.us_counties().points.shape
    (3142, 2)
    """

    fips: np.ndarray
    name: np.ndarray
    state: np.ndarray
    longitude: np.ndarray
    latitude: np.ndarray
    points: np.ndarray
    population_2010: np.ndarray
    population_2019: np.ndarray


def us_counties() -> Counties:
    """The population of each US county on 1 July 2010 and 1 July 2019, and the centre of its area.

    Source: U.S. Census Bureau, Vintage 2019 county population estimates and 2019 cartographic boundary
    files. Public domain.

    >>> counties = sb.datasets.us_counties()
    >>> str(counties.name[counties.population_2019.argmax()])
    'Los Angeles County'
    """
    fips, name, state, longitude, latitude, before, after = columns("us_counties")
    points = _albers(np.radians(longitude), np.radians(latitude))
    return Counties(fips, name, state, longitude, latitude, points, before, after)


def _albers(longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Albers' conic projection, true to scale at 29.5° and 45.5° north and centred on 96° west."""
    south, north = np.sin(np.radians([29.5, 45.5]))
    cone = (south + north) / 2
    radius = _EARTH_RADIUS * np.sqrt(1 + south * north - 2 * cone * np.sin(latitude)) / cone
    angle = cone * (longitude + np.radians(96))
    return np.column_stack([radius * np.sin(angle), np.median(radius) - radius * np.cos(angle)])
