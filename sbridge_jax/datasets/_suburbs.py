"""The standard one-dimensional example."""

import numpy as np

from .._inputs.snapshots import Grid


def two_suburbs(size: int = 150) -> tuple[Grid, Grid]:
    """A population in two suburbs that merges into one town, on `size` even points of [-5, 5].

    It is usually solved with `Brownian(0.8)` over a unit time.

    >>> bool(sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8)).converged)
    True
    """
    x = np.linspace(-5, 5, size)
    before = 0.4 * np.exp(-((x + 1.8) ** 2) / 0.32) + 0.6 * np.exp(-((x - 2) ** 2) / 0.5)
    return Grid(before, x), Grid(np.exp(-((x - 0.3) ** 2) / 1.28), x)
