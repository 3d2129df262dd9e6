"""Migration between Canada's provinces."""

from typing import NamedTuple

import numpy as np

from ._tables import columns


class Provinces(NamedTuple):
    """The ten provinces, east to west. `flows[i, j]` people lived in `i` in 1966, and in `j` in 1971.

    `distances` are between principal cities, in a unit that the source does not state. `longitude` and
    `latitude` are roughly those cities', for maps.

    >>> str(sb.datasets.canadian_migration().name[5])
    'ONT'
    """

    name: np.ndarray
    longitude: np.ndarray
    latitude: np.ndarray
    distances: np.ndarray
    flows: np.ndarray


_CITIES = {
    "NFLD": (-52.7, 47.6),
    "PEI": (-63.1, 46.2),
    "NS": (-63.6, 44.6),
    "NB": (-66.6, 46.0),
    "QUE": (-73.6, 45.5),
    "ONT": (-79.4, 43.7),
    "MAN": (-97.1, 49.9),
    "SASK": (-104.6, 50.4),
    "ALTA": (-113.5, 53.5),
    "BC": (-123.1, 49.3),
}


def canadian_migration() -> Provinces:
    """Moves between Canada's provinces from 1966 to 1971.

    The source counts only movers. Those who stayed are taken to be the 1966 population less those who left.

    Source: Statistics Canada, 1971 Census of Canada, as tabulated by John Fox in the R package carData.

    >>> provinces = sb.datasets.canadian_migration()
    >>> int(provinces.flows[0, 1])  # from Newfoundland to Prince Edward Island
    340
    """
    *_, people, distance = columns("canadian_migration")
    distances, flows = (column.reshape(len(_CITIES), -1) for column in (distance, people))
    longitude, latitude = np.array(list(_CITIES.values())).T
    return Provinces(np.array(list(_CITIES)), longitude, latitude, distances, flows)
