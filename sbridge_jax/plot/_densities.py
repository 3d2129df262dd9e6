"""The population through time."""

from typing import Any

import jax
import numpy as np
from matplotlib import pyplot
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import PowerNorm

from .._bridge.base import Bridge
from .._inputs.snapshots import Grid
from .._references.laws import path_law
from ._canvas import canvas, centres, places, time_colours, times_or_even, volumes


def densities(bridge: Bridge, times: Any = None, *, grid: Grid | None = None, ax: Any = None) -> Any:
    """The density at several times: curves on one axes in one dimension, and a row of images in two.

    Over the states of a `Jump`, each state's share against time.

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
        ax = canvas(ax)
        times = times_or_even(bridge, times, 50)
        ax.plot(times, np.asarray(bridge.marginal(times)).reshape(len(times), -1))
        ax.set(xlabel="time", ylabel="share of each state")
        return ax
    times = times_or_even(bridge, times, 5)
    axes, values = _rasters(bridge, times, grid)
    if len(axes) == 1:
        ax = canvas(ax)
        colours = time_colours(bridge)
        for t, value in zip(times, values, strict=True):
            ax.plot(axes[0], value, color=colours.to_rgba(t), label=f"t = {t:g}")
        ax.set(xlabel="position", ylabel="density")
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
        panel.set_title(f"t = {t:g}")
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

    def draw(frame: int) -> list:
        show(values[frame].T)
        return [ax.set_title(f"t = {times[frame]:.6g}")]

    return FuncAnimation(ax.get_figure(root=True), draw, len(times), interval=80)  # pyright: ignore[reportArgumentType]


def _image(ax: Axes, axes: list[np.ndarray], value: np.ndarray, every: np.ndarray) -> QuadMesh:
    # A snapshot of a few points is far taller than anything between, and must not set the scale.
    norm = PowerNorm(0.6, 0, 1.2 * np.median(every.max(axis=(1, 2))))
    ax.set_aspect("equal")
    return ax.pcolormesh(*axes, value.T, norm=norm, cmap="magma", rasterized=True)


def _rasters(bridge: Bridge, times: np.ndarray, grid: Grid | None) -> tuple[list[np.ndarray], np.ndarray]:
    """The grid's axes, and the density in its cells at each time."""
    if (dimension := bridge._single().snapshots[0].dimension) not in (1, 2):
        raise ValueError(
            f"Densities need 1 or 2 dimensions, but the snapshots have {dimension}. Try sb.plot.paths."
        )
    grid = _covering(bridge) if grid is None else bridge._grid(grid)
    return centres(grid), (np.asarray(bridge.marginal(times, grid)) / volumes(grid)).clip(0)


_same_cells = jax.jit(Grid.matches)


def _covering(bridge: Bridge) -> Grid:
    grids = [each for each in bridge.snapshots if isinstance(each, Grid)]
    if len(grids) == len(bridge.snapshots) and all(
        each.mass.shape == grids[0].mass.shape and _same_cells(grids[0], each) for each in grids
    ):
        return grids[0]
    occupied = np.concatenate([points[shares > 0] for points, shares in map(places, bridge.snapshots)])
    low = occupied.min(axis=0)
    high = occupied.max(axis=0)
    margin = 0.15 * (high - low).max() or 1.0
    return bridge._grid(tuple(np.linspace(low - margin, high + margin, 60).T))
