"""The lattice pass against a dense sum in float64, on layouts that could defeat its bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import chisquare

import sbridge_jax as sb
from sbridge_jax._inputs.sites import Scatter
from sbridge_jax._kernels.gaussian.pointwise import Pointwise
from sbridge_jax._kernels.gaussian.streamed import Streamed
from sbridge_jax._kernels.gaussian.tree import Blocks, tree_order
from tests.oracles import action, assert_solves

ROWS, COLUMNS = 2300, 2500


def layouts(rng, dimension):
    """Points x and y in units of the noise, a potential and a mass, and whether the lattice should serve."""

    def normal(count):
        return rng.normal(size=(count, dimension))

    def clusters(count, centres):
        return centres[rng.integers(len(centres), size=count)] + normal(count) * narrow

    narrow = {1: 3.0, 2: 0.7, 3: 0.3}[dimension]
    x, y = narrow * normal(ROWS), narrow * normal(COLUMNS)
    flat, even = np.zeros(COLUMNS), np.ones(COLUMNS)
    way = normal(1)[0]
    way /= np.linalg.norm(way)
    yield "one cloud", x, y, np.sin(y).sum(1), even, True
    yield "one place", 0 * x, 0 * y + 1, flat, even, True
    centres = 100 * normal(2)
    yield "far clusters", clusters(ROWS, centres), clusters(COLUMNS, centres), flat, even, dimension < 3
    yield "far-moving mass", x, y + 40 * way, 40 * y @ way, even, True
    yield "a pull to one edge", x, y, 30 * y @ way, even, False
    ends = np.where(np.arange(COLUMNS) % 2, 1, -1)[:, None] * 15 * way
    yield "mass that splits", x, y + ends, (ends * y).sum(1), even, False
    thin = np.eye(dimension) - (1 - 1e-4) * np.outer(way, way)
    yield "a thin sheet", 2 * x @ thin, 2 * y @ thin + 3 * way, flat, even, True
    wild = (np.arange(COLUMNS) < 12)[:, None]
    yield (
        "outliers",
        np.where(wild[:ROWS], 60 * normal(ROWS), x),
        np.where(wild, 60 * normal(COLUMNS), y),
        flat,
        even,
        True,
    )
    yield "far padding", x, np.where(wild, 1e12, y), flat, even * ~wild[:, 0], True
    yield "a rough potential", x, y, 20 * rng.normal(size=COLUMNS), rng.uniform(size=COLUMNS) ** 8, False
    yield (
        "heavy tails",
        x / rng.uniform(size=(ROWS, 1)) ** 0.5,
        y / rng.uniform(size=(COLUMNS, 1)) ** 0.5,
        flat,
        even,
        False,
    )
    yield "tiny epsilon", 300 * x, 300 * y, flat, even, False


def kernel_of(x, y):
    return Streamed.between(Scatter(x), Scatter(y))


@pytest.mark.parametrize(
    ("dimension", "dtype"),
    [(1, "float32"), (2, "float32"), (3, "float32"), (2, "float64")],
    indirect=["dtype"],
)
def test_sums_and_means_on_hostile_layouts(streaming, dimension, dtype):
    streaming(lattice=True)
    eps = np.finfo(dtype).eps

    @jax.jit
    def measure(x, y, potential, mass):
        conditional = kernel_of(x, y).summation().under(potential, mass)
        return conditional.log_sums(jnp.cos(y)), (conditional.route.rows.tiles > 0).sum()

    for seed in range(2):
        for name, *arrays, suits in layouts(np.random.default_rng(seed), dimension):
            arrays = [array.astype(dtype) for array in arrays]
            (logs, means), on_lattice = measure(*arrays)
            x, y, potential, mass = (array.astype(float) for array in arrays)
            logits = np.where(mass > 0, potential + np.log(mass + 1e-300) - action(x, y), -np.inf)
            shares = softmax(logits, axis=1)
            # The rounding of a wide block's factors, and what a direct sum suffers in its logits.
            slip = eps * (70 + 4 * (shares * (np.abs(potential) + action(x, y))).sum(axis=1))
            assert (np.abs(logs - logsumexp(logits, axis=1)) <= slip).all(), name
            assert (np.abs(means - shares @ np.cos(y)) <= 2 * slip[:, None]).all(), name
            assert on_lattice > 0 or not suits or dtype == np.float64, name


def test_gradients_on_hostile_layouts(streaming):
    streaming(lattice=True)
    weights = np.cos(np.arange(ROWS))

    def slopes(kernel):
        def loss(x, y, potential, mass):
            return kernel(x, y).log_apply(potential, mass) @ weights.astype(x.dtype)

        return jax.jit(jax.grad(loss, range(4)))

    lattice, dense = slopes(kernel_of), slopes(lambda x, y: Pointwise(Scatter(x), Scatter(y)))
    for name, *arrays, _ in layouts(np.random.default_rng(2), 2):
        arrays = list(map(np.float32, arrays))
        found = lattice(*arrays)
        with jax.enable_x64(True):
            expected = [np.asarray(each) for each in dense(*map(np.float64, arrays))]
        for mine, theirs in zip(found, expected, strict=True):
            assert np.linalg.norm(mine - theirs) <= 3e-3 * np.linalg.norm(theirs) + 1e-5, name


def test_second_derivatives_and_batches(streaming, float64):
    streaming()
    rng = np.random.default_rng(3)
    arguments = rng.normal(size=(70, 2)), rng.normal(size=(80, 2)), rng.normal(size=80), rng.uniform(size=80)
    arguments = tuple(map(jnp.array, arguments))
    directions = [rng.normal(size=(2, *each.shape)) for each in arguments]

    def curvatures(kernel):
        def loss(x, y, potential, mass):
            return (kernel(x, y).log_apply(potential, mass) ** 2).sum()

        def along(*direction):
            return jax.jvp(jax.grad(loss, range(4)), arguments, direction)[1]

        return jax.jit(jax.vmap(along))(*directions)

    expected = curvatures(lambda x, y: Pointwise(Scatter(x), Scatter(y)))
    for mine, theirs in zip(curvatures(kernel_of), expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-9)


def test_blocks_hold_each_point_once_and_are_cut_round_a_stray():
    points = jnp.array(np.random.default_rng(0).normal(size=(1001, 2))).at[7].set(500)
    blocks = jax.jit(lambda points: Blocks.of(points, tree_order(points), 8.0))(points)
    assert sorted(np.asarray(blocks.sites)[np.asarray(blocks.filled())]) == list(range(1001))
    np.testing.assert_array_equal(blocks.sites.ravel()[blocks.slots], np.arange(1001))
    assert blocks.sizes[blocks.radii.sum(axis=1) > 8].sum() <= 8


def test_draws_follow_their_rows(streaming):
    streaming(lattice=True)
    draw = jax.jit(lambda x, y, *rest: kernel_of(x, y).draw(jax.random.key(0), *rest))
    for name, x, y, potential, mass, _ in layouts(np.random.default_rng(4), 2):
        log_weight = np.where(mass > 0, potential + np.log(mass + 1e-300), -1e30)
        chosen, log_probability = draw(x, y, np.zeros(4000, np.int32), log_weight)
        shares = softmax(log_weight - action(x[:1], y)[0])
        np.testing.assert_allclose(log_probability, np.log(shares[chosen]), atol=2e-3, err_msg=name)
        # In ten bins of about equal probability, from left to right.
        order = np.argsort(y[:, 0])
        bins = np.zeros(COLUMNS, int)
        bins[order] = (10 * (np.cumsum(shares[order]) - shares[order] / 2)).clip(0, 9)
        expected, counts = 4000 * np.bincount(bins, shares, 10), np.bincount(bins[chosen], minlength=10)
        likely = expected > 5
        assert counts[~likely].sum() < 25, name
        if likely.sum() > 1:
            assert chisquare(counts[likely], expected[likely], sum_check=False).pvalue > 1e-4, name


def test_a_batch_of_solves(streaming):
    streaming(lattice=True)
    rng = np.random.default_rng(5)
    x, y = (0.3 * rng.normal(size=(600, 2)) + 6 * (np.arange(600) % k == 0)[:, None] for k in (2, 3))
    epsilons = np.float32([3.0, 0.05])
    bridges = jax.jit(jax.vmap(lambda e: sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(e))))(epsilons)
    for member, epsilon in enumerate(epsilons):
        bridge = jax.tree.map(lambda leaf, member=member: leaf[member], bridges)
        assert_solves(bridge, action(x, y), np.ones(600), np.ones(600), float(epsilon))
