"""References whose whole state is observed."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._inputs.failures import Fault, Status
from .._inputs.snapshots import Snapshot
from .._jax.module import replaced
from .._kernels.base import Kernel
from .._numerics.arrays import Scalar, Vector
from .._numerics.reductions import total
from .._solver.options import INFEASIBLE
from .._solver.systems.base import Potentials
from .._solver.systems.marginals import Matched, by_series_if_flat
from .._solver.systems.pair import Pair
from .base import Posed, Reference, Segment, Solved
from .laws import Ends, Interval, Steady, Transition
from .unbalanced.soft import pose_soft


class Markov(Reference):
    """Each pair of snapshots is a problem of its own, unless a soft one ties them together."""

    symmetric: eqx.AbstractClassVar[bool]  # a move is certain to be as likely as its reverse

    @abc.abstractmethod
    def connect(self, pair: Segment, closed: bool) -> tuple[Transition, list[Fault]]:
        """If all mass is matched the pair is `closed`, and any amount may move into the offsets."""

    def is_pairwise(self, soft: bool) -> bool:
        return not soft

    def pose(self, segment: Segment) -> Posed:
        if segment.penalties:
            return pose_soft(functools.partial(self.connect, closed=False), segment)
        transition, faults = self.connect(segment, closed=True)
        kernel = transition.kernel
        a, b = (snapshot.probabilities() for snapshot in segment.snapshots)
        system = transition.pair((Matched(a), Matched(b)), kernel.summary(a, b), segment.shared)

        def read(system: Pair, potentials: Potentials, optimum: Scalar) -> Solved:
            offset = total(a * transition.offsets[0]) + total(b * transition.offsets[1])
            cost = offset + transition.epsilon * by_series_if_flat(optimum, system.summary, system.marginals)
            f, g = system.whole(potentials)
            interval = Interval(transition, Ends(f, g, a, b), Steady.of(system, *potentials))
            return Solved((interval,), cost, unbalanced=None, hidden=None)

        return Posed(system, transition.temperature, [*faults, stranded(kernel, a, b)], read)


class OverMotion(Reference):
    """A reference that adds something to a Markov one."""

    motion: eqx.AbstractVar[Markov]

    def typical(self) -> "OverMotion":
        return replaced(self, motion=self.motion.typical())

    @property
    def dearer_when_fast(self) -> bool:
        return self.motion.dearer_when_fast

    @property
    def keeps_sites(self) -> bool:
        return self.motion.keeps_sites

    @property
    def has_sizes(self) -> bool:
        return self.motion.has_sizes

    def choose_sizes(self, snapshots: Sequence[Snapshot], durations: Vector, spare: Any = None) -> Any:
        return self.motion.choose_sizes(snapshots, durations, spare)


def stranded(kernel: Kernel, a: Vector, b: Vector) -> Fault:
    """Whether some mass has no allowed move at all."""
    unreached = ~jnp.concatenate([kernel.reaches(b), kernel.transpose().reaches(a)])
    return Fault((unreached & (jnp.concatenate([a, b]) > 0)).any(), Status.infeasible, INFEASIBLE)
