"""Debiased barycenters of 128 × 128 images, beside POT. Run `python -m benchmarks.barycenters`."""

import itertools

import numpy as np
from scipy.ndimage import gaussian_filter

from .measure import isolated, timed
from .report import duration, publish, table

AXIS = np.linspace(0, 1, 128)
X, Y = np.meshgrid(AXIS, AXIS, indexing="ij")
WEIGHTS = np.array([0.5, 0.3, 0.2])


def blob(x, y, spread):
    return np.exp(-((X - x) ** 2 + (Y - y) ** 2) / (2 * spread**2))


IMAGES = {
    "Gaussians": [blob(0.3, 0.3, 0.05), blob(0.65, 0.6, 0.09), blob(0.4, 0.65, 0.07)],
    "mixtures": [
        blob(0.3, 0.3, 0.07) + blob(0.3, 0.6, 0.05),
        blob(0.7, 0.6, 0.1),
        blob(0.5, 0.5, 0.06) + blob(0.7, 0.3, 0.08),
    ],
    "a disc, a bar and a ring": [
        np.hypot(X - 0.4, Y - 0.4) < 0.25,
        (abs(X - 0.6) < 0.3) & (abs(Y - 0.55) < 0.12),
        abs(np.hypot(X - 0.5, Y - 0.55) - 0.3) < 0.06,
    ],
}


def ours(images, epsilon):
    import sbridge_jax as sb

    return sb.barycenter([sb.Grid(each, AXIS, AXIS) for each in images], sb.Brownian(epsilon), WEIGHTS).mass


def pot(images, epsilon, **options):
    import ot

    # With its default floor under the logarithms, most of these are far off or NaN.
    options = {"stabThr": 1e-300, "numItermax": 1000, **options}
    return ot.bregman.convolutional_barycenter2d_debiased(images, 2 * epsilon, WEIGHTS, **options)


def measured(solver, name, epsilon):
    images = np.stack([each / each.sum() for each in IMAGES[name]])
    found, measurement = timed(lambda: solver(images, epsilon))
    gap = np.asarray(found, float) - pot(images, epsilon, stopThr=1e-4)
    measurement.error = np.abs(gaussian_filter(gap, epsilon**0.5 / AXIS[1])).sum()
    measurement.note = f"{np.abs(gap).sum():.3f}"
    return measurement


def main():
    rows = []
    solvers = {"sbridge_jax": ours, "POT": pot}
    for name, epsilon, solver in itertools.product(IMAGES, (2e-3, 5e-4), solvers):
        result = isolated(measured, (solvers[solver], name, epsilon), 300)
        times = duration(result.warm), duration(result.first)
        rows.append([name, f"{epsilon:g}", solver, *times, result.note, f"{result.error:.3f}"])
        print(*rows[-1], sep="  ", flush=True)
    publish("barycenters", table(["Images", "ε", "Solver", "Warm", "First call", "L1", "L1, blurred"], rows))


if __name__ == "__main__":
    main()
