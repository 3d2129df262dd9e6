"""The position at a moment of an inertial bridge, as seen from the nearer end of its interval.

Given the states at both ends it is Gaussian, with the *pinned* noise. Pairs of states are too many, so the
far ones are grouped by where they would put the position: in bins about as wide as that noise, which take the
groups in turn. Each near state and group gets one Gaussian with the exact moments.

Close to the near end the noise is too narrow to hide the lattice of velocities, but the far state hardly
matters. There the groups are merged, and their place is taken by interpolated velocities.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._inputs.sites import Lattice
from ..._kernels.hidden.base import Message
from ..._kernels.hidden.phase import Phase
from ..._numerics.arrays import Scalar, Vector, choose, einsum
from . import splines
from .mixture import Mixture
from .side import Side, along, interpolate

# On a line, from the best down: how many times finer the near velocities are made, and the number of groups.
# In the plane each group costs ten passes, and a few would gain nothing.
_DETAIL = (4, 32), (4, 16), (2, 16), (2, 8), (1, 8), (1, 1)
_MOST_ON_A_LINE = 2**18  # components
_MOST_IN_THE_PLANE = 2**20
_MOST_INTERPOLATED = 8
_LEAST_PERIOD = 14  # pinned spreads, after which the bins repeat. Halfway, a free path has 2.8 of them
_TRACE = 1e-7  # of every far state is in each group, so that none is empty
_HIDDEN = 1.5  # the widest gap between two components' centres, in spreads, that does not show


class Moments(NamedTuple):
    """Of the position x and the velocity v, given a near state."""

    x: Float[Array, "... d"]
    v: Float[Array, "... d"]
    xx: Float[Array, "... d"]  # a covariance, along each axis
    xv: Float[Array, "... d"]
    across: Float[Array, "... 1"]  # between the first axis of x and the last
    log_weight: Float[Array, "... 1"]

    def merged(self) -> "Moments":
        """Over the groups, along the first axis."""
        shares = jax.nn.softmax(self.log_weight, axis=0)

        def mean(values: Array) -> Array:
            return (shares * values).sum(axis=0)

        dx = self.x - mean(self.x)[None]
        dv = self.v - mean(self.v)[None]
        return Moments(
            x=mean(self.x),
            v=mean(self.v),
            xx=mean(self.xx + dx**2),
            xv=mean(self.xv + dx * dv),
            across=mean(self.across + dx[..., :1] * dx[..., -1:]),
            log_weight=jax.nn.logsumexp(self.log_weight, axis=0),
        )


class View(NamedTuple):
    """An interval, and a moment in it, as seen from one end."""

    step: Phase
    near: Side
    far: Side
    duration: Scalar  # negative from the later end
    fraction: Scalar
    epsilon: Scalar

    def shares(self) -> tuple[Float[Array, "n v 2 d"], Float[Array, "m w 2 d"], Float[Array, "2 2"]]:
        """What each near and each far state adds to the mean position and velocity, and the pinned noise."""
        basis = splines.hermite(self.fraction, self.duration)
        return (
            einsum("ab,ivbd->ivad", basis[:, :2], self.near.states()),
            einsum("ab,ivbd->ivad", basis[:, 2:], self.far.states()),
            self.epsilon * splines.pinned_noise(self.fraction, self.duration),
        )

    def means(
        self, factor: Message, features: Float[Array, "m w k"]
    ) -> tuple[Message, Float[Array, "n v k"]]:
        """The far `factor` carried to each near state, and the mean of the far states' features under it."""
        carried, mean_of = jax.linearize(lambda factor: self.step.backward(factor, self.far.mass), factor)
        return carried, jnp.moveaxis(lax.map(mean_of, jnp.moveaxis(features, 2, 0)), 0, 2)

    def _refined(self, finer: int) -> "View":
        if finer == 1:
            return self
        near = self.near.refined(finer)
        axes = zip(self.step.leaving.axes, near.velocities.shape, strict=True)
        leaving = Lattice(tuple(jnp.linspace(axis[0], axis[-1], count) for axis, count in axes))
        return self._replace(step=dataclasses.replace(self.step, leaving=leaving), near=near)

    def _grouped(self, groups: int) -> Moments:
        """For each group, near site and near velocity."""
        near, far, noise = self.shares()
        x, v = far[:, :, 0], far[:, :, 1]
        d = x.shape[2]
        width = jnp.sqrt(lax.stop_gradient(noise[0, 0])) * max(1, _LEAST_PERIOD / groups)
        group_of = jnp.nan_to_num(jnp.floor(lax.stop_gradient(x[:, :, 0]) / width) % groups).astype(jnp.int32)
        features = jnp.concatenate([x, v, x**2, x * v, *([x[..., :1] * x[..., 1:]] * (d - 1))], axis=2)

        def of(group: Array) -> Moments:
            factor = self.far.factor + jnp.where(group_of == group, 0, math.log(_TRACE)).astype(x.dtype)
            carried, means = self.means(factor, features)
            mean_x, mean_v, xx, xv, across = jnp.split(means, d * np.arange(1, 5), axis=2)
            return Moments(
                x=near[:, :, 0] + mean_x,
                v=near[:, :, 1] + mean_v,
                xx=jnp.maximum(xx - mean_x**2, 0) + noise[0, 0],
                xv=xv - mean_x * mean_v + noise[0, 1],
                across=across - mean_x[..., :1] * mean_x[..., 1:] if d > 1 else jnp.zeros_like(mean_x),
                log_weight=(self.near.factor + carried)[..., None],
            )

        return lax.map(of, jnp.arange(groups, dtype=jnp.int32))

    def _interpolated(self, moments: Moments, count: int) -> Moments:
        """At `count` velocities about each near one along an axis, laid out as groups would be."""
        lattice = self.near.velocities.shape
        d = len(lattice)
        sizes = [field.shape[-1] for field in moments]
        table = jnp.concatenate(moments, axis=2).reshape(len(moments.x), *lattice, -1)
        for k, nodes in enumerate(lattice):
            places = (jnp.arange(count * nodes, dtype=table.dtype)[None] + 0.5) / count - 0.5
            table = interpolate(table, along(places.clip(0, nodes - 1), k + 1, table.ndim), k + 1)
        table = table.reshape(len(table), count**d, -1, table.shape[-1]).swapaxes(0, 1)
        return Moments(*jnp.split(table, np.cumsum(sizes)[:-1], axis=3))

    def mixture(self) -> Mixture:
        d = len(self.near.velocities.axes)
        states = self.near.factor.size
        if d == 1:
            finer, groups = next(
                (pair for pair in _DETAIL if states * math.prod(pair) <= _MOST_ON_A_LINE), (1, 1)
            )
            count = groups
        else:
            finer = groups = 1
            count = min(_MOST_INTERPOLATED, max(1, math.isqrt(_MOST_IN_THE_PLANE // states)))
        view = self._refined(finer)
        moments = view._grouped(groups)
        pinned = self.epsilon * splines.pinned_noise(self.fraction, self.duration)[0, 0]
        # The variance that would hide the lattice of velocities. At a snapshot it must still be positive.
        fraction = jnp.maximum(self.fraction, 1e-6)
        comb = (fraction * (1 - fraction) ** 2 * self.duration * view.near.gaps() / _HIDDEN) ** 2
        if groups > 1:
            close = comb.max() > pinned
            moments = choose(close, view._interpolated(moments.merged(), groups), moments)
            comb = jnp.where(close, comb / count**2, comb)
        elif count > 1:
            moments = view._interpolated(moments.merged(), count)
            comb /= count**2
        moments = Moments(
            *(field.swapaxes(0, 1).reshape(len(self.near.mass), -1, field.shape[-1]) for field in moments)
        )
        mass = jnp.repeat(self.near.mass, moments.x.shape[1])
        log_share = jax.nn.log_softmax(moments.log_weight[..., 0], axis=1).ravel()
        x, v, xx, xv, across, _ = (field.reshape(-1, field.shape[-1]) for field in moments)
        law = Mixture(mass, log_share, x, jnp.maximum(xx, jnp.maximum(comb, pinned)[None]), v, xv)
        return law if d == 1 else _with_correlation(law, across[:, 0])


def _with_correlation(law: Mixture, covariance: Vector) -> Mixture:
    """Split each component in two, to give it a covariance between its two axes."""
    spreads = jnp.sqrt(law.variance)
    correlation = (covariance / spreads.prod(axis=1)).clip(-0.7, 0.7)
    size = jnp.sqrt(correlation**2 + 0.01) ** 0.5
    offset = spreads * jnp.stack([size, correlation / size], axis=1)
    halves = [
        law._replace(
            mass=law.mass / 2, position=law.position + sign * offset, variance=law.variance - offset**2
        )
        for sign in (1, -1)
    ]
    return jax.tree.map(lambda *both: jnp.concatenate(both), *halves)
