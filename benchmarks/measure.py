"""Time one solver in a process of its own, and check its answer in float64."""

import dataclasses
import multiprocessing
import resource
import sys
import time

import numpy as np
from scipy.special import logsumexp

from . import solvers, training
from .workloads import ROWS


@dataclasses.dataclass
class Measurement:
    warm: float = np.inf  # seconds, the median of several runs
    first: float = np.inf  # seconds, compilation included
    memory: float = np.nan  # peak resident megabytes of the whole process
    error: float = np.nan
    note: str = ""
    steps: int = 0


def solvers_for(row):
    return training.SOLVERS if row == "training" else solvers.SOLVERS


def timed(run, seconds=0.7, most=101):
    """The result of `run`, and its times. It is repeated at least three times, unless it is slow."""
    times = []
    while len(times) < 2 or (len(times) <= most and sum(times[1:]) < (seconds if len(times) > 3 else 2)):
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return result, Measurement(float(np.median(times[1:])), times[0], peak)


def measure(row, solver, seed):
    """The measurement and, as a second part that is not held to the time limit, its checked error."""
    workload = ROWS[row][0](np.random.default_rng(seed))
    output, measurement = timed(solvers_for(row)[solver](workload))
    yield measurement
    with np.errstate(all="ignore"):
        measurement.error = marginal_error(workload, output[:2])
    if not measurement.error <= solvers.TOL:
        measurement.note = "missed the tolerance"
    elif row == "training" and not (off := training.gradient_error(workload, *output[1:3])) <= 0.01:
        measurement.note = f"gradient {off:.1%} off"
    yield measurement


def _send(pipe, task, arguments):
    pipe.send("started")
    try:
        for part in task(*arguments):
            pipe.send(part)
    except Exception as error:  # a peer may fail in any way, and the table says how
        pipe.send(Measurement(note=f"{type(error).__name__}: {str(error).splitlines()[0][:60]}"))


def isolated(task, arguments, timeout):
    """Run `task` in a fresh process, so that first calls and peak memory are its own."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(sender, task, arguments))
    process.start()
    sender.close()
    try:
        receiver.recv()
        if not receiver.poll(timeout):
            return Measurement(note=f"two runs took over {timeout:.0f} s")
        timing = receiver.recv()
        return timing if timing.note else receiver.recv()
    except EOFError:
        return Measurement(note="crashed")
    finally:
        process.kill()
        process.join()


def marginal_error(workload, output):
    """The largest L1 error in a marginal of any member's plan, from the solver's own output."""
    errors = []
    for member in range(len(workload.a)) if workload.batched else [...]:
        a, b = (np.float64(mass[member]).ravel() for mass in (workload.a, workload.b))
        x, y = (
            np.float64(points if workload.axes else points[member]) for points in (workload.x, workload.y)
        )
        parts = [np.asarray(part[member], np.float64) for part in output]
        if len(parts) == 1:
            rows, columns = parts[0].sum(1), parts[0].sum(0)
        else:
            log_u, log_v = (part.ravel() for part in parts)
            rows = np.exp(log_u + _log_apply(workload, x, y, log_v))
            columns = np.exp(log_v + _log_apply(workload, y, x, log_u))
        errors += [np.abs(rows - a).sum(), np.abs(columns - b).sum()]
    return float(np.max(errors))


def _log_apply(workload, x, y, values):
    if len(workload.axes) < 2:
        squares = (x**2).sum(1)[:, None] + (y**2).sum(1)[None] - 2 * x @ y.T
        return logsumexp(values[None] - squares / (2 * workload.epsilon), axis=1)
    values = values.reshape([len(axis) for axis in workload.axes])
    for axis in map(np.float64, workload.axes):
        log_kernel = -((axis[:, None] - axis[None]) ** 2) / (2 * workload.epsilon)
        values = np.stack(
            [logsumexp(np.moveaxis(values, 0, -1) + row, axis=-1) for row in log_kernel], axis=-1
        )
    return values.ravel()
