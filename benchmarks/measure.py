"""Time one solver in a process of its own."""

import dataclasses
import multiprocessing
import resource
import sys
import time

import numpy as np

_pipe = None  # to the parent process, which stops a call that takes too long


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


def timed(run, seconds=1.0, most=301):
    """The result of `run`, and its times. It is repeated at least three times, unless it is slow."""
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
    return result, Measurement(float(np.median(times[1:] or times)), times[0], peak_megabytes())


def _send(pipe, task, arguments):
    global _pipe
    _pipe = pipe
    try:
        pipe.send(task(*arguments))
    except Exception as error:  # a peer may fail in any way, and the table says how
        pipe.send(Measurement(note=f"{type(error).__name__}: {str(error).partition(chr(10))[0][:60]}"))


def isolated(task, arguments, patience, deadline=np.inf):
    """Run `task` in a fresh process, so that first calls and peak memory are its own.

    Each timed call gets `patience` seconds, and nothing runs past `deadline` on `time.monotonic`'s clock.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(sender, task, arguments))
    process.start()
    sender.close()
    try:
        message = "returned"
        while isinstance(message, str):
            left = min(deadline - time.monotonic(), 1e5)
            wait = min(patience, left) if message == "calling" else left
            if not receiver.poll(max(wait, 0)):
                late = Measurement(note=f"a call took over {patience:.0f} s", stopped=patience)
                return Measurement(note="out of time") if wait == left else late
            message = receiver.recv()
        return message
    except EOFError:
        return Measurement(note="crashed")
    finally:
        process.kill()
        process.join()
