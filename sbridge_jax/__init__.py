"""Schrödinger bridges in JAX: the most likely evolution of a population between snapshots."""

from . import datasets
from ._bridge.bridge import Bridge
from ._bridge.inertial import InertialBridge
from ._bridge.solve import inertial_resolution, solve
from ._failures import BridgeError, Status
from ._learn.divergence import divergence
from ._learn.evidence import Flows, Holdout, NoDrift
from ._learn.fit import Fit, fit
from ._references.brownian import Brownian
from ._references.gibbs import Gibbs
from ._references.inertial import Inertial
from ._references.three_point import ThreePoint
from ._snapshots import Cloud, Grid
from ._solver.methods import LBFGS, Sinkhorn

__all__ = [
    "LBFGS",
    "Bridge",
    "BridgeError",
    "Brownian",
    "Cloud",
    "Fit",
    "Flows",
    "Gibbs",
    "Grid",
    "Holdout",
    "Inertial",
    "InertialBridge",
    "NoDrift",
    "Sinkhorn",
    "Status",
    "ThreePoint",
    "datasets",
    "divergence",
    "fit",
    "inertial_resolution",
    "solve",
]
