"""Names that keep clear of each other. They are placed at each draw, when the size of the axes is known."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.patheffects import withStroke
from matplotlib.ticker import Formatter, Locator

_GAP = 4  # points, from a place to its name
_CORNERS = (1, 1), (-1, 1), (1, -1), (-1, -1), (0, 1), (0, -1), (1, 0), (-1, 0)
_TICK_SIZE = 7  # points
_LINE = 1.15  # of that, the least distance between two ticks


class PlaceNames(Artist):
    """Each takes the first free side of its place, within the axes. One with none is left out."""

    def __init__(self, ax: Axes, names: Sequence[str] | np.ndarray, places: np.ndarray) -> None:
        super().__init__()
        style = {"fontsize": 8, "parse_math": False, "in_layout": False, "zorder": 4}
        halo = [withStroke(linewidth=2, foreground="white")]
        self._texts = [
            ax.annotate(name, tuple(place), (0, 0), textcoords="offset points", path_effects=halo, **style)
            for name, place in zip(names, places, strict=False)
        ]
        self.set_in_layout(False)
        ax.add_artist(self)

    def draw(self, renderer: Any) -> None:
        frame: Any = self.axes.bbox  # pyright: ignore[reportOptionalMemberAccess]
        taken: list[Any] = []
        for text in self._texts:
            text.set_visible(True)
            for across, up in _CORNERS:
                text.xyann = _GAP * across, _GAP * up
                text.set(ha=("center", "left", "right")[across], va=("center", "bottom", "top")[up])
                box = text.get_window_extent(renderer).padded(1)
                if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken):
                    taken.append(box)
                    break
            else:
                text.set_visible(False)


class _Spaced(Locator):
    """Those of some positions that there is room for, with the earlier ones preferred."""

    def __init__(self, positions: np.ndarray) -> None:
        self._positions = positions

    def __call__(self) -> Any:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        pixels = axis.axes.bbox.width if axis.axis_name == "x" else axis.axes.bbox.height
        least = _LINE * _TICK_SIZE * axis.figure.dpi / 72 * (high - low) / pixels
        kept = np.empty(0)
        for position in self._positions[(self._positions >= low) & (self._positions <= high)]:
            if (np.abs(kept - position) >= least).all():
                kept = np.append(kept, position)
        return np.sort(kept)


class _Named(Formatter):
    def __init__(self, positions: np.ndarray, names: Sequence[str] | np.ndarray) -> None:
        # Ticks are made anew as the view changes, so `parse_math` cannot be set on them.
        self._names = {float(at): name.replace("$", r"\$") for at, name in zip(positions, names, strict=True)}

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self._names.get(float(x), "")


def name_ticks(axis: Axis, positions: np.ndarray, names: Sequence[str] | np.ndarray) -> None:
    """As many as there is room for, with the earlier ones preferred."""
    axis.set_major_locator(_Spaced(positions))
    axis.set_major_formatter(_Named(positions, names))
    axis.set_tick_params(labelsize=_TICK_SIZE, labelrotation=90 * (axis.axis_name == "x"), length=2)  # pyright: ignore[reportAttributeAccessIssue]
