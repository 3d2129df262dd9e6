"""What every picture needs: axes, times and their colours, and the snapshots' places."""

import functools
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize

from .._bridge.base import Bridge
from .._inputs.snapshots import Grid, Snapshot
from .._jax.eager import seen


def canvas(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def snapshot_times(bridge: Bridge) -> np.ndarray:
    clock = bridge._single().clock
    return np.asarray(clock.rounded, float) + np.asarray(clock.remainder, float)


def times_or_even(bridge: Bridge, times: Any, count: int) -> np.ndarray:
    first, *_, last = snapshot_times(bridge)
    return np.linspace(first, last, count) if times is None else np.atleast_1d(np.asarray(times, float))


def time_colours(bridge: Bridge) -> ScalarMappable:
    first, *_, last = snapshot_times(bridge)
    # The palest yellow would vanish on white.
    shades = ListedColormap(pyplot.get_cmap("viridis")(np.linspace(0, 0.9, 256)))
    return ScalarMappable(Normalize(first, last), shades)


def places(snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
    """The sites, and the share of each."""
    mass = np.asarray(snapshot.mass, float).ravel()
    if isinstance(snapshot, Grid):
        points = np.stack(np.meshgrid(*centres(snapshot), indexing="ij"), axis=-1).reshape(len(mass), -1)
    else:
        points = np.asarray(snapshot.sites().points(), float)
    return points, mass / mass.sum()


def centres(grid: Grid) -> list[np.ndarray]:
    """Along each axis, with every digit that was given."""
    return [np.add(*parts, dtype=float) for parts in zip(*seen((grid.axes, grid._remainders)), strict=True)]


def volumes(grid: Grid) -> np.ndarray:
    """Of the cells. An axis of one cell has no width."""
    widths = [np.abs(np.gradient(axis)) if len(axis) > 1 else np.full(1, np.inf) for axis in centres(grid)]
    return functools.reduce(np.multiply.outer, widths)
