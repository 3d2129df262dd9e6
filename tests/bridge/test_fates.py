"""`expect`, `carry`, `table` and paths from a start, against the joint law of every path."""

import itertools

import jax
import numpy as np
import ot
import pytest

import sbridge_jax as sb
from tests.inertial.oracles import slope_action, spline_action

RNG = np.random.default_rng(0)
POINTS = [RNG.normal(size=n) for n in (4, 3, 5, 4)]
MASSES = [RNG.uniform(1, 3, len(x)) for x in POINTS]
RATES = [RNG.normal(size=len(x)) for x in POINTS[:-1]]
TIMES = np.array([0, 1, 2.5, 3.2])
CLOUDS = list(map(sb.Cloud, POINTS, MASSES))


def glued(bridge, between):
    joint = np.asarray(bridge.plan(0), float)
    for k, mass in enumerate(between, 1):
        joint = joint[..., None] * (np.asarray(bridge.plan(k), float) / mass[:, None])
    return joint


def by_projections(action, epsilon):
    paths = np.array(list(itertools.product(*POINTS)))
    joint = np.exp(-action(TIMES, paths.T) / epsilon).reshape(list(map(len, POINTS)))
    for _, k in itertools.product(range(3000), range(4)):
        others = tuple(np.delete(range(4), k))
        joint *= np.expand_dims(MASSES[k] / MASSES[k].sum() / joint.sum(others), others)
    return joint


def closed(reference):
    bridge = sb.solve(CLOUDS, reference, TIMES)
    return bridge, MASSES[0].sum() * glued(bridge, [mass / mass.sum() for mass in MASSES[1:3]])


def soft():
    bridge = sb.solve([sb.Soft(each, 2.0) for each in CLOUDS], sb.Brownian(0.5), TIMES)
    return bridge, glued(bridge, [np.asarray(bridge.plan(k), float).sum(1) for k in (1, 2)])


def inertial(reference, action):
    return sb.solve(CLOUDS, reference, TIMES), MASSES[0].sum() * by_projections(action, 1.0)


CASES = {
    "Brownian": lambda: closed(sb.Brownian(0.5)),
    "OrnsteinUhlenbeck": lambda: closed(sb.OrnsteinUhlenbeck(0.5, -0.4, 1.0)),
    "Soft": soft,
    "Inertial": lambda: inertial(sb.Inertial(1.0), spline_action),
    "ThreePoint": lambda: inertial(sb.ThreePoint(1.0), slope_action),
}


def check(bridge, pair, i, j):
    values, mass = np.c_[POINTS[j] + 100, POINTS[j] ** 2], RNG.uniform(size=len(POINTS[i]))
    given_site = pair / pair.sum(1, keepdims=True)
    np.testing.assert_allclose(bridge.table(i, j), pair, 2e-3, 1e-4)
    np.testing.assert_allclose(bridge.expect(values, of=j, given=i), given_site @ values, atol=2e-3)
    np.testing.assert_allclose(bridge.carry(mass, i, j), mass @ given_site, 2e-3, 1e-5)
    assert bridge.carry(mass, i, j).sum() == pytest.approx(mass.sum(), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_closed_populations(name):
    bridge, joint = CASES[name]()
    for i, j in (0, 3), (3, 1), (1, 2):
        check(bridge, np.einsum(joint, range(4), [i, j]), i, j)
    # At a site of the solve, a point that was not in it has the site's own fates.
    for given, of in (0, 3), (2, 0):
        wanted = bridge.expect(POINTS[of], of, given)[::-1]
        np.testing.assert_allclose(
            bridge.expect(POINTS[of], of, given, at=POINTS[given][::-1]), wanted, atol=1e-3
        )
    paths = np.asarray(bridge.sample(jax.random.key(0), 20_000, start=POINTS[0][1]))[..., 0]
    assert (paths[:, 0] == np.float32(POINTS[0][1])).all()
    shares = (paths[:, 3, None] == np.float32(POINTS[3])).mean(axis=0)
    np.testing.assert_allclose(shares, joint[1].sum((0, 1)) / joint[1].sum(), atol=0.012)


@pytest.mark.parametrize("name", ["BirthDeath", "Growth"])
def test_open_populations(name):
    grows = name == "Growth"
    motion = sb.Brownian(0.5)
    bridge = sb.solve(CLOUDS, sb.Growth(motion, RATES) if grows else sb.BirthDeath(motion, 0.2, 0.3), TIMES)
    joint = glued(bridge, [mass / (mass.sum() if grows else 1) for mass in MASSES[1:3]])
    whole = joint.sum((1, 2)) * (MASSES[0].sum() if grows else 1)
    check(bridge, whole, 0, 3)
    check(bridge, whole.T, 3, 0)
    paths = np.asarray(bridge.sample(jax.random.key(0), 40_000))[..., 0]
    for k in range(4):
        shares = (paths[:, k, None] == np.float32(POINTS[k])).mean(axis=0)
        np.testing.assert_allclose(shares, np.einsum(joint, range(4), [k]) / joint.sum(), atol=0.01)


@pytest.mark.parametrize("penalty", [None, 0.7])
def test_growth_against_pot(penalty):
    bridge = sb.solve(CLOUDS, sb.Growth(sb.Brownian(0.5), RATES, penalty=penalty), TIMES)
    for k, h in enumerate(np.diff(TIMES)):
        grown, end = MASSES[k] * np.exp(RATES[k] * h), MASSES[k + 1]
        cost = (POINTS[k][:, None] - POINTS[k + 1][None]) ** 2 / (2 * h)
        penalties = penalty or np.inf, np.inf
        wanted = ot.sinkhorn_unbalanced(
            grown / grown.sum(), end / end.sum(), cost, 0.5, penalties, stopThr=1e-12
        )
        np.testing.assert_allclose(bridge.plan(k), wanted, 2e-3, 1e-6)


def test_growth_comes_gradually():
    bridge = sb.solve([[1, 1], [1, 4]], sb.Growth(sb.Jump(np.ones((2, 2)), 1e-4), [0, np.log(4)]))
    np.testing.assert_allclose(
        bridge.marginal([0, 0.5, 1]), [[1 / 2, 1 / 2], [1 / 3, 2 / 3], [1 / 5, 4 / 5]], 1e-3
    )


@pytest.mark.parametrize("matrix", [0.0, -0.7])
def test_unseen_starts_follow_the_closed_form(matrix):
    reference = sb.OrnsteinUhlenbeck(0.5, matrix) if matrix else sb.Brownian(0.5)
    bridge, x = sb.solve(CLOUDS[:2], reference), 2.5
    variance = 0.5 * (np.expm1(2 * matrix) / (2 * matrix) if matrix else 1)
    chances = np.exp(
        np.asarray(bridge.log_factors()[1]) - (POINTS[1] - np.exp(matrix) * x) ** 2 / (2 * variance)
    )
    wanted = chances @ POINTS[1] / chances.sum()
    assert bridge.expect(POINTS[1], at=[x])[0] == pytest.approx(wanted, abs=1e-4)
    paths = np.asarray(bridge.sample(jax.random.key(0), 20_000, [1e-4, 1], start=np.full(20_000, x)))
    np.testing.assert_allclose(paths.mean(axis=0)[:, 0], [x, wanted], atol=0.015)


def test_under_transformations():
    def fate(epsilon):
        bridge = sb.solve(CLOUDS[:3], sb.Growth(sb.Brownian(epsilon), RATES[:2]), TIMES[:3])
        return bridge.expect(POINTS[2])[0] + bridge.carry(MASSES[2], 2, 0)[1]

    wanted = (fate(0.51) - fate(0.49)) / 0.02
    assert jax.jit(jax.grad(fate))(0.5) == pytest.approx(float(wanted), 2e-2)


def test_groups_form_no_plan(streaming):
    streaming()
    x, y, z = np.random.default_rng(1).normal(size=(3, 100, 2))
    bridge = sb.solve(list(map(sb.Cloud, (x, y, z))), sb.Brownian(1.0))
    table = bridge.table(0, 2, by=(x[:, 0] > 0, z[:, 1] > 0), max_entries=4)
    joint = 1e4 * np.asarray(bridge.plan(0) @ bridge.plan(1))
    assert table.loc[True, False] == pytest.approx(joint[np.ix_(x[:, 0] > 0, z[:, 1] <= 0)].sum(), 1e-3)
    with pytest.raises(ValueError, match="max_entries"):
        bridge.table(max_entries=4)


def test_refusals():
    states = sb.solve([[1, 0, 1], [1, 1, 1]], sb.Gibbs(1 - np.eye(3)))
    assert (states.sample(jax.random.key(0), 2, start=[2, 0])[:, 0] == np.array([2, 0])).all()
    for call, message in [
        (lambda: states.carry([0, 1, 0]), "empty"),
        (lambda: states.sample(jax.random.key(0), 2, start=1), "empty"),
        (lambda: states.sample(jax.random.key(0), 3, start=[0, 2]), "one for each"),
        (lambda: states.expect([1, 2, 3], at=[0.0]), "no times"),
        (lambda: sb.solve(CLOUDS, sb.Inertial(1.0), TIMES).expect(POINTS[3], at=[40.0]), "too far"),
    ]:
        with pytest.raises((ValueError, sb.BridgeError), match=message):
            call()
