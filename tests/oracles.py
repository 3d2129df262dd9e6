"""Independent float64 answers, in NumPy and SciPy, and the problems that several tests share."""

import numpy as np
from scipy.special import kl_div

X, Y = np.array([0.0, 1.0, 2.0]), np.array([0.5, 1.2, 3.0])
A, B = np.ones(3) / 3, np.array([0.2, 0.3, 0.5])


def action(x, y, duration=1.0):
    x, y = (np.asarray(points, float).reshape(len(points), -1) for points in (x, y))
    return ((x[:, None] - y[None]) ** 2).sum(-1) / (2 * duration)


def nodes(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def _log_sum(logits, axis):
    # SciPy's takes many times longer on small arrays, and finite differences call this a great deal.
    top = logits.max(axis, keepdims=True)
    return top.squeeze(axis) + np.log(np.exp(logits - top).sum(axis))


def entropic(costs, a, b, epsilon):
    """The plan and its cost, by damped Newton steps on the dual while epsilon is lowered."""
    a, b = (np.ravel(mass) / np.sum(mass) for mass in (np.array(a, float), np.array(b, float)))
    occupied = np.ix_(a > 0, b > 0)
    plan, costs, a, b = np.zeros(np.shape(costs)), np.asarray(costs, float)[occupied], a[a > 0], b[b > 0]
    finite, g = np.where(np.isfinite(costs), costs, 0), np.zeros(len(b))
    for heat in np.geomspace(max(np.ptp(finite), epsilon), epsilon, 40):
        for _ in range(200):
            logits = (g[None] - costs) / heat + np.log(b)[None]
            log_rows = logits - _log_sum(logits, 1)[:, None]
            log_columns = _log_sum(log_rows + np.log(a)[:, None], 0)
            miss = np.log(b) - log_columns
            if np.abs(miss).max() < 1e-13 + 1e-15 * np.abs(g).max() / heat:
                break
            back = np.exp(log_rows + np.log(a)[:, None] - log_columns[None])
            step = np.linalg.solve((1 + 1e-10) * np.eye(len(b)) - back.T @ np.exp(log_rows) + b[None], miss)
            g += heat * step / max(1, np.abs(step).max())
    plan[occupied] = joint = a[:, None] * np.exp(log_rows)
    relative = np.where(joint > 0, log_rows - np.log(b)[None], 0)
    # The last term makes the cost stationary in g, so that differences of it do not see the residual.
    return plan, (joint * finite).sum() + epsilon * (joint * relative).sum() + g @ (b - joint.sum(0))


def assert_solves(bridge, costs, a, b, epsilon):
    """The bridge is the true one, and its `error` is honest."""
    expected, cost = entropic(costs, a, b, epsilon)
    plan, single = np.asarray(bridge.plan(), float), bridge.cost.dtype == np.float32
    assert bridge.converged
    assert np.abs(plan - expected).sum() < (5e-3 if single else 1e-6)
    np.testing.assert_allclose(bridge.cost, cost, rtol=1e-3 if single else 1e-6, atol=1e-6 * min(epsilon, 1))
    masses = [np.array(mass, float).ravel() for mass in (b, a)]
    error = max(np.abs(plan.sum(axis) - mass / mass.sum()).sum() for axis, mass in enumerate(masses))
    assert error <= bridge.error + 1e-12 and bridge.error <= (1e-3 if single else 1e-8)


def gaussian(x, mean, deviation):
    return np.exp(-((x - mean) ** 2) / (2 * deviation**2))


def gaussian_bridge(m0, s0, m1, s1, epsilon, duration):
    """The cross-covariance, the cost, and the variance as a function of the fraction of time."""
    noise = epsilon * duration
    c = (np.sqrt(4 * s0**2 * s1**2 + noise**2) - noise) / 2
    cost = ((m1 - m0) ** 2 + s0**2 + s1**2 - 2 * c) / (2 * duration) - epsilon / 2 * np.log(
        1 - (c / s0 / s1) ** 2
    )
    return c, cost, lambda s: (1 - s) ** 2 * s0**2 + s**2 * s1**2 + s * (1 - s) * (2 * c + noise)


def soft_paths(actions, masses, penalties, epsilon):
    """The mass on every path, and the cost, by plain projections."""
    axes = range(len(masses))
    logs = [np.expand_dims(np.log(m), [j for j in axes if j != k]) for k, m in enumerate(masses)]
    prior = sum(logs) - sum(np.log(m.sum()) for m in masses[1:-1])
    potentials = [0 * log for log in logs]
    for k in list(axes) * 1000:
        others = prior + sum(potentials) - potentials[k] - actions / epsilon
        found = _log_sum(others, tuple(j for j in axes if j != k)).reshape(logs[k].shape)
        potentials[k] = (logs[k] - found) / (1 + epsilon / penalties[k])
    law = np.exp(prior + sum(potentials) - actions / epsilon)
    misses = [kl_div(law.sum(tuple(j for j in axes if j != k)), masses[k]).sum() for k in axes]
    paid = sum(penalty * miss for penalty, miss in zip(penalties, misses, strict=True) if penalty < np.inf)
    return law, (law * np.nan_to_num(actions)).sum() + epsilon * kl_div(law, np.exp(prior)).sum() + paid
