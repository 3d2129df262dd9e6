"""Time and memory at ten times each size, and on the largest problems. Run `python -m benchmarks.scaling`."""

import time
from functools import partial

import numpy as np

from .measure import Measurement, isolated, peak_megabytes, timed
from .report import duration, publish, table
from .rows import ROWS
from .solvers import compiled, our_bridge
from .workloads import image

# For each row, what grows, by how much, and the arguments that make it so.
TENFOLD = {
    "cloud": ("points", 10, {"size": 20_000}),
    "image128": ("cells", (405 / 128) ** 2, {"size": 405}),
    "image256": ("cells", (810 / 256) ** 2, {"size": 810}),
    "batch": ("members", 10, {"size": 5120}),
    "batch-cold": ("members", 10, {"size": 5120}),
    "minibatch": ("points", 10, {"size": 2560}),
    "small": ("cells", 10, {"size": 1500}),
}
LARGEST = {
    "large3, with the gradient of `cost`": (ROWS["large3"].make, True),
    "large64, with the gradient of `cost`": (ROWS["large64"].make, True),
    "image, 1024²": (partial(image, size=1024), False),
    "batch of 10,000": (partial(ROWS["batch"].make, size=10_000), False),
}


def measure(make, gradient=False):
    """The measurement, and the megabytes that the compiled program works in."""
    import jax

    workload = make(np.random.default_rng(0))

    def cost(*problem):
        bridge = our_bridge(workload, *problem)
        return bridge.cost, bridge.steps

    run = compiled(workload, jax.grad(cost, 2, has_aux=True) if gradient else cost)
    start = time.perf_counter()
    steps = int(run()[1].max())
    result = Measurement(time.perf_counter() - start, memory=peak_megabytes())
    if result.warm < 3:
        result = timed(run)[1]
    result.steps = steps
    return result, run.program.memory_analysis().temp_size_in_bytes / 1e6


def main():
    grown, largest = [], []
    for name, (what, factor, arguments) in TENFOLD.items():
        makers = ROWS[name].make, partial(ROWS[name].make, **arguments)
        (small, little), (large, much) = (isolated(measure, (make,), 60) for make in makers)
        exponents = np.log([large.warm / small.warm, much / little]) / np.log(factor)
        times, memories = f"{duration(small.warm)} → {duration(large.warm)}", f"{little:.1f} → {much:.0f}"
        sweeps = f"{small.steps} → {large.steps}"
        grown.append(
            [
                name,
                f"{factor:.0f} × the {what}",
                sweeps,
                times,
                f"{exponents[0]:.2f}",
                memories,
                f"{exponents[1]:.2f}",
            ]
        )
        print(*grown[-1], sep="  ", flush=True)
    for name, arguments in LARGEST.items():
        result, working = isolated(measure, arguments, 60)
        largest.append([name, duration(result.warm), f"{working:.0f}", f"{result.memory:.0f}"])
        print(*largest[-1], sep="  ", flush=True)
    first = table(["Workload", "Grown to", "Sweeps", "Time", "Exponent", "Working MB", "Exponent"], grown)
    publish("scaling", f"{first}\n\n{table(['Problem', 'Time', 'Working MB', 'Peak MB'], largest)}")


if __name__ == "__main__":
    main()
