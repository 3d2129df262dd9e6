"""The programs whose size is measured. Calling one gives a function and its arguments."""

from functools import partial

import numpy as np

from . import training
from .solvers import our_bridge, over_members
from .workloads import batch, cloud, features, image, minibatch


def solve(make):
    workload = make(np.random.default_rng(0))
    return over_members(workload, lambda *problem: our_bridge(workload, *problem, throw=False).log_factors())


def training_step():
    import jax

    workload = minibatch(np.random.default_rng(0))

    def loss(*problem):
        return training.loss(our_bridge(workload, *problem, throw=False).plan())

    return over_members(workload, jax.value_and_grad(loss, 2))


def divergence():
    import jax

    import sbridge_jax as sb

    workload = cloud(np.random.default_rng(0), size=1024)

    def loss(x, y):
        return sb.divergence(sb.Cloud(x), sb.Cloud(y), sb.Brownian(0.01), tol=workload.tol, throw=False)

    return jax.value_and_grad(loss), (workload.x, workload.y)


def cost_gradient(make):
    import jax

    workload = make(np.random.default_rng(0))
    return over_members(
        workload, jax.grad(lambda *problem: our_bridge(workload, *problem, throw=False).cost, 2)
    )


def other(kind):
    """Kernels and marginals that no timed workload has."""
    import sbridge_jax as sb

    axis = np.linspace(0, 1, 64, dtype=np.float32)
    raster = sb.Grid(np.ones((64, 64), np.float32), axis, axis)
    line = sb.Grid(np.exp(-axis), axis)
    points = sb.Cloud(np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32))
    snapshots, reference = {
        "soft": lambda: ([sb.Soft(points, 1.0)] * 2, sb.Brownian(0.1)),
        "soft-chain": lambda: ([sb.Soft(raster, 1.0)] * 3, sb.Brownian(0.01)),
        "potential": lambda: ([line] * 2, sb.Brownian(0.1, axis)),
        "inertial": lambda: ([line] * 3, sb.Inertial(1.0)),
        "three-point": lambda: ([points] * 3, sb.ThreePoint(10.0)),
    }[kind]()
    if resolution := sb.resolution(snapshots, reference):
        fixed = {"resolution": resolution}
        reference = sb.Inertial(1.0, **fixed) if kind == "inertial" else sb.Brownian(0.1, axis, **fixed)
    return lambda *problem: sb.solve(*problem, throw=False).cost, (snapshots, reference)


PROGRAMS = {
    "cloud1700": partial(solve, partial(cloud, size=1700)),
    "cloud": partial(solve, cloud),
    "minibatch": partial(solve, minibatch),
    "training": training_step,
    "divergence": divergence,
    "batch": partial(solve, partial(batch, epsilon=0.8, size=32_768)),
    "image200": partial(solve, partial(image, size=200)),
    "image512": partial(solve, partial(image, size=512)),
    "large3": partial(solve, partial(cloud, size=50_000, dimension=3)),
    "large64": partial(solve, partial(features, size=50_000, dimension=64, epsilon=1.0)),
    "large64-gradient": partial(cost_gradient, partial(features, size=50_000, dimension=64, epsilon=1.0)),
    **{kind: partial(other, kind) for kind in ("soft", "soft-chain", "potential", "inertial", "three-point")},
}
