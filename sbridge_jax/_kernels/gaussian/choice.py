"""Which form of the Gaussian kernel suits which sites."""

from ..._inputs.sites import Lattice, Sites
from ..._jax import hardware
from .base import Gaussian
from .pointwise import Pointwise
from .separable import Separable
from .streamed import Streamed


def gaussian(x: Sites, y: Sites) -> Gaussian:
    """The fastest form of the kernel between two sets of sites."""
    kernel = whole_gaussian(x, y)
    too_large = isinstance(kernel, Pointwise) and x.size * y.size > hardware.sizes().dense
    return Streamed.between(x, y) if too_large else kernel


def if_held(kernel: Gaussian) -> Gaussian | None:
    return kernel if isinstance(kernel, Pointwise) else None


def whole_gaussian(x: Sites, y: Sites, block: int | None = None) -> Pointwise | Separable:
    """A form that needs no preparation, for a kernel that is applied once. `block` is `Separable`'s."""
    if isinstance(x, Lattice) and isinstance(y, Lattice) and len(x.axes) > 1:
        return Separable(x, y, block)
    return Pointwise(x, y)
