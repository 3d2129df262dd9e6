"""The training row: the value of a loss on the plan, and its gradient in the source points.

The gradient is checked in float64.
"""

import functools

import numpy as np

from .solvers import OTT_SETTINGS, OURS, Answer, compiled, ott_solver, our_bridge


def loss(plan):
    """How concentrated the plan is. Unlike the cost, this needs the derivative of the fixed point."""
    return len(plan) * (plan**2).sum()


def _with_gradient(workload, solve_one):
    import jax

    def objective(x, a, b, y):
        plan, log_u, log_v = solve_one(a, b, x, y)
        return loss(plan), (log_u, log_v)

    def run(a, b, x, y):
        (value, scalings), gradient = jax.value_and_grad(objective, has_aux=True)(x, a, b, y)
        return Answer(scalings, gradient=gradient, loss=value)

    return compiled(workload, run)


def ours(workload):
    import sbridge_jax  # noqa: F401  (imports are not part of the first call)

    def solve_one(*problem):
        bridge = our_bridge(workload, *problem)
        log_u, log_v = bridge.log_factors()
        return bridge.plan(), log_u - workload.x.shape[-1] / 2 * np.log(2 * np.pi * workload.epsilon), log_v

    return _with_gradient(workload, solve_one)


def ott(workload, **options):
    solve = ott_solver(workload, **options)

    def solve_one(*problem):
        output = solve(*problem)
        return output.matrix, output.f / (2 * workload.epsilon), output.g / (2 * workload.epsilon)

    return _with_gradient(workload, solve_one)


def gradient_error(workload, log_v, gradient):
    """The relative error of the gradient, against Newton's method and a direct linear solve."""
    exact = []
    for a, b, x, y, v in zip(
        *map(np.float64, (workload.a, workload.b, workload.x, workload.y, log_v)), strict=True
    ):
        gaps = x[:, None] - y[None]
        log_kernel = -(gaps**2).sum(2) / (2 * workload.epsilon)
        for _ in range(30):
            plan = np.exp(log_kernel + v - (log_kernel + v).max(1, keepdims=True))
            plan *= (a / plan.sum(1))[:, None]
            schur = np.diag(plan.sum(0)) - plan.T @ (plan / a[:, None]) + np.outer(b, b)
            move = np.linalg.solve(schur, b / b.sum() * a.sum() - plan.sum(0))
            v = v + move / max(1, np.abs(move).max())
        pull = 2 * len(plan) * plan**2
        g = np.linalg.solve(schur, pull.sum(0) - plan.T @ (pull.sum(1) / a))
        f = (pull.sum(1) - plan @ g) / a
        exact.append(np.einsum("ij,ijk->ik", plan * (f[:, None] + g[None]) - pull, gaps) / workload.epsilon)
    return float(np.linalg.norm(gradient - np.array(exact)) / np.linalg.norm(exact))


SOLVERS = {
    OURS: ours,
    **{name: functools.partial(ott, **options) for name, options in OTT_SETTINGS.items()},
    **{
        f"{name}, unrolled": functools.partial(
            ott, **OTT_SETTINGS[name], implicit_diff=None, max_iterations=2000
        )
        for name in ("OTT kernel", "OTT kernel, momentum 1.5", "OTT momentum 1.5")
    },
}
