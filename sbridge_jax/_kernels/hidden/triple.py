"""The kernel on three successive points. Its hidden index is the point before."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._jax import control
from ..._jax.module import replaced
from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import log_mass
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from ..base import Variants
from ..gaussian.entries import Points, by_differences
from ..gaussian.tree import Order
from .base import Message, States, Step
from .products import log_product

Features = Float[Array, "_ _ features"]

LEAST_SHARE = (
    1e-9  # of a group whose mean is worth dividing by it. Its square, in a derivative, stays in range
)


class Groups(NamedTuple):
    """How to split the choices of a third point, for each pair, into groups of points near one another."""

    number: int
    points: Points

    def members(self, chances: Float[Array, "pairs n"]) -> Float[Array, "pairs count n"]:
        """Each group is seeded where the most variance is left, so few likely points each get their own."""
        squares = -by_differences(*lax.stop_gradient((self.points, self.points)))

        def seed(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            nearest, group = state
            gaps = squares[jnp.argmax(chances * nearest, axis=1)]
            return jnp.minimum(gaps, nearest), jnp.where(gaps < nearest, index.astype(group.dtype), group)

        state = squares[jnp.argmax(chances, axis=1)], jnp.zeros_like(chances, jnp.int32)
        group = control.fori_loop(jnp.int32(1), jnp.int32(self.number), seed, state)[1]
        return jax.nn.one_hot(group, self.number, dtype=chances.dtype, axis=1)


class Grouped(NamedTuple):
    shares: Float[Array, "_ _ groups"]
    means: Float[Array, "_ _ groups features"]


class Triple(Step):
    """The kernel exp(behind + ahead + across), each a function of two of the points."""

    behind: Float[Array, "here before"]
    ahead: Float[Array, "after here"]
    across: Float[Array, "after before"]
    order: Order | None = None  # of the points here, if the triples are enough to take by products
    scale: Scalar | None = None  # of epsilon, in the messages of the loop

    @property
    def hidden_size(self) -> int:
        return self.behind.shape[-1]

    def hidden_weights(self, mass: Vector) -> Vector:
        return mass

    def _each_here(self, function: Callable, *arrays: Array, width: int = 0) -> Any:
        return map_tiles(lambda tile: jax.vmap(function)(*tile), arrays, self.across.size + width)

    def forward(self, message: Message, weights: Vector, mass: Vector) -> Message:
        behind, ahead, across = self._at_scale(message)
        return ahead + log_product(message + behind, across, weights, self.order).T

    def backward(self, message: Message, mass: Vector) -> Message:
        behind, ahead, across = self._at_scale(message)
        return behind + log_product((message + ahead).T, across.T, mass, self.order)

    def _at_scale(self, message: Message) -> tuple[Array, ...]:
        matrices = self.behind, self.ahead, self.across
        if self.scale is None:
            return matrices
        # The barrier stops the compiler from keeping a scaled copy of each matrix throughout a stage.
        scale, _ = lax.optimization_barrier((self.scale, message))
        return tuple(matrix / scale for matrix in matrices)

    def _means(self, across: Array, logits: Array, features: Features, groups: Groups) -> Grouped:
        def mean(row: Vector, values: Array) -> tuple[Array, Array]:
            chances = jax.nn.softmax(across + row[None], axis=1)
            if groups.number == 1:
                return jnp.ones_like(chances[:, :1]), dot(chances, values)[:, None]
            parts = chances[:, None] * groups.members(lax.stop_gradient(chances))
            shares = parts.sum(axis=2)
            return shares, dot(parts, values) / jnp.where(shares > LEAST_SHARE, shares, 1)[..., None]

        width = groups.number * (self.across.size + features[0].size)
        return Grouped(*self._each_here(mean, logits, features, width=width))

    def mean_behind(self, message: Message, weights: Vector, features: Features, groups: Groups) -> Grouped:
        """For each state at the end, the mean of features of the state at the start."""
        logits = message + self.behind + log_mass(weights)[None]
        return Grouped(*(part.swapaxes(0, 1) for part in self._means(self.across, logits, features, groups)))

    def mean_ahead(self, message: Message, mass: Vector, features: Features, groups: Groups) -> Grouped:
        """For each state at the start, the mean of features of the state at the end."""
        logits = (message + self.ahead).T + log_mass(mass)[None]
        return self._means(self.across.T, logits, features.swapaxes(0, 1), groups)

    def tempered(self, scale: Scalar) -> "Triple":
        return replaced(self, scale=scale)

    def variants(self) -> Variants:
        return Variants.only(self)

    def draw(self, key: PRNGKeyArray, state: States, message: Message, mass: Vector) -> States:
        by_here = (message + self.ahead).T + log_mass(mass)[None]
        by_before = self.across.T
        uniform = jax.random.uniform(key, state.site.shape, mass.dtype)
        draws = state.site, state.hidden, uniform
        after = map_tiles(lambda t: inverse_cdf(by_here[t[0]] + by_before[t[1]], t[2]), draws, len(mass))
        return States(after.chosen, state.site, state.log_probability + after.log_probability)
