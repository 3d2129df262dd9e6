"""Time each solver in a process of its own."""

import dataclasses
import multiprocessing
import resource
import sys
import time

import numpy as np

_pipe = None  # to the parent process, which stops a call that takes too long
_has_turn = True
_LONGEST_POLL = 1e5  # seconds; a pipe cannot wait for ever


@dataclasses.dataclass
class Measurement:
    warm: float = np.inf  # seconds, the median of several runs
    first: float = np.inf  # seconds, compilation included
    memory: float = np.nan  # peak resident megabytes of the whole process
    error: float = np.nan
    note: str = ""
    steps: int = 0
    stopped: float = 0.0  # the seconds after which a call was given up


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


class Compiled:
    """A jitted call, compiled now so that no limit on its run time counts the compilation."""

    def __init__(self, function, arguments):
        import jax

        self._arguments = jax.device_put(arguments)
        start = time.perf_counter()
        self.program = jax.jit(function).lower(*self._arguments).compile()
        self.compile_seconds = time.perf_counter() - start
        self._wait = jax.block_until_ready

    def __call__(self):
        return self._wait(self.program(*self._arguments))


def wait_for_turn():
    """Return once no other job is compiling or running."""
    global _has_turn
    if _pipe and not _has_turn:
        _pipe.send("ready")
        _has_turn = _pipe.recv()


def timed(run, seconds=1.0, most=301):
    """The result of `run`, and its times. It is repeated at least three times, unless it is slow."""
    wait_for_turn()
    times = []
    while len(times) < 2 or (len(times) <= most and sum(times[1:]) < (seconds if len(times) > 3 else 2)):
        if _pipe:
            _pipe.send("calling")
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        if _pipe:
            _pipe.send("returned")
        if times[0] > 100:
            break
    first = times[0] + (run.compile_seconds if isinstance(run, Compiled) else 0)
    return result, Measurement(float(np.median(times[1:] or times)), first, peak_megabytes())


def _send(pipe, task, arguments):
    global _pipe, _has_turn
    _pipe, _has_turn = pipe, False
    try:
        pipe.send(task(*arguments))
    except Exception as error:  # a peer may fail in any way, and the table says how
        pipe.send(Measurement(note=f"{type(error).__name__}: {str(error).partition(chr(10))[0][:60]}"))


class Job:
    """A task in a fresh process, so that its first calls and its peak memory are its own.

    It starts at once, and runs as far as `wait_for_turn`. Nothing waits past `deadline` on `time.monotonic`.
    """

    def __init__(self, task, arguments, deadline=np.inf):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_send, args=(theirs, task, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self._deadline = deadline
        self._message = None

    def _receive(self, patience=np.inf):
        left = min(self._deadline - time.monotonic(), _LONGEST_POLL)
        try:
            if self._pipe.poll(max(min(patience, left), 0)):
                return self._pipe.recv()
        except EOFError:
            return Measurement(note="crashed")
        if left <= patience:
            return Measurement(note="out of time")
        return Measurement(note=f"a call took over {patience:.0f} s", stopped=patience)

    def prepare(self):
        """Wait until it is ready to be timed, or has ended."""
        if self._message is None:
            self._message = self._receive()

    def finish(self, patience=np.inf):
        """Give it its turn, with `patience` seconds for each timed call, and return its result."""
        try:
            self.prepare()
            while isinstance(self._message, str):
                if self._message == "ready":
                    self._pipe.send(True)
                self._message = self._receive(patience if self._message == "calling" else np.inf)
            return self._message
        finally:
            self._process.kill()
            self._process.join()


def isolated(task, arguments, patience, deadline=np.inf):
    """The result of one `Job`."""
    return Job(task, arguments, deadline).finish(patience)


def side_by_side(tasks, width, deadline):
    """A `Job` for each pair of a task and its arguments, to be finished before the next is taken.

    They are prepared `width` at a time, and none is timed until all of those are ready.
    """
    for first in range(0, len(tasks), width):
        jobs = [Job(task, arguments, deadline) for task, arguments in tasks[first : first + width]]
        for job in jobs:
            job.prepare()
        yield from jobs
