"""The snapshot whose weighted sum of Sinkhorn divergences to some others is least.

On shared sites the iteration is that of Janati, Cuturi and Gramfort (arXiv:2006.02575). Points instead move
down the gradient of that sum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._inputs.conversion import as_float, is_finite, repair
from .._inputs.failures import Fault, Status, Verdict, blank_if
from .._inputs.labels import Labelling, Labels, is_of, labels_of, pandas, realigned, with_labels
from .._inputs.snapshots import Cloud, Grid, Snapshot, States
from .._inputs.tables import is_table
from .._jax.eager import as_array, is_eager, seen
from .._jax.module import replaced
from .._jax.programs import program
from .._jax.rules import may_be_differentiated, values_apart
from .._kernels.base import Kernel
from .._kernels.gaussian.separable import Separable
from .._numerics.arrays import Scalar, Vector, dot, einsum
from .._numerics.logs import log_mass
from .._references.base import moments
from .._references.diffusion.brownian import Brownian
from .._references.gibbs import Gibbs
from .._solve.problem import Problem, as_problem
from .._solve.solve import solve
from .._solver.momentum import Image, fixed_point, implicitly
from .._solver.options import make_settings, option_faults
from .._solver.stopping import Settings

_FAINTEST = 1e-6  # of the largest mass, and of the weights: the least by which a residual counts
_INNER_TOL = 2e-4  # of each solve: the tightest that asks only for the marginals
_NARROWEST = 0.1  # of epsilon. To resolve a smaller variance would take more digits than float32 has
_ASYMMETRY = 1e-3  # in a log sum, and relative to it: more than rounding leaves

_REFERENCES = "barycenter needs sb.Brownian with no potential or walls, or sb.Gibbs with a symmetric matrix."
_WEIGHTS = "weights must be finite and not negative, and one must be positive."
_NOT_SHARED = (
    "The grids have one shape but other cells. Put them on one grid, or pass their cells as sb.Cloud(points, "
    "mass)."
)
_MAX_STEPS = "The barycenter did not converge within max_steps. Raise max_steps, tol or epsilon."
_SOLVE_FAILED = "A solve between the barycenter and a snapshot failed. Use float64, or a larger epsilon."


def barycenter(
    snapshots: Any,
    reference: Any,
    weights: Any = None,
    *,
    tol: Any = 1e-3,
    max_steps: Any = 5000,
    throw: bool = True,
) -> Any:
    """The snapshot that minimises Σ weights · `divergence` to these. It is debiased: ε does not blur it.

    Works under `jit`, `vmap` and `grad`, in the snapshots, the weights and ε. A divergence hardly sees detail
    finer than √ε, so there the result and its derivative depend on `tol`.

    Args:
        snapshots: grids with the same cells, which give a `Grid`; bare vectors, which give one; or else any
            clouds and grids, which give a `Cloud` with the masses of the largest, at new points.
        reference: `Brownian` with no potential or walls, or `Gibbs` with a symmetric matrix.
        weights: one for each snapshot, equal by default. They are divided by their total.
        tol: on shared sites, the most L1 distance between the result and the plans' marginals. For a
            cloud, the distance that its points have left to move, over its spread.
        max_steps: the most steps. For a cloud each takes a solve for each snapshot.
        throw: raise on failure. Otherwise the result is NaN.

    >>> x = np.linspace(-5, 5, 101)
    >>> narrow, wide = (sb.Grid(np.exp(-((x - m) ** 2) / (2 * s**2)), x) for m, s in [(-1, 0.4), (1, 0.8)])
    >>> mass = sb.barycenter([narrow, wide], sb.Brownian(0.05)).mass
    >>> round(float(mass @ x**2) ** 0.5, 2)  # centred, and about as wide as their mean
    0.6
    """
    free = isinstance(reference, Brownian) and not reference.has_sizes
    if not (free or (isinstance(reference, Gibbs) and not callable(reference.cost))):
        raise TypeError(_REFERENCES)
    snapshots, weights = _weighted(snapshots, weights)
    count = len(snapshots)
    names = [f"snapshots[{k % count}]" for k in range(max(count, 2))]
    times = np.arange(len(names), dtype=float)
    problem, legend = as_problem(
        [*snapshots, *snapshots][: len(names)], reference, times, throw=throw, names=names
    )
    if problem.penalties:
        raise ValueError("barycenter takes no Soft snapshot.")
    first, labels = problem.snapshots[0], legend.sites[0]
    weights = as_array(weights).astype(problem.dtype)
    settings = make_settings(problem.dtype, None, tol, max_steps)
    if free and not _on_one_grid(problem.snapshots):
        result, verdict = _of_clouds(problem, weights, settings)
        labels = Labelling((None,), labels.coordinates) if labels and labels.coordinates else None
    elif any(each.mass.shape != first.mass.shape for each in problem.snapshots):
        raise ValueError("Under Gibbs the snapshots of a barycenter must have the same sites.")
    else:
        mass, verdict = _on_sites(problem, weights, settings)
        result, labels = replaced(first, mass=mass), labels and labels._replace(time=None)
    result = verdict.enforce(result) if throw else blank_if(verdict.failed, result)
    if not isinstance(result, States):
        return replaced(result, labels=labels)
    return with_labels(result.mass, labels.axes) if labels and is_eager(result) else result.mass


def _weighted(snapshots: Any, weights: Any) -> tuple[list[Any], Any]:
    """A list of snapshots, and a weight for each. Those of a table's columns or a dict's keys are aligned."""
    names = None
    if is_of(snapshots, "pandas", "DataFrame") or isinstance(snapshots, dict):
        names = Labels(pandas().Index(list(snapshots)))
        snapshots = [snapshots[name] for name in snapshots]
    if isinstance(snapshots, Snapshot) or is_table(snapshots) or not len(snapshots):
        raise ValueError(
            "snapshots must be a list or a dict of snapshots, or a DataFrame with one in each column."
        )
    if weights is None:
        return list(snapshots), np.ones(len(snapshots))
    weights = pandas().Series(weights) if isinstance(weights, dict) else weights
    values = realigned(as_float(weights, "weights"), labels_of(weights), (names,), "weights", "snapshots")
    if values.shape != (len(snapshots),):
        raise ValueError(f"weights has shape {values.shape}, but there are {len(snapshots)} snapshots.")
    return list(snapshots), values


def _on_one_grid(snapshots: tuple[Snapshot, ...]) -> bool:
    return all(isinstance(each, Grid) and each.mass.shape == snapshots[0].mass.shape for each in snapshots)


def _checked(problem: Problem, weights: Vector, settings: Settings) -> tuple[Problem, Vector, Verdict]:
    problem, faults = problem.checked()
    given = seen(weights)
    valid = (is_finite(given) & (given >= 0)).all() & (given > 0).any()
    weights = repair(weights, valid, 1)
    faults += [Fault(~valid, Status.invalid_option, _WEIGHTS), *option_faults(settings)]
    return problem, weights / weights.sum(), Verdict.of(faults)


def _converged(
    step: Callable, inputs: Any, start: Vector, settings: Settings, invalid: Verdict
) -> tuple[Vector, Verdict]:
    fixed, start, tol = lax.stop_gradient((inputs, start, settings.tol))
    point, error = fixed_point(
        lambda point: values_apart(step)(fixed, point),
        start,
        tol,
        jnp.where(invalid.failed, 1, settings.max_steps),
    )
    faults = [
        Fault(error == -jnp.inf, Status.precision, _SOLVE_FAILED),
        Fault(~(error <= tol), Status.max_steps, _MAX_STEPS),
    ]
    return implicitly(step, inputs, point), invalid.then(faults)


class _Shared(NamedTuple):
    """The unknowns are the plans' potentials on the barycenter's side. Their mean is that of its own plan."""

    kernel: Kernel
    offsets: tuple[Vector, Vector]  # over epsilon
    masses: Float[Array, "k n"]
    weights: Vector

    def log_apply(self, potential: Vector, mass: Vector) -> Vector:
        potential = potential - self.offsets[1]
        if isinstance(self.kernel, Separable) and not may_be_differentiated():
            return self.kernel.sweeper(shared=False).log_sum(potential + log_mass(mass)) - self.offsets[0]
        return self.kernel.log_apply(potential, mass) - self.offsets[0]

    def sweep(self, unknowns: Vector) -> tuple[Image, Vector]:
        """The next potentials, and the barycenter at these."""
        g = unknowns.reshape(self.masses.shape)
        own = dot(self.weights, g)
        sums = lax.map(lambda g: self.log_apply(g, jnp.ones_like(g)), jnp.vstack([g, own]))
        back = lax.map(lambda item: self.log_apply(-item[0], item[1]), (sums[:-1], self.masses))
        mean = dot(self.weights, back)
        mass = jnp.exp(own + mean)
        # A whole step toward its own plan's marginal would swing a constant from one sign to the other.
        following = (own + (mean - sums[-1]) / 2 + mean)[None] - back
        gaps = jnp.abs(jnp.exp(jnp.vstack([g + back, own + sums[-1]])) - mass[None]).sum(axis=1)
        error = jnp.where(self.weights > 0, self.weights * gaps[:-1], 0).sum() + gaps[-1]
        relative = jnp.exp(own + mean - (own + mean).max())
        scales = jnp.sqrt(jnp.outer(self.weights + _FAINTEST, relative + _FAINTEST))
        return Image(following.ravel(), scales.ravel(), error), relative / relative.sum()


@program()
def _on_sites(problem: Problem, weights: Vector, settings: Settings) -> tuple[Array, Verdict]:
    problem, weights, invalid = _checked(problem, weights, settings)
    first = problem.snapshots[0]
    everywhere = first.with_mass(jnp.ones_like(first.mass.ravel()))
    pair = replaced(problem.whole().pairs()[0], snapshots=(everywhere, everywhere), shared=False)
    transition, faults = problem.reference.connect(pair, closed=False)  # pyright: ignore[reportAttributeAccessIssue]
    masses = jnp.stack([each.probabilities() for each in problem.snapshots[: len(weights)]])
    offsets = jax.tree.map(lambda each: each / transition.epsilon, transition.offsets)
    shared = _Shared(transition.kernel, offsets, masses, weights)
    if isinstance(problem.reference, Gibbs):
        faults.append(Fault(_is_asymmetric(lax.stop_gradient(shared)), Status.invalid_reference, _REFERENCES))
    elif isinstance(first, Grid):
        same = jnp.stack([first.matches(each) for each in problem.snapshots[1:]]).all()  # pyright: ignore[reportArgumentType]
        faults.append(Fault(~same, Status.invalid_points, _NOT_SHARED))
        variances = jax.vmap(lambda mass: moments(first, mass)[1].mean())(lax.stop_gradient(masses))
        variance = jnp.maximum(dot(weights, variances), _NARROWEST * transition.epsilon)
        # The marginals see the spread through the blur twice.
        settings = replaced(settings, tol=settings.tol * _rate(transition.epsilon, variance) ** 2)
    potentials, verdict = _converged(
        lambda shared, point: shared.sweep(point)[0],
        shared,
        jnp.zeros_like(masses).ravel(),
        settings,
        invalid.then(faults),
    )
    mass = values_apart(lambda shared, point: shared.sweep(point)[1])(shared, potentials)
    return mass.reshape(first.mass.shape), verdict


def _is_asymmetric(shared: _Shared) -> Array:
    """Whether the kernel and its transpose differ, on weights that are all unlike."""
    probe = jnp.sin(jnp.arange(shared.masses.shape[1], dtype=shared.masses.dtype))
    flipped = shared._replace(
        kernel=shared.kernel.transpose(), offsets=(shared.offsets[1], shared.offsets[0])
    )
    one, other = (each.log_apply(probe, jnp.ones_like(probe)) for each in (shared, flipped))
    return ~jnp.allclose(one, other, _ASYMMETRY, _ASYMMETRY)


class _Free(NamedTuple):
    """The unknowns are the barycenter's points."""

    reference: Brownian
    targets: Cloud  # a stack, in which each is centred
    mass: Vector
    weights: Vector

    def step(self, unknowns: Vector) -> Image:
        x = unknowns.reshape(len(self.mass), -1)
        here = Cloud(x, self.mass)

        def arrivals(target: Cloud) -> tuple[Array, Array]:
            bridge = solve([here, target], self.reference, tol=_INNER_TOL, throw=False)
            return bridge.expect(target.points), bridge.converged

        clouds = jax.tree.map(lambda stack, own: jnp.concatenate([stack, own[None]]), self.targets, here)
        ends, converged = lax.map(arrivals, clouds)
        move = einsum("k,knd->nd", self.weights, ends[:-1]) - ends[-1]
        variance = lax.stop_gradient(dot(self.weights, jax.vmap(_variance)(self.targets)))
        variance = jnp.where(variance > 0, variance, self.reference.epsilon)
        rate = _rate(self.reference.epsilon, variance / x.shape[1])
        error = jnp.sqrt(dot(self.mass, (move**2).sum(axis=1)) / variance) / rate
        scales = jnp.sqrt(jnp.broadcast_to(self.mass[:, None] / self.mass.max() + _FAINTEST, x.shape))
        return Image((x + move).ravel(), scales.ravel(), jnp.where(converged.all(), error, -jnp.inf))


def _rate(epsilon: Scalar, variance: Scalar) -> Scalar:
    """Between Gaussians of this variance, the share of an error in the spread that the plans' means show."""
    return lax.stop_gradient(1 + (epsilon / (2 * variance)) ** 2) ** -0.5


def _variance(cloud: Cloud) -> Scalar:
    return dot(cloud.mass, (cloud.points**2).sum(axis=1))


@program()
def _of_clouds(problem: Problem, weights: Vector, settings: Settings) -> tuple[Cloud, Verdict]:
    problem, weights, invalid = _checked(problem, weights, settings)
    given = problem.snapshots[: len(weights)]
    if len({each.dimension for each in given}) > 1:
        raise ValueError(f"The snapshots differ in dimension: {[each.dimension for each in given]}.")
    # A shift of one snapshot only shifts the barycenter.
    centres = [moments(each, lax.stop_gradient(each.probabilities()))[0] for each in given]
    clouds = [
        Cloud(each.sites(at).points(), each.probabilities()) for each, at in zip(given, centres, strict=True)
    ]
    base = max(clouds, key=lambda cloud: len(cloud.mass))
    targets = jax.tree.map(
        lambda *leaves: jnp.stack(leaves), *(each.resized(len(base.mass)) for each in clouds)
    )
    assert isinstance(problem.reference, Brownian)
    free = _Free(problem.reference, targets, base.mass, weights)
    points, verdict = _converged(_Free.step, free, base.points.ravel(), settings, invalid)
    shift = dot(weights, jnp.stack([each.minus(centres[0]) for each in centres])) + centres[0].remainder
    points = points.reshape(base.points.shape) + shift[None]
    rounded = centres[0].rounded[None] + points
    remainder = lax.stop_gradient(points - lax.optimization_barrier(rounded - centres[0].rounded[None]))
    return replaced(base, points=rounded, _remainder=remainder), verdict
