"""Who goes where."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, PowerNorm
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from .._bridge.base import Bridge
from .._bridge.rasters import places, snapshot_times
from .._inputs.labels import is_of, pandas
from .._inputs.snapshots import Grid, Snapshot
from ._canvas import as_names, canvas, legend_beside, name_coordinates, round_number, site_names, time_name
from ._names import PlaceNames, name_ticks

_DROWNING = 0.75  # the share of stayers from which they would hide the movers
_DECADES = 1e-5  # the faintest flow that has a colour, over the largest, unless most are fainter
_MOST_PLACES = 80  # with more, only the ends of arrows are named
_WIDEST = 5  # points, of an arrow


def mostly_stay(matrix: np.ndarray) -> bool:
    square = matrix.shape[0] == matrix.shape[1]
    return square and bool(_DROWNING * matrix.sum() < np.trace(matrix) < matrix.sum())


def plan(
    bridge: Bridge, i: int = 0, *, labels: Any = None, stayers: bool | None = None, ax: Axes | None = None
) -> Axes:
    """The plan from snapshot `i` to the next.

    Between grids on a line it is a joint density. Otherwise it is a matrix with a row for each start, in
    order of position if the sites are on a line. A labelled one is in the first snapshot's units.

    Args:
        bridge: a solved bridge.
        i: the snapshot that the plan starts from.
        labels: the names of the rows and columns, by default the snapshots' own. As many are shown as fit.
        stayers: whether to draw the diagonal. By default it is left grey if it would drown the movers.
        ax: where to draw.

    >>> sb.plot.plan(sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8))).get_xlabel()
    'position at t = 0'
    """
    start, end = bridge._ends(i)
    i %= len(bridge.intervals)
    matrix = np.array(bridge.plan(i))
    before, after = (f"at {time_name(bridge, t)}" for t in snapshot_times(bridge)[i : i + 2])
    if isinstance(start, Grid) and isinstance(end, Grid) and start.dimension == 1 and labels is None:
        ax = canvas(ax)
        density = matrix / np.outer(start.volumes(), end.volumes())
        mesh = ax.pcolormesh(*start.centres(), *end.centres(), density.T, cmap="magma", rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label="joint density")
        ax.set(xlabel=f"position {before}", ylabel=f"position {after}")
        return ax
    names = [_names(bridge, k, labels) for k in (i, i + 1)]
    if site_names(bridge, i) is not None:
        matrix *= _units(bridge)
    if stayers is None:
        stayers = not (mostly_stay(matrix) and _same_places(bridge, i))
    norm = PowerNorm(0.3, 0)
    if not stayers:
        np.fill_diagonal(matrix, np.nan)
        top = np.nanmax(matrix) or 1
        least = max(np.nanmin(matrix), min(_DECADES * top, np.nanmedian(matrix) or top))
        norm, matrix = LogNorm(least, top), matrix.clip(least)
    rows, columns = (
        np.argsort(places(each)[0][:, 0]) if each.dimension == 1 else np.arange(each.mass.size)
        for each in (start, end)
    )
    ax = canvas(ax, None if len(rows) <= 25 or names[0] is None else (9, 7.8))
    colours = colormaps["magma"].with_extremes(bad="0.7")
    image = ax.imshow(matrix[np.ix_(rows, columns)], cmap=colours, norm=norm, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="mass" if stayers else "movers; stayers are grey")
    for axis, order, own, snapshot in zip(
        (ax.yaxis, ax.xaxis), (rows, columns), names, (start, end), strict=True
    ):
        if own is not None:
            largest = np.argsort(-np.asarray(snapshot.mass).ravel()[order], kind="stable")
            name_ticks(axis, largest, own[order][largest])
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
        points: where to draw the places, of shape `(n, 2)` or as a labelled table. By default the
            snapshots' own positions.
        labels: the places' names, by default the snapshots' own. As many are shown as there is room for.
        count: how many arrows to draw.
        net: draw each flow less its reverse. The two snapshots must have the same places.
        ax: where to draw.

    >>> bridge = sb.solve([[0.7, 0.3], [0.4, 0.6]], sb.Gibbs([[0, 1], [1, 0]]))
    >>> len(sb.plot.flows(bridge, points=[[0, 0], [1, 1]], labels=["here", "there"], net=True).patches)
    1
    """
    bridge._ends(i)
    i %= len(bridge.intervals)
    matrix = np.array(bridge.plan(i)) * _units(bridge)
    if points is None:
        starts, ends = (_on_a_map(each) for each in bridge._ends(i))
    else:
        starts, ends = (_given_places(bridge, k, points) for k in (i, i + 1))
    same = np.array_equal(starts, ends)
    if net and not same:
        raise ValueError("net needs two snapshots on the same places.")
    width, height = np.ptp(np.concatenate([starts, ends]), axis=0)
    ax = canvas(ax, (9, float(np.clip(9 * height / (width or 1), 3.5, 8))))
    for sites, mass in [(starts, matrix.sum(1)), (ends, matrix.sum(0))][: 2 - same]:
        sizes = 2 + min(300, 3000 / len(mass) ** 0.5) * mass / mass.max()
        ax.scatter(sites[:, 0], sites[:, 1], sizes, alpha=0.5, linewidths=0)
    if same:
        matrix = matrix - matrix.T if net else matrix - np.diag(matrix.diagonal())
    largest = np.argpartition(-matrix.ravel(), min(count, matrix.size) - 1)[:count]
    largest = largest[np.argsort(-matrix.flat[largest])]
    rows, columns = np.unravel_index(largest[matrix.flat[largest] > 0], matrix.shape)
    top = matrix.max()
    for row, column in zip(rows, columns, strict=True):
        share = matrix[row, column] / top
        style = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.2", "color": "C3", "alpha": 0.7}
        size = {"linewidth": _WIDEST * share, "mutation_scale": 6 + 10 * share, "shrinkA": 0, "shrinkB": 0}
        ax.add_patch(FancyArrowPatch(tuple(starts[row]), tuple(ends[column]), **size, **style))
    if len(rows):
        keys = [round_number(top / each) for each in (1, 3, 10)]
        lines = [Line2D([], [], color="C3", alpha=0.7, linewidth=_WIDEST * each / top) for each in keys]
        legend_beside(ax, lines, [f"{each:,.10g}" for each in keys], "net flow" if net else "flow")
    if (same or labels is not None) and (names := _names(bridge, i, labels)) is not None:
        # The ends of the arrows have the first claim to room, and then the largest places.
        on_arrows = np.column_stack([rows, columns]).ravel() if same else rows
        order = pandas().unique(np.r_[on_arrows, np.argsort(-np.asarray(bridge.snapshots[i].mass).ravel())])
        order = order if len(order) <= _MOST_PLACES else pandas().unique(on_arrows)
        PlaceNames(ax, names[order], starts[order])
    if points is None:
        name_coordinates(ax, bridge)
    elif is_of(points, "pandas", "DataFrame") and all(isinstance(name, str) for name in points):
        ax.set_xlabel(points.columns[0], parse_math=False)
        ax.set_ylabel(points.columns[1], parse_math=False)
    ax.margins(0.08, 0.12)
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
    arrows = ax.quiver(
        *departure, *(arrival - departure), angles="xy", scale_units="xy", scale=1, width=0.002
    )
    if longest := np.hypot(*(arrival - departure)).max():
        # Nor may the key be too long for its corner.
        key = round_number(min(longest, np.ptp(np.c_[departure, arrival], axis=1).max() / 5))
        ax.quiverkey(arrows, 0.75, 0.04, key, f"{key:,.10g}", labelpos="W", color="C3", labelcolor="C3")
    name_coordinates(ax, bridge)
    ax.margins(0.05, 0.12)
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


def _given_places(bridge: Bridge, k: int, points: Any) -> np.ndarray:
    """The columns of a table go across and up in the order given."""
    found = bridge._reader().per_site(points, k, "points", lookup=True, masked=None)
    if found.trailing != (2,):
        raise ValueError(
            f"points must have a row for each place and two columns, not shape {np.shape(points)}."
        )
    return np.asarray(found.columns, float)


def _same_places(bridge: Bridge, i: int) -> bool:
    start, end = bridge._ends(i)
    if start.dimension and end.dimension:
        return np.array_equal(places(start)[0], places(end)[0])
    before, after = site_names(bridge, i), site_names(bridge, i + 1)
    return before is None or after is None or np.array_equal(before, after)


def _units(bridge: Bridge) -> float:
    """From a plan to the first snapshot's."""
    return 1.0 if bridge.unbalanced else float(np.asarray(bridge.snapshots[0].mass, float).sum())


def _names(bridge: Bridge, k: int, labels: Any) -> np.ndarray | None:
    """Those given, looked up if they are a Series or a dict, or else the snapshot's own."""
    if labels is None:
        return site_names(bridge, k)
    if isinstance(labels, Mapping) or is_of(labels, "pandas", "Series"):
        groups = bridge._reader().groups(labels, k, "labels")
        return as_names(groups.names)[groups.codes]
    if len(names := as_names(labels)) != (size := bridge.snapshots[k].mass.size):
        raise ValueError(f"labels has {len(names)} names, but snapshot {k} has {size} sites.")
    return names
