"""Schrödinger bridges in JAX: the most likely evolution of a population between snapshots."""

import importlib as _importlib
import typing as _typing

from . import datasets
from ._bridge.base import Bridge
from ._bridge.inertial import InertialBridge
from ._bridge.smoothed.bridge import SmoothedBridge
from ._inputs.failures import BridgeError, Status
from ._inputs.snapshots import Cloud, Grid, Soft
from ._inputs.tables import snapshots
from ._learn.barycenter import barycenter
from ._learn.divergence import divergence
from ._learn.evidence.flows import Flows
from ._learn.evidence.holdout import Holdout
from ._learn.evidence.no_drift import NoDrift
from ._learn.fit import fit
from ._learn.result import Fit
from ._references.diffusion.brownian import Brownian
from ._references.diffusion.linear import OrnsteinUhlenbeck
from ._references.drift.reference import Drift
from ._references.gibbs import Gibbs
from ._references.inertial.lattice import Inertial
from ._references.inertial.three_point import ThreePoint
from ._references.jump.chains import Jump
from ._references.jump.geography import great_circle
from ._references.known import Known
from ._references.log_linear import LogLinear
from ._references.unbalanced.birth_death import BirthDeath
from ._references.unbalanced.growth import Growth
from ._solve.solve import resolution, solve
from ._solver.lbfgs import LBFGS
from ._solver.methods import Sinkhorn
from ._storage.saving import load, save

if _typing.TYPE_CHECKING:
    from . import plot

__all__ = [
    "LBFGS",
    "BirthDeath",
    "Bridge",
    "BridgeError",
    "Brownian",
    "Cloud",
    "Drift",
    "Fit",
    "Flows",
    "Gibbs",
    "Grid",
    "Growth",
    "Holdout",
    "Inertial",
    "InertialBridge",
    "Jump",
    "Known",
    "LogLinear",
    "NoDrift",
    "OrnsteinUhlenbeck",
    "Sinkhorn",
    "SmoothedBridge",
    "Soft",
    "Status",
    "ThreePoint",
    "barycenter",
    "datasets",
    "divergence",
    "fit",
    "great_circle",
    "load",
    "plot",
    "resolution",
    "save",
    "snapshots",
    "solve",
]


def __getattr__(name: str) -> _typing.Any:
    # Matplotlib is slow to import, so `plot` waits for its first use.
    if name != "plot":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(".plot", __name__)
