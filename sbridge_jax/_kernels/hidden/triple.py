"""The kernel on three successive points. Its hidden index is the point before."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import Scalar, Vector, dot
from ..._numerics.logs import log_mass
from ..._numerics.sampling import inverse_cdf
from ..._numerics.tiles import map_tiles
from ..base import Variants
from ..dense import Dense
from .base import Message, States, Step

Features = Float[Array, "_ _ features"]


class Triple(Step):
    """The kernel exp(behind + ahead + across), each a function of two of the points. Applying it costs n³."""

    behind: Float[Array, "here before"]
    ahead: Float[Array, "after here"]
    across: Float[Array, "after before"]

    @property
    def hidden_size(self) -> int:
        return self.behind.shape[-1]

    def hidden_weights(self, mass: Vector) -> Vector:
        return mass

    def _each_here(self, function: Callable[..., Array], *arrays: Array, width: int = 0) -> Array:
        return map_tiles(lambda tile: jax.vmap(function)(*tile), arrays, self.across.size + width)

    def forward(self, message: Message, weights: Vector, mass: Vector) -> Message:
        across = Dense(self.across)
        return (
            self.ahead + self._each_here(lambda row: across.log_apply(row, weights), message + self.behind).T
        )

    def backward(self, message: Message, mass: Vector) -> Message:
        across = Dense(self.across.T)
        return self.behind + self._each_here(
            lambda row: across.log_apply(row, mass), (message + self.ahead).T
        )

    def _means(self, across: Array, logits: Array, features: Features) -> Features:
        def mean(row: Vector, values: Array) -> Array:
            return dot(jax.nn.softmax(across + row[None], axis=1), values)

        return self._each_here(mean, logits, features, width=features[0].size)

    def mean_behind(self, message: Message, weights: Vector, features: Features) -> Features:
        """For each state at the end, the mean of features of the state at the start."""
        logits = message + self.behind + log_mass(weights)[None]
        return self._means(self.across, logits, features).swapaxes(0, 1)

    def mean_ahead(self, message: Message, mass: Vector, features: Features) -> Features:
        """For each state at the start, the mean of features of the state at the end."""
        logits = (message + self.ahead).T + log_mass(mass)[None]
        return self._means(self.across.T, logits, features.swapaxes(0, 1))

    def tempered(self, scale: Scalar) -> "Triple":
        return jax.tree.map(lambda matrix: matrix / scale, self)

    def variants(self) -> Variants:
        return Variants.only(self)

    def draw(self, key: PRNGKeyArray, state: States, message: Message, mass: Vector) -> States:
        by_here = (message + self.ahead).T + log_mass(mass)[None]
        by_before = self.across.T
        uniform = jax.random.uniform(key, state.site.shape, mass.dtype)
        draws = state.site, state.hidden, uniform
        after = map_tiles(lambda t: inverse_cdf(by_here[t[0]] + by_before[t[1]], t[2]), draws, len(mass))
        return States(after.chosen, state.site, state.log_probability + after.log_probability)
