"""Every solver that is timed.

Each takes a workload and returns a function of no arguments, which solves it from the points and masses
and returns an `Answer`.
"""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np

from .measure import Compiled

LARGEST_MATRIX = 2**28


class Answer(NamedTuple):
    factors: tuple  # (log u, log v) of the plan u_i exp(-|x_i - y_j|² / 2ε) v_j
    steps: Any = 0
    gradient: Any = None  # of the training loss, in the source points
    loss: Any = None


def over_members(workload, solve_one):
    """`solve_one(a, b, x, y)`, mapped over the batch if there is one, and its arguments."""
    import jax

    points = None if workload.axes else 0
    function = jax.vmap(solve_one, (0, 0, points, points)) if workload.batched else solve_one
    return function, (workload.a, workload.b, workload.x, workload.y)


def compiled(workload, solve_one):
    return Compiled(*over_members(workload, solve_one))


def our_bridge(workload, a, b, x, y, throw=True):
    import sbridge_jax as sb

    axes = workload.axes
    snapshots = [sb.Grid(a, *axes), sb.Grid(b, *axes)] if axes else [sb.Cloud(x, a), sb.Cloud(y, b)]
    return sb.solve(snapshots, sb.Brownian(workload.epsilon), tol=workload.tol, throw=throw)


def ours(workload):
    import sbridge_jax  # noqa: F401  (imports are not part of the first call)

    half_dimension = workload.x.shape[-1] / 2

    def solve_one(*problem):
        bridge = our_bridge(workload, *problem)
        log_u, log_v = bridge.log_factors()
        return Answer((log_u - half_dimension * np.log(2 * np.pi * workload.epsilon), log_v), bridge.steps)

    return compiled(workload, solve_one)


def ott_solver(
    workload, kernel=False, momentum=None, anderson=False, tuned=True, streamed=False, start=None, **more
):
    """A function from (a, b, x, y) to OTT's output. It may `start` with a "schedule" or from "Gaussians"."""
    import jax
    from jax.interpreters import batching
    from ott.geometry import epsilon_scheduler, geometry, grid, pointcloud
    from ott.initializers.linear import initializers
    from ott.problems.linear import linear_problem
    from ott.solvers.linear import acceleration, sinkhorn

    # OTT 0.6.0 streams through this function, which JAX no longer has. No leaf here needs it.
    batching.is_vmappable = lambda leaf: False
    # In TF32, an accelerator's default, it cannot reach the tolerance.
    jax.config.update("jax_default_matmul_precision", "highest")
    on_cpu = jax.default_backend() == "cpu"
    options = {"lse_mode": not kernel, "max_iterations": 20_000} if tuned else {}
    if momentum == "adaptive":
        options["momentum"] = acceleration.Momentum(start=30)
    elif momentum:
        options["momentum"] = acceleration.Momentum(value=momentum)
    if anderson:
        options["anderson"] = acceleration.AndersonAcceleration(memory=5, refresh_every=1)
    epsilon = 2 * workload.epsilon
    if start == "Gaussians":
        options["initializer"] = initializers.GaussianInitializer()
    elif start == "schedule":
        epsilon = epsilon_scheduler.Epsilon(epsilon, init=100.0, decay=0.7)
    solver = sinkhorn.Sinkhorn(threshold=workload.tol, **options | more)

    def solve_one(a, b, x, y):
        if len(workload.axes) > 1:
            space = grid.Grid(x=workload.axes, epsilon=epsilon)
        elif streamed:
            space = pointcloud.PointCloud(x, y, epsilon=epsilon, batch_size=128 if on_cpu else 4096)
        else:
            space = pointcloud.PointCloud(x, y, epsilon=epsilon)
            if tuned and start != "Gaussians":
                space = geometry.Geometry(cost_matrix=space.cost_matrix, epsilon=epsilon)
        return solver(linear_problem.LinearProblem(space, a.ravel(), b.ravel()))

    return solve_one


def ott(workload, **options):
    solve = ott_solver(workload, **options)

    def solve_one(*problem):
        output = solve(*problem)
        return Answer((output.f / (2 * workload.epsilon), output.g / (2 * workload.epsilon)))

    return compiled(workload, solve_one)


def _looped(workload, solve_one, dtype):
    """Solve each member in turn with `solve_one(a, b, costs)`. A shared cost matrix is built once."""
    import ot

    if workload.x.shape[-2] * workload.y.shape[-2] > LARGEST_MATRIX:
        raise MemoryError("needs the whole kernel")
    a, b, x, y = (array.astype(dtype) for array in (workload.a, workload.b, workload.x, workload.y))

    def run():
        if not workload.batched:
            return Answer(solve_one(a.ravel(), b.ravel(), ot.dist(x, y)))
        costs = [ot.dist(x, y)] * len(a) if workload.axes else map(ot.dist, x, y)
        return Answer(tuple(zip(*map(solve_one, a, b, costs), strict=True)))

    return run


def pot(workload, method="sinkhorn", dtype=np.float32, slack=1.0, steps=20_000):
    import ot

    warnings.simplefilter("ignore")
    reg = 2 * workload.epsilon

    def solve_one(a, b, costs):
        # POT stops on the L2 error, which bounds the L1 error with a factor of √m.
        threshold = slack * workload.tol / np.sqrt(len(b))
        _, log = ot.sinkhorn(a, b, costs, reg, method=method, stopThr=threshold, numItermax=steps, log=True)
        return (log["logu"], log["logv"]) if "logu" in log else (np.log(log["u"]), np.log(log["v"]))

    return _looped(workload, solve_one, dtype)


def pot_batch(workload):
    import ot

    if not workload.batched:
        raise ValueError("not a batch")
    warnings.simplefilter("ignore")
    a, b = workload.a, workload.b

    def run():
        if workload.axes:
            costs = np.broadcast_to(ot.dist(workload.x, workload.y), (*a.shape, b.shape[1]))
        else:
            costs = ot.batch.dist_batch(workload.x, workload.y)
        threshold = workload.tol / np.sqrt(b.shape[1])
        found = ot.solve_batch(costs, 2 * workload.epsilon, a, b, 20_000, threshold, method="sinkhorn")
        return Answer(tuple(map(np.log, found.potentials)))

    return run


OURS = "sbridge_jax"
OTT_SETTINGS = {
    "OTT default": {"tuned": False},
    "OTT kernel": {"kernel": True},
    "OTT kernel, momentum 1.5": {"kernel": True, "momentum": 1.5},
    "OTT kernel, momentum 1.8": {"kernel": True, "momentum": 1.8},
    "OTT kernel, adaptive momentum": {"kernel": True, "momentum": "adaptive"},
    "OTT momentum 1.5": {"momentum": 1.5},
    "OTT momentum 1.8": {"momentum": 1.8},
    "OTT adaptive momentum": {"momentum": "adaptive"},
    "OTT Anderson": {"anderson": True},
    "OTT schedule, momentum 1.5": {"start": "schedule", "momentum": 1.5},
    "OTT Gaussian start, momentum 1.5": {"start": "Gaussians", "momentum": 1.5},
    "OTT kernel, Gaussian start": {"start": "Gaussians", "kernel": True},
}
SOLVERS = {
    OURS: ours,
    **{name: functools.partial(ott, **options) for name, options in OTT_SETTINGS.items()},
    "POT default": functools.partial(pot, steps=1000),
    "POT, looser stop": functools.partial(pot, slack=1.5),
    "POT float64": functools.partial(pot, dtype=np.float64),
    "POT stabilised": functools.partial(pot, method="sinkhorn_stabilized", dtype=np.float64),
    "POT solve_batch": pot_batch,
}
STREAMED = {
    OURS: ours,
    "OTT streamed": functools.partial(ott, streamed=True, tuned=False),
    "OTT streamed, momentum 1.5": functools.partial(ott, streamed=True, momentum=1.5, inner_iterations=4),
}
