"""The problems that every solver is timed on. Arrays are NumPy float32, with a leading axis for a batch."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Workload:
    """Masses a and b on points x and y, or on the grid `axes`, joined over a unit time."""

    name: str
    epsilon: float
    a: np.ndarray
    b: np.ndarray
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    axes: tuple = ()
    batched: bool = False

    def __post_init__(self):
        within = tuple(range(self.batched, self.a.ndim))
        self.a, self.b = (np.float32(mass / mass.sum(within, keepdims=True)) for mass in (self.a, self.b))
        self.axes = tuple(np.float32(axis) for axis in self.axes)
        if self.axes:
            self.x = self.y = np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.axes))
        self.x, self.y = np.float32(self.x), np.float32(self.y)


def cloud(rng, size=2000):
    x, y = rng.uniform(size=(size, 2)), rng.uniform(size=(size, 2)) + 0.5
    return Workload("cloud", 1e-3, np.ones(size), np.ones(size), x, y)


def features(rng, size=2000):
    x, y = rng.normal(size=(2, size, 32))
    return Workload("features", 0.25, np.ones(size), np.ones(size), x, y)


def image(rng, size):
    axis = np.arange(size, dtype=float)

    def blobs():
        centres, widths = rng.uniform(0.2, 0.8, (4, 2)) * size, rng.uniform(0.04, 0.1, 4) * size
        profiles = np.exp(-((axis - centres[..., None]) ** 2) / (2 * widths[:, None, None] ** 2))
        return np.einsum("k,ki,kj->ij", rng.uniform(0.5, 1, 4), profiles[:, 0], profiles[:, 1]) + 1e-4

    return Workload(f"image {size}²", 4.0**2, blobs(), blobs(), axes=(axis, axis))


def _suburbs(x, left=-1.8, right=2.0, share=0.4, centre=0.3):
    before = share * np.exp(-((x - left) ** 2) / 0.32) + (1 - share) * np.exp(-((x - right) ** 2) / 0.5)
    return before, np.exp(-((x - centre) ** 2) / 1.28)


def batch(rng, epsilon, size=512):
    x = np.linspace(-5, 5, 150)
    left, right, centre = np.reshape([-1.8, 2.0, 0.3], (3, 1, 1)) + rng.uniform(-0.5, 0.5, (3, size, 1))
    a, b = _suburbs(x[None], left, right, rng.uniform(0.2, 0.8, (size, 1)), centre)
    return Workload(f"batch, ε = {epsilon}", epsilon, a, b, axes=(x,), batched=True)


def minibatch(rng, size=256):
    x, y = rng.normal(size=(2, 32, size, 8))
    return Workload("minibatch", 0.25, np.ones((32, size)), np.ones((32, size)), x, y, batched=True)


def small(rng):
    x = np.linspace(-5, 5, 150)
    return Workload("small", 0.8, *_suburbs(x), axes=(x,))


# Each row's workload, and the least speed-up over the best peer that it must show.
ROWS = {
    "cloud": (cloud, 15),
    "features": (features, 10),
    "image128": (lambda rng: image(rng, 128), 10),
    "image256": (lambda rng: image(rng, 256), 10),
    "batch": (lambda rng: batch(rng, 0.8), 10),
    "batch-cold": (lambda rng: batch(rng, 0.1), 5),
    "minibatch": (minibatch, 5),
    "training": (minibatch, 8),
    "small": (small, 1),
}
