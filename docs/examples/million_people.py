"""A million people drawn from each of two census rasters, and the bridge between them.

Run `python million_people.py RASTERS.npz PICTURE.png`. The file holds counts of people in `pop2000` and
`pop2020`, indexed [y, x], and the cells' centres in `x_km` and `y_km`.
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np

import sbridge_jax as sb

YEARS = 2000, 2020
EPSILON = 180.0  # km² a year: a move of 60 km along each axis in the twenty years


def people(rng, counts, x, y, size):
    """Each is put anywhere in a cell, which is chosen by its count."""
    rows, columns = np.unravel_index(
        rng.choice(counts.size, size, p=counts.ravel() / counts.sum()), counts.shape
    )
    within = rng.uniform(-0.5, 0.5, (size, 2)) * [x[1] - x[0], y[1] - y[0]]
    return np.column_stack([x[columns], y[rows]]) + within


def main(rasters, picture, size=1_000_000):
    rng, census = np.random.default_rng(0), np.load(rasters)
    x, y = census["x_km"], census["y_km"]
    before, after = (people(rng, census[f"pop{year}"], x, y, size) for year in YEARS)

    bridge = sb.solve([sb.Cloud(before), sb.Cloud(after)], sb.Brownian(EPSILON), times=YEARS, tol=1e-3)
    halfway = np.asarray(bridge.marginal(2010, grid=(x, y))).T
    moves = size * np.asarray(bridge.pull(after)) - before
    paths = np.asarray(bridge.sample(jax.random.key(0), 2000, np.linspace(*YEARS, 11)))

    figure, (upper, lower) = plt.subplots(2, figsize=(8, 9.5), layout="constrained", sharex=True)
    crowd = upper.pcolormesh(x, y, 1e6 * halfway, norm="log", vmin=1, cmap="Greys")
    upper.plot(*paths.T, color="tab:orange", linewidth=0.4)
    upper.set(title="The bridge in 2010, and 2,000 of its paths")
    figure.colorbar(crowd, label="people in a million, in each cell", shrink=0.8)
    far = lower.hexbin(*before.T, C=np.linalg.norm(moves, axis=1), gridsize=110, linewidths=0.2)
    lower.quiver(
        *before[:600].T, *moves[:600].T, angles="xy", scale_units="xy", scale=1, width=0.002, color="w"
    )
    lower.set(title="The expected move from each home of 2000", xlabel="km")
    figure.colorbar(far, label="km", shrink=0.8)
    for panel in upper, lower:
        panel.set(aspect="equal", ylabel="km", xlim=x[[0, -1]], ylim=y[[0, -1]])
    figure.savefig(picture, dpi=100)
    plt.close(figure)
    return bridge, halfway


if __name__ == "__main__":
    bridge, _ = main(*sys.argv[1:])
    print(f"{bridge.steps} sweeps, to an error of {bridge.error:.1e}")
