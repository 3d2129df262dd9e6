"""What differs between a CPU, an accelerator and a mesh of devices. No result depends on it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jaxtyping import Array


class Sizes(NamedTuple):
    dense: int  # the most entries of a Gaussian kernel that is held in memory
    tile: int  # the most numbers in one tile of a computation that is cut up to save memory
    strip: int  # the most entries in one strip of rows of a streamed kernel
    height: int  # and the most rows
    coarsened: int  # the fewest points for which a coarse start of a held kernel repays its own sweeps
    lattice: float  # the fewest pairs of points for which the lattice pass repays compiling it
    waits_for_host: bool  # at each branch and each test of a loop, though not in a loop of fixed length


# A CPU wants tiles that fit its cache, and an accelerator few launches. The lattice pass takes one block at a
# time, and an accelerator would wait for the host at each.
CPU = Sizes(
    dense=2**26, tile=2**20, strip=2**24, height=128, coarsened=1500, lattice=2.0**28, waits_for_host=False
)
ACCELERATOR = Sizes(
    dense=2**28, tile=2**24, strip=2**27, height=2048, coarsened=8192, lattice=math.inf, waits_for_host=True
)

# A sweep of up to this many terms takes no more than a few waits, so several run between two tests.
_BRIEF_TERMS = 2**27
_INNER_ITERATIONS = 4  # half of these are wasted at the end of each stage


def sizes() -> Sizes:
    """For the program that is being traced."""
    return CPU if platform() == "cpu" else ACCELERATOR


def inner_iterations(terms: float | int) -> int:
    """How many steps of this many terms a loop should take between two tests of its condition."""
    return _INNER_ITERATIONS if sizes().waits_for_host and terms <= _BRIEF_TERMS else 1


def stored(*arrays: Array) -> tuple[Array, ...]:
    """Finite arrays of one shape, written to memory by one kernel.

    XLA's CPU compiler would otherwise compute them again for each entry of a matrix that they are broadcast
    to. It does not do so with a remainder, and this one changes nothing.
    """
    if sizes().waits_for_host:
        return arrays
    return tuple(lax.rem(jnp.stack(arrays), np.array(np.inf, arrays[0].dtype)))


def platform() -> str:
    device = jax.default_device.value
    return jax.default_backend() if device is None else getattr(device, "platform", device)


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


def device_count(*arguments: Any) -> int:
    """Among which `on_each_device` would share out a function of these pytrees."""
    mesh = _mesh_of(*jax.tree.leaves(arguments))
    return math.prod(mesh[0].shape[name] for name in mesh[1]) if mesh else 1


def on_each_device(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(axes, *arguments)`, with a whole copy of each on every device along the mesh's free `axes`.

    With no mesh there are none. The function must leave the same result on every device.
    """
    if (found := _mesh_of(*jax.tree.leaves(arguments))) is None:
        return function((), *arguments)
    mesh, axes = found
    whole = jax.P()
    return jax.shard_map(
        functools.partial(function, axes),
        mesh=mesh,
        in_specs=whole,
        out_specs=whole,
        axis_names=frozenset(axes),
        check_vma=False,
    )(*arguments)


def _mesh_of(*arrays: Array) -> tuple[AbstractMesh, tuple[str, ...]] | None:
    """The mesh that the arrays live on, and the axes that no enclosing `shard_map` has taken."""
    for mesh in (jax.typeof(array).sharding.mesh for array in arrays):
        kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
        if free := tuple(name for name, kind in kinds if kind != AxisType.Manual and mesh.shape[name] > 1):
            return mesh, free
    return None
