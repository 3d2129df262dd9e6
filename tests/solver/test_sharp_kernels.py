"""Costs up to a million times epsilon, in float32 and with default options."""

import jax
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import action

RNG = np.random.default_rng(0)
A, B = RNG.lognormal(size=(2, 40))
WIDE = RNG.normal(size=(2, 40, 300))
FLAT = RNG.normal(size=(2, 40, 2))
STRAYS = np.where(np.arange(40) < 2, 100, 1)[:, None]


def solved(x, y, b, epsilon):
    bridge = sb.solve([sb.Cloud(x, A.astype(x.dtype)), sb.Cloud(y, b)], sb.Brownian(epsilon))
    return bridge.error, bridge.plan(), bridge.push(np.ones(40)), bridge.pull(np.ones(40))


def assert_right(results, x, y, b, epsilon):
    error, plan, pushed, pulled = map(np.float64, results)
    for marginal, mass in (plan.sum(0), b), (pushed, b), (plan.sum(1), A), (pulled, A):
        assert np.abs(marginal - mass / mass.sum()).sum() <= error <= 1e-3
    with jax.enable_x64(True):
        exact = np.asarray(solved(np.float64(x), np.float64(y), np.float64(b), epsilon)[1])
    assert np.abs(plan - exact).sum() < 5e-3


CLOUDS = {
    "many dimensions": (*WIDE, 0.0025),
    "many dimensions and outliers": (WIDE[0], WIDE[1] * STRAYS, 1.0),
    "tiny epsilon": (*FLAT, 1e-5),
    "outliers": (*(FLAT * STRAYS), 0.05),
}


@pytest.mark.parametrize("case", CLOUDS)
def test_clouds(case):
    x, y, epsilon = CLOUDS[case]
    x, y, b = map(np.float32, (x, y, B))
    assert action(x, y).max() / epsilon > 1e5
    assert_right(jax.jit(solved)(x, y, b, epsilon), x, y, b, epsilon)


def test_a_batch_that_shares_its_points():
    x, y = np.float32(WIDE)
    ends = np.float32([B, B[::-1]])
    for b, *results in zip(ends, *jax.vmap(lambda b: solved(x, y, b, 0.0025))(ends), strict=True):
        assert_right(results, x, y, b, 0.0025)


@pytest.mark.parametrize("huge", [1e4, 1e6, 1e12, 1e30])
def test_a_huge_cost_is_a_mask(huge):
    rng = np.random.default_rng(1)
    kinds = rng.integers(0, 6, 40)
    allowed = kinds[:, None] == rng.permutation(kinds)
    masses = [np.ones(40)] * 2
    plans = [
        sb.solve(masses, sb.Gibbs(np.where(allowed, action(*FLAT), big), 0.05)).plan()
        for big in (huge, np.inf)
    ]
    assert np.abs(plans[0] - plans[1]).sum() < 1e-3
    if huge > 1e4:
        with pytest.raises(sb.BridgeError, match="float64"):
            sb.solve([A, B], sb.Gibbs(np.where(allowed, action(*FLAT), huge), 0.05))


def test_a_large_constant_in_a_float64_cost():
    plans = [sb.solve([A, B], sb.Gibbs(action(*FLAT) + constant)).plan() for constant in (0, 1e8)]
    assert np.abs(plans[0] - plans[1]).sum() < 1e-3
