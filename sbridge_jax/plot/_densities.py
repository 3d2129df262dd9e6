"""The population through time."""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, QuadMesh
from matplotlib.colors import PowerNorm

from .._bridge.base import Bridge
from .._bridge.rasters import on_grid, times_or_even
from .._inputs.snapshots import Grid
from .._references.laws import path_law
from ._canvas import (
    as_time_axis,
    canvas,
    legend_beside,
    name_coordinates,
    on_time_axis,
    site_names,
    time_colours,
    time_name,
)

_MOST_NAMED = 10  # states, one for each of Matplotlib's colours
_FEW_STATES = 500  # with more, each time takes a second or longer
_WIDE = 10  # the largest share over the median, from which the scale is logarithmic


def densities(bridge: Bridge, times: Any = None, *, grid: Grid | None = None, ax: Any = None) -> Any:
    """The density at several times: curves on one axes in one dimension, and a row of images in two.

    Over the states of a `Jump`, each state's share against time, with names for the ten that change most.

    Args:
        bridge: a solved bridge.
        times: by default five, evenly spaced.
        grid: the cells to draw. By default the snapshots' own, or a box around them.
        ax: one axes, or in two dimensions one for each time.

    >>> ax = sb.plot.densities(sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8)))
    >>> len(ax.lines)
    5
    """
    if not path_law(bridge._law).view(bridge.snapshots[0]).dimension:
        few = bridge.snapshots[0].mass.size <= _FEW_STATES
        return _shares(canvas(ax), bridge, times_or_even(bridge, times, 50 if few else 5))
    times = times_or_even(bridge, times, 5)
    axes, values = _rasters(bridge, times, grid)
    if len(axes) == 1:
        ax = canvas(ax)
        colours = time_colours(bridge)
        for t, value in zip(times, values, strict=True):
            ax.plot(
                axes[0], value, color=colours.to_rgba(on_time_axis(bridge, t)), label=time_name(bridge, t)
            )
        ax.set(xlabel="position", ylabel="density")
        name_coordinates(ax, bridge, "x")
        ax.legend()
        return ax
    if ax is None:
        shape = np.clip(np.ptp(axes[1]) / np.ptp(axes[0]), 0.3, 2)
        size = 2.6 * len(times) + 1, 2.4 * shape + 0.7
        ax = pyplot.subplots(1, len(times), sharey=True, figsize=size, layout="constrained")[1]
    panels = np.ravel(ax)
    if len(panels) != len(times):
        raise ValueError(
            f"ax must hold one axes for each of the {len(times)} times, but holds {len(panels)}."
        )
    meshes = [_image(panel, axes, value, values) for panel, value in zip(panels, values, strict=True)]
    for panel, t in zip(panels, times, strict=True):
        panel.set_title(time_name(bridge, t))
        name_coordinates(panel, bridge, "xy" if panel is panels[0] else "x")
    panels[0].figure.colorbar(meshes[0], ax=list(panels), label="density", shrink=0.8)
    return panels


def animation(
    bridge: Bridge, times: Any = None, *, grid: Grid | None = None, ax: Axes | None = None
) -> FuncAnimation:
    """The density as a film, by default of 41 frames. Use its `save("bridge.gif")` or `to_jshtml()`.

    The arguments are those of `densities`.

    >>> film = sb.plot.animation(sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8)), [0, 0.5, 1])
    >>> "<script" in film.to_jshtml()
    True
    """
    times = times_or_even(bridge, times, 41)
    axes, values = _rasters(bridge, times, grid)
    ax = canvas(ax)
    if len(axes) == 1:
        ax.plot(axes[0], values[[0, -1]].T, color="0.8")
        show = ax.plot(axes[0], values[0])[0].set_ydata
        ax.set(xlabel="position", ylabel="density", ylim=(0, 1.05 * values.max()))
    else:
        mesh = _image(ax, axes, values[0], values)
        ax.figure.colorbar(mesh, ax=ax, label="density")
        show = mesh.set_array
    name_coordinates(ax, bridge)

    def draw(frame: int) -> list:
        show(values[frame].T)
        return [ax.set_title(time_name(bridge, times[frame]))]

    return FuncAnimation(ax.get_figure(root=True), draw, len(times), interval=80)  # pyright: ignore[reportArgumentType]


def _image(ax: Axes, axes: list[np.ndarray], value: np.ndarray, every: np.ndarray) -> QuadMesh:
    # A snapshot of a few points is far taller than anything between, and must not set the scale.
    norm = PowerNorm(0.6, 0, 1.2 * np.median(every.max(axis=(1, 2))))
    ax.set_aspect("equal")
    return ax.pcolormesh(*axes, value.T, norm=norm, cmap="magma", rasterized=True)


def _rasters(bridge: Bridge, times: np.ndarray, grid: Grid | None) -> tuple[list[np.ndarray], np.ndarray]:
    if (dimension := bridge._single().snapshots[0].dimension) not in (1, 2):
        raise ValueError(
            f"Densities need 1 or 2 dimensions, but the snapshots have {dimension}. Try sb.plot.paths."
        )
    return on_grid(bridge, times, grid)


def _shares(ax: Axes, bridge: Bridge, times: np.ndarray) -> Axes:
    """The states that change most have a colour and a name."""
    shares = np.asarray(bridge.marginal(times)).reshape(len(times), -1)
    x = on_time_axis(bridge, times)
    named, others = np.split(np.argsort(-np.ptp(shares, axis=0), kind="stable"), [_MOST_NAMED])
    named = named[np.argsort(-shares[-1, named])] if len(others) else np.sort(named)
    curves = [np.column_stack([x, shares[:, k]]) for k in others]
    rest = ax.add_collection(
        LineCollection(curves, colors="0.8", linewidths=0.5, rasterized=len(others) > 500)
    )
    handles = [*ax.plot(x, shares[:, named]), *[rest] * bool(len(others))]
    names = site_names(bridge, 0)
    names = [*(named if names is None else names[named]), f"{len(others):,} others"]
    legend_beside(ax, handles, names[: len(handles)])
    if shares.min() > 0 and shares.max() > _WIDE * np.median(shares):
        ax.set_yscale("log")
    as_time_axis(ax.xaxis, bridge)
    ax.set_ylabel("share of each state")
    return ax
