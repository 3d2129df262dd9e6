import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr
from scipy.stats import norm

import sbridge_jax as sb
from tests.oracles import A, B, X, Y, action, entropic, nodes
from tests.problems import KINDS

KEY = jax.random.key(0)
AXES = np.linspace(0, 3, 13), np.linspace(1, -1, 9)


@pytest.fixture
def suburbs():
    return sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8))


def raster_bridge(epsilon):
    rng = np.random.default_rng(0)
    masses = rng.uniform(size=(3, 13, 9)) * (rng.uniform(size=(3, 13, 9)) < 0.3)
    return sb.solve([sb.Grid(mass, *AXES) for mass in masses], sb.Brownian(epsilon), [0, 1, 3]), masses


def histogram(points, *axes):
    edges = [np.append(np.sort(a) - abs(a[1] - a[0]) / 2, a.max() + abs(a[1] - a[0]) / 2) for a in axes]
    counts = np.histogramdd(np.asarray(points), edges)[0] / len(points)
    return counts[tuple(slice(None, None, 1 if a[1] > a[0] else -1) for a in axes)]


def test_samples_reproduce_the_marginals(suburbs):
    times = [0.9, 0.0, 1e-4, 3e-3, 0.3, 1.0]
    paths = suburbs.sample(KEY, 200_000, times)
    for index, t in enumerate(times):
        assert np.abs(histogram(paths[:, index], np.linspace(-5, 5, 150)) - suburbs.marginal(t)).sum() < 0.02


def test_a_path_between_two_points_has_the_covariance_of_a_brownian_bridge():
    s = np.array([0.2, 0.5, 0.9])
    paths = sb.solve([sb.Cloud([1.0]), sb.Cloud([3.0])], sb.Brownian(0.5), [1, 5]).sample(
        KEY, 100_000, 1 + 4 * s
    )
    np.testing.assert_allclose(paths.mean(0)[:, 0], 1 + 2 * s, atol=0.01)
    np.testing.assert_allclose(
        np.cov(paths[..., 0].T), 2 * (np.minimum.outer(s, s) - np.outer(s, s)), atol=0.01
    )


@pytest.mark.parametrize("backward", [False, True])
def test_euler_paths_reproduce_the_marginal(suburbs, backward):
    dt, start = (-0.005, 1.0) if backward else (0.005, 0.0)
    drift = suburbs.backward_drift if backward else suburbs.drift

    def step(z, k):
        noise = jax.random.normal(jax.random.fold_in(KEY, k), z.shape)
        return z + dt * drift(start + k * dt, z) + np.sqrt(0.8 * abs(dt)) * noise, None

    z, _ = jax.lax.scan(step, suburbs.sample(KEY, 10_000, [start])[:, 0], jnp.arange(120))
    gap = histogram(z, np.linspace(-5, 5, 150)) - suburbs.marginal(start + 120 * dt)
    assert np.abs(np.cumsum(gap)).max() < 0.02


def test_marginal_keeps_its_mass_and_returns_the_data(dtype):
    snapshots = sb.datasets.two_suburbs()
    bridge = sb.solve([*snapshots, snapshots[0]], sb.Brownian(0.8), [0, 1, 1.7])
    for t, snapshot in (0, 0), (1e-9, 0), (1, 1), (1.7, 0):
        np.testing.assert_allclose(bridge.marginal(t), snapshots[snapshot].probabilities(), atol=1e-7)
    totals = jax.vmap(lambda t: bridge.marginal(t).sum())(
        jnp.array([0, 1e-6, 1e-4, 1e-2, 0.5, 0.9999, 1.001])
    )
    np.testing.assert_allclose(totals, 1, atol=1e-5)


@pytest.mark.parametrize("quick_work", [0, 1e8], ids=["quadrature", "pairs"])
def test_marginal_when_the_noise_is_under_a_cell(float64, monkeypatch, quick_work):
    monkeypatch.setattr("sbridge_jax._references.diffusion.cells._QUICK_WORK", quick_work)
    jax.clear_caches()
    bridge, _ = raster_bridge(0.02)
    for t, leg, s, duration in (0.05, 0, 0.05, 1), (0.5, 0, 0.5, 1), (2.4, 1, 0.7, 2):
        shares = []
        for axis, x in zip(AXES, nodes(*AXES).T, strict=True):
            gaps, spread = (
                axis - ((1 - s) * x[:, None] + s * x[None])[..., None],
                np.sqrt(0.02 * duration * s * (1 - s)),
            )
            shares.append(norm.cdf(gaps + 0.125, 0, spread) - norm.cdf(gaps - 0.125, 0, spread))
        expected, marginal = np.einsum("ij,ijk,ijl->kl", bridge.plan(leg), *shares), bridge.marginal(t)
        assert np.abs(marginal - expected).sum() < (1e-8 if quick_work else 0.05)
        assert marginal.sum() == pytest.approx(expected.sum(), abs=5e-3)


def test_grid_samples_follow_the_plan():
    bridge, _ = raster_bridge(0.1)
    paths = np.asarray(bridge.sample(KEY, 400_000))
    for leg in (0, 1):
        counts = histogram(paths[:, leg : leg + 2].reshape(-1, 4), *AXES, *AXES).reshape(117, 117)
        assert np.abs(counts - bridge.plan(leg)).sum() < 0.04
        assert (counts[np.asarray(bridge.plan(leg)) == 0] == 0).all()


def test_clouds_need_a_grid_between_snapshots():
    bridge = sb.solve([sb.Cloud(X), sb.Cloud(Y, B)], sb.Brownian(0.5))
    axis = np.linspace(-1, 2, 13)
    np.testing.assert_allclose(bridge.marginal(1), B, atol=1e-7)
    for t in (0, 0.01, 0.6):
        counts = histogram(bridge.sample(KEY, 200_000, [t])[:, 0], axis)
        assert np.abs(bridge.marginal(t, grid=axis) - counts).sum() < 0.015
    with pytest.raises(ValueError, match="share no grid"):
        bridge.marginal(0.5)
    with pytest.raises(ValueError, match="share no grid"):
        sb.solve([sb.Grid(A, X), sb.Grid(B, Y)], sb.Brownian(0.5)).marginal(0.5)


def test_push_and_pull(dtype):
    bridge, _ = raster_bridge(0.1)
    w, plan = np.random.default_rng(1).normal(size=(13, 9, 2)), np.asarray(bridge.plan(1))
    atol = 100 * np.finfo(dtype).eps * plan.max()
    np.testing.assert_allclose(
        bridge.push(w[..., 0], 1), (w[..., 0].ravel() @ plan).reshape(13, 9), atol=atol
    )
    np.testing.assert_allclose(bridge.pull(w, 1), (plan @ w.reshape(-1, 2)).reshape(w.shape), atol=atol)


def test_the_factors_solve_the_schrodinger_system(float64):
    rng = np.random.default_rng(0)
    x, y, z = rng.normal(size=(5, 2)), 1 + [2, 0.5] * rng.normal(size=(4, 2)), rng.normal(size=(6, 2))
    bridge = sb.solve([sb.Cloud(x), sb.Cloud(y)], sb.Brownian(0.7), [0, 2])

    def heat(p, q, h):
        return np.exp(-action(p, q, h) / 0.7) / (2 * np.pi * 0.7 * h)

    u, v = map(np.exp, bridge.log_factors())
    np.testing.assert_allclose(u[:, None] * heat(x, y, 2) * v, bridge.plan(), rtol=1e-9)
    forward, backward = map(np.exp, bridge.log_factors_at(0.5, z))
    np.testing.assert_allclose(forward, u @ heat(x, z, 0.5), rtol=1e-9)
    np.testing.assert_allclose(backward, heat(z, y, 1.5) @ v, rtol=1e-9)
    np.testing.assert_allclose(bridge.density(0.5, z), forward * backward, rtol=1e-9)


def test_density_at_a_grids_own_time_is_that_of_its_cells():
    bridge = sb.solve([sb.Grid(B, 2 * X), sb.Cloud(Y)], sb.Brownian(0.5))
    np.testing.assert_allclose(bridge.density(0, [-1.5, 0.9, 1.1, 4.5]), [0, 0.1, 0.15, 0.25], atol=1e-7)
    with pytest.raises(ValueError, match="Cloud has no density"):
        bridge.density(1, X)


def test_readouts_refuse_what_has_no_answer(suburbs):
    for call, message in [
        (lambda: suburbs.marginal(1.01), "t is outside"),
        (lambda: suburbs.marginal(np.nan), "t is outside"),
        (lambda: suburbs.density([0.1, 0.2], X), "t must be a scalar"),
        (lambda: suburbs.marginal([0.1, 1.2]), "t is outside"),
        (lambda: suburbs.drift(1.0, X), "singular at the last"),
        (lambda: suburbs.density(0.5, [np.nan]), "points holds NaN"),
        (lambda: suburbs.density(0.5, np.ones((4, 2))), "points has dimension 2"),
        (lambda: suburbs.sample(KEY, 3, [0.5, -1]), "times is outside"),
        (lambda: suburbs.push(X), r"w has shape \(3,\)"),
        (lambda: suburbs.plan(1), "out of range"),
        (lambda: sb.solve([sb.Cloud(X), sb.Cloud(Y)], sb.Brownian(0.5)).kl, "Cloud has none"),
        (lambda: sb.solve(suburbs.snapshots, sb.Brownian(1e-3)).kl, "under a cell"),
        (lambda: jax.jit(lambda t: suburbs.marginal(t))(2.0).block_until_ready(), "t is outside"),
    ]:
        with pytest.raises(Exception, match=message):
            call()
    assert np.isnan(sb.solve(suburbs.snapshots, sb.Brownian(0.8), throw=False).marginal(2)).all()


def test_a_huge_plan_is_refused_at_a_limit_that_can_be_raised(suburbs):
    axis = np.arange(512.0)
    grid = sb.Grid(np.ones((512, 512)), axis, axis)
    with pytest.raises(ValueError, match="262144 × 262144.*push, pull or sample"):
        jax.eval_shape(lambda: sb.solve([grid, grid], sb.Brownian(16.0)).plan())
    with pytest.raises(ValueError, match="max_entries = 100"):
        suburbs.plan(max_entries=100)


@pytest.mark.parametrize("kind", KINDS)
def test_transport_cost_and_entropy(kind):
    def readouts(epsilon):
        bridge = sb.solve(*KINDS[kind](X, Y, [0.5, 0.5, 0], B, epsilon))
        return jnp.stack([bridge.transport_cost(), bridge.entropy()])

    def truth(epsilon):
        plan = entropic(action(X, Y), [0.5, 0.5, 0], B, epsilon)[0]
        return np.array([(plan * action(X, Y)).sum(), entr(plan).sum()])

    value, slope = jax.jit(lambda epsilon: jax.jvp(readouts, (epsilon,), (1.0,)))(0.5)
    np.testing.assert_allclose(value, truth(0.5), 1e-3)
    np.testing.assert_allclose(slope, (truth(0.5001) - truth(0.4999)) / 2e-4, 1e-2)


def test_marginal_at_an_array_of_times(suburbs):
    times = np.array([[0.0, 0.3], [1.0, 0.55]])
    wanted = np.array([[suburbs.marginal(t) for t in row] for row in times])
    np.testing.assert_array_equal(suburbs.marginal(times), wanted)
    np.testing.assert_allclose(jax.jit(lambda t: suburbs.marginal(t))(times), wanted, atol=1e-6)
    quiet = sb.solve(suburbs.snapshots, sb.Brownian(0.8), throw=False)
    found = jax.jit(lambda t: quiet.marginal(t))(np.array([0.3, 2.0]))
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()
