"""Derivatives of ordinary problems against a float64 answer that shares no code with the library.

Run `python -m benchmarks.hard_derivatives`. With SBRIDGE_DATA set, it includes real cells.
"""

import argparse
import collections
import functools
import itertools
import os
import pathlib
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from .report import publish, table

SIZE, DIMENSION = 48, 5  # unused points have no mass, and unused axes are zero, so that one program serves
INPUTS = "x", "y", "a", "b", "epsilon"


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    a: np.ndarray
    b: np.ndarray
    epsilon: np.ndarray


def _gaussians(rng):
    return rng.normal(size=(2, SIZE, 2))


def _clusters(rng):
    centres = 4 * rng.normal(size=(4, 2))
    return centres[rng.integers(4, size=(2, SIZE))] + 0.4 * rng.normal(size=(2, SIZE, 2))


def _outliers(rng):
    points = _gaussians(rng)
    points[:, :2] *= 20
    return points


def _duplicates(rng):
    return rng.normal(size=(12, 3))[rng.integers(12, size=(2, SIZE))]


@functools.cache
def _all_cells():
    return np.load(pathlib.Path(os.environ["SBRIDGE_DATA"]) / "embryoid_body" / "pca5.npz")["points"]


def _cells(rng):
    return _all_cells()[rng.integers(len(_all_cells()), size=(2, SIZE))]


def _noisy_copies(draw, rng):
    x = draw(rng)[0]
    return x, x + 0.15 * rng.normal(size=x.shape)


SYNTHETIC = {
    "Gaussians": _gaussians,
    "clusters": _clusters,
    "outliers": _outliers,
    "duplicates": _duplicates,
    "noisy copies": functools.partial(_noisy_copies, _gaussians),
}
REAL = {"cells": _cells, "noisy cells": functools.partial(_noisy_copies, _cells)}


def problem(draw, seed):
    """Its numbers are exact in float32. The masses are even, uneven or partly zero, in turn."""
    rng = np.random.default_rng(seed)
    x, y = (np.pad(points, ((0, 0), (0, DIMENSION - points.shape[1]))) for points in draw(rng))
    masses = np.ones((2, SIZE)) if seed % 3 == 0 else rng.lognormal(size=(2, SIZE))
    masses[:, 4:] *= rng.uniform(size=(2, SIZE - 4)) > (0.25 if seed % 3 == 2 else 0)
    epsilon = 10 ** rng.uniform(-2, 1)
    return Problem(*(np.float32(part).astype(float) for part in (x, y, *masses, epsilon)))


def weights(problem):
    """The loss on the plan is its mean of these: a squared move that saturates, and is not the cost."""
    return np.log1p(((problem.x[:, None] - problem.y[None] - 0.3) ** 2).sum(2))


def _plan(log_kernel, a, b):
    """By Newton's method on the semi-dual, while the temperature falls."""
    g = np.zeros(len(b))

    def evaluate(g, scaled):
        f = -logsumexp(scaled + g, b=b, axis=1)
        return f, np.outer(a, b) * np.exp(scaled + f[:, None] + g), a @ f + b @ g

    for scale in 2.0 ** np.arange(18, -1, -1):
        g *= 2
        for step in range(30_000):
            f, plan, value = evaluate(g, log_kernel / scale)
            if np.abs(residual := b - plan.sum(0)).sum() < (1e-13 if scale == 1 else 1e-7):
                break
            move = np.linalg.solve(_laplacian(plan, a) + 1e-15 * np.diag(b) + np.outer(b, b), residual)
            move /= max(1, np.abs(move).max() / 5)
            while evaluate(g + move, log_kernel / scale)[2] < value - 1e-14 * (1 + np.abs(g).max()):
                move /= 2
            g += move
            if np.abs(residual).sum() < 1e-10 and (np.abs(move).max() < 1e-8 or step > 100):
                break
    f, plan, _ = evaluate(g, log_kernel)
    assert np.abs(b - plan.sum(0)).sum() < 1e-9, "the reference answer has not converged"
    return f, plan, g


def _laplacian(plan, a):
    links = plan.T @ (plan / a[:, None])
    links -= np.diag(np.diag(links))
    return np.diag(links.sum(1)) - links


def exact(problem):
    """The gradients of the cost and of the loss on the plan, on the sites with mass; and the weakest link."""
    rows, columns = problem.a > 0, problem.b > 0
    a, b = problem.a[rows] / problem.a.sum(), problem.b[columns] / problem.b.sum()
    gaps, epsilon = problem.x[rows, None] - problem.y[None, columns], problem.epsilon
    log_kernel = -(gaps**2).sum(2) / (2 * epsilon)
    f, plan, g = _plan(log_kernel, a, b)
    exponent = log_kernel + f[:, None] + g

    values = weights(problem)[np.ix_(rows, columns)]
    means = (plan * values).sum(1) / a
    laplacian = _laplacian(plan, a) + np.outer(b, b)
    v = np.linalg.solve(laplacian + 1e-15 * np.diag(b), (plan * (values - means[:, None])).sum(0))
    u = means - plan @ v / a
    slopes = plan * (values - u[:, None] - v)  # of the loss, in the log kernel

    def gradients(by_action, by_a, by_b, by_epsilon):
        forces = by_action[..., None] * gaps
        by_masses = (by_a - a @ by_a) / problem.a.sum(), (by_b - b @ by_b) / problem.b.sum()
        return Problem(forces.sum(1), -forces.sum(0), *by_masses, by_epsilon)

    cost = gradients(plan, epsilon * f, epsilon * g, (plan * exponent).sum())
    loss = gradients(-slopes / epsilon, u, v, -(slopes * exponent).sum() / epsilon)
    return cost, loss, np.linalg.eigvalsh(laplacian)[0]


@functools.cache
def _derivative(mode, inputs):
    import jax

    import sbridge_jax as sb

    def outputs(varied, problem, values):
        x, y, a, b, epsilon = problem._replace(**varied)
        bridge = sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(epsilon), throw=False)
        return (bridge.cost, (bridge.plan() * values).sum()), bridge.converged

    def derivative(problem, values):
        varied = {name: getattr(problem, name) for name in inputs}
        return getattr(jax, mode)(outputs, has_aux=True)(varied, problem, values)

    return jax.jit(derivative)


def errors(problem, mode, dtype):
    """The relative error of each gradient, or None if the solve itself fails.

    Each is measured against its own size, or a hundredth of a typical size if that is more. Where rounding
    spans a kink in the masses any slope between the two sides is right, so there they need only be finite.
    """
    import jax

    *wanted, link = exact(problem)
    kinked = link < {"float32": 1e-5, "float64": 1e-11}[dtype]
    occupied = Problem(problem.a > 0, problem.b > 0, problem.a > 0, problem.b > 0, ())
    typical = Problem(
        SIZE**-0.5, SIZE**-0.5, *(SIZE**0.5 / each.sum() for each in problem[2:4]), 1 / problem.epsilon
    )
    found = {}
    # Points alone take a cheaper route than masses or epsilon.
    for inputs in INPUTS[:2], INPUTS[2:]:
        with jax.enable_x64(dtype == "float64"):
            gradients, converged = jax.device_get(_derivative(mode, inputs)(problem, weights(problem)))
        if not converged:
            return None
        for (output, mine, true), name in itertools.product(
            zip(("cost", "plan"), gradients, wanted, strict=True), inputs
        ):
            difference = mine[name][getattr(occupied, name)] - getattr(true, name)
            size = max(np.linalg.norm(getattr(true, name)), getattr(typical, name) / 100)
            error = np.linalg.norm(difference) / size * (0 if kinked and name in "ab" else 1)
            found[output, name] = error if np.isfinite(mine[name]).all() else np.inf
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=150, help="problems of each kind")
    seeds = parser.parse_args().seeds
    lines = []
    for kind, draw in (SYNTHETIC | (REAL if "SBRIDGE_DATA" in os.environ else {})).items():
        worst, unsolved = collections.defaultdict(float), collections.Counter()
        for seed, dtype in itertools.product(range(seeds), ("float32", "float64")):
            for mode in "jacrev", "jacfwd":
                if (found := errors(problem(draw, seed), mode, dtype)) is None:
                    unsolved[dtype] += mode == "jacrev"
                    continue
                if max(found.values()) > 0.02:
                    print(
                        kind,
                        seed,
                        dtype,
                        mode,
                        {key: f"{error:.2g}" for key, error in found.items() if error > 0.02},
                    )
                for group in "xy", "ab", "epsilon":
                    within = [error for (_, name), error in found.items() if name in group]
                    worst[dtype, group] = max(worst[dtype, group], *within)
        lines.append(
            [kind, seeds, *(f"{worst[key]:.0e}" for key in sorted(worst, key=_column)), unsolved.total()]
        )
        print(*lines[-1], sep="  ", flush=True)
    columns = [f"{dtype}: {name}" for dtype in ("float32", "float64") for name in ("points", "masses", "ε")]
    publish("hard-derivatives", table(["Kind", "Problems", *columns, "Solves that failed"], lines))


def _column(key):
    return key[0], ["xy", "ab", "epsilon"].index(key[1])


if __name__ == "__main__":
    main()
