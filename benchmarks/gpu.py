"""Check an accelerator against float64 on the CPU, then time it beside the peers, within eight minutes."""

import argparse
import os
import sys
import time
from functools import partial

import numpy as np

from . import training
from .ceilings import shares
from .compare import Row, details, race, setting, summary
from .flash import flash
from .measure import Job, Measurement, isolated
from .report import publish
from .rows import ROWS as USUAL
from .solvers import OURS, SOLVERS, STREAMED, our_bridge
from .workloads import batch, cloud, features, image, minibatch

_CHECKING, _RACING, _ALL = 100, 420, 470  # seconds from the start, by which each part ends
_MOST_JOBS = 12  # alive at once: each holds a context on the card, and what its autotuner reserved


def only(solvers, *names):
    return {name: solvers[name] for name in (OURS, *names)}


def streamed(backend):
    name = "FlashSinkhorn, on its TF32 points" if backend == "multiscale" else "FlashSinkhorn"
    return {OURS: STREAMED[OURS], name: partial(flash, backend=backend), **only(STREAMED, "OTT streamed")}


ROWS = {
    "large3": Row(USUAL["large3"].make, streamed("multiscale")),
    "large64": Row(USUAL["large64"].make, streamed("alternating")),
    "cloud": Row(partial(cloud, size=16_000), only(SOLVERS, "OTT momentum 1.8", "OTT default")),
    "features": Row(partial(features, size=16_000), only(SOLVERS, "OTT default", "OTT momentum 1.5")),
    "image": Row(partial(image, size=512), only(SOLVERS, "OTT momentum 1.8")),
    "batch": Row(partial(batch, epsilon=0.8, size=32_768), only(SOLVERS, "OTT default")),
    "minibatch": Row(partial(minibatch, size=2048), only(SOLVERS, "OTT default")),
    "training": Row(minibatch, only(training.SOLVERS, "OTT kernel", "OTT default")),
}
CHECKS = [
    partial(features, size=500, epsilon=1.0),
    partial(image, size=96),
    partial(cloud, size=17_000, dimension=3),
]
TINY_ROWS = {"features": Row(partial(features, size=100), only(SOLVERS, "OTT default"))}
TINY_CHECKS = [partial(features, size=50, epsilon=1.0)]


def disagreement(make):
    """The relative error of the cost and its gradient on the device, against float64 on the CPU."""
    import jax

    workload = make(np.random.default_rng(0))
    problem = workload.a, workload.b, workload.x, workload.y
    workload.tol = 1e-4

    @jax.jit
    def solve(*problem):
        return jax.value_and_grad(lambda *parts: our_bridge(workload, *parts).cost, 2)(*problem)

    found = jax.device_get(solve(*problem))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.device_get(solve(*map(np.float64, problem)))
    # A grid's cost does not depend on the points, so both of its gradients are zero.
    errors = [np.linalg.norm(x - y) / (np.linalg.norm(y) or 1) for x, y in zip(found, exact, strict=True)]
    return Measurement(error=float(np.max(errors)))


def device():
    import jax

    return jax.default_backend(), jax.devices()[0].device_kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small problems on any device; writes nothing")
    tiny, start = parser.parse_args().tiny, time.monotonic()
    # PyTorch and the float64 check share the card with JAX.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    backend, kind = isolated(device, (), 60)
    if backend == "cpu" and not tiny:
        sys.exit('JAX sees no accelerator. Install ".[cuda13]", or pass --tiny to try the command on a CPU.')

    checks = {
        make: Job(disagreement, (make,), start + _CHECKING) for make in (TINY_CHECKS if tiny else CHECKS)
    }
    for make, job in checks.items():
        result = job.finish()
        print(f"{make.func.__name__} against float64: {result.note or f'{result.error:.1e}'}", flush=True)
        if not result.error < 0.01:
            sys.exit("The check against float64 did not pass, so nothing is timed.")

    rows = TINY_ROWS if tiny else ROWS
    width = min(_MOST_JOBS, os.cpu_count() or 1)
    races = race(rows, longest=30, deadline=start + _RACING, width=width)
    solves = {name: (row, races[name][OURS]) for name, row in rows.items() if name != "training"}
    busy = shares(solves, 256 if tiny else 8192, start + _ALL)
    text = "\n\n".join([f"{kind}; {setting('jax', 'ott-jax')}.", summary(races), busy, details(races)])
    print(text)
    if not tiny:
        publish("gpu", text)
    if any(results[OURS].note for results in races.values()):
        sys.exit("sbridge_jax failed on a row.")


if __name__ == "__main__":
    main()
