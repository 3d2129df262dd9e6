"""Densities on one grid through time. Each function takes a `Bridge`."""

from typing import Any

import jax
import numpy as np

from .._inputs.labels import Labels, pandas, with_labels
from .._inputs.snapshots import Cloud, Grid, Snapshot
from .._numerics.compensated import Compensated
from .._references.laws import path_law

_CELLS = 60  # along each axis of a box about clouds
_MARGIN = 0.15  # of that box, for the noise between snapshots


def snapshot_times(bridge: Any) -> np.ndarray:
    return clock_times(bridge._single().clock)


def clock_times(clock: Compensated) -> np.ndarray:
    return np.asarray(clock.rounded, float) + np.asarray(clock.remainder, float)


def times_or_even(bridge: Any, times: Any, count: int) -> np.ndarray:
    if times is None:
        first, *_, last = snapshot_times(bridge)
        return np.linspace(first, last, count)
    return np.add(*bridge._reader().times(times, "times"), dtype=float).ravel()


def places(snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
    """The sites, and the share of each."""
    mass = np.asarray(snapshot.mass, float).ravel()
    if isinstance(snapshot, Grid):
        points = np.stack(np.meshgrid(*snapshot.centres(), indexing="ij"), axis=-1).reshape(len(mass), -1)
    else:
        points = (
            snapshot.exact_points() if isinstance(snapshot, Cloud) else np.asarray(snapshot.sites().points())
        )
    return points, mass / mass.sum()


def on_grid(bridge: Any, times: np.ndarray, grid: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """The grid's axes, and the density in its cells at each time."""
    grid = _covering(bridge) if grid is None else bridge._reader().grid(grid)
    return grid.centres(), (np.asarray(bridge.marginal(times, grid)) / grid.volumes()).clip(0)


def as_data_array(bridge: Any, times: Any, grid: Any) -> Any:
    pd, reader = pandas(), bridge._reader()
    elapsed = times_or_even(bridge, times, 21)
    clock = pd.Index(elapsed) if bridge.calendar is None else bridge.calendar.dates(elapsed)
    if path_law(bridge._law).view(bridge.snapshots[0]).dimension:
        centres, values = on_grid(bridge, elapsed, grid)
        names = reader.coordinates
        names = (
            ["x", "y", "z", *(f"x{k}" for k in range(3, len(centres)))]
            if not names or names.are_default
            else names.index
        )
        axes = [pd.Index(axis, name=name) for axis, name in zip(centres, names, strict=False)]
    else:
        values = np.asarray(bridge.marginal(elapsed, grid))
        pairs = zip(reader.site_labels(0), values.shape[1:], strict=True)
        axes = [pd.RangeIndex(size) if labels is None else labels.index for labels, size in pairs]
        axes = [axes[0].rename("site")] if axes[0].names == [None] and len(axes) == 1 else axes
    return with_labels(values, tuple(map(Labels, [clock.rename("time"), *axes])), as_xarray=True).rename(
        "density"
    )


_same_cells = jax.jit(Grid.matches)


def _covering(bridge: Any) -> Grid:
    snapshots = bridge._timeline().snapshots
    grids = [each for each in snapshots if isinstance(each, Grid)]
    if len(grids) == len(snapshots) and all(
        each.mass.shape == grids[0].mass.shape and _same_cells(grids[0], each) for each in grids
    ):
        return grids[0]
    if (dimension := snapshots[0].dimension) > 3:
        raise ValueError(f"In {dimension} dimensions there is no default grid. Give one, or use sample.")
    occupied = np.concatenate([points[shares > 0] for points, shares in map(places, snapshots)])
    low = occupied.min(axis=0)
    high = occupied.max(axis=0)
    margin = _MARGIN * (high - low).max() or 1.0
    return bridge._reader().grid(tuple(np.linspace(low - margin, high + margin, _CELLS).T))
