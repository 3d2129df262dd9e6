"""Flows between groups, as bands from each snapshot to the next."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from .._bridge.base import Bridge
from .._bridge.rasters import snapshot_times
from ._canvas import as_names, canvas, legend_beside, time_name
from ._names import name_ticks
from ._plans import mostly_stay

_GAPS = 0.25  # of the height, shared between the groups of a column
_BAR = 0.025  # half of its width, where the columns are 1 apart
_FAINT = 1e-4  # of the total. A thinner band would not show
_MOST_GROUPS = 4096  # before they are merged
_OTHERS = "all others"
# The strong colours come first, and the greys, which are for the others, last.
_COLOURS = colormaps["tab20"](np.r_[0:14:2, 16, 18, 1:14:2, 17, 19, 14, 15])


def sankey(
    bridge: Bridge, by: Any = None, *, stayers: bool | None = None, count: int = 12, ax: Axes | None = None
) -> Axes:
    """The flows between groups, with a column for each snapshot. A band has the colour of its origin.

    Args:
        bridge: a solved bridge.
        by: the groups, as for `Bridge.table`. By default each site is one.
        stayers: whether to draw those who stay in their group. By default they are left out if there are two
            snapshots and they would drown the movers.
        count: the most groups to draw, up to 20. The smaller ones are merged, and flows among them left out.
        ax: where to draw.

    >>> bridge = sb.solve([[60, 30, 10], [40, 30, 30]], sb.Jump(np.ones((3, 3))))
    >>> [text.get_text() for text in sb.plot.sankey(bridge, ["south", "south", "north"]).get_legend().texts]
    ['north', 'south']
    """
    if not 1 <= count <= 20:
        raise ValueError(f"count must be from 1 to 20, not {count}.")
    tables = [bridge.table(k, k + 1, by) for k in range(len(bridge.snapshots) - 1)]
    first, *others = (each.to_flat_index() for table in tables for each in table.axes)
    groups = first.append(others).unique()
    if len(groups) > _MOST_GROUPS:
        raise ValueError(f"There are {len(groups)} groups, too many for a diagram. Give `by`.")
    flows = np.stack([_on(groups, table) for table in tables])
    if stayers is None:
        stayers = len(flows) > 1 or not mostly_stay(flows[0])
    if not stayers:
        flows = flows * ~np.eye(len(groups), dtype=bool)[None]
    if not flows.any():
        raise ValueError("Nobody leaves their group. Pass stayers=True.")
    flows, names = _merged(flows, as_names(groups), count)
    colours = list(_COLOURS[: min(count, len(names))])
    colours = np.array(colours + [(0.75, 0.75, 0.75, 1)] * (len(names) - len(colours)))

    sizes = np.maximum(
        np.pad(flows.sum(axis=2), ((0, 1), (0, 0))), np.pad(flows.sum(axis=1), ((1, 0), (0, 0)))
    )
    gap = _GAPS * sizes.sum(axis=1).max() / len(names)
    tops = np.cumsum(sizes + gap * (sizes > 0), axis=1) - sizes
    ax = canvas(ax, (5 + 1.2 * len(flows), 4.8))
    for k, matrix in enumerate(flows):
        _bands(ax, k, matrix, tops[k : k + 2], colours)
    for k, (top, size) in enumerate(zip(tops, sizes, strict=True)):
        ax.bar(np.full(len(names), k), size, 2 * _BAR, top, color=colours, zorder=3)
    ax.set(xlim=(-_BAR, len(flows) + _BAR), ylim=((tops + sizes).max() + gap, 0))
    ax.set_xticks(
        range(len(tops)),
        [time_name(bridge, t) for t in snapshot_times(bridge)],
        rotation=90 * (len(tops) > 8),
    )
    shown = np.argsort(-sizes[0])[: np.count_nonzero(sizes[0])]
    name_ticks(ax.yaxis, (tops[0] + sizes[0] / 2)[shown], names[shown])
    ax.spines[:].set_visible(False)
    total = flows[0].sum()
    title = f"{total:,.0f} shown" if total >= 10 else f"{total:.3g} shown"
    legend_beside(
        ax, [Patch(color=each) for each in colours], list(names), title if stayers else f"movers: {title}"
    )
    return ax


def _on(groups: Any, table: Any) -> np.ndarray:
    matrix = np.zeros((len(groups), len(groups)))
    np.add.at(
        matrix,
        np.ix_(*(groups.get_indexer(each.to_flat_index()) for each in table.axes)),
        table.to_numpy().clip(0),
    )
    return matrix


def _merged(flows: np.ndarray, names: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    if len(names) <= count:
        return flows, names
    kept = np.sort(np.argsort(-(flows.sum(axis=(0, 1)) + flows.sum(axis=(0, 2))))[:count])
    members = np.arange(len(names))[:, None] == kept[None]
    members = np.column_stack([members, ~members.any(axis=1)])
    flows = members.T @ flows @ members
    flows[:, -1, -1] = 0
    return flows, np.append(names[kept], _OTHERS)


def _bands(ax: Axes, k: int, matrix: np.ndarray, tops: np.ndarray, colours: np.ndarray) -> None:
    leaving = tops[0][:, None] + np.cumsum(matrix, axis=1) - matrix
    arriving = tops[1][None] + np.cumsum(matrix, axis=0) - matrix
    along = np.linspace(0, 1, 30)
    x = k + _BAR + (1 - 2 * _BAR) * along
    rows, columns = np.nonzero(matrix > _FAINT * matrix.sum())
    # The thin ones go on top.
    order = np.argsort(-matrix[rows, columns])
    shapes = []
    for cell in zip(rows[order], columns[order], strict=True):
        edge = leaving[cell] + (arriving[cell] - leaving[cell]) * along**2 * (3 - 2 * along)
        shapes.append(np.column_stack([np.r_[x, x[::-1]], np.r_[edge, edge[::-1] + matrix[cell]]]))
    ax.add_collection(PolyCollection(shapes, facecolors=colours[rows[order]], alpha=0.5, linewidths=0))
