"""What a bridge keeps so that it can be solved again: from a warm start, or from a file."""

from typing import NamedTuple

from jaxtyping import Array

from .._numerics.arrays import Scalar
from .._numerics.padding import resized
from .._references.base import Reference
from .._solver.systems.base import Potentials


class Start(NamedTuple):
    """What a solved segment leaves for a warm start."""

    potentials: Potentials
    temperature: Scalar  # what they are inversely proportional to

    def resized(self, sizes: tuple[int, ...]) -> "Start":
        return Start(tuple(map(resized, self.potentials, sizes)), self.temperature)


class Source(NamedTuple):
    """What a bridge was solved from, beside its snapshots and times."""

    reference: Reference
    masses: tuple[Array, ...]  # if the population is open, since its snapshots then hold the plans' shares
    penalties: tuple[Scalar | None, ...]
