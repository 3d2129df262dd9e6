"""What a value and its gradient cost, as multiples of the solve. Run `python -m benchmarks.derivatives`."""

import functools

import numpy as np

from .measure import isolated, timed
from .report import duration, publish, table
from .rows import ROWS
from .solvers import compiled, our_bridge
from .training import loss


def _cost(bridge):
    return bridge.cost


def _on_the_plan(bridge):
    shape = bridge.snapshots[0].mass.shape
    if len(shape) == 1:
        return loss(bridge.plan())
    return (bridge.push(np.linspace(0, 1, np.prod(shape)).reshape(shape)) ** 2).sum()


# Each column's readout, and which of (a, b, x, y) it is differentiated in.
COLUMNS = {
    "Solve": (_cost, None),
    "`cost` in the points": (_cost, 2),
    "Plan loss in the points": (_on_the_plan, 2),
    "`cost` in the masses": (_cost, 0),
    "Plan loss in the masses": (_on_the_plan, 0),
}


def measure(row, column):
    import jax

    workload, (readout, argument) = ROWS[row].make(np.random.default_rng(0)), COLUMNS[column]

    def value(*problem):
        return readout(our_bridge(workload, *problem))

    function = value if argument is None else jax.value_and_grad(value, argument)
    return timed(compiled(workload, function), seconds=2)[1]


def main():
    rows = []
    for row in ("minibatch", "cloud", "features", "image128", "batch"):
        on_grid = bool(ROWS[row].make(np.random.default_rng(0)).axes)
        run = functools.partial(isolated, measure, patience=120)
        solve = run((row, "Solve")).warm
        cells = [row, duration(solve)]
        for column in list(COLUMNS)[1:]:
            result = None if on_grid and "points" in column else run((row, column))
            cells.append("–" if result is None else "fails" if result.note else f"{result.warm / solve:.1f}×")
        rows.append(cells)
        print(*cells, sep="  ", flush=True)
    publish("derivatives", table(["Workload", *COLUMNS], rows))


if __name__ == "__main__":
    main()
