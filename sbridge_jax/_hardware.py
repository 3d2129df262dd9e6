"""What differs between a CPU, an accelerator and a mesh of devices. No result depends on it."""

from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jaxtyping import Array

# The most entries of a kernel whose sweep is short beside an accelerator's wait for its host.
BRIEF = 2**26


class Sizes(NamedTuple):
    dense: int  # the most entries of a Gaussian kernel that is held in memory
    tile: int  # the most numbers in one tile of a computation that is cut up to save memory
    strip: int  # the most entries in one strip of rows of a streamed kernel
    height: int  # and the most rows
    burst: int  # brief steps of a loop between two tests of its condition


# A CPU wants tiles that fit its cache. An accelerator wants few launches, and waits for its host at each
# test of a loop's condition, though not within a loop of fixed length.
CPU = Sizes(dense=2**26, tile=2**20, strip=2**24, height=128, burst=1)
ACCELERATOR = Sizes(dense=2**28, tile=2**24, strip=2**27, height=2048, burst=4)


def sizes() -> Sizes:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def burst(brief: bool) -> int:
    return sizes().burst if brief else 1


def replicated(leaf: Any) -> Any:
    """A whole copy on each device, of an array whose type says that it is sharded.

    Snapshots are small beside their kernel, and it is the kernel's rows that are shared out.
    """
    if not isinstance(leaf, jax.Array) or not any((sharding := jax.typeof(leaf).sharding).spec):
        return leaf
    mesh = getattr(leaf, "sharding", sharding).mesh
    return jax.sharding.reshard(leaf, NamedSharding(mesh, jax.P()))


def beside(array: Array, other: Array) -> Array:
    """`array` on the mesh of `other`. One made from constants has none, which some operations refuse."""
    mesh = jax.typeof(other).sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, jax.P())) if mesh.explicit_axes else array


def mesh_of(*arrays: Array) -> tuple[AbstractMesh, tuple[str, ...]] | None:
    """The mesh that the arrays live on, and the axes that no enclosing `shard_map` has taken."""
    for mesh in (jax.typeof(array).sharding.mesh for array in arrays):
        kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
        if free := tuple(name for name, kind in kinds if kind != AxisType.Manual and mesh.shape[name] > 1):
            return mesh, free
    return None
