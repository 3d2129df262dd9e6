"""Where nearly everyone stays, default options must still resolve those who move."""

import jax
import numpy as np
import pytest
from scipy.linalg import expm

import sbridge_jax as sb
from tests.oracles import action, entropic, nodes

RATES = 0.05, 0.005, 0.0005


def towns(rate):
    rng = np.random.default_rng(0)
    distances = np.sqrt(2 * action(*[rng.uniform(0, 1000, (60, 2))] * 2))
    before = np.round(rng.lognormal(9, 2, 60)) + 20
    pulls = before / np.where(distances > 0, distances, np.inf) ** 2
    chances = expm(rate * (pulls / pulls.sum(axis=1, keepdims=True) - np.eye(60)))
    return distances, before, before @ chances * rng.lognormal(0, rate / 2, 60), -np.log(chances)


def assert_arrivals(plan, costs, before, after):
    movers = 1 - np.eye(len(costs))
    expected = entropic(costs, before, after, 1.0)[0]
    np.testing.assert_allclose((np.float64(plan) * movers).sum(0), (expected * movers).sum(0), rtol=0.01)


@pytest.mark.parametrize("rate", RATES)
def test_between_towns(rate):
    distances, before, after, costs = towns(rate)
    plan = sb.solve([before, after], sb.Jump.gravity(distances, before, rate=rate)).plan()
    assert_arrivals(plan, costs, before, after)
    order = np.random.default_rng(1).permutation(60)
    shuffled = sb.solve([before, after[order]], sb.Gibbs(costs[:, order])).plan()
    assert_arrivals(shuffled[:, np.argsort(order)], costs, before, after)


def test_in_a_batch_and_from_a_warm_start():
    _, before, after, costs = towns(RATES[-1])
    ends = np.stack([after, (before + after) / 2])
    plans = jax.vmap(lambda end: sb.solve([before, end], sb.Gibbs(costs)).plan())(ends)
    for plan, end in zip(plans, ends, strict=True):
        assert_arrivals(plan, costs, before, end)
    rough = sb.solve([before, after], sb.Gibbs(costs), tol=1e-3)
    assert_arrivals(sb.solve([before, after], sb.Gibbs(costs), init=rough).plan(), costs, before, after)


@pytest.mark.parametrize("rate", RATES)
def test_between_cells(rate):
    rng = np.random.default_rng(0)
    axis = np.arange(8.0)
    epsilon = -0.5 / np.log(rate / 4)
    costs = action(*[nodes(axis, axis)] * 2) / epsilon
    before = rng.lognormal(9, 0.5, 64)
    after = before * rng.lognormal(0, rate / 2, 64)
    bridge = sb.solve(
        [sb.Grid(mass.reshape(8, 8), axis, axis) for mass in (before, after)], sb.Brownian(epsilon)
    )
    assert_arrivals(bridge.plan(), costs, before, after)


def test_light_sites_are_matched_each_by_itself():
    x = np.linspace(-10, 10, 120)
    a, b = np.exp(-((x + 5) ** 2) / 0.5), np.exp(-((x - 4) ** 2) / 1.5) + 1e-7
    plan = np.float64(sb.solve([sb.Grid(a, x), sb.Grid(b, x)], sb.Brownian(0.05)).plan())
    np.testing.assert_allclose(plan.sum(0), b / b.sum(), rtol=0.01)
