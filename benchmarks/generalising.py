"""Smoothed bridges against known ones, at new starts. Run `python -m benchmarks.generalising`."""

import time
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

import sbridge_jax as sb

from .report import duration, publish, table


def root(matrices):
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * np.sqrt(values.clip(0))[..., None, :]) @ vectors.mT


def gaussian_slope(start, end, epsilon):
    """The matrix A of the conditional mean between two covariances, for which A start A + ε A = end."""
    half, one = root(start), np.eye(len(start))
    inverse = np.linalg.inv(half)
    return inverse @ (root(half @ end @ half + epsilon**2 / 4 * one) - epsilon / 2 * one) @ inverse


def gaussians(dimension, size, epsilon, seed=0):
    """The error of the conditional mean, as a share of its variance. Deviations run from 1/2 to 2."""
    rng = np.random.default_rng(seed)
    turns = np.linalg.qr(rng.normal(size=(2, dimension, dimension)))[0]
    factors = turns * 2 ** rng.uniform(-1, 1, (2, 1, dimension))
    x, y = rng.normal(size=(2, size, dimension)) @ factors.mT
    new = rng.normal(size=(1000, dimension)) @ factors[0].T
    truth = new @ gaussian_slope(*factors @ factors.mT, epsilon)
    bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(epsilon))
    began = time.perf_counter()
    smoothed = bridge.smoothed(jax.random.key(seed))
    seconds = time.perf_counter() - began
    guesses = {
        "`expect`": bridge.expect(y, at=new),
        "`smoothed`": smoothed.moments(new)[0],
        "A Gaussian fit": y.mean(0) + (new - x.mean(0)) @ gaussian_slope(np.cov(x.T), np.cov(y.T), epsilon),
    }
    return {name: ((each - truth) ** 2).sum() / (truth**2).sum() for name, each in guesses.items()}, seconds


class KnownBridge(NamedTuple):
    """From N(0, 1/4), with a factor at the end that is a sum of Gaussians of one `variance`."""

    centres: np.ndarray
    variance: float
    epsilon: float

    @staticmethod
    def of(dimension, rng, epsilon=1.0):
        centres = rng.normal(size=(5, dimension))
        return KnownBridge(5 * centres / np.linalg.norm(centres, axis=1, keepdims=True), 1 / 16, epsilon)

    def starts(self, size, rng):
        return rng.normal(0, 0.5, (size, self.centres.shape[1]))

    def conditional(self, x):
        """For each start, each component's probability and mean, and their one variance."""
        total = self.variance + self.epsilon
        gaps = self.centres - x[:, None]
        chances = softmax(-(gaps**2).sum(axis=2) / (2 * total), axis=1)
        return chances, x[:, None] + gaps * self.epsilon / total, self.variance * self.epsilon / total

    def ends(self, size, rng):
        chances, means, variance = self.conditional(self.starts(size, rng))
        chosen = (chances.cumsum(axis=1)[:, :-1] < rng.uniform(size=(size, 1))).sum(axis=1)
        return rng.normal(means[np.arange(size), chosen], variance**0.5)

    def moments(self, x):
        chances, means, variance = self.conditional(x)
        mean = np.einsum("nk,nkd->nd", chances, means)
        gaps = means - mean[:, None]
        return mean, (gaps.mT * chances[:, None]) @ gaps + variance * np.eye(x.shape[1])


def mixtures(dimension, size, seed=0):
    """The mean square Bures-Wasserstein distance between the conditional laws, over the end's variance."""
    rng = np.random.default_rng(seed)
    known = KnownBridge.of(dimension, rng)
    x, y, new = known.starts(size, rng), known.ends(size, rng), known.starts(500, rng)
    bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(known.epsilon), tol=1e-3)
    began = time.perf_counter()
    smoothed = bridge.smoothed(jax.random.key(seed))
    seconds = time.perf_counter() - began
    (mean, covariance), (guess, spread) = known.moments(new), map(np.float64, smoothed.moments(new))
    half = root(covariance)
    bures = np.trace(covariance + spread - 2 * root(half @ spread @ half), axis1=1, axis2=2)
    return (
        (((guess - mean) ** 2).sum(axis=1) + bures).mean() / y.var(axis=0).sum(),
        smoothed.components[0],
        seconds,
    )


def main():
    rows = []
    for epsilon in 0.1, 1.0:
        errors, seconds = gaussians(50, 1500, epsilon)
        rows.append([f"{epsilon:g}", *(f"{each:.1%}" for each in errors.values()), duration(seconds)])
        print(*rows[-1], flush=True)
    first = table(["ε", *errors, "Time to smooth"], rows)
    rows = []
    for dimension, published in {2: 0.05, 16: 0.09, 64: 0.24, 128: 0.62}.items():
        error, count, seconds = mixtures(dimension, 10_000)
        rows.append([dimension, f"{error:.2%}", f"{published:.2f}%", count, duration(seconds)])
        print(*rows[-1], flush=True)
    second = table(["Dimensions", "cBW²-UVP", "LightSB, published", "Components", "Time to smooth"], rows)
    publish("generalising", f"{first}\n\n{second}")


if __name__ == "__main__":
    main()
