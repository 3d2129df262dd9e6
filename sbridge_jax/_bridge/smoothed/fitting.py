"""Fitting a `Mixture` to two snapshots.

The divergence of its plan from the true one is, up to a constant, the mean over the starts of the log of
their normaliser, less the mean of log v over the ends. That needs no pairs, so points that are held out can
score it. The solved plan only supplies the start of the search.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from ..._numerics.arrays import Scalar, dot, einsum

_COUNTS = 1, 2, 3, 5, 8, 12, 20, 32, 50  # of components, to try in turn
_PATIENCE = 2  # counts that may fail to improve on the best
_LEAST_POINTS = 5  # for each component
_HELD_OUT = 0.2
_MOST_POINTS = 20_000  # of a snapshot
_MOST_STEPS = 300
_STALE_STEPS = 40  # with no better score, after which a search stops
_POLISH = 10  # more steps, in the last fit to all the points
_SHRINKAGE = 1e-3  # of a snapshot's variance, added to that of each cluster

# A component's stretch is a multiple of the identity, is diagonal, or is any matrix.
_SHAPES = "round", "diagonal", "full"


class Side(NamedTuple):
    points: Any
    weights: Any  # they add up to 1

    def restricted(self, chosen: np.ndarray) -> "Side":
        weights = self.weights * chosen
        return Side(self.points, weights / weights.sum()) if weights.any() else self


class Components(NamedTuple):
    """Each is of about size 1. The Cholesky factor of A is (1 + `lower`) diag(exp(`log_roots`))."""

    levels: Any  # τ β, less what moving a component's own source would cost
    sources: Any
    targets: Any
    log_roots: Any  # with one column if it is round
    lower: Any  # None unless it is full

    def roots(self) -> Float[Array, "k d d"]:
        one = jnp.eye(self.sources.shape[1], dtype=self.sources.dtype)[None]
        return (one if self.lower is None else one + jnp.tril(self.lower, -1)) * jnp.exp(self.log_roots)[
            :, None
        ]

    def log_weights(self, temperature: Any) -> Float[Array, " k"]:
        return (self.levels + (self.sources * self.targets).sum(axis=1) / 2) / temperature


def _loss(components: Components, start: Side, end: Side, temperature: Scalar) -> Scalar:
    """Times the temperature, so that it has a limit as that falls."""
    _, sources, targets, log_roots, lower = components
    log_roots = jnp.broadcast_to(log_roots, sources.shape)
    if lower is None:
        stretched = _squares(start.points, sources, jnp.exp(2 * log_roots))
        whitened = _squares(end.points, targets, jnp.exp(-2 * log_roots))
    else:
        roots = components.roots()
        inverses = solve_triangular(
            roots, jnp.broadcast_to(jnp.eye(roots.shape[1], dtype=roots.dtype), roots.shape), lower=True
        )
        stretched = _mapped_squares(start.points, sources, roots)
        whitened = _mapped_squares(end.points, targets, inverses.mT)
    weights = components.log_weights(temperature)[None]
    gains = dot(start.points, targets.T) - (sources * targets).sum(axis=1)[None] + stretched / 2
    losses = dot(end.points, sources.T) + whitened / 2
    normalisers = jax.nn.logsumexp(weights + gains / temperature, axis=1)
    potentials = jax.nn.logsumexp(weights - losses / temperature - log_roots.sum(axis=1)[None], axis=1)
    return temperature * (dot(start.weights, normalisers) - dot(end.weights, potentials))


def _squares(points: Array, centres: Array, factors: Array) -> Float[Array, "n k"]:
    """Σ factors · (point - centre)², by matrix products."""
    own = (factors * centres**2).sum(axis=1)[None]
    return dot(points**2, factors.T) - 2 * dot(points, (factors * centres).T) + own


def _mapped_squares(points: Array, centres: Array, maps: Array) -> Float[Array, "n k"]:
    return ((einsum("nd,kde->nke", points, maps) - einsum("kd,kde->ke", centres, maps)[None]) ** 2).sum(
        axis=2
    )


_value = jax.jit(_loss)
_value_and_slope = jax.jit(jax.value_and_grad(_loss))


def _gaussian_stretch(start: np.ndarray, end: np.ndarray, temperature: float) -> np.ndarray:
    """Between two covariances: the A for which A start A + τ A = end."""
    values, vectors = np.linalg.eigh(start)
    root, inverse = ((vectors * values**power) @ vectors.T for power in (0.5, -0.5))
    values, vectors = np.linalg.eigh(root @ end @ root)
    values = values.clip(np.finfo(float).tiny)
    cross = (vectors * (2 * values / (np.sqrt(4 * values + temperature**2) + temperature))) @ vectors.T
    return inverse @ cross @ inverse


def _first_guess(
    start: Side, end: Side, origins: np.ndarray, members: np.ndarray, shape: str, temperature: float
) -> Components:
    """For each cluster of the ends, the Gaussian bridge from where the plan says that it comes from."""
    d = start.points.shape[1]

    def moments(side: Side, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = side.weights * (shares + _SHRINKAGE * shares.dot(side.weights) + 1e-30)
        mean = weights @ side.points / weights.sum()
        gaps = side.points - mean
        covariance = (gaps.T * weights) @ gaps / weights.sum()
        variances = np.full(d, np.trace(covariance) / d) if shape == "round" else np.diag(covariance)
        # With few points to a dimension, the correlations are mostly noise.
        count = weights.sum() ** 2 / (weights**2).sum()
        kept = max(1 - d / count, 0) if shape == "full" else 0
        return mean, kept * covariance + np.diag((1 - kept) * variances + _SHRINKAGE * min(temperature, 1))

    parts = []
    for origin, member in zip(origins.T, members.T, strict=True):
        (source, before), (target, after) = moments(start, origin), moments(end, member)
        root = np.linalg.cholesky(_gaussian_stretch(before, after, temperature))
        parts.append((source, target, np.log(np.diag(root)), root / np.diag(root)))
    sources, targets, log_roots, lower = map(np.array, zip(*parts, strict=True))
    return Components(
        np.zeros(len(parts)),
        sources,
        targets,
        log_roots[:, : 1 if shape == "round" else d],
        lower if shape == "full" else None,
    )


class Fitted(NamedTuple):
    components: Components
    score: float
    steps: int


def _minimised(
    guess: Components, seen: tuple[Side, Side], unseen: tuple[Side, Side], temperature: Scalar, steps: int
) -> Fitted:
    """By L-BFGS on the points that are `seen`, stopped where the others score best."""
    from scipy.optimize import minimize  # noqa: PLC0415 (slow to import)

    leaves, structure = jax.tree.flatten(guess)
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def unpacked(vector: np.ndarray) -> Components:
        parts = np.split(vector.astype(temperature.dtype), ends)
        return structure.unflatten(part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True))

    def packed(components: Components) -> np.ndarray:
        return np.concatenate(
            [np.ravel(leaf) for leaf in map(np.asarray, jax.tree.leaves(components))], dtype=float
        )

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = _value_and_slope(unpacked(vector), *seen, temperature)
        return float(np.nan_to_num(float(value), nan=np.inf)), np.nan_to_num(packed(slope))

    best = Fitted(guess, math.inf, 0)
    taken = 0

    def scored(vector: np.ndarray) -> None:
        nonlocal best, taken
        if (score := float(_value(unpacked(vector), *unseen, temperature))) < best.score:
            best = Fitted(unpacked(vector), score, taken)
        taken += 1
        if taken > best.steps + _STALE_STEPS:
            raise StopIteration

    scored(packed(guess))
    if steps:
        minimize(
            objective, packed(guess), jac=True, method="L-BFGS-B", callback=scored, options={"maxiter": steps}
        )
    return best


def best_components(
    start: Side,
    end: Side,
    origins_of: Callable[[np.ndarray], np.ndarray],
    temperature: Scalar,
    rng: np.random.Generator,
) -> Components:
    """`origins_of` takes sets of ends, and gives each start's chance of reaching each."""
    from scipy.cluster.vq import kmeans2, vq  # noqa: PLC0415 (slow to import)

    def on_device(sides: tuple[Side, ...]) -> Any:
        return jax.tree.map(
            lambda leaf: jnp.asarray(leaf, temperature.dtype), tuple(_at_most(each, rng) for each in sides)
        )

    held = [
        rng.permutation(len(each.weights)) < round(_HELD_OUT * len(each.weights)) for each in (start, end)
    ]
    seen = start.restricted(~held[0]), end.restricted(~held[1])
    training, scoring = on_device(seen), on_device((start.restricted(held[0]), end.restricted(held[1])))
    places = np.unique(
        rng.choice(end.points, min(4 * len(end.points), _MOST_POINTS), p=seen[1].weights), axis=0
    )

    @functools.cache
    def clusters(count: int) -> tuple[np.ndarray, np.ndarray]:
        with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is harmless
            centres = kmeans2(places, count, minit="++", seed=rng)[0]
        members = np.eye(count)[vq(end.points, centres)[0]]
        return origins_of(members).clip(0), members

    found = []
    for shape in _SHAPES[: 1 if start.points.shape[1] == 1 else None]:
        scores = []
        for count in (each for each in _COUNTS if each == 1 or _LEAST_POINTS * each <= len(places)):
            guess = _first_guess(*seen, *clusters(count), shape, float(temperature))
            found.append(_minimised(guess, training, scoring, temperature, _MOST_STEPS))
            scores.append(found[-1].score)
            if len(scores) > np.argmin(scores) + _PATIENCE:
                break
    best = min(found, key=lambda each: each.score)
    everything = on_device((start, end))
    return _minimised(best.components, everything, everything, temperature, best.steps + _POLISH).components


def _at_most(side: Side, rng: np.random.Generator) -> Side:
    """Without its empty sites, and as a sample if it has too many others."""
    if len(kept := np.flatnonzero(side.weights)) <= _MOST_POINTS:
        return Side(side.points[kept], side.weights[kept])
    return Side(
        rng.choice(side.points, _MOST_POINTS, p=side.weights), np.full(_MOST_POINTS, 1 / _MOST_POINTS)
    )
