"""What every picture needs: axes, times and their colours, and legends."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import dates, pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from .._bridge.base import Bridge
from .._bridge.rasters import snapshot_times
from .._inputs.labels import is_of, pandas

_WHOLE_FROM = 4  # whole times that reach this far, such as years, have no fractions between their ticks
_DATED_DAYS = 10  # over a span this long, the time of day is left out


def canvas(ax: Axes | None, size: Any = None) -> Axes:
    return pyplot.subplots(layout="constrained", figsize=size)[1] if ax is None else ax


def _dates(bridge: Bridge, times: Any) -> Any:
    calendar = bridge.calendar
    return calendar.dates(times) if calendar and is_of(calendar.origin, "pandas", "Timestamp") else None


def on_time_axis(bridge: Bridge, times: Any) -> Any:
    """Matplotlib's numbers for dates. Durations are in their unit."""
    if (when := _dates(bridge, times)) is not None:
        return np.reshape(dates.date2num(when.tz_localize(None)), np.shape(times))
    calendar = bridge.calendar
    return np.asarray(times, float) + (calendar.origin / calendar.unit if calendar else 0)


def as_time_axis(axis: Axis, bridge: Bridge) -> None:
    knots = on_time_axis(bridge, snapshot_times(bridge))
    if _dates(bridge, 0) is not None:
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        formatter = dates.ConciseDateFormatter(locator)
    else:
        whole = (knots == knots.round()).all() and knots[-1] >= _WHOLE_FROM
        locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=bool(whole))
        formatter = ScalarFormatter(useOffset=bool(abs(knots[0]) > 1e4))
    axis.set_major_locator(locator)
    axis.set_major_formatter(formatter)
    axis.set_label_text("time")


def time_name(bridge: Bridge, t: float) -> str:
    """Such as "t = 0.5" or "2020-04-01"."""
    if (when := _dates(bridge, [t, *snapshot_times(bridge)[[0, -1]]])) is None:
        digits = 4 + int(np.log10(max(abs(t) / np.ptp(snapshot_times(bridge)), 1)))
        return f"t = {on_time_axis(bridge, t):.{digits + 1}g}"
    brief = when[2] - when[1] < pandas().Timedelta(days=_DATED_DAYS)
    return when[0].round("s").strftime("%Y-%m-%d %H:%M:%S" if brief else "%Y-%m-%d")


def time_colours(bridge: Bridge) -> ScalarMappable:
    """It takes times `on_time_axis`."""
    first, *_, last = on_time_axis(bridge, snapshot_times(bridge))
    # The palest yellow would vanish on white.
    shades = ListedColormap(pyplot.get_cmap("viridis")(np.linspace(0, 0.9, 256)))
    return ScalarMappable(Normalize(first, last), shades)


def name_coordinates(ax: Axes, bridge: Bridge, axes: str = "xy") -> None:
    """Label these axes with the snapshots' first coordinates, if those have names."""
    if (names := bridge._reader().coordinates) and not names.are_default:
        for axis, name in zip(axes, names.index, strict=False):
            getattr(ax, f"set_{axis}label")(str(name), parse_math=False)


def legend_beside(ax: Axes, handles: Sequence[Any], names: Sequence[Any], title: str | None = None) -> None:
    """Outside the axes, where it hides nothing. The names are text, and never TeX."""
    box = ax.legend(
        handles,
        [""] * len(handles),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
    )
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=str(name), parse_math=False)


def site_names(bridge: Bridge, k: int) -> np.ndarray | None:
    """Those of a snapshot, unless they only count its rows."""
    labels = bridge.snapshots[k].labels
    flat = labels and labels.flat()
    return None if not flat or flat.are_default else as_names(flat.index)


def as_names(labels: Any) -> np.ndarray:
    return np.array([", ".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in labels])


def round_number(value: Any) -> float:
    """The largest of 1, 2 and 5 times a power of ten that is at most `value`."""
    power = 10 ** np.floor(np.log10(value))
    return float(max(each for each in (1, 2, 5) if each * power <= value * (1 + 1e-9)) * power)
