"""Snapshots: a population's distribution at one time."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from .._jax.eager import as_array, as_results, namespace, on_host, seen
from .._jax.module import Module, replaced
from .._jax.series import Series, grouped, shape_of, stacked
from .._numerics.arrays import Flag, Scalar
from .._numerics.compensated import UNKNOWN, Compensated
from .._numerics.padding import padded_stack, resized
from .._numerics.reductions import any_of, largest, total
from .conversion import as_coordinates, as_float, as_parameter, is_finite, repair
from .failures import Fault, Status
from .labels import Labelling, labels_of, realigned
from .rasters import on_axes
from .sites import Lattice, Scatter, Sites, cell_edges, cell_indices

_SAME_CELL = 1e-3  # of its width: more than rounding, and less than any shift that was meant
_NO_POSITIONS = "This needs positions, and a bare mass vector has none. Wrap it in sb.Grid or sb.Cloud."


class Snapshot(Module):
    """Masses, and the places that hold them."""

    mass: eqx.AbstractVar[Float[Array, "..."]]
    labels: eqx.AbstractVar[Labelling | None]
    growth: eqx.AbstractVar[Float[Array, " n"] | None]  # each site's rate, only while it is being solved
    paddable: eqx.AbstractClassVar[bool]  # each leaf has a row for each site, and the sites have no order

    @property
    @abc.abstractmethod
    def dimension(self) -> int:
        """The number of coordinates; zero for labelled states."""

    @abc.abstractmethod
    def sites(self, origin: Compensated | None = None) -> Sites:
        """The positions relative to `origin`, at the precision in which they were given."""

    @abc.abstractmethod
    def corner(self) -> Compensated:
        """The position of the first site."""

    @abc.abstractmethod
    def log_volumes(self) -> Float[Array, " n"]:
        """The size of each cell, in the order of `probabilities`."""

    @abc.abstractmethod
    def checked_positions(self, name: str) -> tuple["Snapshot", list[Fault]]: ...

    def density(self, points: "Cloud") -> Float[Array, " k"]:
        """The probability density at `points`, or NaN if there is no such thing."""
        return jnp.full_like(points.mass, jnp.nan)

    def unlabelled(self) -> "Snapshot":
        return self if self.labels is None else replaced(self, labels=None)

    def with_mass(self, mass: Float[Array, " n"]) -> "Snapshot":
        return replaced(self, mass=mass.reshape(self.mass.shape))

    def resized(self, size: int) -> "Snapshot":
        """Cut or padded, if it is `paddable`. Otherwise it must have that size."""
        if size == self.mass.size:
            return self
        sites = jax.tree.map(lambda leaf: resized(leaf, size, 0), replaced(self, mass=None))
        return replaced(sites, mass=resized(self.mass, size, mass=True))

    def probabilities(self) -> Float[Array, " n"]:
        """The masses, flattened and divided by their total."""
        # Dividing by the largest first keeps the total, and its square in derivatives, in range.
        mass = self.mass.ravel() / largest(self.mass.ravel())
        return mass / total(mass)

    def checked(self, name: str) -> tuple["Snapshot", list[Fault]]:
        """The faults in the values, and a copy in which placeholders stand for the faulty ones."""
        given = seen(self.mass)
        undefined, negative, occupied = any_of(~is_finite(given), given < 0, given > 0)
        faults = [
            Fault(undefined, Status.invalid_mass, f"The mass of {name} is not finite: it holds NaN or inf."),
            Fault(negative, Status.invalid_mass, f"The mass of {name} has a negative entry."),
            Fault(
                ~occupied, Status.invalid_mass, f"The mass of {name} is all zero: its total must be positive."
            ),
        ]
        mass = repair(self.mass, ~undefined & ~negative & occupied, 1)
        snapshot, more = self.checked_positions(name)
        return replaced(snapshot, mass=mass), faults + more


class Grid(Snapshot):
    """Mass in the cells of a rectangular grid of any dimension.

    Args:
        mass: what each cell holds, of shape `tuple(map(len, axes))`: counts, probabilities, or a
            density if the grid is even. A solve divides it by its total. Cells may be empty
            or masked.
        *axes: the cell centres along each axis, ascending or descending, not necessarily even. A labelled
            mass is aligned with them, and if there are none its own coordinates are the centres.

    >>> x = np.linspace(0, 1, 5)
    >>> sb.Grid(np.ones((5, 3)), x, x[:3]).mass.shape
    (5, 3)
    """

    mass: Float[Array, "..."]
    axes: tuple[Float[Array, " _"], ...]
    _remainders: tuple[Float[Array, " _"], ...] = eqx.field(repr=False)
    labels: Labelling | None = eqx.field(static=True, repr=False)
    growth: Float[Array, " n"] | None = eqx.field(repr=False)
    paddable: ClassVar[bool] = False

    def __init__(self, mass: Any, *axes: Any) -> None:
        self.labels = self.growth = None
        given, mass = labels_of(mass), as_float(mass, "Grid's mass", masked=0.0)
        if given is not None and not any(isinstance(axis, Tracer) for axis in axes):
            mass, axes, self.labels = on_axes(np.asarray(mass), given, axes)
        self.mass = as_array(mass)
        centres = [as_coordinates(axis, "Each of Grid's axes") for axis in axes]
        shapes = [axis.rounded.shape for axis in centres]
        if not axes or shapes != [(size,) for size in self.mass.shape] or self.mass.size == 0:
            raise ValueError(
                f"Grid's mass has shape {self.mass.shape} but its axes have shapes {shapes}. "
                "Pass one non-empty 1-D array of cell centres for each axis of the mass."
            )
        self.axes, self._remainders = zip(*centres, strict=True)

    @property
    def dimension(self) -> int:
        return len(self.axes)

    def sites(self, origin: Compensated | None = None) -> Lattice:
        if origin is None:
            return Lattice(self.axes)
        parts = map(Compensated, self.axes, self._remainders)
        return Lattice(tuple(axis.minus(origin.at(k)) for k, axis in enumerate(parts)))

    def corner(self) -> Compensated:
        return Compensated(*(jnp.stack([axis[0] for axis in part]) for part in (self.axes, self._remainders)))

    def centres(self) -> list[np.ndarray]:
        """Along each axis, with every digit that was given."""
        return [
            np.add(*parts, dtype=float) for parts in zip(*seen((self.axes, self._remainders)), strict=True)
        ]

    def volumes(self) -> np.ndarray:
        """Of the cells. An axis of one cell has no width."""
        widths = [
            np.abs(np.gradient(axis)) if len(axis) > 1 else np.full(1, np.inf) for axis in self.centres()
        ]
        return functools.reduce(np.multiply.outer, widths)

    def widths(self) -> list[Float[Array, " _"]]:
        """The cells' widths along each axis. An axis of one cell has none."""
        return [jnp.abs(jnp.diff(cell_edges(axis, jnp.inf))) for axis in self.sites(self.corner()).axes]

    def log_volumes(self) -> Float[Array, " n"]:
        return functools.reduce(jnp.add, jnp.ix_(*map(jnp.log, self.widths()))).ravel()

    def density(self, points: "Cloud") -> Float[Array, " k"]:
        corner = self.corner()
        edges = [cell_edges(axis, jnp.inf) for axis in self.sites(corner).axes]
        values = (self.probabilities() * jnp.exp(-self.log_volumes())).reshape(self.mass.shape)
        return jnp.pad(values, 1)[cell_indices(points.sites(corner), edges)]

    def matches(self, other: "Grid") -> Flag:
        """Whether a grid of the same shape has the same cells, to a thousandth of one."""
        corner = self.corner()
        axes = zip(self.sites(corner).axes, other.sites(corner).axes, self.widths(), strict=True)
        slack = [
            jnp.abs(mine - theirs) <= _SAME_CELL * jnp.nan_to_num(width, posinf=0) + UNKNOWN
            for mine, theirs, width in axes
        ]
        return jnp.concatenate(slack).all()

    def checked_positions(self, name: str) -> tuple["Grid", list[Fault]]:
        finite = ordered = np.True_
        for axis in map(Compensated, *seen((self.axes, self._remainders))):
            gaps = axis.at(slice(1, None)).minus(axis.at(slice(-1)))
            undefined, rises, falls = any_of(~is_finite(axis.rounded), gaps >= 0, gaps <= 0)
            finite = finite & ~undefined
            ordered = ordered & ~(rises & falls)
        faults = [
            Fault(
                ~finite, Status.invalid_points, f"The axes of {name} are not finite: they hold NaN or inf."
            ),
            Fault(~ordered, Status.invalid_points, f"Each of the axes of {name} must strictly rise or fall."),
        ]
        valid = finite & ordered
        axes = tuple(repair(axis, valid, np.arange(len(axis))) for axis in self.axes)
        remainders = tuple(repair(part, valid, 0) for part in self._remainders)
        return replaced(self, axes=axes, _remainders=remainders), faults


class Cloud(Snapshot):
    """Mass on scattered points.

    Args:
        points: shape `(n, d)`, or `(n,)` on a line. NumPy float64 points keep their precision in a
            float32 solve, so map coordinates far from the origin are safe.
        mass: shape `(n,)`, uniform by default. A solve divides it by its total. Pad ragged batches
            with zero mass at any finite coordinates. A point whose mass or any coordinate is masked has none.

    >>> sb.Cloud([0.0, 1.0, 2.0], mass=[2, 3, 5]).points.shape
    (3, 1)
    """

    points: Float[Array, "n d"]
    mass: Float[Array, " n"]
    _remainder: Float[Array, "n d"] = eqx.field(repr=False)
    labels: Labelling | None = eqx.field(static=True, repr=False)
    growth: Float[Array, " n"] | None = eqx.field(repr=False)
    paddable: ClassVar[bool] = True

    def __init__(self, points: Any, mass: Any = None) -> None:
        absent = None
        given, of_mass = labels_of(points), labels_of(mass)
        rows = given or of_mass
        coordinates = given[1] if given and len(given) > 1 else None
        self.labels = Labelling(rows[:1], coordinates) if rows else None
        self.growth = None
        if np.ma.is_masked(points) and points.ndim:
            absent = points.mask.reshape(len(points), -1).any(axis=1)
            points = points.data[np.where(absent, absent.argmin(), np.arange(len(points)))]
        parts = as_coordinates(points, "Cloud's points")
        shape = parts.rounded.shape
        if len(shape) not in (1, 2) or 0 in shape:
            raise ValueError(f"Cloud's points must have a non-empty shape (n, d) or (n,), not {shape}.")
        if len(shape) == 1:
            parts = as_results([on_host(part)[:, None] for part in parts], like=parts)
        self.points, self._remainder = parts
        if mass is None:
            mass = np.ones(shape[0], self.points.dtype)
        mass = as_float(mass, "Cloud's mass", masked=0.0)
        mass = as_array(realigned(mass, of_mass, rows and rows[:1], "Cloud's mass", "its points"))
        if mass.shape != shape[:1]:
            raise ValueError(f"Cloud's mass has shape {mass.shape}, but there are {shape[0]} points.")
        self.mass = (
            mass if absent is None else as_array(namespace(on_host(mass)).where(absent, 0, on_host(mass)))
        )

    @property
    def dimension(self) -> int:
        return self.points.shape[-1]

    def sites(self, origin: Compensated | None = None) -> Scatter:
        return Scatter(
            self.points if origin is None else Compensated(self.points, self._remainder).minus(origin)
        )

    def corner(self) -> Compensated:
        return Compensated(self.points, self._remainder).at(0)

    def exact_points(self) -> np.ndarray:
        """With every digit that was given."""
        return np.add(*seen((self.points, self._remainder)), dtype=float)

    def log_volumes(self) -> Float[Array, " n"]:
        raise ValueError("This needs cell volumes, and a Cloud has none. Use `cost`, or bin it into a Grid.")

    def checked_positions(self, name: str) -> tuple["Cloud", list[Fault]]:
        finite = ~any_of(~is_finite(seen(self.points)))[0]
        message = f"The points of {name} are not finite: they hold NaN or inf."
        cloud = replaced(
            self, points=repair(self.points, finite, 0), _remainder=repair(self._remainder, finite, 0)
        )
        return cloud, [Fault(~finite, Status.invalid_points, message)]


class States(Snapshot):
    """Mass on labelled states that have no positions. Users pass a bare vector."""

    mass: Float[Array, " n"]
    labels: Labelling | None = eqx.field(static=True, repr=False, default=None)
    growth: Float[Array, " n"] | None = eqx.field(repr=False, default=None)
    paddable: ClassVar[bool] = True

    @property
    def dimension(self) -> int:
        return 0

    def sites(self, origin: Compensated | None = None) -> Sites:
        raise ValueError(_NO_POSITIONS)

    def corner(self) -> Compensated:
        raise ValueError(_NO_POSITIONS)

    def log_volumes(self) -> Float[Array, " n"]:
        return jnp.zeros_like(self.mass)

    def checked_positions(self, name: str) -> tuple["States", list[Fault]]:
        return self, []


class Soft(Module):
    """A snapshot that the bridge may miss, at a cost of `penalty` · KL(marginal | mass).

    This is unbalanced transport, and suits noisy snapshots and outliers. With any soft snapshot totals
    matter: no mass is divided by its total, and plans are in the units of the masses. Under `Brownian` the
    same plan needs `reg = 2εh` and `reg_m = 2h · penalty` in POT.

    Args:
        snapshot: a `Grid`, a `Cloud` or a bare vector.
        penalty: in the units of `cost`. Mass is given up where moving it would cost several times this.
            `inf` matches the snapshot exactly.

    >>> noisy = sb.Soft(sb.Cloud([0.1, 0.9, 50.0]), penalty=1.0)
    >>> bridge = sb.solve([sb.Cloud([0.0, 1.0]), noisy], sb.Brownian(0.1))
    >>> np.asarray(bridge.plan().sum(axis=0), float).round(2).tolist()
    [1.0, 1.0, 0.0]
    """

    snapshot: Snapshot
    penalty: Scalar

    def __init__(self, snapshot: Any, penalty: Any) -> None:
        self.snapshot = as_snapshot(snapshot, "Soft's snapshot")
        self.penalty = as_parameter(penalty, "penalty")


def stack_of(snapshots: Sequence[Snapshot], size: int) -> Any:
    """Snapshots of one kind, `resized` and `stacked`."""
    if len(snapshots) == 1:
        return snapshots[0].resized(size)
    if not snapshots[0].paddable:
        return stacked(jax.tree.map(on_host, list(snapshots)))
    sites = jax.tree.map(
        lambda *leaves: padded_stack(leaves, size), *(replaced(each, mass=None) for each in snapshots)
    )
    return replaced(sites, mass=padded_stack([each.mass for each in snapshots], size, mass=True))


def as_series(snapshots: Sequence[Snapshot]) -> Series:
    """In few stacks: those of one kind are padded to the largest."""
    kinds = [(type(each), each.dimension) if each.paddable else shape_of(each) for each in snapshots]
    groups = grouped(kinds)
    alike = [[snapshots[index] for index in group] for group in groups]
    return Series(tuple(stack_of(each, max(one.mass.size for one in each)) for each in alike), groups)


def as_snapshot(value: Any, name: str) -> Snapshot:
    """Return a snapshot as it is, and a bare vector as `States`."""
    if isinstance(value, Snapshot):
        return value
    mass = as_float(value, name, masked=0.0)
    if mass.ndim != 1 or mass.size == 0:
        raise ValueError(
            f"{name} has shape {mass.shape}, but a bare array must be a non-empty vector of masses. "
            "Wrap points in sb.Cloud, and a raster in sb.Grid."
        )
    given = labels_of(value)
    return States(as_array(mass), Labelling(given) if given else None)
