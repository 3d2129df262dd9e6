"""What a person in a notebook waits for. Run `python -m benchmarks.clock`."""

import functools
import tempfile
import time

import numpy as np

from .compare import setting
from .measure import isolated, peak_megabytes
from .report import duration, publish, table
from .solvers import ott_solver, our_bridge
from .workloads import cloud, image

_REPEATS = 3  # fresh processes, of which the median counts


def _seconds(call):
    import jax

    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _ott_divergence(workload):
    from ott.geometry import pointcloud
    from ott.tools import sinkhorn_divergence

    def loss(x, y):
        options = {"epsilon": 0.02, "solve_kwargs": {"threshold": workload.tol}}
        return sinkhorn_divergence.sinkhorn_divergence(pointcloud.PointCloud, x, y, **options)[0]

    return loss


def first_call(task, caller, folder=None):
    """`caller` is "eager", "jit" or "OTT", which is jitted too."""
    import jax

    import sbridge_jax as sb

    if folder:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    rng = np.random.default_rng(0)
    workload = image(rng, 100) if task == "grid" else cloud(rng, 1700 if task == "cloud" else 500)
    arguments = workload.a, workload.b, workload.x, workload.y
    if task == "divergence":

        def loss(x, y):
            return sb.divergence(sb.Cloud(x), sb.Cloud(y), sb.Brownian(0.01), tol=workload.tol)

        function, arguments = jax.grad(_ott_divergence(workload) if caller == "OTT" else loss), arguments[2:]
    elif caller == "OTT":
        solve = ott_solver(workload, kernel=task == "grid", momentum=None if task == "grid" else 1.8)

        def function(*problem):
            return solve(*problem).f
    else:

        def function(*problem):
            return our_bridge(workload, *problem).cost

    jax.devices()
    return _seconds(functools.partial(function if caller == "eager" else jax.jit(function), *arguments))


def more_sizes(size):
    """The first eager solve, and eight more within 5% of its size."""
    import sbridge_jax as sb

    rng = np.random.default_rng(0)

    def solve(sizes):
        return sb.solve([sb.Cloud(rng.normal(size=(each, 2))) for each in sizes], sb.Brownian(0.1))

    first = _seconds(lambda: solve([size, size]))
    return first, _seconds(lambda: list(map(solve, rng.integers(0.95 * size, 1.05 * size, (8, 2)))))


def series(count, jitted):
    """The first call through clouds of 100 to 600 points, and the peak megabytes."""
    import jax

    import sbridge_jax as sb

    rng = np.random.default_rng(0)
    clouds = [sb.Cloud(rng.normal(size=(size, 2))) for size in rng.integers(100, 600, count)]

    def cost(clouds):
        return sb.solve(clouds, sb.Brownian(0.1), np.arange(count)).cost

    return _seconds(functools.partial(jax.jit(cost) if jitted else cost, clouds)), peak_megabytes()


def _median(task, *arguments, repeats=_REPEATS):
    return np.median([isolated(task, arguments, patience=np.inf) for _ in range(repeats)], axis=0)


def main():
    firsts = []
    tasks = {
        "cloud": "1,700 points",
        "divergence": "A divergence's gradient, 500 points",
        "grid": "A 100² grid",
    }
    for task, label in tasks.items():
        peer = _median(first_call, task, "OTT")
        ours = [_median(first_call, task, caller) for caller in ("eager", "jit")]
        with tempfile.TemporaryDirectory() as folder:
            ours.append(_median(first_call, task, "jit", folder))
        firsts.append([label, duration(peer), *(f"{duration(each)} ({each / peer:.1f}×)" for each in ours)])
    sizes = []
    for size in 300, 1000, 1700:
        first, more = _median(more_sizes, size, repeats=1)
        sizes.append([f"{size:,}", duration(first), f"{duration(more)} ({more / first:.2f}×)"])
    lengths = []
    for count in 2, 12, 200:
        found = (_median(series, count, jitted, repeats=1) for jitted in (False, True))
        lengths.append([count, *(f"{duration(seconds)}, {memory:.0f} MB" for seconds, memory in found)])
    tables = [
        table(["First call", "OTT-JAX", "Eager", "`jit`", "`jit`, from the persistent cache"], firsts),
        table(["Points", "First eager solve", "Eight more within 5% of its size"], sizes),
        table(["Snapshots of 100 to 600 points", "First call, eager", "First call, `jit`"], lengths),
    ]
    text = "\n\n".join([f"{setting('jax', 'ott-jax')}.", *tables])
    print(text)
    publish("clock", text)


if __name__ == "__main__":
    main()
