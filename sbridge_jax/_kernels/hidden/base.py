"""What a kernel with hidden coordinates provides."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._jax.module import Module
from ..._numerics.arrays import Scalar, Vector
from ..._numerics.logs import log_mass
from ..base import Kernel, Variants
from ..dense import Dense

# The log of a function of the state: a site, and a hidden index. It leaves out the site's own mass.
Message = Float[Array, "_ _"]
Indices = Int[Array, " num"]


class States(NamedTuple):
    """Of sampled paths, at one snapshot."""

    site: Indices
    hidden: Indices
    log_probability: Float[Array, " num"]  # of the path so far


class Step(Module):
    """A non-negative kernel from the states at one snapshot to those at the next."""

    @property
    @abc.abstractmethod
    def hidden_size(self) -> int:
        """How many values the hidden index takes at the start."""

    @abc.abstractmethod
    def hidden_weights(self, mass: Vector) -> Vector:
        """The measure on the hidden index at the end, given the mass at the start."""

    @abc.abstractmethod
    def forward(self, message: Message, weights: Vector, mass: Vector) -> Message:
        """Carry a message from the start, where the hidden index has `weights` and the sites `mass`."""

    @abc.abstractmethod
    def backward(self, message: Message, mass: Vector) -> Message:
        """Carry a message from the end, where the sites have `mass`."""

    @abc.abstractmethod
    def tempered(self, scale: Scalar) -> "Step":
        """The step at `scale` times its epsilon."""

    @abc.abstractmethod
    def variants(self) -> Variants:
        """Steps equal to this one, to apply many times."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, state: States, message: Message, mass: Vector) -> States:
        """For each state at the start, one at the end, weighted as `backward` weights them."""


class Observed(Step):
    """A kernel with nothing hidden."""

    kernel: Kernel

    @property
    def hidden_size(self) -> int:
        return 1

    def hidden_weights(self, mass: Vector) -> Vector:
        return jnp.ones_like(mass[:1])

    def forward(self, message: Message, weights: Vector, mass: Vector) -> Message:
        return self.kernel.transpose().log_apply(message[:, 0], mass)[:, None]

    def backward(self, message: Message, mass: Vector) -> Message:
        return self.kernel.log_apply(message[:, 0], mass)[:, None]

    def tempered(self, scale: Scalar) -> "Observed":
        return Observed(self.kernel.tempered(scale))

    def variants(self) -> Variants:
        variants = self.kernel.variants()
        return variants._replace(options=tuple(map(Observed, variants.options)))

    def draw(self, key: PRNGKeyArray, state: States, message: Message, mass: Vector) -> States:
        site, log_probability = self.kernel.draw(key, state.site, message[:, 0] + log_mass(mass))
        return States(site, state.hidden, state.log_probability + log_probability)


def log_sum_hidden(message: Message, weights: Vector) -> Vector:
    return Dense(message).log_apply(jnp.zeros_like(weights), weights)
