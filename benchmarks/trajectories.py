"""Held-out snapshots and hidden identities, on real data. Run `python -m benchmarks.trajectories`.

For interpolation epsilon is fitted to the middle training snapshot, never to what is scored.
"""

import os
import pathlib

import jax
import numpy as np
import ot
import pandas as pd

import sbridge_jax as sb

from .report import publish, table

# From the authors of 3MSBM (arXiv:2506.10168), on samples of other sizes.
PUBLISHED = {
    "gulf_of_mexico": {"3MSBM": [0.20, 0.18, 0.07, 0.09], "SBIRR": [0.24, 0.13, 0.21, 0.17]},
    "lotka_volterra": {"3MSBM": [0.24, 0.17, 0.15, 0.36]},
}


def fitted(reference, clouds, times):
    middle = len(times) // 2
    evidence = sb.Holdout(times[middle], clouds[middle])
    # The clouds are independent samples, so this epsilon is the best smoothing and not a physical value.
    others = clouds[:middle] + clouds[middle + 1 :]
    return sb.fit(others, reference(1.0), evidence, np.delete(times, middle), throw=False).reference


def w2(one, other):
    return ot.emd2([], [], ot.dist(np.float64(one), other), numItermax=10**7) ** 0.5


def interpolation(folder):
    points = [group[["x", "y"]].to_numpy() for _, group in pd.read_csv(folder / "snapshots.csv").groupby("t")]
    clouds, seen, hidden = list(map(sb.Cloud, points[::2])), np.arange(0, 9, 2), np.arange(1, 9, 2)
    smooth, rough = (fitted(reference, clouds, seen) for reference in (sb.ThreePoint, sb.Brownian))
    ends = sb.solve(clouds, rough, seen).sample(jax.random.key(0), 2000)
    paths = {
        f"`ThreePoint({smooth.epsilon:.2g})`, splines": sb.solve(clouds, smooth, seen).splines(
            jax.random.key(0), 2000, hidden
        ),
        f"`Brownian({rough.epsilon:.2g})`, straight lines": (ends[:, 1:] + ends[:, :-1]) / 2,
    }
    scores = {name: [w2(at[:, k], points[t]) for k, t in enumerate(hidden)] for name, at in paths.items()}
    scores |= {f"{name}, published": values for name, values in PUBLISHED[folder.name].items()}
    return [
        [folder.name, name, *(f"{x:.2f}" for x in values), f"{np.mean(values):.3f}"]
        for name, values in scores.items()
    ]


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
    jax.config.update("jax_enable_x64", True)
    rows = [row for name in PUBLISHED for row in interpolation(pathlib.Path(data) / name)]
    text = table(["Data", "Method", "t = 1", "t = 3", "t = 5", "t = 7", "Mean W₂"], rows)
    print(text, flush=True)
    links = table(
        ["Storms", "Exact transport", "`Brownian(0.1)`", "`ThreePoint(0.1)`"],
        hurricanes(pathlib.Path(data) / "hurricanes_atlantic"),
    )
    print(links)
    publish("trajectories", f"{text}\n\n{links}")


if __name__ == "__main__":
    main()
