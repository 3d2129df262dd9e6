"""Every public function and readout, under every reference, on inputs that no other benchmark has.

A case is a function of one flag, `large`. It yields a `Call` and is sent back its result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sbridge_jax as sb

from . import plain

T = 0.37
TIMES = np.linspace(0, 1, 11)
PATHS = 1000


class Call(NamedTuple):
    name: str
    function: Callable
    arguments: tuple = ()
    plain: Callable | None = None  # the same in NumPy, with no arguments
    jits: bool = True


def _clouds(sizes, dimension):
    rng = np.random.default_rng(5)
    return [
        (rng.normal(size=(size, dimension)) + 2 * rng.integers(2, size=(size, 1)) * np.cos(k))
        / dimension**0.5
        for k, size in enumerate(sizes)
    ]


def _images(shape, count=2):
    axes = tuple(np.linspace(0, 1, length) for length in shape)
    places = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    centres = np.random.default_rng(5).uniform(0.3, 0.7, (count, 3, len(shape)))
    return [
        np.exp(-100 * ((places[..., None, :] - each) ** 2).sum(-1)).sum(-1) + 1e-3 for each in centres
    ], axes


def _towns(count):
    rng = np.random.default_rng(5)
    places = rng.uniform(0, 1000, (count, 2))
    distances = np.linalg.norm(places[:, None] - places[None], axis=2)
    moves = np.exp(plain.log_gravity(distances, 0.06, 1.3))
    return rng.poisson(rng.lognormal(12, 1, (count, 1)) * moves).astype(float), distances


def _readouts(bridge, names, **plains):
    """The named readouts. Each takes the bridge as its argument."""
    first = bridge.snapshots[0]
    weights = np.ones(first.mass.shape)
    points = np.random.default_rng(0).uniform(0.2, 0.8, (500, max(first.dimension, 1)))
    axes = None if isinstance(first, sb.Grid) or not first.dimension else (np.linspace(-4, 4, 60),) * 2
    key = jax.random.key(0)
    readouts = {
        "plan": (lambda bridge: bridge.plan(), ()),
        "push": (lambda bridge: bridge.push(weights), (weights,)),
        "entropy": (lambda bridge: bridge.entropy(), ()),
        "transport_cost": (lambda bridge: bridge.transport_cost(), ()),
        "kl": (lambda bridge: bridge.kl, ()),
        "log_factors": (lambda bridge: bridge.log_factors(), ()),
        "sample": (lambda bridge: bridge.sample(key, PATHS, TIMES), (PATHS, TIMES)),
        "sample at the snapshots": (lambda bridge: bridge.sample(key, PATHS), (PATHS,)),
        "marginal": (lambda bridge: bridge.marginal(T, axes), (T,)),
        "marginal near a snapshot": (lambda bridge: bridge.marginal(0.002, axes), (0.002,)),
        "density": (lambda bridge: bridge.density(T, points), (T, points)),
        "drift": (lambda bridge: bridge.drift(T, points), (T, points)),
        "velocity_moments": (lambda bridge: bridge.velocity_moments(T), ()),
        "control": (lambda bridge: bridge.control(T, points, points), ()),
    }
    for name in names:
        function, arguments = readouts[name]
        yardstick = plains.get(name.split()[0])
        yield Call(name, function, (bridge,), yardstick and partial(yardstick, *arguments))


def _plots(bridge, *names):
    from matplotlib import pyplot

    def draw(name):
        getattr(sb.plot, name)(bridge)
        pyplot.gcf().canvas.draw()
        pyplot.close("all")

    for name in names:
        yield Call(f"plot.{name}", partial(draw, name), jits=False)


def _solve(snapshots, reference, yardstick=None):
    return Call("solve", sb.solve, (snapshots, reference), yardstick)


def clouds(large):
    x, y = _clouds((2317, 2890) if large else (83, 97), 2)
    by_hand = plain.Clouds.solve(x, y, 0.05)
    snapshots, reference = [sb.Cloud(x), sb.Cloud(y)], sb.Brownian(0.05)
    bridge = yield _solve(snapshots, reference, partial(plain.Clouds.solve, x, y, 0.05))
    names = [
        "plan",
        "push",
        "entropy",
        "transport_cost",
        "log_factors",
        "sample",
        "marginal",
        "density",
        "drift",
    ]
    plains = {name: getattr(by_hand.dense, name) for name in ("plan", "push", "entropy")}
    plains |= {name: getattr(by_hand, name) for name in ("sample", "density", "drift")}
    yield from _readouts(bridge, names, **plains)
    yield from _plots(bridge, "densities", "paths", "moves", "plan", "flows")

    def divergence():
        return [plain.Clouds.solve(*pair, 0.05).cost() for pair in [(x, y), (x, x), (y, y)]]

    def plan_loss(start, end):
        return (sb.solve([start, end], reference).plan() ** 2).sum()

    yield Call("divergence", sb.divergence, (*snapshots, reference), divergence)
    yield Call("gradient of divergence", jax.grad(sb.divergence), (*snapshots, reference))
    yield Call("gradient of a plan loss", jax.grad(plan_loss), tuple(snapshots))


def features(large):
    x, y = _clouds((1130, 1270) if large else (70, 61), 20)
    by_hand = plain.Clouds.solve(x, y, 0.03)
    bridge = yield _solve(
        [sb.Cloud(x), sb.Cloud(y)], sb.Brownian(0.03), partial(plain.Clouds.solve, x, y, 0.03)
    )
    plains = {"push": by_hand.dense.push, "sample": by_hand.sample, "drift": by_hand.drift}
    yield from _readouts(bridge, plains, **plains)


def grids(large):
    (a, b), axes = _images((410, 390) if large else (37, 41))
    by_hand = plain.Rasters.solve(a, b, axes, 0.004)
    snapshots = [sb.Grid(a, *axes), sb.Grid(b, *axes)]
    bridge = yield _solve(snapshots, sb.Brownian(0.004), partial(plain.Rasters.solve, a, b, axes, 0.004))
    names = ["push", "entropy", "kl", "sample", "marginal", "marginal near a snapshot", "density", "drift"]
    yield from _readouts(bridge, names, push=by_hand.push, marginal=by_hand.marginal)
    yield from _plots(bridge, "densities", "animation")


def potential(large):
    (a, b, ridge), axes = _images((58, 50) if large else (22, 18), 3)
    snapshots = [sb.Grid(a, *axes), sb.Grid(b, *axes)]
    resolution = sb.resolution(snapshots, sb.Brownian(0.02, ridge))
    bridge = yield _solve(snapshots, sb.Brownian(0.02, ridge, resolution=resolution))
    yield from _readouts(bridge, ["push", "sample", "marginal", "drift"])


def linear_drift(large):
    x, y = _clouds((1410, 1330) if large else (52, 45), 2)
    bridge = yield _solve([sb.Cloud(x), sb.Cloud(y)], sb.OrnsteinUhlenbeck(0.1, [[-0.2, -1.0], [1.0, -0.2]]))
    yield from _readouts(bridge, ["sample", "marginal", "drift"])


def cost_matrix(large):
    x, y = _clouds((1750, 1620) if large else (40, 55), 3)
    costs = np.abs(x[:, None] - y[None]).sum(axis=2)
    masses = [np.ones(len(x)), np.ones(len(y))]
    solve = partial(plain.Dense.solve, -costs / 0.05, *masses)
    by_hand = solve()
    bridge = yield _solve(masses, sb.Gibbs(costs, 0.05), solve)
    yield from _readouts(bridge, ["push", "sample at the snapshots"], push=by_hand.push, sample=by_hand.ends)
    reference = sb.Gibbs(lambda p, q: jnp.abs(p - q).sum(), 0.05)
    yield Call("solve, with a callable cost", sb.solve, ([sb.Cloud(x), sb.Cloud(y)], reference))


def jump(large):
    counts, distances = _towns(430 if large else 17)
    masses = [counts.sum(axis=1), counts.sum(axis=0)]

    def solve():
        return plain.Dense.solve(plain.log_gravity(distances, 0.06, 1.3), *masses)

    bridge = yield _solve(masses, sb.Jump.gravity(distances, rate=0.06, power=1.3), solve)
    yield from _readouts(bridge, ["sample", "marginal"])
    yield from _plots(bridge, "densities")
    yield Call("Jump.from_flows", partial(sb.Jump.from_flows, counts), jits=False)
    yield Call("great_circle", sb.great_circle, tuple(distances[:2] / 20))


def open_populations(large):
    x, y = _clouds((1220, 1480) if large else (66, 79), 2)
    snapshots = [sb.Cloud(x), sb.Cloud(y)]
    softened = partial(
        plain.Dense.solve, plain.log_gaussian(x, y, 0.05), np.ones(len(x)), np.ones(len(y)), 1 / 1.05
    )
    yield Call(
        "solve, Soft", sb.solve, ([sb.Soft(each, 1.0) for each in snapshots], sb.Brownian(0.05)), softened
    )
    bridge = yield Call(
        "solve, BirthDeath", sb.solve, (snapshots, sb.BirthDeath(sb.Brownian(0.05), 0.3, 0.1))
    )
    yield from _readouts(bridge, ["plan"])


def time_course(large):
    points = _clouds(np.random.default_rng(5).integers(*((700, 1100) if large else (40, 90)), 6), 3)

    def solve():
        return [plain.Clouds.solve(x, y, 0.05) for x, y in zip(points, points[1:], strict=False)]

    bridge = yield _solve(list(map(sb.Cloud, points)), sb.Brownian(0.25), solve)
    yield from _readouts(bridge, ["sample", "drift"])


def inertial(large):
    masses, axes = _images((210 if large else 45,), 4)
    snapshots = [sb.Grid(mass, *axes) for mass in masses]
    bridge = yield _solve(snapshots, sb.Inertial(8.0, resolution=sb.resolution(snapshots, sb.Inertial(8.0))))
    yield from _readouts(bridge, ["plan", "sample", "marginal", "drift", "velocity_moments", "control"])
    yield from _plots(bridge, "phase_portrait")


def three_point(large):
    points = _clouds((150, 170, 140, 160) if large else (21, 25, 19, 23), 2)
    bridge = yield _solve(list(map(sb.Cloud, points)), sb.ThreePoint(30.0))
    yield from _readouts(bridge, ["sample", "density", "velocity_moments"])


def _fit(name, *arguments: Any, yardstick=None):
    return Call(name, partial(sb.fit, *arguments, throw=False), plain=yardstick, jits=False)


def fit_flows(large):
    counts, distances = _towns(140 if large else 17)
    masses = [counts.sum(axis=1), counts.sum(axis=0)]
    by_hand = partial(plain.fit_gravity, counts, distances)
    found = yield _fit("fit, Flows", masses, sb.Jump.gravity(distances), sb.Flows(counts), yardstick=by_hand)
    yield from _plots(found, "likelihood")


def fit_holdout(large):
    rng = np.random.default_rng(5)
    steps = rng.normal(size=(3, 520 if large else 90, 2)) * np.sqrt([4, 0.1, 0.1])[:, None, None]
    x, middle, y = np.cumsum(steps, axis=0)

    def loss(epsilon):
        return -np.log(plain.Clouds.solve(x, y, epsilon).density(0.5, middle)).mean()

    arguments = [sb.Cloud(x), sb.Cloud(y)], sb.Brownian(1.0), sb.Holdout(0.5, sb.Cloud(middle))
    yield _fit("fit, Holdout", *arguments, yardstick=partial(plain.fit_epsilon, loss))


def fit_no_drift(large):
    rng = np.random.default_rng(5)
    size = 480 if large else 110
    x = rng.uniform(0, size**0.5, (size, 2))
    y = rng.permutation(x + 0.3 * rng.normal(size=x.shape))
    yield _fit("fit, NoDrift", [sb.Cloud(x), sb.Cloud(y)], sb.Brownian(1.0), sb.NoDrift())


CASES = {
    case.__name__: case
    for case in [
        clouds,
        features,
        grids,
        potential,
        linear_drift,
        cost_matrix,
        jump,
        open_populations,
        time_course,
        inertial,
        three_point,
        fit_flows,
        fit_holdout,
        fit_no_drift,
    ]
}
