"""The bridge over one interval, after Korotin, Gushchin and Burnaev (arXiv:2310.01174).

With τ = εh, the law of the end y given the start x is proportional to exp(x·y / τ) v(y), and

    v(y) = Σ_k exp(β_k - source_k·y / τ) N(y; target_k, τ A_k).

So component k takes x to target_k + A_k (x - source_k), with the covariance τ A_k.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..._inputs.snapshots import Cloud
from ..._inputs.times import Moment
from ..._jax.module import Module
from ..._numerics.arrays import Scalar, einsum
from ..._numerics.compensated import Compensated
from ..._numerics.tiles import map_tiles
from ..._references.diffusion.base import brownian_step
from ..._references.laws import Advanced, Trip

Points = Float[Array, "n d"]
PerComponent = Float[Array, "k d"]


class Mixture(Module):
    """Starts are about `origin`, and ends about `origin + shift`."""

    log_weights: Float[Array, " k"]
    sources: PerComponent
    targets: PerComponent
    stretches: PerComponent  # the eigenvalues of A
    directions: Float[Array, "k d d"]  # its eigenvectors, as columns
    origin: Compensated
    shift: Float[Array, " d"]
    temperature: Scalar
    duration: Scalar

    def _components(self, z: Points, moment: Moment) -> tuple[Float[Array, "n k"], Float[Array, "n k d"]]:
        """Given the position, each one's log probability, and the drift over a whole interval under it."""
        gaps = einsum("nkd,kde->nke", z[:, None] - self.targets[None], self.directions)
        moves = einsum("kd,kde->ke", self.targets - self.sources, self.directions)[None]
        stretches = self.stretches[None]
        dilation = moment.remaining + moment.passed * stretches
        exponents = stretches * moves * (moment.remaining * moves + 2 * gaps) + (stretches - 1) * gaps**2
        constants = (self.targets * (self.targets / 2 - self.sources)).sum(axis=1)
        logs = (constants[None] + (exponents / dilation).sum(axis=2) / 2) / self.temperature
        logs += self.log_weights[None] - jnp.log(dilation).sum(axis=2) / 2
        drifts = (stretches * moves + (stretches - 1) * gaps) / dilation
        return jax.nn.log_softmax(logs, axis=1), einsum("nke,kde->nkd", drifts, self.directions)

    def _outset(self) -> Moment:
        return Moment(jnp.zeros_like(self.duration), jnp.ones_like(self.duration))

    def drift(self, moment: Moment, points: Cloud) -> Points:
        def at(z: Points) -> Points:
            logs, drifts = self._components(z, moment)
            return (einsum("nk,nkd->nd", jnp.exp(logs), drifts) + self.shift[None]) / self.duration

        comoving = points.sites(self.origin).points() - (moment.passed * self.shift)[None]
        return map_tiles(at, comoving, self.targets.size)

    def moments(self, points: Cloud) -> tuple[Points, Float[Array, "n d d"]]:
        """Of the end, given the start."""
        own = self.temperature * einsum("kde,ke,kfe->kdf", self.directions, self.stretches, self.directions)

        def at(z: Points) -> tuple[Points, Array]:
            logs, moves = self._components(z, self._outset())
            chances = jnp.exp(logs)
            mean = einsum("nk,nkd->nd", chances, moves)
            gaps = moves - mean[:, None]
            return mean, einsum("nk,kdf->ndf", chances, own) + einsum("nk,nkd,nkf->ndf", chances, gaps, gaps)

        mean, covariance = map_tiles(at, points.sites(self.origin).points(), self.targets.size)
        return points.points + (mean + self.shift[None]), covariance

    def ends(self, key: PRNGKeyArray, points: Cloud) -> Points:
        keys = jax.random.split(key)
        gumbel = jax.random.gumbel(keys[0], (len(points.mass), len(self.targets)), self.shift.dtype)
        noise = jax.random.normal(keys[1], points.points.shape, self.shift.dtype)
        roots = self.directions * jnp.sqrt(self.temperature * self.stretches)[:, None]

        def moved(tile: tuple[Points, Array, Points]) -> Points:
            z, gumbel, noise = tile
            logs, moves = self._components(z, self._outset())
            moves += einsum("kde,ne->nkd", roots, noise)
            return moves[jnp.arange(len(z)), jnp.argmax(logs + gumbel, axis=1)]

        moves = map_tiles(moved, (points.sites(self.origin).points(), gumbel, noise), self.targets.size)
        return points.points + (moves + self.shift[None])

    def advance(self, key: PRNGKeyArray, trip: Trip, state: Array, before: Moment, now: Moment) -> Advanced:
        return brownian_step(key, trip, state, before, now, self.temperature)
