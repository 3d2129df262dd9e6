"""Every solver that is timed.

Each takes a workload and returns a function of no arguments, which solves it from the points and masses
and returns (log u, log v), such that the plan is u_i exp(-|x_i - y_j|² / 2ε) v_j. RegOT returns its plan.
"""

import functools
import warnings

import numpy as np

LARGEST_MATRIX = 2**28


def compiled(workload, solve_one):
    """Jit `solve_one(a, b, x, y)`, mapped over the batch if there is one."""
    import jax

    points = None if workload.axes else 0
    function = jax.jit(jax.vmap(solve_one, (0, 0, points, points)) if workload.batched else solve_one)
    arguments = jax.device_put((workload.a, workload.b, workload.x, workload.y))
    return lambda: jax.block_until_ready(function(*arguments))


def our_bridge(workload, a, b, x, y):
    import sbridge_jax as sb

    axes = workload.axes
    snapshots = [sb.Grid(a, *axes), sb.Grid(b, *axes)] if axes else [sb.Cloud(x, a), sb.Cloud(y, b)]
    return sb.solve(snapshots, sb.Brownian(workload.epsilon), tol=workload.tol)


def ours(workload):
    import sbridge_jax  # noqa: F401  (imports are not part of the first call)

    half_dimension = workload.x.shape[-1] / 2

    def solve_one(*problem):
        log_u, log_v = our_bridge(workload, *problem).log_factors()
        return log_u - half_dimension * np.log(2 * np.pi * workload.epsilon), log_v

    return compiled(workload, solve_one)


def ott_solver(workload, kernel=False, momentum=None, anderson=False, tuned=True, streamed=False, **more):
    """A function from (a, b, x, y) to OTT's output."""
    import jax
    from jax.interpreters import batching
    from ott.geometry import geometry, grid, pointcloud
    from ott.problems.linear import linear_problem
    from ott.solvers.linear import acceleration, sinkhorn

    # OTT 0.6.0 streams through this function, which JAX no longer has. No leaf here needs it.
    batching.is_vmappable, on_cpu = lambda leaf: False, jax.default_backend() == "cpu"
    options = {"lse_mode": not kernel, "max_iterations": 20_000} if tuned else {}
    if momentum == "adaptive":
        options["momentum"] = acceleration.Momentum(start=30)
    elif momentum:
        options["momentum"] = acceleration.Momentum(value=momentum)
    if anderson:
        options["anderson"] = acceleration.AndersonAcceleration(memory=5, refresh_every=1)
    solver, epsilon = sinkhorn.Sinkhorn(threshold=workload.tol, **options | more), 2 * workload.epsilon

    def solve_one(a, b, x, y):
        if len(workload.axes) > 1:
            space = grid.Grid(x=workload.axes, epsilon=epsilon)
        elif streamed:
            space = pointcloud.PointCloud(x, y, epsilon=epsilon, batch_size=128 if on_cpu else 4096)
        else:
            space = pointcloud.PointCloud(x, y, epsilon=epsilon)
            if tuned:
                space = geometry.Geometry(cost_matrix=space.cost_matrix, epsilon=epsilon)
        return solver(linear_problem.LinearProblem(space, a.ravel(), b.ravel()))

    return solve_one


def ott(workload, **options):
    solve = ott_solver(workload, **options)

    def solve_one(*problem):
        output = solve(*problem)
        return output.f / (2 * workload.epsilon), output.g / (2 * workload.epsilon)

    return compiled(workload, solve_one)


def _looped(workload, solve_one, dtype):
    """Solve each member in turn with `solve_one(a, b, costs)`. A shared cost matrix is built once."""
    import ot

    if workload.x.shape[-2] * workload.y.shape[-2] > LARGEST_MATRIX:
        raise MemoryError("needs the whole kernel")
    a, b, x, y = (array.astype(dtype) for array in (workload.a, workload.b, workload.x, workload.y))

    def run():
        if not workload.batched:
            return solve_one(a.ravel(), b.ravel(), ot.dist(x, y))
        costs = [ot.dist(x, y)] * len(a) if workload.axes else map(ot.dist, x, y)
        return list(zip(*map(solve_one, a, b, costs), strict=True))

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


def regot(workload, method):
    import regot

    def solve_one(a, b, costs):
        solve, threshold = getattr(regot, f"sinkhorn_{method}"), workload.tol / np.sqrt(len(a) + len(b))
        return (
            solve(
                np.asfortranarray(costs), a, b / b.sum() * a.sum(), 2 * workload.epsilon, threshold, 5000
            ).plan,
        )

    return _looped(workload, solve_one, np.float64)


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
}
SOLVERS = {
    OURS: ours,
    **{name: functools.partial(ott, **options) for name, options in OTT_SETTINGS.items()},
    "POT default": functools.partial(pot, steps=1000),
    "POT, looser stop": functools.partial(pot, slack=1.5),
    "POT float64": functools.partial(pot, dtype=np.float64),
    "POT stabilised": functools.partial(pot, method="sinkhorn_stabilized", dtype=np.float64),
    "RegOT SPLR": functools.partial(regot, method="splr"),
    "RegOT L-BFGS": functools.partial(regot, method="lbfgs_dual"),
}
STREAMED = {
    OURS: ours,
    "OTT streamed": functools.partial(ott, streamed=True, tuned=False),
    "OTT streamed, momentum 1.5": functools.partial(ott, streamed=True, momentum=1.5, inner_iterations=4),
}
