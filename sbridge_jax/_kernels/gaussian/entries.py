"""The entries -|x_i - y_j|²/2 of the log kernel."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._jax import control, hardware
from ..._jax.batching import batch_max
from ..._numerics.arrays import Flag, dot
from ..._numerics.reductions import any_of

Points = Float[Array, "_ d"]
Entries = Float[Array, "_ _"]

FEW_AXES = 4  # up to this many, differences are as fast as a matrix product


@jax.custom_jvp
def log_gaussian(x: Points, y: Points, wide: Float[Array, "_ m"] | None = None) -> Entries:
    """Every entry, in the fastest way that is accurate. A caller with many tiles of x passes `widened(y)`."""
    if x.shape[1] <= FEW_AXES:
        return by_differences(x, y)
    wide = widened(y) if wide is None else wide
    return control.cond(cancels(x, wide), lambda: by_differences(x, y), lambda: by_product(x, wide))


@log_gaussian.defjvp
def _differentiate(primals: tuple, tangents: tuple) -> tuple[Entries, Entries]:
    # Matrix products, so that no derivative holds an (n, m, d) array.
    x, y, _ = primals
    dx, dy, _ = tangents
    from_x = dot(with_columns(dx, -(x * dx).sum(axis=1)), with_columns(y, 1).T)
    # The barrier keeps reverse mode from transposing the large matrix rather than the small one.
    from_y = dot(with_columns(x, 1), lax.optimization_barrier(with_columns(dy, -(y * dy).sum(axis=1)).T))
    return log_gaussian(*primals), from_x + from_y


def cancels(x: Points, wide: Float[Array, "_ m"]) -> Flag:
    """Whether `by_product` would lose half of the digits, for any member of a batch."""
    limit = float(jnp.finfo(x.dtype).eps) ** -0.5
    return batch_max(any_of(jnp.concatenate([(x**2).sum(axis=1), -2 * wide[-1]]) > limit)[0])


def widened(y: Points) -> Float[Array, "_ m"]:
    """The right-hand factor of `by_product`."""
    return with_columns(y, 1, -(y**2).sum(axis=1) / 2).T


def by_product(x: Points, wide: Float[Array, "_ m"]) -> Entries:
    """x·y - |x|²/2 - |y|²/2."""
    return dot(with_columns(x, -(x**2).sum(axis=1) / 2, 1), wide)


def by_differences(x: Points, y: Points) -> Entries:
    if x.shape[1] <= FEW_AXES:
        first, *others = ((x[:, k, None] - y[None, :, k]) ** 2 for k in range(x.shape[1]))
        return -sum(others, first) / 2
    if hardware.sizes().waits_for_host:
        # An accelerator's compiler fuses this, and never holds the differences.
        return -((x[:, None] - y[None]) ** 2).sum(axis=2) / 2

    # A few axes at a time, added in place: memory is reserved for this even when it does not run.
    def in_groups(points: Points) -> Array:
        padded = jnp.pad(points, ((0, 0), (0, -points.shape[1] % FEW_AXES)))
        return padded.reshape(len(points), -1, FEW_AXES).swapaxes(0, 1)

    def add(total: Entries, group: tuple[Points, Points]) -> tuple[Entries, None]:
        return total + by_differences(*group), None

    return control.scan(add, jnp.zeros((len(x), len(y)), x.dtype), (in_groups(x), in_groups(y)))[0]


def with_columns(points: Points, *columns: Array | int) -> Float[Array, "_ _"]:
    return jnp.column_stack([points, *(jnp.full(len(points), column, points.dtype) for column in columns)])
