"""The problems that every solver is timed on. Arrays are NumPy float32, with a leading axis for a batch."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Workload:
    """Masses a and b on points x and y, or on the grid `axes`, joined over a unit time."""

    epsilon: float
    a: np.ndarray
    b: np.ndarray
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    axes: tuple = ()
    batched: bool = False
    tol: float | None = 1e-3

    def __post_init__(self):
        within = tuple(range(self.batched, self.a.ndim))
        self.a, self.b = (np.float32(mass / mass.sum(within, keepdims=True)) for mass in (self.a, self.b))
        self.axes = tuple(np.float32(axis) for axis in self.axes)
        if self.axes:
            self.x = self.y = np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.axes))
        self.x, self.y = np.float32(self.x), np.float32(self.y)


def cloud(rng, size=2000, dimension=2):
    x, y = rng.uniform(size=(size, dimension)), rng.uniform(size=(size, dimension)) + 0.5
    return Workload(1e-3, np.ones(size), np.ones(size), x, y)


def clusters(rng, size, count=12):
    """Two unrelated mixtures of round Gaussians in a unit square."""

    def mixture():
        centres, deviations = rng.uniform(size=(count, 2)), rng.uniform(0.02, 0.08, (count, 1))
        chosen = rng.choice(count, size, p=rng.dirichlet(np.full(count, 3.0)))
        return centres[chosen] + deviations[chosen] * rng.normal(size=(size, 2))

    return Workload(1e-3, np.ones(size), np.ones(size), mixture(), mixture())


def features(rng, size=2000, dimension=32, epsilon=0.25):
    x, y = rng.normal(size=(2, size, dimension))
    return Workload(epsilon, np.ones(size), np.ones(size), x, y)


def image(rng, size):
    axis = np.arange(size, dtype=float)

    def blobs():
        centres, widths = rng.uniform(0.2, 0.8, (4, 2)) * size, rng.uniform(0.04, 0.1, 4) * size
        profiles = np.exp(-((axis - centres[..., None]) ** 2) / (2 * widths[:, None, None] ** 2))
        return np.einsum("k,ki,kj->ij", rng.uniform(0.5, 1, 4), profiles[:, 0], profiles[:, 1]) + 1e-4

    return Workload(4.0**2, blobs(), blobs(), axes=(axis, axis))


def _suburbs(x, left=-1.8, right=2.0, share=0.4, centre=0.3):
    before = share * np.exp(-((x - left) ** 2) / 0.32) + (1 - share) * np.exp(-((x - right) ** 2) / 0.5)
    return before, np.exp(-((x - centre) ** 2) / 1.28)


def batch(rng, epsilon, size=512):
    x = np.linspace(-5, 5, 150)
    left, right, centre = np.reshape([-1.8, 2.0, 0.3], (3, 1, 1)) + rng.uniform(-0.5, 0.5, (3, size, 1))
    a, b = _suburbs(x[None], left, right, rng.uniform(0.2, 0.8, (size, 1)), centre)
    return Workload(epsilon, a, b, axes=(x,), batched=True)


def minibatch(rng, size=256):
    x, y = rng.normal(size=(2, 32, size, 8))
    return Workload(0.25, np.ones((32, size)), np.ones((32, size)), x, y, batched=True)


def small(rng, size=150):
    x = np.linspace(-5, 5, size)
    return Workload(0.8, *_suburbs(x), axes=(x,))
