"""Brownian motion under a potential: the choice of its lattice and of its time steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy import sparse
from scipy.sparse import csgraph

from ..._inputs.conversion import repair
from ..._inputs.failures import Fault, Status
from ..._inputs.limits import TooLarge, check_memory
from ..._inputs.snapshots import Grid, Snapshot
from ..._jax.eager import seen
from ..._kernels.walk import Field, Layout, Walk
from ..._numerics.arrays import Flag, Scalar, Vector
from ..._numerics.logs import reach
from .killed_transition import KilledTransition

# The spread of a step, in nodes. A sampled Gaussian's variance is then off by 2e-4, and by 4e-3.
_SPREAD, _LEAST_SPREAD = 0.8, 0.68
_FEWEST_STEPS = 16  # with which a path can turn round a wall smoothly
_STEP_REACH, _MARGIN = 5.5, 2.3  # in spreads of one step, and of the whole time
_SPLITTING_ERROR = 1e-3  # in the log kernel, where the potential is steepest

_COARSE = (
    "Brownian's resolution does not suit this potential, epsilon and duration. "
    "sb.resolution(marginals, reference, times) gives one that does."
)

_SHORTFALL = 0.8  # a given layout serves while it has this share of what would be chosen


def checked_potential(potential: Field) -> tuple[Field, Fault]:
    valid = seen(potential) > -np.inf
    fault = Fault(~valid.all(), Status.invalid_reference, "potential holds NaN or -inf.")
    return repair(potential, valid, 0), fault


def as_layouts(resolution: Any) -> tuple[Layout, ...]:
    if not (isinstance(resolution, Sequence) and all(isinstance(each, Layout) for each in resolution)):
        raise TypeError(
            "Brownian's resolution must be the result of sb.resolution(marginals, reference, times)."
        )
    return tuple(resolution)


def _grid(snapshots: Sequence[Snapshot], potential: Field) -> Grid:
    for snapshot in snapshots:
        if not isinstance(snapshot, Grid):
            raise ValueError(
                "A potential or walls need every snapshot to be a Grid. Bin the points into its cells."
            )
        if snapshot.mass.shape != potential.shape:
            raise ValueError(
                f"A grid has shape {snapshot.mass.shape}, but the potential or walls have {potential.shape}."
            )
    assert isinstance(snapshots[0], Grid)
    return snapshots[0]


def _spacings(grid: Grid, noise: Scalar) -> Float[Array, " d"]:
    axes = grid.sites(grid.corner()).axes
    return jnp.stack([axis[-1] / (len(axis) - 1) if len(axis) > 1 else noise / 4 for axis in axes])


class _Needs(NamedTuple):
    noise: Float[Array, " d"]  # over the whole time, in cells
    steps: Scalar  # for accuracy, if the lattice were as fine as that takes

    def most_steps(self, split: int) -> Scalar:
        return (self.noise.min() * split / _SPREAD) ** 2

    def met_by(self, layout: Layout, walls: bool) -> Flag:
        steps, longest, margin, split = layout
        noise = self.noise * split
        wanted = jnp.minimum(self.steps, self.most_steps(split))
        return (
            (noise.min() >= _LEAST_SPREAD * math.sqrt(steps))
            & (2.5 * steps >= jnp.maximum(wanted, jnp.minimum(self.steps, _FEWEST_STEPS)))
            & (longest >= _SHORTFALL * _STEP_REACH * noise.max() / math.sqrt(steps))
            & (layout.reflects if walls else margin >= _SHORTFALL * _MARGIN * noise.max())
        )

    def layout(self, distance: float, slack: float, walls: bool) -> Layout:
        """For paths of up to `distance` cells along an axis. The noise may change by the factor `slack`."""
        low = float(self.noise.min()) / slack
        high = float(self.noise.max()) * slack
        wanted = max(2.0, min(float(self.steps) * slack, 1e12))
        split = math.ceil(min(_SPREAD * math.sqrt(min(wanted + 1, _FEWEST_STEPS)) / max(low, 1e-12), 1e9)) | 1
        steps = 2 * max(1, min(math.ceil(wanted / 2), int((low * split / _SPREAD) ** 2 / 2)))
        longest = split * (_STEP_REACH * high / math.sqrt(steps) + 1.2 * distance / steps)
        return Layout(steps, math.ceil(longest), 0 if walls else math.ceil(_MARGIN * high * split), split)


@jax.jit
def _needs(grid: Grid, potential: Field, epsilon: Scalar, duration: Scalar) -> _Needs:
    grid, potential, epsilon, duration = lax.stop_gradient((grid, potential, epsilon, duration))
    spread = jnp.sqrt(epsilon * duration)
    walls = potential == jnp.inf
    noise = spread / jnp.abs(_spacings(grid, spread))
    killing = jnp.where(walls, 0, potential) * duration
    # The error of splitting, times the square of the number of steps, for a path across half the grid.
    error = jnp.zeros_like(spread)
    for axis, count in enumerate(potential.shape):
        slope, bend = (jnp.abs(jnp.diff(killing, order, axis)).max(initial=0) for order in (1, 2))
        error += (slope * noise[axis]) ** 2 / 24 + bend * (count**2 / 4 + noise[axis] ** 2) / 12
    return _Needs(noise, jnp.where(walls.any(), jnp.inf, jnp.sqrt(error / _SPLITTING_ERROR)))


def _longest_way(open_cells: np.ndarray) -> float:
    """About the longest of the shortest ways between open cells, by going to the farthest cell twice."""
    index = np.arange(open_cells.size).reshape(open_cells.shape)
    sides = [np.moveaxis(index, axis, 0) for axis in range(index.ndim)]
    pairs = np.hstack([np.stack([side[:-1].ravel(), side[1:].ravel()]) for side in sides])
    pairs = pairs[:, open_cells.ravel()[pairs].all(axis=0)]
    graph = sparse.csr_array(
        (np.ones(pairs.shape[1]), tuple(pairs.astype(np.int32))), shape=(index.size,) * 2
    )
    rooms = csgraph.connected_components(graph, directed=False)[1]
    distances = np.zeros(index.size)
    for _ in range(2):
        order = np.argsort(-distances)
        seeds = order[np.unique(rooms[order], return_index=True)[1]]
        distances = csgraph.dijkstra(graph, directed=False, indices=seeds, min_only=True)
    return float(distances.max())


def layouts(
    snapshots: Sequence[Snapshot],
    potential: Field,
    walls: bool,
    epsilon: Scalar,
    durations: Vector,
    spare: Any,
) -> tuple[Layout, ...]:
    """One for each interval, from concrete values."""
    needs = [_needs(_grid(snapshots, potential), potential, epsilon, duration) for duration in durations]
    if isinstance(spare, tuple) and all(
        need.met_by(old, walls) for need, old in zip(needs, spare, strict=True)
    ):
        return spare
    # A path goes round whatever would cost it more than any detour, so that counts as a wall.
    heights = np.asarray(potential, float) - min(float(potential.min()), 1e30)
    ridges = heights * float(durations.max()) > max(heights.shape) ** 3 / float(needs[0].noise.min()) ** 2
    distance = max(*potential.shape, _longest_way(~ridges) if ridges.any() else 0)
    return tuple(need.layout(float(distance), 1.0 if spare is None else 1.15, walls) for need in needs)


def check_size(
    chosen: Sequence[Layout], snapshots: Sequence[Snapshot], potential: Field, most: Any, max_bytes: Any
) -> None:
    _grid(snapshots, potential)
    if len(chosen) != len(snapshots) - 1:
        raise ValueError(f"resolution is for {len(chosen) + 1} snapshots, but there are {len(snapshots)}.")
    if (terms := max(layout.terms(potential.shape) for layout in chosen)) > most:
        raise TooLarge(
            f"Under this potential the kernel would add up {terms:.2g} terms, more than max_terms = "
            f"{most:.2g}. Use cells nearer in size to a quarter of √(epsilon · duration), or raise the limit."
        )
    numbers = max(layout.numbers(potential.shape) for layout in chosen)
    check_memory(numbers, potential.dtype, max_bytes, "Use fewer cells, or a smaller epsilon")


def connect(
    start: Snapshot,
    end: Snapshot,
    potential: Field,
    walled: bool,
    epsilon: Scalar,
    duration: Scalar,
    layout: Layout,
) -> tuple[KilledTransition, list[Fault]]:
    grid = _grid([start, end], potential)
    noise = jnp.sqrt(epsilon * duration)
    spacings = _spacings(grid, noise)
    walls = potential == jnp.inf
    even = jnp.stack(
        [
            (
                jnp.abs(axis - spacing * jnp.arange(len(axis), dtype=axis.dtype)) <= 0.01 * jnp.abs(spacing)
            ).all()
            for axis, spacing in zip(grid.sites(grid.corner()).axes, spacings, strict=True)
        ]
    )
    faults = [
        Fault(
            ~(even.all() & grid.matches(_grid([end], potential))),
            Status.invalid_points,
            "A potential or walls need every snapshot on one grid, with evenly spaced axes.",
        ),
        Fault(~_needs(grid, potential, epsilon, duration).met_by(layout, walled), Status.resolution, _COARSE),
    ]
    least = jnp.nan_to_num(lax.stop_gradient(potential).min(), posinf=0)
    killing = (jnp.where(walls, least, potential) - least) * (duration / layout.steps)
    killing = jnp.where(walls, jnp.inf, jnp.minimum(killing, reach(killing.dtype) ** 2))
    for axis in range(killing.ndim):
        killing = jnp.repeat(killing, layout.split, axis)
    nodes = spacings / layout.split
    spreads = noise / math.sqrt(layout.steps) / jnp.abs(nodes)
    kernel = Walk(jnp.pad(killing, layout.margin, "edge"), spreads, layout, potential.shape)
    level = jnp.log(jnp.abs(nodes) / (math.sqrt(2 * math.pi) * noise)).sum() + least * duration
    offsets = jnp.full(potential.size, epsilon * level), jnp.zeros(potential.size, level.dtype)
    return KilledTransition(
        kernel, offsets, epsilon, epsilon * duration, grid.corner(), nodes, least * duration
    ), faults
