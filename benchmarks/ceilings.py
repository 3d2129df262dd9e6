"""How near a solve comes to what the device can do."""

import numpy as np

from .measure import Measurement, isolated, timed
from .report import duration, table


def rates(side):
    """Operations a second in a float32 matrix product, and bytes a second in reading such a matrix."""
    import jax

    matrix = jax.random.uniform(jax.random.key(0), (side, side))

    @jax.jit
    def product(left, right):
        return jax.numpy.dot(left, right, precision="highest")

    def seconds(right):
        return timed(lambda: product(matrix, right).block_until_ready())[1].warm

    return 2 * side**3 / seconds(matrix), matrix.nbytes / seconds(matrix[0])


def _least_work(workload):
    """What one sweep must do, in operations and in bytes. A streamed one may skip some of it."""
    members, (n, dimension) = len(workload.a) if workload.batched else 1, workload.x.shape[-2:]
    if workload.axes and (workload.batched or dimension > 1):
        return 4 * members * n * sum(map(len, workload.axes)), 0
    if n > 16_384:
        return n * n * (2 * dimension + 4), 0
    return 0, 8 * members * n * n


def shares(solves, side, deadline=np.inf):
    """A table, from each row and our measurement on it."""
    found = isolated(rates, (side,), 60, deadline)
    if isinstance(found, Measurement):
        return f"The ceilings were not measured: {found.note}."
    operations, bandwidth = found
    lines = []
    for name, (row, result) in solves.items():
        flops, traffic = _least_work(row.make(np.random.default_rng(0)))
        least = result.steps * (flops / operations + traffic / bandwidth)
        figures = result.steps, "arithmetic" if flops else "memory", f"{least / result.warm:.0%}"
        lines.append(
            [name, *([result.note, "", "", ""] if result.note else [duration(result.warm), *figures])]
        )
    ceilings = (
        f"{operations / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s, on a matrix of {side}² entries."
    )
    return f"{ceilings}\n\n{table(['Workload', 'Solve', 'Sweeps', 'Ceiling', 'Share of it'], lines)}"
