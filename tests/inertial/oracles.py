"""Independent float64 answers for inertial bridges."""

import itertools

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp

import sbridge_jax as sb
from tests.oracles import gaussian

MEANS, SPREADS = np.array([-1, 0.5, -0.3, 1]), np.array([0.4, 0.6, 0.35, 0.5])
AXIS = np.linspace(-4, 4, 96)


def table():
    """Four Gaussian snapshots with known velocities."""
    return [sb.Grid(gaussian(AXIS, *both), AXIS) for both in zip(MEANS, SPREADS, strict=True)]


def gaussian_chain(times, covariances, epsilon, t):
    """The covariance of (position, velocity) at time t between centred Gaussian snapshots."""
    knots, covariances = np.union1d(times, [t]), [np.atleast_2d(c) for c in covariances]
    d, precision = len(covariances[0]), np.zeros((2 * len(knots),) * 2)
    for k, h in enumerate(np.diff(knots)):
        rows = np.array(
            [np.array([-1, -h / 2, 1, -h / 2]) * (12 / h**3) ** 0.5, np.array([0, -1, 0, 1]) / h**0.5]
        )
        precision[2 * k : 2 * k + 4, 2 * k : 2 * k + 4] += rows.T @ rows / epsilon
    precision = np.kron(precision, np.eye(d))
    blocks = [slice(2 * d * k, 2 * d * k + d) for k in np.searchsorted(knots, times)]
    for block in blocks:
        precision[block, block] += np.eye(d)
    for _, (block, wanted) in itertools.product(range(500), zip(blocks, covariances, strict=True)):
        precision[block, block] += np.linalg.inv(wanted) - np.linalg.inv(
            np.linalg.inv(precision)[block, block]
        )
    at = 2 * d * np.searchsorted(knots, t)
    return np.linalg.inv(precision)[at : at + 2 * d, at : at + 2 * d]


def spline_action(times, path):
    bends = CubicSpline(times, path, bc_type="natural")(times, 2)
    return np.tensordot(np.diff(times), bends[:-1] ** 2 + bends[:-1] * bends[1:] + bends[1:] ** 2, 1) / 6


def slope_action(times, path):
    h = np.diff(times)
    return np.tensordot(1.5 / (h[:-1] + h[1:]), np.diff(np.diff(path, axis=0).T / h).T ** 2, 1)


def enumerated(points, masses, times, epsilon, action=spline_action):
    """The plans between successive snapshots on a line, and the cost, from the table of all paths."""
    actions = action(np.asarray(times, float), np.array(np.meshgrid(*points, indexing="ij")))
    axes = range(len(points))
    with np.errstate(divide="ignore"):
        logs = [
            np.expand_dims(np.log(m / np.sum(m)), [j for j in axes if j != k])
            for k, m in enumerate(map(np.array, masses))
        ]
    product, tilt = sum(logs), -actions / epsilon
    for _ in range(3000):
        worst = 0
        for k in axes:
            others = sum(log for j, log in enumerate(logs) if j != k)
            miss = logsumexp(tilt + others, axis=tuple(j for j in axes if j != k), keepdims=True)
            tilt, worst = tilt - miss, max(worst, np.abs(miss * np.exp(logs[k])).max())
        if worst < 1e-8:
            break
    law = np.exp(tilt + product)
    plans = [law.sum(tuple(j for j in axes if j not in (k, k + 1))) for k in axes[:-1]]
    return plans, (law * (actions + epsilon * tilt)).sum()
