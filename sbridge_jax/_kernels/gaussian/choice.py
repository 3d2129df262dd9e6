"""Which form of the Gaussian kernel suits which sites."""

import math

from ..._inputs.sites import Lattice, Sites
from ..._jax import hardware
from ..._jax.module import replaced
from .base import Gaussian
from .pointwise import Pointwise
from .separable import Separable
from .streamed import Streamed


def gaussian(x: Sites, y: Sites) -> Gaussian:
    """The fastest form of the kernel between two sets of sites."""
    kernel = whole_gaussian(x, y)
    too_large = isinstance(kernel, Pointwise) and x.size * y.size > hardware.sizes().dense
    return Streamed.between(x, y) if too_large else kernel


def starts_to_stream(shape: tuple[int, int], padded: tuple[int, int]) -> bool:
    """Whether padding would make a kernel between clouds too large to hold."""
    return math.prod(shape) <= hardware.sizes().dense < math.prod(padded)


def as_frozen(kernel: Gaussian, frozen: Gaussian) -> Gaussian | None:
    """`frozen`, which differs from `kernel` only in its derivative, if `Frozen` takes its form."""
    if isinstance(kernel, Streamed):
        return replaced(frozen, orders=kernel.orders)
    return frozen if isinstance(frozen, Pointwise) else None


def whole_gaussian(x: Sites, y: Sites, block: int | None = None) -> Pointwise | Separable:
    """A form that needs no preparation, for a kernel that is applied once. `block` is `Separable`'s."""
    if isinstance(x, Lattice) and isinstance(y, Lattice) and len(x.axes) > 1:
        return Separable(x, y, block)
    return Pointwise(x, y)
