"""Between Gaussian snapshots the bridge is Gaussian, and everything about it is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline
from scipy.stats import multivariate_normal, norm

import sbridge_jax as sb
from tests.inertial.oracles import AXIS, MEANS, SPREADS, gaussian_chain, table
from tests.oracles import nodes

EVEN, UNEVEN = np.arange(4.0), np.array([0, 0.7, 2.0, 2.9])


@pytest.fixture(scope="module")
def bridge():
    return sb.solve(table(), sb.Inertial(1.0), UNEVEN)


def law(t, times=UNEVEN):
    spline = CubicSpline(times, MEANS, bc_type="natural")
    return np.array([spline(t), spline(t, 1)]), gaussian_chain(times, SPREADS**2, 1.0, t)


@pytest.mark.parametrize(
    ("objective", "variances"),
    [("path", [0.8692, 0.2326, 0.4298, 0.7265]), ("pairwise", [0.879, 0.457, 0.715, 0.672])],
)
def test_the_table(objective, variances):
    bridge = sb.solve(table(), sb.Inertial(1.0, objective=objective), EVEN)
    means, covariances = map(np.ravel, zip(*map(bridge.velocity_moments, EVEN), strict=True))
    np.testing.assert_allclose(means, [2.2533, -0.0067, -0.1267, 2.0133], atol=1e-3)
    np.testing.assert_allclose(covariances, variances, 1e-2)
    velocities = bridge.sample_states(jax.random.key(0), 20_000)[1]
    np.testing.assert_allclose(velocities[..., 0].var(axis=0), variances, 5e-2)


@pytest.mark.parametrize("t", [1e-9, 0.05, 0.4, 0.7, 1.1, 1.9, 2.5])
def test_positions_and_velocities(bridge, t):
    mean, covariance = law(round(t, 6))
    np.testing.assert_allclose(
        [*bridge.velocity_moments(t)[0], *bridge.velocity_moments(t)[1][0]], [mean[1], covariance[1, 1]], 3e-3
    )
    cells, position = np.asarray(bridge.marginal(t)), norm(mean[0], covariance[0, 0] ** 0.5)
    assert (
        abs(cells.sum() - 1) < 1e-4 and np.abs(cells - position.pdf(AXIS) * (AXIS[1] - AXIS[0])).sum() < 5e-3
    )
    if t in (0.4, 1.1, 2.5):
        x = mean[0] + np.array([-0.8, 0.1, 0.5])
        np.testing.assert_allclose(bridge.density(t, x), position.pdf(x), 1e-2)
        np.testing.assert_allclose(
            bridge.mean_velocity(t, x)[:, 0],
            mean[1] + covariance[0, 1] / covariance[0, 0] * (x - mean[0]),
            atol=1e-2,
        )


def test_samples(bridge):
    times = [0.3, 0.7, 1.5]
    states = np.concatenate(bridge.sample_states(jax.random.key(0), 50_000, times), axis=2)
    for t, drawn in zip(times, states.swapaxes(0, 1), strict=True):
        np.testing.assert_allclose(drawn.mean(axis=0), law(t)[0], atol=0.015)
        np.testing.assert_allclose(np.cov(drawn.T), law(t)[1], atol=0.015)


def test_phase_density(bridge):
    for t in 0.7, 1.35:
        mean, covariance = law(t)
        x, v = AXIS[[48, 53, 57]], mean[1] + np.array([-0.6, 0.1, 0.4])
        np.testing.assert_allclose(
            bridge.phase_density(t, x, v), multivariate_normal(mean, covariance).pdf(np.c_[x, v]), 1e-2
        )


def test_fokker_planck(float64):
    bridge = sb.solve(
        [sb.Cloud([-0.5, 0.4]), sb.Cloud([0.0, 0.3, 1.0]), sb.Cloud([-0.2, 0.6])], sb.Inertial(1.0), [0, 1, 2]
    )
    x, v = (
        np.asarray(bridge.sample_states(jax.random.key(0), 20, [0.3, 0.8])).reshape(2, 20, 2).swapaxes(1, 2)
    )
    for t, at in zip((0.3, 0.8), zip(x, v, strict=True), strict=True):
        x, v, h = *at, 2e-3

        def density(dt=0, dx=0, dv=0, t=t, x=x, v=v):
            return np.asarray(bridge.phase_density(t + dt, x + dx, v + dv))

        flux = [density(dv=dv) * bridge.control(t, x, v + dv)[:, 0] for dv in (-h, h)]
        terms = [
            (density(dt=h) - density(dt=-h)) / (2 * h),
            v * (density(dx=h) - density(dx=-h)) / (2 * h),
            (flux[1] - flux[0]) / (2 * h),
            -(density(dv=h) - 2 * density() + density(dv=-h)) / (2 * h**2),
        ]
        assert np.abs(sum(terms)).sum() < 5e-3 * np.abs(terms).sum()


def test_the_two_forms_of_the_action(bridge):
    control = symmetric = 0
    for start, h in zip(UNEVEN, np.diff(UNEVEN), strict=False):
        for node, weight in zip(*np.polynomial.legendre.leggauss(4), strict=True):
            # The Gaussian law's moments fix its control: dΣ/dt = AΣ + ΣAᵀ + noise.
            t = start + h * (1 + node) / 2
            covariance, rate = law(t)[1], (law(t + 1e-4)[1] - law(t - 1e-4)[1]) / 2e-4
            gain = np.linalg.solve(covariance, [rate[0, 1] - covariance[1, 1], (rate[1, 1] - 1) / 2])
            score, push = (
                -np.linalg.inv(covariance)[1],
                CubicSpline(UNEVEN, MEANS, bc_type="natural")(t, 2) ** 2,
            )
            control += h / 2 * weight * (push + gain @ covariance @ gain)
            symmetric += (
                h
                / 2
                * weight
                * (
                    push
                    + (gain - score / 2) @ covariance @ (gain - score / 2)
                    + score @ covariance @ score / 4
                )
            )
    action = bridge.action
    np.testing.assert_allclose([action.control, action.symmetric], [control, symmetric], 3e-3)
    assert action.control == pytest.approx(float(action.symmetric + action.entropy_change), 1e-3)
    start = law(0)[1]
    assert bridge.kl == pytest.approx(
        control / 2 - np.log(2 * np.pi * np.e * np.linalg.det(start) / start[0, 0]) / 2, 3e-3
    )


def test_small_epsilon_in_float32():
    bridge = sb.solve(table(), sb.Inertial(0.1), EVEN)
    assert bridge.velocity_moments(1.0)[1][0, 0] == pytest.approx(
        gaussian_chain(EVEN, SPREADS**2, 0.1, 1.0)[1, 1], 1e-2
    )


def test_two_dimensions():
    axes, times = (np.linspace(-2.4, 2.4, 20), np.linspace(-2, 2.2, 16)), [0, 1.2, 2.2]
    covariances = np.array([[[0.2, 0.1], [0.1, 0.15]], [[0.3, -0.05], [-0.05, 0.2]], [[0.15, 0], [0, 0.2]]])
    snapshots = [
        sb.Grid(multivariate_normal([0, 0.1], c).pdf(nodes(*axes)).reshape(20, 16), *axes)
        for c in covariances
    ]
    bridge, wanted = (
        sb.solve(snapshots, sb.Inertial(2.0), times),
        gaussian_chain(times, covariances, 2.0, 0.55),
    )
    np.testing.assert_allclose(bridge.velocity_moments(0.55)[1], wanted[2:, 2:], atol=2e-3)
    points = jnp.array([[0.0, 0.1], [0.5, 0.6], [0.5, -0.4]])
    np.testing.assert_allclose(
        bridge.density(0.55, points), multivariate_normal([0, 0.1], wanted[:2, :2]).pdf(points), 1e-2
    )
