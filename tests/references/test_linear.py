"""Ornstein-Uhlenbeck bridges, against Gaussian algebra."""

import jax
import numpy as np
import pytest
from scipy.integrate import quad_vec
from scipy.linalg import expm
from scipy.stats import multivariate_normal

import sbridge_jax as sb
from tests.oracles import assert_solves, nodes

MATRIX, OFFSET, EPSILON, DURATION = np.array([[-0.4, -1.1], [0.8, 0.1]]), np.array([0.5, -0.2]), 0.6, 1.3


def transition(t, matrix=MATRIX):
    shift = quad_vec(lambda s: expm(matrix * s) @ OFFSET, 0, t)[0]
    return (
        expm(matrix * t),
        shift,
        EPSILON * quad_vec(lambda s: expm(matrix * s) @ expm(matrix * s).T, 0, t)[0],
    )


def gaussian_law(start, end, t, matrix):
    """The mean and covariance at time t, between two Gaussians."""
    (m, c, s), (m1, c1, s1), (m2, _, _) = (transition(h, matrix) for h in (DURATION, t, DURATION - t))
    inverse, left, right = np.linalg.inv, np.eye(2), np.eye(2)
    link = m.T @ inverse(s)
    for _ in range(500):
        left = inverse(start.cov) + link @ inverse(right) @ link.T
        right = inverse(end.cov) + link.T @ inverse(left) @ link
    gain = s1 @ m2.T @ inverse(s)
    blend, joint = np.hstack([m1 - gain @ m, gain]), inverse(np.block([[left, -link], [-link.T, right]]))
    return blend @ np.r_[start.mean, end.mean] + c1 - gain @ c, blend @ joint @ blend.T + s1 - gain @ m2 @ s1


@pytest.mark.parametrize("matrix", [MATRIX, np.array([-1.5, 0.3])], ids=["full", "diagonal"])
def test_between_gaussians(matrix):
    axes, t = (np.linspace(-3.5, 3.5, 29), np.linspace(-3.2, 3.6, 27)), 0.5
    ends = multivariate_normal([-0.5, 0.2], [[0.3, 0.1], [0.1, 0.2]]), multivariate_normal([0.4, 0.6], 0.25)
    grids = [sb.Grid(end.pdf(nodes(*axes)).reshape(29, 27), *axes) for end in ends]
    bridge = sb.solve(grids, sb.OrnsteinUhlenbeck(EPSILON, matrix, OFFSET), [0, DURATION])
    full = matrix if matrix.ndim == 2 else np.diag(matrix)
    law, earlier, later = (multivariate_normal(*gaussian_law(*ends, t + dt, full)) for dt in (0, -1e-3, 1e-3))
    points = law.mean + np.array([[0, 0], [0.5, -0.3], [-0.4, -0.6]])
    np.testing.assert_allclose(bridge.density(t, points), law.pdf(points), 2e-3)
    cells = np.asarray(bridge.marginal(t)).ravel()
    assert np.abs(cells - law.pdf(nodes(*axes)) / law.pdf(nodes(*axes)).sum()).sum() < 2e-2
    paths = np.asarray(bridge.sample(jax.random.key(0), 50_000, [0.9, t, 0.2]))[:, 1]
    np.testing.assert_allclose([paths.mean(0), *np.cov(paths.T)], [law.mean, *law.cov], atol=0.01)

    # The drift is affine, and must move the mean and covariance as they do move.
    drifts = np.asarray(bridge.drift(t, law.mean + np.r_[[[0, 0]], np.eye(2) / 2]))
    spreading = 2 * (drifts[1:] - drifts[0]).T @ law.cov
    np.testing.assert_allclose(drifts[0], (later.mean - earlier.mean) / 2e-3, atol=5e-3)
    rate = (later.cov - earlier.cov) / 2e-3
    np.testing.assert_allclose(spreading + spreading.T + EPSILON * np.eye(2), rate, atol=5e-3)


def test_plan_cost_and_factors(dtype):
    rng = np.random.default_rng(0)
    x, y, a, b = rng.normal(size=(4, 2)), 2 * rng.normal(size=(5, 2)) + 3, [1, 2, 0, 3], [1, 1, 2, 2, 1]
    for matrix in MATRIX, MATRIX - 40 * np.eye(2):
        m, c, s = transition(DURATION, matrix)
        gaps = y[None] - (x @ m.T + c)[:, None]
        costs = EPSILON * np.einsum("ijk,kl,ijl->ij", gaps, np.linalg.inv(s), gaps) / 2
        reference = sb.OrnsteinUhlenbeck(EPSILON, matrix, OFFSET)
        bridge = sb.solve([sb.Cloud(x, a), sb.Cloud(y, b)], reference, [0, DURATION])
        assert_solves(bridge, costs, a, b, EPSILON)
        forward, backward = map(np.float64, bridge.log_factors())
        plan = np.exp(forward[:, None] + multivariate_normal(cov=s).logpdf(gaps) + backward[None])
        np.testing.assert_allclose(plan, bridge.plan(), atol=1e-3)


def test_rotation_and_epsilon_are_recovered_together():
    rng, spin = np.random.default_rng(0), np.array([[0, -0.8], [0.8, 0]])
    points = [rng.normal(size=(100, 2)) * [3.0, 1.0] + [2.0, 0]]
    for _ in range(2):
        points.append(rng.permutation(points[-1] @ expm(spin / 2).T + rng.normal(0, 0.002**0.5, (100, 2))))
    start = sb.OrnsteinUhlenbeck(1.0, np.zeros((2, 2)))
    fit = sb.fit(list(map(sb.Cloud, points)), start, sb.NoDrift(), where=lambda r: (r.epsilon, r.matrix))
    assert abs(fit.reference.epsilon - 0.004) < 3 * fit.stderr[0] < 0.001
    np.testing.assert_allclose(fit.reference.matrix, spin, atol=0.02)


def test_refusals():
    clouds = [sb.Cloud(np.eye(2))] * 2
    with pytest.raises(ValueError, match="shape .3,."):
        sb.solve(clouds, sb.OrnsteinUhlenbeck(1.0, offset=np.ones(3)))
    with pytest.raises(ValueError, match="matrix holds NaN"):
        sb.solve(clouds, sb.OrnsteinUhlenbeck(1.0, MATRIX * np.nan))
    with pytest.raises(sb.BridgeError, match="stretches"):
        sb.solve(clouds, sb.OrnsteinUhlenbeck(1.0, np.full((2, 2), 30.0)))
