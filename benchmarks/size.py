"""The largest clouds and costs, and readouts at that size. Run `python -m benchmarks.size`."""

import dataclasses
import time
from functools import partial

import numpy as np
from scipy import sparse, spatial
from scipy.special import logsumexp

from .compare import setting
from .measure import Compiled, isolated, peak_megabytes
from .report import duration, publish, table
from .solvers import our_bridge
from .workloads import cloud, clusters, features

CHECKED = 200  # rows, and as many columns
CLOUDS = {
    "125,000 clustered, d = 2": partial(clusters, size=125_000),
    "1,000,000 clustered, d = 2": partial(clusters, size=1_000_000),
    "the same, at the default `tol`": lambda rng: dataclasses.replace(clusters(rng, 1_000_000), tol=None),
    "50,000 even, d = 3 (`large3`)": partial(cloud, size=50_000, dimension=3),
    "500,000 even, d = 3": partial(cloud, size=500_000, dimension=3),
    "20,000 normal, d = 32 (`features`)": partial(features, size=20_000),
    "50,000 normal, d = 64 (`large64`)": partial(features, size=50_000, dimension=64, epsilon=1.0),
}
GROWTHS = {"d = 2": (0, 1, 8), "d = 3": (3, 4, 10)}  # two of those, and the ratio of their sizes


def once(function, *arguments):
    """The result, the seconds to compile, and those to run. Calls this long vary little."""
    run = Compiled(function, arguments)
    start = time.perf_counter()
    return run(), run.compile_seconds, time.perf_counter() - start


def sampled_error(log_kernel, factors, masses):
    """The larger of the two marginals' L1 errors, from a sample in float64. The masses must be even."""
    rng = np.random.default_rng(1)
    factors = [np.asarray(factor, float) for factor in factors]
    errors = []
    for side in 0, 1:
        sites = rng.choice(len(masses[side]), CHECKED, replace=False)
        logs = [factors[side][k] + logsumexp(log_kernel(side, k) + factors[1 - side]) for k in sites]
        errors.append(np.abs(np.exp(logs) / masses[side][sites] - 1).mean())
    return max(errors)


def solved(solve, arguments, log_kernel, masses):
    def read(*arguments):
        bridge = solve(*arguments)
        return bridge.log_factors(), bridge.steps, bridge.error

    (factors, steps, error), compiling, running = once(read, *arguments)
    memory = peak_megabytes()
    return running, compiling, int(steps), memory, float(error), sampled_error(log_kernel, factors, masses)


def between_clouds(name):
    workload = CLOUDS[name](np.random.default_rng(0))
    points, epsilon = (workload.x.astype(float), workload.y.astype(float)), workload.epsilon

    def log_kernel(side, k):
        squares = ((points[1 - side] - points[side][k]) ** 2).sum(axis=1)
        return -squares / (2 * epsilon) - points[0].shape[1] / 2 * np.log(2 * np.pi * epsilon)

    arguments = workload.a, workload.b, workload.x, workload.y
    return solved(partial(our_bridge, workload), arguments, log_kernel, arguments[:2])


def sparse_cost(size=500_000, neighbours=16):
    import sbridge_jax as sb

    rng = np.random.default_rng(0)
    x = rng.uniform(size=(size, 3)) * size ** (1 / 3)
    distances, columns = spatial.KDTree(x + rng.normal(size=x.shape) / 4).query(x, neighbours)
    costs = sparse.csr_array((distances.ravel(), columns.ravel(), np.arange(size + 1) * neighbours))
    both_ways, masses = (costs, costs.T.tocsr()), np.full((2, size), 1 / size)

    def log_kernel(side, k):
        line, logs = both_ways[side][[k]], np.full(size, -np.inf)
        logs[line.indices] = -line.data / 0.3
        return logs

    return solved(partial(sb.solve, tol=1e-3), (list(masses), sb.Gibbs(costs, 0.3)), log_kernel, masses)


def callable_cost(size=25_000):
    import sbridge_jax as sb

    points = np.random.default_rng(0).normal(size=(2, size, 4))

    def solve(x, y):
        return sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Gibbs(lambda p, q: abs(p - q).sum(), 0.1), tol=1e-3)

    def log_kernel(side, k):
        return -np.abs(points[1 - side] - points[side][k]).sum(axis=1) / 0.1

    return solved(solve, tuple(points), log_kernel, np.full((2, size), 1 / size))


def readouts():
    import jax

    workload = clusters(np.random.default_rng(0), 1_000_000)
    x, axis = workload.x, np.linspace(-0.2, 1.2, 256)
    bridge = once(partial(our_bridge, workload), workload.a, workload.b, x, workload.y)[0]
    calls = {
        "`sample`, 100,000 paths": lambda bridge, x: bridge.sample(jax.random.key(0), 100_000),
        "`density` at a million points": lambda bridge, x: bridge.density(0.5, x),
        "`drift` at a million points": lambda bridge, x: bridge.drift(0.5, x),
        "`push` of two columns": lambda bridge, x: bridge.push(x),
        "`marginal` on 256² cells": lambda bridge, x: bridge.marginal(0.5, (axis, axis)),
    }
    return [[name, *map(duration, once(call, bridge, x)[:0:-1])] for name, call in calls.items()]


def main():
    jobs = {name: (between_clouds, (name,)) for name in CLOUDS}
    jobs["a sparse cost: 500,000 sites, 8,000,000 entries"] = sparse_cost, ()
    jobs["a callable L1 cost: 25,000 points, d = 4"] = callable_cost, ()
    lines, times = [], []
    for name, job in jobs.items():
        running, compiling, steps, memory, *errors = isolated(*job, patience=np.inf)
        times.append(running)
        figures = duration(running), duration(compiling), steps, f"{memory:.0f}"
        lines.append([name, *figures, *(f"{error:.1e}" for error in errors)])
        print(*lines[-1], sep="  ", flush=True)
    header = ["Points on each side", "Time", "To compile", "Sweeps", "Peak MB", "`error`", "Sampled error"]
    exponents = ", and ".join(
        f"{np.log(times[large] / times[small]) / np.log(ratio):.2f} at {name}"
        for name, (small, large, ratio) in GROWTHS.items()
    )
    read = table(["From the million-point bridge", "Time", "To compile"], isolated(readouts, (), np.inf))
    growth = f"The exponent of time in the points is {exponents}."
    publish("size", f"{setting('jax')}.\n\n{table(header, lines)}\n\n{growth}\n\n{read}")


if __name__ == "__main__":
    main()
