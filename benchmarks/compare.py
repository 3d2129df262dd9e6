"""One workload under every solver, and the tables that say how they compare."""

import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import training
from .check import marginal_error
from .measure import isolated, timed
from .report import duration, table
from .solvers import OURS, SOLVERS

_COMPILING = 3.0  # seconds; more than any peer takes to compile a solve


class Row(NamedTuple):
    make: Callable  # the workload, from a random generator
    target: int  # the least speed-up over the best peer
    solvers: dict = SOLVERS


def measure(make, solver, seed=0, tol=None):
    workload = make(np.random.default_rng(seed))
    workload.tol = tol or workload.tol
    output, measurement = timed(solver(workload))
    measurement.error = marginal_error(workload, output[:2])
    if not measurement.error <= workload.tol:
        measurement.note = "missed the tolerance"
    elif len(output) > 2 and not (off := training.gradient_error(workload, *output[1:3])) <= 0.01:
        measurement.note = f"gradient {off:.1%} off"
    return measurement


def race(name, row, seed=0, longest=240.0, deadline=np.inf):
    """Every solver's measurement. A peer is stopped once it is 40 times slower, or cannot be the best."""
    results = {}
    for solver, function in row.solvers.items():
        if time.monotonic() > deadline:
            break
        patience = longest if solver == OURS else min(longest, 4 * _COMPILING + 40 * results[OURS].warm)
        peers = [result for other, result in results.items() if other != OURS and not result.note]
        patience = min([patience, *(_COMPILING + 2 * peer.first for peer in peers)])
        results[solver] = isolated(measure, (row.make, function, seed), patience, deadline)
        print(*_details(name, solver, results[solver]), sep="  ", flush=True)
    return results


def _against(ours, peers):
    """The best of `peers`, and our speed-up over it. If none finished, a lower bound."""
    valid = {name: result.warm for name, result in peers.items() if not result.note}
    stops = [result.stopped - _COMPILING for result in peers.values() if result.stopped]
    if ours.note or not (valid or stops):
        return "–", "–"
    if not valid:
        return f"none within {duration(min(stops))}", f"over {min(stops) / ours.warm:.0f}×"
    best = min(valid, key=valid.get)
    return f"{duration(valid[best])} ({best})", f"{valid[best] / ours.warm:.1f}×"


def summary(rows, races):
    lines = []
    for name, results in races.items():
        ours = results[OURS]

        def among(pattern, ours=ours, results=results):
            return _against(ours, {k: v for k, v in results.items() if k != OURS and re.match(pattern, k)})

        cells = *among(""), f"{rows[name].target}×", among("OTT")[1], among("OTT (default|streamed)$")[1]
        lines.append([name, ours.note or duration(ours.warm), *cells])
    return table(
        ["Workload", OURS, "Best peer", "Speed-up", "Target", "Over best OTT", "Over default OTT"], lines
    )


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
