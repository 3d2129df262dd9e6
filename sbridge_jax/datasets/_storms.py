"""Atlantic storm tracks."""

from typing import NamedTuple

import numpy as np

from ._tables import columns


class Storms(NamedTuple):
    """Storms in order of date. `tracks[storm, k]` is the longitude and latitude at `hours[k]`, in degrees.

    >>> storms = sb.datasets.atlantic_storms()
    >>> str(storms.name[0]), storms.tracks[0, 0].tolist()
    ('Amy', [-79.0, 27.5])
    """

    name: np.ndarray
    year: np.ndarray
    hours: np.ndarray
    tracks: np.ndarray


def atlantic_storms() -> Storms:
    """The first five days, every six hours, of each Atlantic storm of 1975 to 2022 that lasted so long.

    Source: NOAA's HURDAT2 best tracks, as tabulated in the R package dplyr. Public domain.

    >>> sb.datasets.atlantic_storms().tracks.shape[1:]
    (21, 2)
    """
    name, year, hours, *position = columns("atlantic_storms")
    first = hours == 0
    tracks = np.column_stack(position).reshape(first.sum(), -1, 2)
    return Storms(name[first], year[first], np.unique(hours), tracks)
