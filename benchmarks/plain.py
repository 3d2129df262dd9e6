"""What a user would write in NumPy and SciPy, in float64, as a yardstick. It checks nothing."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist
from scipy.special import entr, softmax

TOL = 1e-4  # the library's default


def sinkhorn(there, back, a, b, damping=1.0):
    """The scalings of a kernel, given its product with a vector each way."""
    u, v = np.ones_like(a), np.ones_like(b)
    for _ in range(100_000):
        u = (a / there(v)) ** damping
        last, v = v, (b / back(u)) ** damping
        if np.abs(b * (last / v - 1)).sum() < TOL:
            break
    return u, v


class Dense(NamedTuple):
    """The plan u_i kernel_ij v_j."""

    kernel: np.ndarray
    u: np.ndarray
    v: np.ndarray

    @staticmethod
    def solve(log_kernel, a, b, damping=1.0):
        kernel = np.exp(log_kernel)
        return Dense(kernel, *sinkhorn(kernel.dot, kernel.T.dot, a / a.sum(), b / b.sum(), damping))

    def plan(self):
        return self.u[:, None] * self.kernel * self.v[None]

    def push(self, w):
        return (w * self.u) @ self.kernel * self.v

    def entropy(self):
        return entr(self.plan()).sum()

    def ends(self, num):
        plan = self.plan()
        return np.unravel_index(
            np.random.default_rng(0).choice(plan.size, num, p=plan.ravel() / plan.sum()), plan.shape
        )


def log_gaussian(x, y, variance):
    return -cdist(x, y, "sqeuclidean") / (2 * variance)


class Clouds(NamedTuple):
    """A Brownian bridge between two clouds, over a unit of time."""

    dense: Dense
    x: np.ndarray
    y: np.ndarray
    epsilon: float

    @staticmethod
    def solve(x, y, epsilon):
        dense = Dense.solve(log_gaussian(x, y, epsilon), np.ones(len(x)), np.ones(len(y)))
        return Clouds(dense, x, y, epsilon)

    def cost(self):
        return self.epsilon * sum(np.log(len(part) * part).mean() for part in self.dense[1:])

    def density(self, t, points):
        forward = np.exp(log_gaussian(points, self.x, self.epsilon * t)) @ self.dense.u
        backward = np.exp(log_gaussian(points, self.y, self.epsilon * (1 - t))) @ self.dense.v
        return forward * backward / (2 * np.pi * self.epsilon * t * (1 - t)) ** (self.x.shape[1] / 2)

    def drift(self, t, points):
        shares = softmax(log_gaussian(points, self.y, self.epsilon * (1 - t)) + np.log(self.dense.v), axis=1)
        return (shares @ self.y - points) / (1 - t)

    def sample(self, num, times):
        rows, columns = self.dense.ends(num)
        steps = np.random.default_rng(0).normal(size=(num, len(times), self.x.shape[1]))
        free = np.cumsum(steps * np.sqrt(self.epsilon * np.diff(times, prepend=0))[:, None], axis=1)
        return (
            self.x[rows, None]
            + free
            + times[:, None] * ((self.y[columns] - self.x[rows]) - free[:, -1])[:, None]
        )


class Rasters(NamedTuple):
    """A Brownian bridge between two images on the same axes, over a unit of time."""

    axes: tuple
    epsilon: float
    u: np.ndarray
    v: np.ndarray

    @staticmethod
    def blur(axes, variance):
        left, right = (np.exp(log_gaussian(axis[:, None], axis[:, None], variance)) for axis in axes)
        return lambda image: left @ image @ right

    @staticmethod
    def solve(a, b, axes, epsilon):
        blur = Rasters.blur(axes, epsilon)
        return Rasters(axes, epsilon, *sinkhorn(blur, blur, a / a.sum(), b / b.sum()))

    def push(self, w):
        return self.blur(self.axes, self.epsilon)(w * self.u) * self.v

    def marginal(self, t):
        forward = self.blur(self.axes, self.epsilon * t)(self.u)
        values = forward * self.blur(self.axes, self.epsilon * (1 - t))(self.v)
        return values / values.sum()


def log_gravity(distances, rate, power):
    """The log transition probabilities of `Jump.gravity`."""
    weights = np.where(np.eye(len(distances), dtype=bool), 0, np.maximum(distances, 1e-30) ** -power)
    rates = rate * (weights / weights.sum(axis=1, keepdims=True) - np.eye(len(weights)))
    return np.log(linalg.expm(rates))


def fit_gravity(counts, distances):
    def loss(parameters):
        log_kernel = log_gravity(distances, np.exp(parameters[0]), parameters[1])
        plan = Dense.solve(log_kernel, counts.sum(axis=1), counts.sum(axis=0)).plan()
        return -(counts * np.log(plan)).sum() / counts.sum()

    return optimize.minimize(loss, [0.0, 2.0], method="Nelder-Mead").x


def fit_epsilon(loss):
    """The epsilon with the least `loss`."""
    return np.exp(optimize.minimize_scalar(lambda log: loss(np.exp(log)), bounds=(-3, 3)).x)
