"""Jump processes, against SciPy's matrix exponential."""

import jax
import numpy as np
import pytest
from scipy.linalg import expm
from scipy.special import gammaln

import sbridge_jax as sb
from tests.oracles import assert_solves

RATES = np.array([[0, 1, 0, 0.1], [0.5, 0, 2, 0], [0, 0.3, 0, 1], [0, 0, 0.2, 0]])
START, END = np.array([5, 3, 2, 0]) / 10, np.array([1, 2, 3, 4]) / 10


def transitions(rates, t):
    return expm((rates - np.diag(rates.sum(axis=1))) * t)


def test_against_the_matrix_exponential(dtype):
    for rate in 1e-3, 1e3, 1.0:
        bridge = sb.solve([START, END], sb.Jump(RATES, rate), [1, 3])
        kernel = transitions(RATES * rate, 2)
        assert_solves(bridge, -np.log(kernel), START, END, 1.0)
    plan = np.float64(bridge.plan())
    assert bridge.kl == pytest.approx(
        (plan * np.log(plan / (START[:, None] * kernel + 1e-99) + 1e-99))[:3].sum(), 1e-3
    )
    joint = np.einsum("ij,ik,kl,lj->kl", plan / kernel, *(transitions(RATES, t) for t in (0.3, 0.9, 0.8)))
    np.testing.assert_allclose(bridge.marginal(1.3), joint.sum(axis=1), atol=1e-5)
    np.testing.assert_allclose(bridge.marginal(1 + 1e-9), START, atol=1e-4)
    later, earlier = np.asarray(bridge.sample(jax.random.key(0), 50_000, [2.2, 1.3])).T
    np.testing.assert_allclose(
        np.bincount(4 * earlier + later, minlength=16) / 50_000, joint.ravel(), atol=0.006
    )


def test_a_long_way_along_a_chain():
    def solve(n):
        return sb.solve([np.eye(n)[0], np.eye(n)[60]], sb.Jump.graph(np.eye(n, k=1)))

    assert solve(70).cost == pytest.approx(1 + gammaln(61), 1e-4)
    with pytest.raises(sb.BridgeError, match="float64"):
        solve(260)


def test_gravity_is_fitted_to_flows():
    rng = np.random.default_rng(0)
    distances = np.float64(sb.great_circle(rng.uniform(-120, -70, 8), rng.uniform(25, 50, 8)))
    sizes = rng.uniform(1, 9, 8)
    pull = sizes * np.where(distances > 0, distances, np.inf) ** -1.3
    flows = rng.poisson(1e5 * sizes[:, None] * transitions(0.05 * pull / pull.sum(axis=1, keepdims=True), 1))
    margins = [flows.sum(axis=1), flows.sum(axis=0)]
    fit = sb.fit(margins, sb.Jump.gravity(distances, sizes), sb.Flows(flows))
    misses = np.abs([fit.reference.rate - 0.05, fit.reference.power - 1.3])
    assert (misses < 4 * np.array(fit.stderr)).all() and (misses < [0.001, 0.02]).all()
    again = sb.solve(margins, sb.Jump.from_flows(flows, duration=5), [0, 5])
    np.testing.assert_allclose(again.plan() * flows.sum(), flows, 2e-2)


def test_refusals():
    with pytest.raises(sb.BridgeError, match="infeasible"):
        sb.solve([END, START], sb.Jump(np.triu(RATES)))
    with pytest.raises(ValueError, match="non-negative"):
        sb.solve([END, START], sb.Jump(-RATES))
    with pytest.raises(ValueError, match="4 states"):
        sb.solve([END[:3], START[:3]], sb.Jump(RATES))
    with pytest.raises(ValueError, match="stayers"):
        sb.Jump.from_flows(RATES)
    with pytest.raises(ValueError, match="longitude, then latitude"):
        sb.great_circle([40, 41], [-100, -101])
