"""Snapshots and their labels, to and from a saved document."""

import datetime
from typing import Any

import numpy as np

from .._inputs.calendar import Calendar
from .._inputs.labels import Labelling, Labels, pandas
from .._inputs.snapshots import Cloud, Grid, Snapshot, as_snapshot
from .._jax.module import replaced


def snapshot_record(snapshot: Snapshot) -> dict[str, Any]:
    record: dict[str, Any] = {"mass": snapshot.mass, "labels": _labelling_record(snapshot.labels)}
    if isinstance(snapshot, Cloud):
        record["points"] = snapshot.exact_points() if np.any(snapshot._remainder) else snapshot.points
    if isinstance(snapshot, Grid):
        record["axes"] = snapshot.centres()
    return record


def snapshot_from(record: dict[str, Any]) -> Snapshot:
    if "points" in record:
        snapshot = Cloud(record["points"], record["mass"])
    elif "axes" in record:
        snapshot = Grid(record["mass"], *record["axes"])
    else:
        snapshot = as_snapshot(record["mass"], "mass")
    return replaced(snapshot, labels=_labelling_from(record["labels"]))


def calendar_record(calendar: Calendar | None) -> dict[str, Any] | None:
    return calendar and {
        name: _one_record(part) for name, part in zip(("origin", "unit"), calendar, strict=True)
    }


def calendar_from(record: dict[str, Any] | None) -> Calendar | None:
    return Calendar(_index_from(record["origin"])[0], _index_from(record["unit"])[0]) if record else None


def _labelling_record(labels: Labelling | None) -> dict[str, Any] | None:
    return labels and {
        "axes": [each and _index_record(each.index) for each in labels.axes],
        "coordinates": labels.coordinates and _index_record(labels.coordinates.index),
        "time": None if labels.time is None else _one_record(labels.time),
    }


def _labelling_from(record: dict[str, Any] | None) -> Labelling | None:
    if record is None:
        return None
    *axes, coordinates = (
        each and Labels(_index_from(each)) for each in (*record["axes"], record["coordinates"])
    )
    return Labelling(tuple(axes), coordinates, record["time"] and _index_from(record["time"])[0])


def _one_record(value: Any) -> dict[str, Any]:
    return _index_record(pandas().Index([value]))


def _index_record(index: Any) -> dict[str, Any]:
    pd = pandas()
    if index.nlevels > 1:
        return {"levels": [_index_record(index.get_level_values(k)) for k in range(index.nlevels)]}
    record: dict[str, Any] = {"name": _plain(index.name)}
    if isinstance(index, pd.CategoricalIndex):
        return record | {
            "codes": index.codes,
            "categories": _index_record(index.categories),
            "ordered": bool(index.ordered),
        }
    if isinstance(index, pd.PeriodIndex):
        return record | {"values": index.to_timestamp().to_numpy(), "period": index.freqstr}
    if isinstance(index, pd.IntervalIndex):
        return record | {
            "left": _index_record(index.left),
            "right": _index_record(index.right),
            "closed": index.closed,
        }
    if getattr(index, "tz", None) is not None:
        return record | {"values": index.tz_convert(None).to_numpy(), "zone": str(index.tz)}
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return record | {"values": index.to_numpy()}
    if all(type(each) is datetime.date for each in index):
        return record | {"values": np.array(index.tolist(), "datetime64[D]")}
    return record | {"values": [None if pd.isna(each) else _plain(each) for each in index.tolist()]}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _index_from(record: dict[str, Any]) -> Any:
    pd = pandas()
    if "levels" in record:
        return pd.MultiIndex.from_arrays(list(map(_index_from, record["levels"])))
    if "codes" in record:
        values = pd.Categorical.from_codes(
            record["codes"], _index_from(record["categories"]), record["ordered"]
        )
    elif "closed" in record:
        values = pd.IntervalIndex.from_arrays(
            _index_from(record["left"]), _index_from(record["right"]), record["closed"]
        )
    else:
        values = record["values"]
        values = values.tolist() if getattr(values, "dtype", None) == "datetime64[D]" else values
    name = record["name"]
    index = pd.Index(values, name=tuple(name) if isinstance(name, list) else name)
    if "zone" in record:
        return index.tz_localize("UTC").tz_convert(record["zone"])
    return index.to_period(record["period"]) if "period" in record else index
