"""Sampled paths."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from .._bridge.base import Bridge
from .._bridge.inertial import InertialBridge
from .._bridge.rasters import snapshot_times
from .._references.laws import PathLaw
from ._canvas import as_time_axis, canvas, name_coordinates, on_time_axis, site_names, time_colours
from ._names import name_ticks


def paths(
    bridge: Bridge,
    num: int = 60,
    *,
    key: PRNGKeyArray | None = None,
    noise: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Paths, with a dot at each snapshot: against time in one dimension, and otherwise in the first two.

    Args:
        bridge: a solved bridge.
        num: how many to draw.
        key: for the draw. By default the picture is the same each time.
        noise: if false, an inertial bridge's splines, and otherwise straight lines between the snapshots.
        ax: where to draw.

    >>> sb.plot.paths(sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8))).get_xlabel()
    'time'
    """
    smooth = isinstance(bridge, InertialBridge)
    times, knots = _schedule(bridge, 30 if smooth or (noise and isinstance(bridge._law, PathLaw)) else 1)
    sample = bridge.splines if smooth and not noise else bridge.sample
    curves = np.asarray(sample(_key(key), num, times), float).reshape(num, len(times), -1)
    ax = canvas(ax)
    if curves.shape[2] == 1:
        curves = np.dstack([np.broadcast_to(on_time_axis(bridge, times), curves.shape[:2]), curves])
        as_time_axis(ax.xaxis, bridge)
        ax.set_ylabel("position" if bridge.snapshots[0].dimension else "state")
        name_coordinates(ax, bridge, "y")
        if not bridge.snapshots[0].dimension and (names := site_names(bridge, 0)) is not None:
            visited = np.unique(curves[..., 1]).astype(int)
            name_ticks(ax.yaxis, visited, names[visited])
    else:
        name_coordinates(ax, bridge)
        ax.set_aspect("equal")
    return _trace(ax, bridge, curves[..., :2], times, knots)


def phase_portrait(
    bridge: Bridge,
    num: int = 60,
    *,
    axis: int = 0,
    key: PRNGKeyArray | None = None,
    noise: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """An inertial bridge's velocity against its position, along coordinate `axis`. See `paths` for the rest.

    >>> clouds = [sb.Cloud([0.0]), sb.Cloud([1.0]), sb.Cloud([0.0])]
    >>> sb.plot.phase_portrait(sb.solve(clouds, sb.ThreePoint(0.1), times=[0, 1, 2])).get_ylabel()
    'velocity'
    """
    if not isinstance(bridge, InertialBridge):
        raise ValueError("A phase portrait needs velocities: solve with sb.Inertial or sb.ThreePoint.")
    times, knots = _schedule(bridge, 30)
    ax = canvas(ax)
    states = bridge.sample_states(_key(key), num, times, noise=noise)
    ax.set(xlabel="position", ylabel="velocity")
    return _trace(ax, bridge, np.dstack([np.asarray(part)[..., axis] for part in states]), times, knots)


def _key(key: PRNGKeyArray | None) -> Any:
    return jax.random.key(0) if key is None else key


def _schedule(bridge: Bridge, per_leg: int) -> tuple[np.ndarray, slice]:
    """Times to draw, and which of them are the snapshots'."""
    knots = snapshot_times(bridge)
    places = np.arange(per_leg * (len(knots) - 1) + 1) / per_leg
    return np.interp(places, np.arange(len(knots)), knots), slice(None, None, per_leg)


def _trace(ax: Axes, bridge: Bridge, curves: np.ndarray, times: np.ndarray, knots: slice) -> Axes:
    colours = time_colours(bridge)
    count, times = len(curves), on_time_axis(bridge, times)
    segments = np.stack([curves[:, :-1], curves[:, 1:]], axis=2).reshape(-1, 2, 2)
    shades = colours.to_rgba(np.tile((times[1:] + times[:-1]) / 2, count))
    ax.add_collection(LineCollection(list(segments), colors=shades, linewidths=0.8, alpha=0.6))
    dots = curves[:, knots].reshape(-1, 2)
    ax.scatter(dots[:, 0], dots[:, 1], 9, colours.to_rgba(np.tile(times[knots], count)), zorder=3)
    if ax.get_xlabel() != "time":
        as_time_axis(ax.figure.colorbar(colours, ax=ax, shrink=0.8).ax.yaxis, bridge)
    return ax
