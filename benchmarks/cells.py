"""From an AnnData to transition tables, beside POT and moscot. Run `python -m benchmarks.cells`."""

import functools
import importlib.util
import itertools
import os
import pathlib

import numpy as np
import pandas as pd
from scipy.cluster.vq import kmeans2

from .measure import isolated, timed
from .report import duration, publish, table

TOL = 1e-3  # the L1 error of a marginal
DAYS = [*itertools.pairwise(range(5)), (0, 4)]
GROUPS = 10


def embryoid_body():
    import anndata

    data = np.load(pathlib.Path(os.environ["SBRIDGE_DATA"], "embryoid_body", "pca5.npz"))
    points = np.float32(data["points"])
    obs = pd.DataFrame({"day": data["time"], "cluster": kmeans2(points, GROUPS, minit="++", seed=0)[1]})
    obs["growth"] = 0.3 * np.tanh(points[:, 0])
    return anndata.AnnData(points, obs.rename(index="cell {}".format), obsm={"X_pca": points})


def ours(cells, epsilon, tol=TOL):
    import sbridge_jax as sb

    snapshots = sb.snapshots(cells, "day", points="X_pca")
    bridge = sb.solve(snapshots, sb.Growth(sb.Brownian(epsilon), cells.obs.growth), tol=tol)
    tables = [bridge.table(i, j, by=cells.obs.cluster) for i, j in DAYS]
    groups = range(GROUPS)
    return [
        each.reindex(index=groups, columns=groups, fill_value=0).to_numpy() / each.to_numpy().sum()
        for each in tables
    ]


def pot(cells, epsilon, dtype=np.float64, tol=TOL):
    import ot

    days = [cells[cells.obs.day == day] for day in range(5)]
    members = [np.eye(GROUPS, dtype=dtype)[day.obs.cluster] for day in days]
    plans = []
    for start, end in itertools.pairwise(days):
        grown = np.exp(start.obs.growth.to_numpy(dtype))
        cost = ot.dist(*(np.asarray(day.obsm["X_pca"], dtype) for day in (start, end)))
        # POT tests the L2 error.
        threshold = tol / np.sqrt(len(end))
        b = np.full(len(end), 1 / len(end), dtype)
        plans.append(
            ot.sinkhorn(grown / grown.sum(), b, cost, dtype(2 * epsilon), numItermax=10**5, stopThr=threshold)
        )
    return chained([plan.dot for plan in plans], members)


def moscot(cells, epsilon, tol=TOL):
    from moscot.problems.time import TemporalProblem

    cells = cells.copy()
    cells.obs = cells.obs.astype({"day": "category", "cluster": "category"}).assign(
        grown=np.exp(cells.obs.growth), even=1.0
    )
    for name in "grown", "even":
        cells.obs[name] /= cells.obs.groupby("day", observed=True)[name].transform("sum")
    problem = TemporalProblem(cells).prepare("day", joint_attr="X_pca", a="grown", b="even")
    problem = problem.solve(epsilon=2 * epsilon, scale_cost=1.0, threshold=tol, max_iterations=10**5)
    members = [np.eye(GROUPS)[cells.obs.cluster[cells.obs.day == day]] for day in range(5)]
    return chained([problem[day, day + 1].solution.pull for day in range(4)], members)


def chained(plans, members):
    """The tables, from a function that multiplies by each plan."""
    tables = []
    for i, j in DAYS:
        fates = members[j]
        for plan in plans[i:j][::-1]:
            fates = plan(fates)
        whole = members[i].T @ np.asarray(fates)
        tables.append(whole / whole.sum())
    return tables


def measured(solver, epsilon):
    cells = embryoid_body()
    tables, measurement = timed(lambda: solver(cells, epsilon))
    exact = pot(cells, epsilon, tol=1e-6)
    measurement.error = max(np.abs(found - wanted).sum() for found, wanted in zip(tables, exact, strict=True))
    return measurement


def main():
    if not os.environ.get("SBRIDGE_DATA"):
        print("Skipping the embryoid body: set SBRIDGE_DATA to the folder of validation data.")
        return
    solvers = {
        "sbridge_jax": ours,
        "POT, float32": functools.partial(pot, dtype=np.float32),
        "POT, float64": pot,
    }
    if importlib.util.find_spec("moscot"):
        solvers["moscot"] = moscot
    else:
        print("Skipping moscot, which is not installed.")
    rows = []
    for epsilon, (name, solver) in itertools.product((0.25, 0.05), solvers.items()):
        result = isolated(measured, (solver, epsilon), 900)
        rows.append(
            [f"{epsilon:g}", name, duration(result.warm), duration(result.first), f"{result.error:.1e}"]
        )
        print(*rows[-1], result.note, sep="  ", flush=True)
    publish("cells", table(["ε", "Solver", "Warm", "First call", "Largest L1 error of a table"], rows))


if __name__ == "__main__":
    main()
