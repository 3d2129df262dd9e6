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

from ..._jax.eager import namespace
from ..._numerics.arrays import Scalar, Vector, dot, einsum

_COUNTS = 1, 2, 3, 5, 8, 12, 20, 32, 50  # of components, to try in turn
_PADDED = 1, 3, 8, 20, 50  # counts that are compiled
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

    def split(self, rng: np.random.Generator) -> tuple["Side", "Side"]:
        """The points to fit, and those to score. A lone one is in both."""
        held = rng.permutation(len(self.weights)) < round(_HELD_OUT * len(self.weights))
        seen, unseen = self.weights * ~held, self.weights * held
        if not unseen.any():
            return self, self
        return Side(self.points, seen / seen.sum()), Side(self.points, unseen / unseen.sum())


class Components(NamedTuple):
    """Each is of about size 1. The Cholesky factor of A is (1 + `lower`) diag(exp(`log_roots`))."""

    levels: Any  # τ β, less what moving a component's own source would cost
    sources: Any
    targets: Any
    log_roots: Any  # with one column if it is round
    lower: Any  # None unless it is full

    def roots(self) -> Any:
        xp = namespace(self.sources)
        one = xp.eye(self.sources.shape[1], dtype=self.sources.dtype)[None]
        return (one if self.lower is None else one + xp.tril(self.lower, -1)) * xp.exp(self.log_roots)[
            :, None
        ]

    def log_weights(self, temperature: Any) -> Any:
        return (self.levels + (self.sources * self.targets).sum(axis=1) / 2) / temperature


def _loss(
    components: Components, used: Array, start: Side, end: Side, temperature: Scalar
) -> tuple[Scalar, Vector]:
    """And each point's own. They are times the temperature, so that they have a limit as that falls."""
    _, sources, targets, log_roots, lower = components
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
    weights = jnp.where(used, components.log_weights(temperature), -jnp.inf)[None]
    gains = dot(start.points, targets.T) - (sources * targets).sum(axis=1)[None] + stretched / 2
    losses = dot(end.points, sources.T) + whitened / 2
    normalisers = jax.nn.logsumexp(weights + gains / temperature, axis=1)
    potentials = jax.nn.logsumexp(weights - losses / temperature - log_roots.sum(axis=1)[None], axis=1)
    terms = temperature * jnp.concatenate([normalisers, -potentials])
    return dot(jnp.concatenate([start.weights, end.weights]), terms), terms


def _squares(points: Array, centres: Array, factors: Array) -> Float[Array, "n k"]:
    """Σ factors · (point - centre)², by matrix products."""
    own = (factors * centres**2).sum(axis=1)[None]
    return dot(points**2, factors.T) - 2 * dot(points, (factors * centres).T) + own


def _mapped_squares(points: Array, centres: Array, maps: Array) -> Float[Array, "n k"]:
    return ((einsum("nd,kde->nke", points, maps) - einsum("kd,kde->ke", centres, maps)[None]) ** 2).sum(
        axis=2
    )


_value_and_slope = jax.jit(jax.value_and_grad(_loss, has_aux=True))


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


class _Fitted(NamedTuple):
    components: Components
    terms: np.ndarray  # the loss of each start, and then of each end
    score: float
    steps: int

    @property
    def size(self) -> int:
        count, d = self.components.sources.shape
        return self.components.log_roots.size + count * d * (
            1 if self.components.lower is None else (d + 1) // 2
        )


def _evaluated(
    components: Components, sides: tuple[Side, Side], temperature: Scalar
) -> tuple[float, np.ndarray, Components]:
    """The loss, its terms and its slope, by one of a few programs."""
    count = len(components.levels)
    rows = np.arange(next(each for each in _PADDED if each >= count))
    wide = components._replace(log_roots=np.broadcast_to(components.log_roots, components.sources.shape))
    padded = jax.tree.map(lambda leaf: leaf[rows % count].astype(temperature.dtype), wide)
    (value, terms), slope = _value_and_slope(padded, rows < count, *sides, temperature)
    slope = jax.tree.map(lambda leaf: np.nan_to_num(np.asarray(leaf, float)[:count]), slope)
    slope = slope._replace(log_roots=slope.log_roots.reshape(*components.log_roots.shape, -1).sum(axis=2))
    return float(np.nan_to_num(float(value), nan=np.inf)), np.asarray(terms, float), slope


def _minimised(
    guess: Components, seen: tuple[Side, Side], scoring: np.ndarray, temperature: Scalar, steps: int
) -> _Fitted:
    """By L-BFGS on the points that are `seen`, stopped where the loss weighted by `scoring` is least."""
    from scipy.optimize import minimize  # noqa: PLC0415 (slow to import)

    leaves, structure = jax.tree.flatten(guess)
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]
    best = _Fitted(guess, np.zeros_like(scoring), math.inf, 0)
    taken = 0

    def packed(components: Components) -> np.ndarray:
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(components)])

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        parts = zip(np.split(vector.copy(), ends), leaves, strict=True)
        components = structure.unflatten(part.reshape(leaf.shape) for part, leaf in parts)
        value, terms, slope = _evaluated(components, seen, temperature)
        if (score := float(scoring @ terms)) < best.score:
            best = _Fitted(components, terms, score, taken)
        return value, packed(slope)

    def stepped(_: np.ndarray) -> None:
        nonlocal taken
        taken += 1
        if taken > best.steps + _STALE_STEPS:
            raise StopIteration

    minimize(
        objective, packed(guess), jac=True, method="L-BFGS-B", callback=stepped, options={"maxiter": steps}
    )
    return best


def _is_better(one: _Fitted, other: _Fitted, unseen: tuple[Side, Side]) -> bool:
    """Whether it scores better by more than the standard error of the difference."""
    variance = 0.0
    for (_, weights), gaps in zip(
        unseen, np.split(one.terms - other.terms, [len(unseen[0].weights)]), strict=True
    ):
        variance += weights**2 @ (gaps - weights @ gaps) ** 2
    return bool(one.score < other.score - math.sqrt(variance))


def best_components(
    start: Side,
    end: Side,
    origins_of: Callable[[np.ndarray], np.ndarray],
    temperature: Scalar,
    rng: np.random.Generator,
) -> Components:
    """`origins_of` takes sets of ends, and gives each start's chance of reaching each."""
    from scipy.cluster.vq import kmeans2, vq  # noqa: PLC0415 (slow to import)

    def on_device(sides: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, temperature.dtype), tuple(sides))

    (rows, starts), (columns, ends) = (_at_most(each, rng) for each in (start, end))
    seen, unseen = zip(starts.split(rng), ends.split(rng), strict=True)
    training, scoring = on_device(seen), np.concatenate([each.weights for each in unseen])
    places = np.unique(rng.choice(ends.points, 4 * len(columns), p=seen[1].weights), axis=0)

    @functools.cache
    def clusters(count: int) -> tuple[np.ndarray, np.ndarray]:
        with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is harmless
            centres = kmeans2(places, count, minit="++", rng=rng)[0]
        members = np.eye(_PADDED[-1] if count > 1 else 1)[vq(end.points, centres)[0]]
        origins = origins_of(members).clip(0) if count > 1 else np.ones((len(start.weights), 1))
        return origins[rows, :count], members[columns, :count]

    found = []
    for shape in _SHAPES[: 1 if start.points.shape[1] == 1 else None]:
        leader, misses = None, 0
        for count in (each for each in _COUNTS if each == 1 or _LEAST_POINTS * each <= len(places)):
            guess = _first_guess(seen[0], seen[1], *clusters(count), shape, float(temperature))
            found.append(_minimised(guess, training, scoring, temperature, _MOST_STEPS))
            leader, misses = (
                (found[-1], 0)
                if not leader or _is_better(found[-1], leader, unseen)
                else (leader, misses + 1)
            )
            if misses == _PATIENCE:
                break
    least = min(found, key=lambda each: each.score)
    best = min((each for each in found if not _is_better(least, each, unseen)), key=lambda each: each.size)
    weights = np.concatenate([starts.weights, ends.weights])
    return _minimised(
        best.components, on_device((starts, ends)), weights, temperature, best.steps + _POLISH
    ).components


def _at_most(side: Side, rng: np.random.Generator) -> tuple[np.ndarray, Side]:
    """The sites that are not empty, or a sample of them if they are too many."""
    kept = np.flatnonzero(side.weights)
    weights = side.weights[kept]
    if len(kept) > _MOST_POINTS:
        kept, counts = np.unique(rng.choice(kept, _MOST_POINTS, p=weights), return_counts=True)
        weights = counts / _MOST_POINTS
    return kept, Side(side.points[kept], weights)
