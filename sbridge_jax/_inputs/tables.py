"""Snapshots from the tables that hold them: a DataFrame, a DataArray or an AnnData."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._jax.module import replaced
from .calendar import as_dates
from .conversion import as_float
from .labels import is_of, listed, pandas
from .snapshots import Cloud, Grid, Snapshot, as_snapshot

_WHICH_TIMES = (
    "The table's columns are not times: {}. For a long table say which columns hold what, as in "
    'sb.snapshots(table, "year", site="region", mass="people"), or pass a list of its columns, such as '
    "[table.before, table.after]."
)


def is_table(value: Any) -> bool:
    return (
        is_of(value, "pandas", "DataFrame")
        or is_of(value, "xarray", "DataArray")
        or is_of(value, "anndata", "AnnData")
    )


def snapshots(
    data: Any, time: Any = None, *, points: Any = None, site: Any = None, mass: Any = None
) -> list[Any]:
    """One snapshot for each time in a table, in order. Each keeps its labels, and its time for `solve`.

    | `data` | Holds | Name |
    | --- | --- | --- |
    | a long DataFrame | a row for each region at each time | the columns `time`, `site` and `mass` |
    | a long DataFrame | a row for each point | the columns `time` and `points` |
    | a wide DataFrame | a row for each region and a column for each time, or the reverse | nothing |
    | a DataArray | masses on a grid or on states | the dimension `time` |
    | an AnnData | a row for each cell | the column `time` of `obs`, and `points` in `obsm` |

    Args:
        data: the table.
        time: where the times are, by default "time". They may be numbers, dates or durations.
        points: the columns of the coordinates. For an AnnData a key of `obsm` or `layers`; by default `X`.
            For a DataArray of positions, the dimension along which their coordinates run.
        site: the column that names each region or point. By default the index does.
        mass: the column of masses. By default each point has 1.

    >>> import pandas as pd
    >>> rows = {"year": [2020, 2020, 2010, 2010], "town": ["Elm", "Ash"] * 2, "people": [4, 6, 5, 5]}
    >>> censuses = sb.snapshots(pd.DataFrame(rows), "year", site="town", mass="people")
    >>> sb.solve(censuses, sb.Gibbs([[0, 1], [np.inf, 0]])).table().round(2).loc["Elm"].to_dict()
    {'Elm': 4.0, 'Ash': 1.0}
    """
    if is_of(data, "anndata", "AnnData"):
        return _from_rows(data.obs, time, site, mass, _embedding(data, points))
    if is_of(data, "xarray", "DataArray"):
        if site is not None or mass is not None:
            raise ValueError("site and mass name columns, and a DataArray has none.")
        return _from_array(data, "time" if time is None else time, points)
    if not is_of(data, "pandas", "DataFrame"):
        raise TypeError(f"data must be a DataFrame, a DataArray or an AnnData, not {type(data).__name__}.")
    if points is None and site is None and mass is None and time not in data.columns:
        return _from_wide(data, time)
    if points is None:
        return _from_rows(data, time, site, mass, None)
    columns = list(points) if pandas().api.types.is_list_like(points) else [points]
    return _from_rows(
        data, time, site, mass, pandas().concat([_column(data, each) for each in columns], axis=1)
    )


def _column(table: Any, name: Any) -> Any:
    if name in table.columns:
        return table[name]
    if name is not None and name in table.index.names:
        return table.index.get_level_values(name).to_series(index=table.index)
    raise ValueError(f"The table has no column {name!r}. It has {table.columns.tolist()}.")


def _embedding(cells: Any, key: Any) -> Any:
    if key is None or key == "X":
        matrix, names = cells.X, cells.var_names
    elif key in cells.obsm:
        matrix, names = cells.obsm[key], getattr(cells.obsm[key], "columns", None)
    elif key in cells.layers:
        matrix, names = cells.layers[key], cells.var_names
    else:
        matrix = names = None
    if matrix is None:
        raise ValueError(
            f"The AnnData has no {key or 'X'!r}. As points, name one of {[*cells.obsm, *cells.layers]}."
        )
    return pandas().DataFrame(as_float(matrix, "points"), cells.obs_names, names, copy=False)


def _as_times(values: Any, name: str) -> Any:
    """An index of numbers, dates or durations."""
    pd = pandas()
    if pd.isna(values).any():
        raise ValueError(
            f"{name} is missing for {listed(getattr(values, 'index', values)[pd.isna(values)])}."
        )
    codes, distinct = pd.factorize(np.asarray(values))
    dates = as_dates(distinct, name)
    return (pd.Index(as_float(distinct, name)) if dates is None else dates)[codes]


def _dated(parts: Sequence[Any], times: Any) -> list[Snapshot]:
    if times.has_duplicates:
        raise ValueError(f"The table has the time {listed(times[times.duplicated()])} twice.")
    timed = [
        replaced(each, labels=each.labels._replace(time=t)) for each, t in zip(parts, times, strict=True)
    ]
    return [timed[k] for k in times.argsort()]


def _from_rows(table: Any, time: Any, site: Any, mass: Any, points: Any) -> list[Snapshot]:
    time = "time" if time is None else time
    codes, times = _as_times(_column(table, time), f"The column {time!r}").factorize(sort=True)
    if points is None and mass is None:
        raise ValueError("A long table needs the column of its `mass`, or those of its `points`.")
    if site is not None:
        index = pandas().Index(_column(table, site))
    else:
        index = (
            table.index.droplevel(time)
            if time in table.index.names and table.index.nlevels > 1
            else table.index
        )
    if points is None and site is None and index.is_unique:
        raise ValueError("A long table of masses needs the column that names each row's `site`.")
    masses = None if mass is None else _column(table, mass).set_axis(index)

    def part(rows: np.ndarray, when: Any) -> Snapshot:
        if (site is not None or points is None) and index[rows].has_duplicates:
            twice = index[rows][index[rows].duplicated()].unique()
            raise ValueError(f"At time {when} the table has more than one row for {listed(twice)}.")
        own = None if masses is None else masses.iloc[rows]
        return (
            as_snapshot(own, "mass")
            if points is None
            else Cloud(points.iloc[rows].set_axis(index[rows]), own)
        )

    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return _dated(list(map(part, groups, times)), times)


def _from_wide(table: Any, time: Any) -> list[Snapshot]:
    index = table.index
    by_name = index.name is not None and index.name == ("time" if time is None else time)
    if by_name or index.dtype.kind in "mM" or is_of(index, "pandas", "PeriodIndex"):
        table = table.T
    elif time is not None and time != table.columns.name:
        _column(table, time)
    try:
        times = _as_times(table.columns, "The table's header")
    except TypeError:
        raise TypeError(_WHICH_TIMES.format(listed(table.columns))) from None
    return _dated([as_snapshot(table.iloc[:, k], "The table") for k in range(len(times))], times)


def _from_array(array: Any, time: Any, points: Any) -> list[Snapshot]:
    for name in time, points:
        if name is not None and name not in array.dims:
            raise ValueError(f"The DataArray has no dimension {name!r}. It has {list(array.dims)}.")

    def part(piece: Any) -> Snapshot:
        if points is not None:
            return Cloud(piece.transpose(..., points))
        if piece.ndim == 1 and (
            piece.dims[0] not in piece.coords or piece[piece.dims[0]].dtype.kind not in "iuf"
        ):
            return as_snapshot(piece, "The DataArray")
        return Grid(piece)

    times = _as_times(array.get_index(time), f"The dimension {time!r}")
    return _dated([part(array.isel({time: k})) for k in range(len(times))], times)
