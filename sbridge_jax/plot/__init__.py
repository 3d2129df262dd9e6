"""Pictures of a bridge, on Matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes.

The first coordinate runs across the page and the second up it, for grids as for clouds.
"""

from ._densities import animation, densities
from ._diagnostics import convergence, likelihood
from ._fields import field
from ._paths import paths, phase_portrait
from ._plans import flows, moves, plan
from ._sankey import sankey

__all__ = [
    "animation",
    "convergence",
    "densities",
    "field",
    "flows",
    "likelihood",
    "moves",
    "paths",
    "phase_portrait",
    "plan",
    "sankey",
]
