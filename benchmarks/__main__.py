"""Time each workload beside the peers, print the tables, and write them to docs/benchmarks.md."""

import argparse
import importlib.metadata
import os
import platform

import numpy as np

from .measure import isolated, measure, solvers_for
from .report import duration, publish, table
from .solvers import OURS
from .workloads import ROWS


def summary(row, results):
    ours = results[OURS]
    valid = {name: result.warm for name, result in results.items() if name != OURS and not result.note}

    def against(names):
        best = min(names, key=valid.get, default=None)
        if ours.note or best is None:
            return "none finished", "–"
        return f"{duration(valid[best])} ({best})", f"{valid[best] / ours.warm:.1f}×"

    default = results.get("OTT default")
    return [
        row,
        ours.note or duration(ours.warm),
        *against(valid),
        f"{ROWS[row][1]}×",
        against([name for name in valid if name.startswith("OTT")])[1],
        "–" if default is None else default.note or f"{default.warm / ours.warm:.1f}×",
    ]


def patience(results, timeout):
    """A peer is stopped once it cannot be the best, even if it is slow to compile."""
    peers = [result for name, result in results.items() if name != OURS and not result.note]
    return min([timeout, *(3 + 2 * peer.first + peer.warm for peer in peers)])


def details(row, name, result):
    if not np.isfinite(result.warm):
        return [row, name, "", "", "", "", result.note]
    times = duration(result.warm), duration(result.first)
    return [row, name, *times, f"{result.memory:.0f}", f"{result.error:.1e}", result.note]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"any of {', '.join(ROWS)}; a full run alone updates the docs"
    )
    parser.add_argument("--solvers", default="", help="run only the peers whose names contain this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--timeout", type=float, default=40, help="seconds allowed to each solver on each row"
    )
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")

    summaries, every = [], []
    for row in options.rows or ROWS:
        results = {}
        for name in (name for name in solvers_for(row) if name == OURS or options.solvers in name):
            results[name] = isolated(measure, (row, name, options.seed), patience(results, options.timeout))
            every.append(details(row, name, results[name]))
            print(*every[-1], sep="  ", flush=True)
        summaries.append(summary(row, results))

    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "ott-jax", "pot", "regot")]
    machine = f"{os.cpu_count()} {platform.machine()} CPU cores; {', '.join(versions)}; seed {options.seed}."
    header = ["Workload", OURS, "Best peer", "Speed-up", "Target", "Over best OTT", "Over default OTT"]
    headline = f"{machine}\n\n{table(header, summaries)}"
    print(f"\n{headline}")
    if not options.rows and not options.solvers:
        publish("speed", headline)
        header = ["Workload", "Solver", "Warm", "First call", "Peak MB", "L1 error", "Note"]
        publish("solvers", table(header, every))


if __name__ == "__main__":
    main()
