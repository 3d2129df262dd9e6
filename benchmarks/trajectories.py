"""Held-out snapshots and hidden identities, on real data. Run `python -m benchmarks.trajectories`.

One procedure interpolates every data set, and never sees what is scored.
"""

import os
import pathlib
import time

import jax
import numpy as np
import ot
import pandas as pd

import sbridge_jax as sb

from .report import duration, publish, table

# From the authors of 3MSBM (arXiv:2506.10168), on samples of other sizes.
PUBLISHED = {
    "gulf_of_mexico": {"3MSBM": [0.20, 0.18, 0.07, 0.09], "SBIRR": [0.24, 0.13, 0.21, 0.17]},
    "lotka_volterra": {"3MSBM": [0.24, 0.17, 0.15, 0.36]},
}


REFERENCES = [sb.Brownian(1.0), sb.ThreePoint(1.0), sb.Drift(1.0)]
MOST_POINTS = 500  # of a snapshot, so that `ThreePoint` can take part
PATHS = 4000


def predicted(points, seen, hidden):
    """Samples at the `hidden` times, a name for the reference that gave them, and how long its fit took."""
    rng = np.random.default_rng(0)
    clouds = [sb.Cloud(rng.permutation(points[t])[:MOST_POINTS]) for t in seen]
    began = time.perf_counter()
    fit = sb.fit(clouds, REFERENCES, times=seen)
    seconds = time.perf_counter() - began
    name = f"`{type(fit.reference).__name__}({fit.reference.epsilon:.2g})`"
    print(name, fit.scores, flush=True)
    return np.asarray(fit.bridge.sample(jax.random.key(0), PATHS, hidden), float), name, seconds


def wasserstein(one, other, power):
    return ot.emd2([], [], ot.dist(one, np.float64(other)) ** (power / 2), numItermax=10**8) ** (1 / power)


def row(data, method, scores, seconds=None):
    each = ", ".join(f"{x:.2f}" for x in scores)
    return [data, method, each, f"{np.mean(scores):.3f}", "" if seconds is None else duration(seconds)]


def interpolation(folder):
    points = [group[["x", "y"]].to_numpy() for _, group in pd.read_csv(folder / "snapshots.csv").groupby("t")]
    seen, hidden = np.arange(0, 9, 2), np.arange(1, 9, 2)
    paths, name, seconds = predicted(points, seen, hidden)
    scores = [wasserstein(paths[:, k], points[t], 2) for k, t in enumerate(hidden)]
    published = [
        row(folder.name, f"{name}, published", each) for name, each in PUBLISHED[folder.name].items()
    ]
    return [row(folder.name, name, scores, seconds), *published]


def embryoid_body(folder):
    data = np.load(folder / "pca5.npz")
    points = [data["points"][data["time"] == day] for day in range(5)]
    paths, names, seconds = zip(
        *(predicted(points, np.delete(np.arange(5), day), [day]) for day in (1, 2, 3)), strict=True
    )
    scores = [wasserstein(each[:, 0], points[day], 1) for day, each in enumerate(paths, 1)]
    return [row(folder.name, ", ".join(names), scores, max(seconds))]


def hurricanes(folder):
    """The storms that last five days, in order of date and in groups of 100. Positions are in degrees."""
    days = np.arange(6)
    wide = pd.read_csv(folder / "tracks.csv").pivot_table(
        index="storm", columns="hours", values=["lon", "lat"]
    )
    complete, shares = wide.swaplevel(axis=1)[24 * days].dropna(), []
    for first in range(0, len(complete) - 99, 100):
        points = [complete[24 * day].to_numpy()[first : first + 100] for day in days]
        exact = [ot.emd([], [], ot.dist(*points[day : day + 2])).trace() for day in range(5)]
        references = sb.Brownian(0.1), sb.ThreePoint(0.1)
        bridges = [sb.solve(list(map(sb.Cloud, points)), each, days, tol=1e-3) for each in references]
        shares.append([np.mean(exact), *(np.mean([b.plan(i).trace() for i in range(5)]) for b in bridges)])
    names = [*(f"{100 * k + 1} to {100 * k + 100}" for k in range(len(shares))), "Mean"]
    rows = zip(names, [*shares, np.mean(shares, axis=0)], strict=True)
    return [[name, *(f"{x:.3f}" for x in row)] for name, row in rows]


def main():
    if not (data := os.environ.get("SBRIDGE_DATA")):
        print("Skipped: set SBRIDGE_DATA to the folder of validation data.")
        return
    rows = [row for name in PUBLISHED for row in interpolation(pathlib.Path(data) / name)]
    rows += embryoid_body(pathlib.Path(data) / "embryoid_body")
    text = table(["Data", "Chosen", "At each hidden time", "Mean", "Longest fit"], rows)
    print(text, flush=True)
    jax.config.update("jax_enable_x64", True)
    links = table(
        ["Storms", "Exact transport", "`Brownian(0.1)`", "`ThreePoint(0.1)`"],
        hurricanes(pathlib.Path(data) / "hurricanes_atlantic"),
    )
    print(links)
    publish("trajectories", f"{text}\n\n{links}")


if __name__ == "__main__":
    main()
