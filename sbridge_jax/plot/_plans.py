"""Who goes where."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.patches import FancyArrowPatch

from .._bridge.base import Bridge
from .._inputs.snapshots import Grid, Snapshot
from ._canvas import canvas, centres, places, snapshot_times, volumes


def plan(bridge: Bridge, i: int = 0, *, labels: Any = None, ax: Axes | None = None) -> Axes:
    """The plan from snapshot `i` to the next.

    Between grids on a line it is a joint density. Otherwise it is a matrix with a row for each start, in
    order of position if the sites are on a line. `labels` names the rows and columns.

    >>> sb.plot.plan(sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8))).get_xlabel()
    'position at t = 0'
    """
    matrix = np.asarray(bridge.plan(i))
    start, end = bridge._ends(i)
    ax = canvas(ax)
    before, after = (f"at t = {t:g}" for t in (snapshot_times(bridge)[:-1][i], snapshot_times(bridge)[1:][i]))
    if isinstance(start, Grid) and isinstance(end, Grid) and start.dimension == 1 and labels is None:
        density = matrix / np.outer(volumes(start), volumes(end))
        mesh = ax.pcolormesh(*centres(start), *centres(end), density.T, cmap="magma", rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label="joint density")
        ax.set(xlabel=f"position {before}", ylabel=f"position {after}")
        return ax
    rows, columns = (
        np.argsort(places(each)[0][:, 0]) if each.dimension == 1 else np.arange(each.mass.size)
        for each in (start, end)
    )
    image = ax.imshow(matrix[np.ix_(rows, columns)], cmap="magma", norm=PowerNorm(0.3, 0), aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="mass")
    if labels is not None:
        names = _labels(labels, *matrix.shape)
        ax.set_xticks(range(len(columns)), names[columns], rotation=90)
        ax.set_yticks(range(len(rows)), names[rows])
    ax.set(xlabel=f"to, {after}", ylabel=f"from, {before}")
    return ax


def flows(
    bridge: Bridge,
    i: int = 0,
    *,
    points: Any = None,
    labels: Any = None,
    count: int = 30,
    net: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The largest flows between different places, as arrows on a map. Their widths go with their mass.

    Args:
        bridge: a solved bridge.
        i: the snapshot that the flows start from.
        points: where to draw the places, of shape `(n, 2)`. By default the snapshots' own positions.
        labels: the places' names.
        count: how many arrows to draw.
        net: draw each flow less its reverse. The two snapshots must have the same places.
        ax: where to draw.

    >>> bridge = sb.solve([[0.7, 0.3], [0.4, 0.6]], sb.Gibbs([[0, 1], [1, 0]]))
    >>> len(sb.plot.flows(bridge, points=[[0, 0], [1, 1]], labels=["here", "there"], net=True).patches)
    1
    """
    matrix = np.array(bridge.plan(i))
    if points is None:
        starts, ends = (_on_a_map(each) for each in bridge._ends(i))
    else:
        starts = ends = np.asarray(points, float)
        if starts.shape != (len(matrix), 2) or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"points has shape {starts.shape}, but the plan has shape {matrix.shape}.")
    same = np.array_equal(starts, ends)
    if net and not same:
        raise ValueError("net needs two snapshots on the same places.")
    ax = canvas(ax)
    for sites, mass in [(starts, matrix.sum(1)), (ends, matrix.sum(0))][: 2 - same]:
        sizes = 2 + min(300, 3000 / len(mass) ** 0.5) * mass / mass.max()
        ax.scatter(sites[:, 0], sites[:, 1], sizes, alpha=0.5, linewidths=0)
    if same:
        matrix = matrix - matrix.T if net else matrix - np.diag(matrix.diagonal())
    largest = np.argpartition(-matrix.ravel(), min(count, matrix.size) - 1)[:count]
    for index in largest[matrix.flat[largest] > 0]:
        row, column = np.unravel_index(index, matrix.shape)
        share = matrix.flat[index] / matrix.max()
        style = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.2", "color": "C3", "alpha": 0.7}
        size = {"linewidth": 0.4 + 4 * share, "mutation_scale": 8 + 10 * share}
        ax.add_patch(FancyArrowPatch(tuple(starts[row]), tuple(ends[column]), **size, **style))
    if labels is not None:
        for name, site in zip(_labels(labels, len(starts)), starts, strict=True):
            ax.annotate(name, tuple(site), (4, 6), textcoords="offset points", zorder=4)
    ax.margins(0.08, 0.2)
    ax.set_aspect("equal")
    return ax


def moves(bridge: Bridge, i: int = 0, *, spacing: Any = None, ax: Axes | None = None) -> Axes:
    """The mean move of the mass that starts in each square of a map, to scale. It never forms the plan.

    `spacing` is the side of a square, by default a 25th of the map.

    >>> x = np.random.default_rng(0).normal(size=(50, 2))
    >>> arrows = sb.plot.moves(sb.solve([sb.Cloud(x), sb.Cloud(x + 1)], sb.Brownian(0.1))).collections[0]
    >>> round(float(arrows.U.mean()), 1)
    1.0
    """
    start, end = bridge._ends(i)
    starts, ends = _on_a_map(start), _on_a_map(end)
    centre = ends.mean(axis=0)
    weights = np.column_stack([np.ones(len(ends)), ends - centre]).reshape(*end.mass.shape, 3)
    sums = np.asarray(bridge.pull(weights, i), float).reshape(-1, 3)
    sums, starts = sums[sums[:, 0] > 0], starts[sums[:, 0] > 0]
    spacing = spacing or np.ptp(starts, axis=0).max() / 25 or 1.0
    square = np.unique(np.floor(starts / spacing), axis=0, return_inverse=True)[1]
    mass, *totals = (np.bincount(square, column) for column in (*sums.T, *(sums[:, :1] * starts).T))
    arrival, departure = (np.array(totals) / mass)[:, mass > 1e-4 * mass.max()].reshape(2, 2, -1)
    arrival += centre[:, None]
    ax = canvas(ax)
    ax.quiver(*departure, *(arrival - departure), angles="xy", scale_units="xy", scale=1, width=0.002)
    ax.update_datalim(arrival.T)
    ax.autoscale_view()
    ax.set_aspect("equal")
    return ax


def _on_a_map(snapshot: Snapshot) -> np.ndarray:
    if snapshot.dimension != 2:
        raise ValueError(
            f"A map needs positions in 2 dimensions, but the snapshots have {snapshot.dimension}. "
            "sb.plot.flows takes them as `points`."
        )
    return places(snapshot)[0]


def _labels(labels: Any, *sizes: int) -> np.ndarray:
    names = np.array([str(label) for label in labels])
    if set(sizes) != {len(names)}:
        raise ValueError(f"labels has {len(names)} names, but the snapshots have sizes {sizes}.")
    return names
