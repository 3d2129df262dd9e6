"""The drift of a reference."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from .._bridge.base import Bridge
from .._bridge.rasters import places, snapshot_times
from .._learn.result import Fit
from .._references.drift.transition import DriftTransition
from ._canvas import as_time_axis, canvas, name_coordinates, on_time_axis, time_colours

_NODES = 60  # along each axis
_MARGIN = 0.1  # of the snapshots' extent
_MOST_DOTS = 300  # of a snapshot


def field(result: Bridge | Fit, t: Any = None, *, ax: Axes | None = None) -> Axes:
    """The field of a `Drift`, beside the snapshots. Far from those, a learned one means little.

    On a line it is a curve, and in the plane streamlines whose width goes with the speed. In more dimensions
    it is an arrow at some of the points, in the first two.

    Args:
        result: a bridge under `Drift`, or a fit of one.
        t: the time of the field, by default the first snapshot's.
        ax: where to draw.

    >>> bridge = sb.solve([sb.Cloud([-1.5, 0.2]), sb.Cloud([-1, 1])], sb.Drift(0.1, lambda t, x: x - x**3))
    >>> sb.plot.field(bridge).get_ylabel()
    'drift'
    """
    bridge = result.bridge if isinstance(result, Fit) else result
    law = bridge._single().intervals[0].law
    if not isinstance(law, DriftTransition):
        raise ValueError(
            "field needs a bridge under sb.Drift. For any bridge's mean moves, use sb.plot.moves."
        )
    time = bridge.clock.rounded[0] if t is None else bridge._reader().time(t).rounded

    def drift(points: np.ndarray) -> np.ndarray:
        return np.asarray(jax.vmap(law.motion.field, (None, 0))(time, jnp.asarray(points, time.dtype)), float)

    rng, colours = np.random.default_rng(0), time_colours(bridge)
    clouds = [
        np.unique(rng.choice(x, _MOST_DOTS, p=shares), axis=0) for x, shares in map(places, bridge.snapshots)
    ]
    dots = np.concatenate(clouds)
    shades = colours.to_rgba(np.repeat(on_time_axis(bridge, snapshot_times(bridge)), list(map(len, clouds))))
    margins = _MARGIN * np.where(np.ptp(dots, axis=0) > 0, np.ptp(dots, axis=0), 1)
    axes = np.linspace(dots.min(axis=0) - margins, dots.max(axis=0) + margins, _NODES).T
    ax = canvas(ax)
    if len(axes) == 1:
        ax.axhline(0, color="0.8", linewidth=0.8)
        ax.plot(axes[0], drift(axes.T)[:, 0], color="0.2")
        ax.scatter(dots[:, 0], np.zeros(len(dots)), 60, shades, marker="|", alpha=0.5)
        ax.set(xlabel="position", ylabel="drift")
    elif len(axes) == 2:
        across, up = drift(np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)).T.reshape(2, _NODES, _NODES)
        speeds = np.hypot(across, up)
        widths = 0.3 + 1.5 * (speeds / (np.hypot(*drift(dots).T).max() or 1)).clip(max=1)
        ax.streamplot(axes[0], axes[1], across, up, color="0.55", linewidth=widths, arrowsize=0.8)
        ax.scatter(dots[:, 0], dots[:, 1], 8, shades, zorder=3)
        ax.set_aspect("equal")
    else:
        some = rng.permutation(len(dots))[:_MOST_DOTS]
        ax.quiver(*dots[some, :2].T, *drift(dots[some])[:, :2].T, color=shades[some], angles="xy")
    name_coordinates(ax, bridge, "xy"[: len(axes)])
    as_time_axis(ax.figure.colorbar(colours, ax=ax, shrink=0.8).ax.yaxis, bridge)
    return ax
