"""Dates and durations as times. The solver sees only the number of units since the first snapshot."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from .labels import is_of, pandas

_DAYS = {"year": 365.2425, "month": 365.2425 / 12, "week": 7}  # pandas has no length for the first two

_NO_CALENDAR = "{} holds dates or durations, but the snapshots' times are plain numbers. Give numbers."


def as_dates(value: Any, name: str) -> Any:
    """A flat pandas index of dates or of durations, or None if `value` holds numbers."""
    if value is None or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return None
    flat = np.ravel(value)
    if flat.dtype.kind not in "mMOSUT" or not flat.size:
        return None
    if flat.dtype.kind not in "mM":
        with contextlib.suppress(TypeError, ValueError):
            np.array(flat.tolist(), float)
            return None
    pd = pandas()
    index = pd.Index(flat if flat.dtype.kind in "mM" else flat.tolist())
    if is_of(index, "pandas", "PeriodIndex"):
        return index.to_timestamp()
    if index.dtype.kind in "mM":
        return index
    try:
        # Any other spelling, such as 01/02/2024, may mean two days.
        return pd.to_datetime(index, format="ISO8601")
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must hold numbers, dates or durations, and any text must be a number or as 2024-12-31. "
            f"It starts with {flat.tolist()[0]!r}. Convert it, as with map or pandas.to_datetime."
        ) from None


class Calendar(NamedTuple):
    origin: Any  # the first snapshot's Timestamp or Timedelta
    unit: Any  # a Timedelta

    @staticmethod
    def of(origin: Any, unit: Any) -> "Calendar":
        pd = pandas()
        given = unit = "day" if unit is None else unit
        if isinstance(unit, str):
            days = _DAYS.get(unit.removesuffix("s"))
            unit = pd.Timedelta(days=days) if days else unit if unit[:1].isdigit() else f"1 {unit}"
        with contextlib.suppress(ValueError):
            if not isinstance(unit, int | float) and (length := pd.Timedelta(unit)) > pd.Timedelta(0):
                return Calendar(origin, length)
        raise ValueError(
            f'unit must be a positive duration, or a name such as "year" or "hour", not {given!r}.'
        )

    def dates(self, elapsed: Any) -> Any:
        """To the microsecond, which pandas can hold for any year."""
        ticks = np.round(np.ravel(elapsed).astype(float) * (self.unit / pandas().Timedelta(1, "us")))
        return self.origin.as_unit("us") + pandas().TimedeltaIndex(ticks.astype("timedelta64[us]"))


def as_elapsed(value: Any, calendar: Calendar | None, name: str) -> Any:
    """Numbers as they are, and dates as the units since the calendar's origin."""
    if (dates := as_dates(value, name)) is None:
        return value
    if calendar is None:
        raise TypeError(_NO_CALENDAR.format(name))
    try:
        elapsed = (dates.as_unit("us") - calendar.origin.as_unit("us")) / calendar.unit
    except TypeError:
        raise TypeError(
            f"{name} is {dates[0]!r} and the first snapshot's time {calendar.origin!r}. Both must be "
            "durations, or both dates, with a time zone on both or on neither."
        ) from None
    return np.asarray(elapsed, float).reshape(np.shape(value))
