import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb
from tests.oracles import A, B, X, Y

CLOUDS = lambda: [sb.Cloud(X), sb.Cloud(Y, B)]  # noqa: E731


def solve_base(x=X, b=B, epsilon=0.5, times=(0.0, 1.0), **options):
    return sb.solve([sb.Cloud(x), sb.Cloud(Y, b)], sb.Brownian(epsilon), times, **options)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"b": [0.2, np.nan, 0.5]}, "invalid_mass", r"mass of marginals\[1\] is not finite"),
        ({"b": [0.2, np.inf, 0.5]}, "invalid_mass", r"mass of marginals\[1\] is not finite"),
        ({"b": [0.2, -0.1, 0.5]}, "invalid_mass", r"mass of marginals\[1\] has a negative"),
        ({"b": [0.0, 0.0, 0.0]}, "invalid_mass", r"mass of marginals\[1\] is all zero"),
        ({"x": [0.0, np.nan, 2.0]}, "invalid_points", r"points of marginals\[0\] are not finite"),
        ({"epsilon": 0.0}, "invalid_reference", "epsilon must be positive"),
        ({"epsilon": -1.0}, "invalid_reference", "epsilon must be positive"),
        ({"times": [1.0, 1.0]}, "invalid_times", "times must be finite and strictly increasing"),
        ({"tol": -1.0}, "invalid_option", "tol must be positive"),
        ({"max_steps": 2}, "max_steps", "Raise max_steps"),
        ({"tol": 1e-12}, "precision", "Use float64"),
    ],
)
def test_each_failure_names_its_cause(change, status, message):
    with pytest.raises(ValueError if "invalid" in status else sb.BridgeError, match=message):
        solve_base(**change)
    bridge = solve_base(**change, throw=False)
    assert bridge.status == sb.Status[status] and not bridge.converged
    assert np.isfinite(bridge.plan()).all() and bridge.steps < 100


@pytest.mark.parametrize("readout", [lambda b: b.cost, lambda b: b.plan(), lambda b: b.converged])
def test_failure_is_loud_under_jit_and_vmap(readout):
    function = jax.jit(jax.vmap(lambda epsilon: readout(solve_base(epsilon=epsilon))))
    with pytest.raises(Exception, match="epsilon must be positive"):
        function(jnp.array([0.5, -1.0])).block_until_ready()


def test_one_nan_among_many_is_found():
    axis, mass = np.arange(80.0), np.ones((80, 80))
    good = sb.Grid(mass, axis, axis)
    mass[17, 3] = np.nan
    with pytest.raises(ValueError, match=r"marginals\[1\] is not finite"):
        sb.solve([good, sb.Grid(mass, axis, axis)], sb.Brownian(9.0))


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("epsilon", [0.2, 0.002])
def test_the_error_of_an_unfinished_solve_is_its_plans(steps, epsilon):
    bridge = solve_base(epsilon=epsilon, max_steps=steps, throw=False)
    assert bridge.steps == steps and bridge.status == sb.Status.max_steps
    assert np.abs(bridge.plan().sum(0) - B).sum() == pytest.approx(float(bridge.error), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.Grid(np.ones((3, 2)), X, Y), r"mass has shape \(3, 2\)"),
        (lambda: sb.Cloud(X, [1, 2]), "3 points"),
        (lambda: sb.Cloud([]), "non-empty"),
        (lambda: sb.Cloud(["a", "b"]), "points must be an array of real numbers"),
        (lambda: sb.Brownian([1, 2]), "epsilon must be a scalar"),
        (lambda: sb.solve(CLOUDS()[:1], sb.Brownian(1)), "at least two"),
        (lambda: sb.solve(CLOUDS(), 0.5), "reference must be a process"),
        (lambda: sb.solve(CLOUDS(), sb.Brownian(1), [0, 1, 2]), "there are 2 snapshots"),
        (lambda: sb.solve([A, B], sb.Brownian(1)), "needs positions"),
        (lambda: sb.solve([np.ones((3, 2))] * 2, sb.Brownian(1)), "Wrap points in sb.Cloud"),
        (lambda: sb.solve([sb.Cloud(X), sb.Cloud(np.ones((3, 2)))], sb.Brownian(1)), "differ in dimension"),
        (lambda: sb.solve([sb.Grid(A, [0, 2, 1]), sb.Cloud(Y)], sb.Brownian(1)), "strictly rise or fall"),
        (lambda: sb.solve([sb.Cloud([1.0])] * 2, sb.Brownian(1), init=solve_base()), "init joins"),
    ],
)
def test_malformed_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
