"""`expect`, `carry` and `table`, between any two snapshots. Each takes a `Bridge`."""

from typing import Any

import numpy as np

from .._inputs.failures import Fault, Status, Verdict
from .._inputs.labels import Labels, culprit, is_of, labels_of, pandas
from .._inputs.snapshots import Cloud
from .._jax.eager import constant, is_eager, namespace, on_host, seen
from .._numerics.padding import resized, size_class
from .arguments import Groups, PerSite, Reader, is_text

_MOST_COLUMNS = 1024  # of a table, in one pass


def expect(bridge: Any, values: Any, of: int, given: int, at: Any) -> Any:
    reader: Reader = bridge._reader()
    of, given = reader.counted(of, "of"), reader.counted(given, "given")
    if is_text(values):
        groups = reader.groups(values, of, "values")
        read = PerSite(groups.indicators().astype(float), (len(groups.names),), (Labels(groups.names),))
    else:
        read = reader.per_site(values, of, "values", lookup=True, masked=np.nan)
    sites, shape, points = reader.site_labels(given), reader.snapshots[given].mass.shape, None
    if at is not None:
        if of == given:
            raise ValueError("With `at`, `of` must be another snapshot than `given`.")
        points = reader.points(at, "at")
        labelled = at.labels and at.labels.axes if isinstance(at, Cloud) else labels_of(at)
        sites, shape = labelled[:1] if labelled else (None,), points.mass.shape

    columns = read.columns
    xp = namespace(columns)
    # Values far from zero, such as map coordinates, would spend their digits on what they share.
    offset = constant(xp.clip(0, columns.min(axis=0, keepdims=True), columns.max(axis=0, keepdims=True)))
    sums = _joint(
        bridge, xp.concatenate([columns - offset, xp.ones_like(columns[:, :1])], axis=1), of, given, points
    )
    xp = namespace(sums, offset)
    lines = sums[:, -1:]
    means = xp.where(lines > 0, sums[:, :-1] / xp.where(lines > 0, lines, 1), np.nan) + offset
    return read.result(means if read.labels is not None else means.astype(reader.dtype), sites, shape)


def carry(bridge: Any, mass: Any, i: int, j: int) -> Any:
    reader: Reader = bridge._reader()
    i, j = reader.counted(i, "i"), reader.counted(j, "j")
    read = reader.per_site(mass, i, "mass", lookup=False, masked=0.0)
    columns, arrived = read.columns, read.columns
    if i != j:
        # Each site's mass is shared among its own lines, however few those are.
        lines = _side(bridge, i, j) * _joint(bridge, np.ones((reader.snapshots[j].mass.size, 1)), j, i)
        xp = namespace(columns, lines)
        stranded = (seen(columns) != 0).any(axis=1) & ~(seen(lines)[:, 0] > 0)
        message = (
            f"mass is on a site that is empty in snapshot {i}, or from which no path reaches snapshot {j}."
        )
        if xp is np:
            shape = reader.snapshots[i].mass.shape
            message += culprit(
                columns.max(axis=1).reshape(shape), stranded.reshape(shape), reader.site_labels(i)
            )
        scale = constant(abs(columns).max(axis=0, keepdims=True))
        scale = xp.where(scale > 0, scale, 1)
        shares = columns / scale / xp.where(lines > 0, lines, 1)
        # The largest share may be past float32's range.
        top = constant(abs(shares).max(axis=0, keepdims=True)).clip(1) ** 0.5
        arrived = _side(bridge, j, i) * _joint(bridge, shares / top, i, j) * top * scale
        verdict = Verdict.of([Fault(stranded.any(), Status.invalid_mass, message)])
        arrived = on_host(bridge._settle(arrived, verdict))
    arrived = arrived if read.labels is not None else arrived.astype(reader.dtype)
    return read.result(arrived, reader.site_labels(j), reader.snapshots[j].mass.shape)


def table(bridge: Any, i: int, j: int, by: Any, max_entries: int) -> Any:
    reader: Reader = bridge._reader()
    if not is_eager(bridge):
        raise TypeError("table makes a DataFrame, and so cannot run under jit or vmap. Use plan or expect.")
    i, j = reader.counted(i, "i"), reader.counted(j, "j")
    rows, columns = (
        _groups(reader, each, k) for each, k in zip(_for_each(by, reader, i, j), (i, j), strict=True)
    )
    if len(rows.names) * len(columns.names) > max_entries:
        raise ValueError(
            f"The table would have {len(rows.names)} × {len(columns.names)} entries, more than max_entries = "
            f"{max_entries}. Group the sites with `by`, or raise the limit."
        )
    if by is None and abs(i - j) == 1:
        values = np.asarray(bridge.plan(min(i, j), max_entries=max_entries), float)
        values = values if i < j else values.T
    elif len(columns.names) <= len(rows.names):
        values = _grouped(bridge, rows, columns, i, j)
    else:
        values = _grouped(bridge, columns, rows, j, i).T
    if bridge.unbalanced is None:
        values *= np.asarray(bridge.snapshots[0].mass, float).sum()
    return pandas().DataFrame(values, rows.names, columns.names, copy=False)


def _for_each(by: Any, reader: Reader, i: int, j: int) -> tuple[Any, Any]:
    """The grouping of each of the two snapshots."""
    several = isinstance(by, tuple | list) and all(
        each is None or np.ndim(each) or isinstance(each, dict) for each in by
    )
    if not several:
        return by, by
    if len(by) == 2 and (isinstance(by, tuple) or len(reader.snapshots) > 2):
        return by[0], by[1]
    if len(by) != len(reader.snapshots):
        raise ValueError(f"by has {len(by)} groupings. Give one, a pair, or one for each snapshot.")
    return by[i], by[j]


def _groups(reader: Reader, by: Any, k: int) -> Groups:
    snapshot = reader.snapshots[k]
    flat = snapshot.labels and snapshot.labels.flat()
    if by is None:
        return Groups(
            np.arange(snapshot.mass.size), flat.index if flat else pandas().RangeIndex(snapshot.mass.size)
        )
    if isinstance(by, str):
        if not flat or by not in flat.index.names:
            raise ValueError(
                f"by = {by!r} names no level of the labels. Pass the column itself, as adata.obs[{by!r}]."
            )
        by = flat.index.get_level_values(by).to_series(index=flat.index)
    if is_of(by, "pandas", "DataFrame") and snapshot.mass.ndim == 1:
        raise ValueError("by must be one column, not a DataFrame.")
    return reader.groups(by, k, "by")


def _grouped(bridge: Any, rows: Groups, columns: Groups, i: int, j: int) -> np.ndarray:
    values = np.zeros((len(rows.names), len(columns.names)))
    side = np.asarray(_side(bridge, i, j), float)
    for first in range(0, len(columns.names), _MOST_COLUMNS):
        chosen = slice(first, first + _MOST_COLUMNS)
        np.add.at(
            values[:, chosen], rows.codes, side * np.asarray(_joint(bridge, columns.indicators(chosen), j, i))
        )
    return values


def _side(bridge: Any, k: int, toward: int) -> Any:
    """As a column, the mass at each site of snapshot `k` that has a neighbour in the direction of another."""
    forward = toward > k or (toward == k and k < len(bridge.intervals))
    i = k if forward else k - 1
    ends = bridge.intervals.map_stacks(lambda stack: stack.ends)[i]
    shares = on_host(resized(ends.a if forward else ends.b, bridge.snapshots[k].mass.size))[:, None]
    return shares if bridge.unbalanced is None else shares * on_host(bridge.unbalanced.totals[i])


def _joint(bridge: Any, columns: Any, of: int, given: int, points: Cloud | None = None) -> Any:
    """The joint mass of two snapshots times `columns` on the one, over the `_side` of the other."""
    columns = columns.astype(bridge.cost.dtype)
    if of == given:
        return columns
    count = columns.shape[1]
    if is_eager((bridge.intervals, columns)):
        columns = resized(columns, size_class(count))
    return on_host(bridge._vouch(bridge._means(columns, of, given, points)))[:, :count]
