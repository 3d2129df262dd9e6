"""The arguments of a bridge's readouts, from what users pass to arrays in the bridge's own order."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from .._inputs.alignment import with_coordinates
from .._inputs.calendar import Calendar, as_elapsed
from .._inputs.conversion import as_float, as_instants
from .._inputs.labels import Axes, Labels, culprit, is_of, labels_of, listed, on_sites, pandas, with_labels
from .._inputs.snapshots import Cloud, Grid, Snapshot
from .._jax.eager import as_array, on_host
from .._numerics.compensated import Compensated
from .._references.laws import path_law


class PerSite(NamedTuple):
    """Values for the sites of one snapshot, and what is needed to give a result the same form."""

    columns: Any  # of shape (sites, k)
    trailing: tuple[int, ...]  # the shape that k came from
    labels: Axes | None  # of those axes, if the result is to be labelled
    in_xarray: bool = False

    def result(self, columns: Any, sites: Axes, shape: tuple[int, ...]) -> Any:
        values = on_host(columns).reshape(*shape, *self.trailing)
        if self.labels is None or isinstance(values, Tracer):
            return as_array(values)
        return with_labels(
            values, (*sites, *self.labels), self.in_xarray or len(shape) > 1 < len(values.shape) - 1
        )


class Groups(NamedTuple):
    codes: np.ndarray  # of each site
    names: Any  # a pandas index

    def indicators(self, chosen: slice = slice(None)) -> np.ndarray:
        return self.codes[:, None] == np.arange(len(self.names))[None, chosen]


def is_text(values: Any) -> bool:
    """Whether these are names or categories, even if they could be read as numbers."""
    if isinstance(values, Mapping):
        values = pandas().Series(values)
    if is_of(getattr(values, "dtype", None), "pandas", "CategoricalDtype"):
        return True
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)) or is_of(
        values, "torch", "Tensor"
    ):
        return False
    plain = np.asarray(values)
    return plain.dtype.kind in "SUT" or (
        plain.dtype == object and any(isinstance(each, str) for each in plain.flat)
    )


def path_count(num: Any, start: Any) -> int:
    if operator.index(num) < 1:
        raise ValueError(f"num must be at least 1, not {num}.")
    if start is not None and (given := len(jax.tree.leaves(start)[0])) not in (1, num):
        raise ValueError(f"start has {given} rows. It must have one, or one for each of {num} paths.")
    return operator.index(num)


class Reader(NamedTuple):
    snapshots: tuple[Snapshot, ...]
    law: Any
    dtype: Any
    calendar: Calendar | None

    def counted(self, k: int, name: str) -> int:
        """Of a snapshot, counted from the start."""
        count = len(self.snapshots)
        if not -count <= operator.index(k) < count:
            raise IndexError(f"{name} = {k} is out of range: there are {count} snapshots.")
        return operator.index(k) % count

    def times(self, t: Any, name: str = "t") -> Compensated:
        if isinstance(t, Compensated):
            return t.astype(self.dtype)
        return as_instants(as_elapsed(t, self.calendar, name), name, self.dtype)

    def path_times(self, times: Any) -> Compensated:
        moments = self.times(times, "times")
        if moments.rounded.ndim != 1:
            raise ValueError(f"times must be a vector, but has shape {moments.rounded.shape}.")
        return moments

    def time(self, t: Any) -> Compensated:
        t = self.times(t)
        if t.rounded.shape != ():
            raise ValueError(
                f"t must be a scalar, but has shape {t.rounded.shape}. For several times use jax.vmap."
            )
        return t

    @property
    def coordinates(self) -> Labels | None:
        return next(
            (each.labels.coordinates for each in self.snapshots if each.labels and each.labels.coordinates),
            None,
        )

    def placed(self, place: Any, name: str) -> Any:
        """A cloud or a grid, in the snapshots' coordinates."""
        if place.dimension != (dimension := self.snapshots[0].dimension):
            raise ValueError(f"{name} has dimension {place.dimension}, but the snapshots have {dimension}.")
        place = with_coordinates(place, self.coordinates, name, "the snapshots")
        return jax.tree.map(lambda leaf: leaf if leaf.dtype == self.dtype else leaf.astype(self.dtype), place)

    def points(self, points: Any, name: str = "points") -> Cloud:
        path_law(self.law).in_space()
        return self.cloud(points, name)

    def cloud(self, points: Any, name: str = "points") -> Cloud:
        if np.ma.is_masked(points):
            raise ValueError(f"{name} has a masked entry, which has no meaning here. Leave that point out.")
        return self.placed(points if isinstance(points, Cloud) else Cloud(points), name).unlabelled()

    def grid(self, grid: Any) -> Grid:
        path_law(self.law).in_space()
        if is_of(grid, "xarray", "DataArray") and grid.ndim > 1:
            grid = Grid(grid)
        elif not isinstance(grid, Grid):
            axes = grid if isinstance(grid, tuple | list) and np.ndim(grid[0]) else (grid,)
            mass = np.ones([len(axis) for axis in axes], self.dtype)
            if len(axes) > 1 and all(is_of(axis, "xarray", "DataArray") and axis.name for axis in axes):
                named = [Labels(pandas().Index(np.asarray(axis), name=axis.name)) for axis in axes]
                mass = with_labels(mass, tuple(named), as_xarray=True)
            grid = Grid(mass, *axes)
        return self.placed(grid, "grid").unlabelled()

    def site_labels(self, k: int) -> Axes:
        snapshot = self.snapshots[k]
        return snapshot.labels.axes if snapshot.labels else (None,) * snapshot.mass.ndim

    def _in_order(self, array: Any, given: Axes | None, k: int, name: str, lookup: bool) -> tuple[Any, Axes]:
        """A `lookup` may have any other labels too. Anything else may have those of other snapshots."""
        snapshot = self.snapshots[k]
        spare = lookup
        if given and given[0] and not lookup and len(given[0]) > snapshot.mass.size:
            known = [flat for each in self.snapshots if each.labels and (flat := each.labels.flat())]
            spare = bool(np.any([flat.find(given[0]) >= 0 for flat in known], axis=0).all())
        array, axes = on_sites(array, given, snapshot.labels, name, f"snapshot {k}", spare)
        if given and snapshot.mass.ndim > 1 and array.shape == (snapshot.mass.size,):
            array, axes = array.reshape(snapshot.mass.shape), self.site_labels(k)
        if array.shape[: snapshot.mass.ndim] != snapshot.mass.shape:
            raise ValueError(
                f"{name} has shape {array.shape}, but that snapshot's mass has shape {snapshot.mass.shape}."
            )
        return array, axes

    def per_site(self, values: Any, k: int, name: str, *, lookup: bool, masked: float | None) -> PerSite:
        """Numbers, for each site of snapshot `k`. A labelled one that is not finite is refused."""
        if isinstance(values, Mapping):
            values = pandas().Series(values)
        if is_text(values):
            raise TypeError(
                f"{name} holds names, not numbers. Use expect or table, or compare it with one name."
            )
        given, mass = labels_of(values), self.snapshots[k].mass
        array, axes = self._in_order(on_host(as_float(values, name, masked)), given, k, name, lookup)
        trailing = array.shape[mass.ndim :]
        if isinstance(array, np.ndarray) and isinstance(mass := on_host(mass), np.ndarray):
            bad = ~np.isfinite(array)
            counts = (mass > 0).reshape(mass.shape + (1,) * len(trailing))
            if words := culprit(array, bad & counts, given and axes):
                raise ValueError(f"{name} must be finite.{words}")
            array = np.where(bad & ~counts, 0, array)
        labels = given and axes[len(axes) - len(trailing) :]
        return PerSite(array.reshape(mass.size, -1), trailing, labels, is_of(values, "xarray", "DataArray"))

    def groups(self, by: Any, k: int, name: str) -> Groups:
        """Those that occur in snapshot `k`, in the order of their categories, or else sorted."""
        pd = pandas()
        by = pd.Series(by) if isinstance(by, Mapping) else by
        flat = by if is_of(by, "pandas", "Series", "Categorical", "Index") else np.ravel(by)
        codes, names = pd.factorize(flat, sort=True)
        codes, axes = self._in_order(codes.reshape(np.shape(by)), labels_of(by), k, name, lookup=True)
        if codes.size != self.snapshots[k].mass.size:
            raise ValueError(f"{name} must have one name for each site, but has shape {codes.shape}.")
        if ((codes < 0) & (np.asarray(self.snapshots[k].mass) > 0)).any():
            missing = (codes < 0) & (np.asarray(self.snapshots[k].mass) > 0)
            words = culprit(np.full(codes.shape, np.nan), missing, axes or (None,) * codes.ndim)
            raise ValueError(f"{name} must give every site a group.{words}")
        used, codes = np.unique(codes.ravel(), return_inverse=True)
        if used[0] < 0:
            used, codes = used[1:], (codes - 1).clip(0)
        return Groups(codes, pd.Index(np.asarray(names)[used], name=getattr(by, "name", None)))

    def states(self, start: Any) -> Any:
        """The indices of some states of the first snapshot, given by their labels if they have any."""
        labels, size = self.site_labels(0)[0], self.snapshots[0].mass.size
        if labels and not (labels.are_default or (labels.index.dtype.kind != "i" and not is_text(start))):
            wanted = Labels(pandas().Index(np.ravel(start)))
            if ((rows := labels.find(wanted)) < 0).any():
                raise ValueError(
                    f"start has {listed(wanted.index[rows < 0])}, which the first snapshot lacks."
                )
            return rows.astype(np.int32)
        rows = start.ravel() if isinstance(start, Tracer) else np.ravel(start)
        if rows.dtype.kind not in "iu" or (
            isinstance(rows, np.ndarray) and not ((rows >= 0) & (rows < size)).all()
        ):
            raise ValueError(f"start must hold the labels of states, or their indices from 0 to {size - 1}.")
        return rows.astype(np.int32)

    def starting_points(self, start: Any) -> Cloud:
        """One point may come without its leading axis."""
        if not isinstance(start, Cloud):
            if np.ndim(start) == 0 or (np.ndim(start) == 1 and self.snapshots[0].dimension > 1):
                start = (
                    start.to_frame().T if is_of(start, "pandas", "Series") else as_float(start, "start")[None]
                )
            start = Cloud(start)
        return self.placed(start, "start")

    def sites_at(self, start: Cloud, in_cells: bool) -> np.ndarray:
        """The sites of the first snapshot at these points, or if `in_cells` whose cells hold them."""
        from scipy.spatial import KDTree  # noqa: PLC0415 (slow to import)

        sites = np.asarray(self.snapshots[0].sites().points(), float)
        tree = KDTree(sites)
        distances, rows = tree.query(np.asarray(start.points, float))
        if in_cells:
            grid: Any = self.snapshots[0]
            found = np.asarray(grid.with_mass(np.ones_like(grid.mass.ravel())).density(start)) > 0
        else:
            found = distances <= np.finfo(self.dtype).eps * np.abs(sites).max()
        if not np.all(found):
            where = "in the cells" if in_cells else "at the sites"
            raise ValueError(
                f"Under this reference paths can start only {where} of the first snapshot, and point "
                f"{np.argmin(found)} of start is not."
            )
        return np.asarray(rows, np.int32)
