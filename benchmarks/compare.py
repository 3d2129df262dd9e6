"""One workload under every solver, and the tables that say how they compare."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import training
from .check import marginal_error
from .measure import side_by_side, timed
from .report import duration, table
from .solvers import OURS, SOLVERS

_GRACE = 3.0  # seconds that a peer's call may take in any case
_HOPELESS = 40  # times our own time


class Row(NamedTuple):
    make: Callable  # the workload, from a random generator
    solvers: dict = SOLVERS


def measure(make, solver, seed=0, tol=None):
    workload = make(np.random.default_rng(seed))
    workload.tol = tol or workload.tol
    answer, measurement = timed(solver(workload))
    measurement.error = marginal_error(workload, answer.factors)
    measurement.steps = int(np.max(answer.steps))
    if not measurement.error <= workload.tol:
        measurement.note = "missed the tolerance"
    elif answer.gradient is not None:
        off = training.gradient_error(workload, answer.factors[1], answer.gradient)
        measurement.note = "" if off <= 0.01 else f"gradient {off:.1%} off"
    return measurement


def race(rows, seed=0, longest=240.0, deadline=np.inf, width=1):
    """Each row's measurement under each of its solvers, `width` of which compile at once."""
    entries = [(name, solver) for name, row in rows.items() for solver in row.solvers]
    tasks = [(measure, (rows[name].make, rows[name].solvers[solver], seed)) for name, solver in entries]
    races = {name: {} for name in rows}
    for (name, solver), job in zip(entries, side_by_side(tasks, width, deadline), strict=True):
        races[name][solver] = job.finish(min(longest, _patience(races[name])))
        print(*_details(name, solver, races[name][solver]), sep="  ", flush=True)
    return races


def _patience(results):
    """A peer is stopped once it is hopelessly slow, or cannot be the best."""
    limits = [
        (_HOPELESS if name == OURS else 2) * each.warm for name, each in results.items() if not each.note
    ]
    return _GRACE + min(limits, default=np.inf)


def _against(ours, peers):
    """The best of `peers`, and our speed-up over it. If none finished, a lower bound."""
    valid = {name: result.warm for name, result in peers.items() if not result.note}
    stops = [result.stopped for result in peers.values() if result.stopped]
    if ours.note or not (valid or stops):
        return "–", "–"
    if not valid:
        return f"none within {duration(min(stops))}", f"over {min(stops) / ours.warm:.0f}×"
    best = min(valid, key=valid.get)
    return f"{duration(valid[best])} ({best})", f"{valid[best] / ours.warm:.1f}×"


def summary(races):
    lines = []
    for name, results in races.items():
        ours = results[OURS]

        def among(pattern, ours=ours, results=results):
            return _against(ours, {k: v for k, v in results.items() if k != OURS and re.match(pattern, k)})

        cells = *among(""), among("OTT")[1], among("OTT (default|streamed)$")[1]
        lines.append([name, ours.note or duration(ours.warm), *cells])
    return table(["Workload", OURS, "Best peer", "Speed-up", "Over best OTT", "Over default OTT"], lines)


def _details(name, solver, result):
    if not np.isfinite(result.warm):
        return [name, solver, "", "", "", "", result.note]
    times = duration(result.warm), duration(result.first)
    return [name, solver, *times, f"{result.memory:.0f}", f"{result.error:.1e}", result.note]


def details(races):
    """Each solver that returned an answer, and a count of those that did not."""
    lines = []
    for name, results in races.items():
        answered = [solver for solver, result in results.items() if np.isfinite(result.warm)]
        lines += [_details(name, solver, results[solver]) for solver in answered]
        if rest := len(results) - len(answered):
            lines.append([name, f"{rest} more", "", "", "", "", "too slow, or could not run"])
    return table(["Workload", "Solver", "Warm", "First call", "Peak MB", "L1 error", "Note"], lines)


def setting(*packages):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{os.cpu_count()} {platform.machine()} CPU cores; {versions}"
