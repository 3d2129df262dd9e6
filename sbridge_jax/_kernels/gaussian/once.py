"""The Gaussian kernel applied once, from a snapshot to the places that a readout asks about."""

import math

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from ..._inputs.sites import Lattice, Sites
from ..._jax.rules import may_be_differentiated
from ..._numerics.arrays import Vector
from ..._numerics.logs import log_mass
from ..._numerics.tiles import map_tiles
from ..logsum import with_mass
from .choice import gaussian
from .entries import Points, log_gaussian
from .passes import gaussian_pass
from .separable import Separable

_FEW_CELLS = 2**13  # up to this many, a sum over all of them does not repay compiling a pass
_POINTS_IN_A_BLOCK = 32
_CELLS_IN_A_BLOCK = 16


def log_apply(x: Sites, y: Sites, potential: Vector, mass: Vector) -> Float[Array, " n"]:
    """`gaussian(x, y).log_apply(potential, mass)`."""
    if isinstance(y, Lattice) and not isinstance(x, Lattice) and len(y.axes) > 1 and y.size > _FEW_CELLS:
        return with_mass(Partial(_from_lattice, x.points(), y), potential, mass)
    kernel = gaussian(x, y)
    if isinstance(kernel, Separable) and not may_be_differentiated():
        return kernel.sweeper(shared=False).log_sum(potential + log_mass(mass))
    return kernel.log_apply(potential, mass)


def _from_lattice(points: Points, lattice: Lattice, log_weight: Vector) -> Float[Array, " n"]:
    """A pass along the first axis to each point's own coordinate, and then a sum over the lines."""
    first, *others = lattice.axes
    lines = log_weight.reshape(len(first), -1)
    across = Lattice(tuple(others)).points()
    cell_blocks = math.ceil(len(first) / _CELLS_IN_A_BLOCK)

    def at(tile: Points) -> Vector:
        options = (math.ceil(len(tile) / _POINTS_IN_A_BLOCK), cell_blocks), (len(tile), len(first))
        passed = gaussian_pass(lines, tile[:, 0], first, None, options)
        return jax.nn.logsumexp(passed + log_gaussian(tile[:, 1:], across), axis=1)

    order = jnp.argsort(points[:, 0])
    return map_tiles(at, points[order], lines.shape[1])[jnp.argsort(order)]
