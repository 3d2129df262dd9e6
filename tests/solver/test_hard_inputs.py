"""Valid input on which other solvers go wrong. Everything here uses default options."""

import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import A, B, X, Y, action, assert_solves, entropic, nodes
from tests.problems import BASE, CASES, KINDS


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def check(kind, **changes):
    x, y, a, b, e = (BASE | changes).values()
    bridge = sb.solve(*kind(x, y, a, b, e))
    assert_solves(bridge, action(x, y), np.array(a, float), np.array(b, float), e)
    return bridge


@pytest.mark.parametrize("case", CASES)
def test_right_answer(dtype, kind, case):
    assert check(kind, **CASES[case]).plan().dtype == dtype


def test_a_tiny_mass_is_matched_too(dtype, kind):
    plan = check(kind, **CASES["tiny mass"]).plan()
    np.testing.assert_allclose([plan[1].sum(), plan[:, 0].sum()], 1e-30, rtol=1e-2)


def test_map_coordinates(dtype, kind):
    check(kind, x=X + 5e6, y=Y + 5e6)


def test_timestamps():
    bridge = sb.solve([sb.Cloud(X), sb.Cloud(Y, B)], sb.Brownian(0.01), [1.7e9, 1.7e9 + 50])
    assert_solves(bridge, action(X, Y, 50), A, B, 0.01)
    np.testing.assert_allclose(
        bridge.marginal(1.7e9 + 25, grid=(z := np.linspace(-3, 6, 91))) @ z, 1.48, 1e-4
    )


def test_extreme_cost_is_right_or_asks_for_float64(dtype, kind):
    if dtype == np.float32 and kind is KINDS["plane"]:
        with pytest.raises(sb.BridgeError, match="float64"):
            sb.solve(*kind(X, Y, A, B, 4.5e-6))
    else:
        check(kind, e=4.5e-6)


def test_single_points_and_duplicates(dtype):
    check(KINDS["cloud"], x=[1.0, 1.0, 1.0], y=[2.0, 2.0, 0.0])
    for name in ("cloud", "line", "matrix"):
        check(KINDS[name], x=[1.0], y=[3.0], a=[2], b=[5])
    check(KINDS["line"], x=[1.0, 0.0], a=[2, 1])


@pytest.mark.parametrize("epsilon", [1.0, 0.01])
def test_a_mostly_empty_raster_on_odd_axes(dtype, epsilon):
    rng = np.random.default_rng(0)
    axes = np.linspace(2, -1, 6), np.cumsum(rng.uniform(0.1, 0.5, 10))
    a, b = rng.uniform(size=(2, 6, 10)) * (rng.uniform(size=(2, 6, 10)) < 0.3)
    bridge = sb.solve([sb.Grid(a, *axes), sb.Grid(b, *axes)], sb.Brownian(epsilon))
    assert_solves(bridge, action(nodes(*axes), nodes(*axes)), a, b, epsilon)


def test_tails_that_underflow(dtype):
    x = np.linspace(-10, 10, 120)
    a, b = np.exp(-((x + 5) ** 2) / 0.5), np.exp(-((x - 4) ** 2) / 1.5)
    bridge = sb.solve([sb.Grid(a, x), sb.Grid(b, x)], sb.Brownian(0.05))
    plan = np.asarray(bridge.plan(), float)
    for marginal, mass in (plan.sum(1), a / a.sum()), (plan.sum(0), b / b.sum()):
        # An L1 tolerance says nothing of such masses, but they must neither vanish nor blow up.
        np.testing.assert_allclose(np.log10(marginal[mass > 1e-25]), np.log10(mass[mass > 1e-25]), atol=0.1)


def test_an_isolated_cluster_exports_its_excess(float64):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 20, (60, 2)), rng.normal(-80, 1, (4, 2))])
    a, b = (
        np.append(rng.dirichlet(np.ones(60)) * (1 - 4 * far), [far] * 4) for far in (1e-3, 1e-3 - 1.5e-5 / 4)
    )
    plan = sb.solve([sb.Cloud(x, a), sb.Cloud(x, b)], sb.Brownian(1.0)).plan()
    assert plan[60:, :60].sum() == pytest.approx(1.5e-5, rel=1e-2)


def test_float32_input_gives_float32_results(float64):
    bridge = sb.solve(
        [sb.Cloud(np.float32(X)), sb.Grid(np.float32(B), np.float32(Y))], sb.Brownian(0.5), [0, 1]
    )
    results = bridge.cost, bridge.error, bridge.plan(), bridge.drift(0.5, X), bridge.marginal(0.5, grid=X)
    assert {result.dtype for result in results} == {np.dtype("float32")}
    np.testing.assert_allclose(bridge.plan(), entropic(action(X, Y), A, B, 0.5)[0], atol=1e-4)
