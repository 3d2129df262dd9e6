"""Every readout, differentiated in everything at once along a random direction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sbridge_jax as sb

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(4, 2))
AXES = np.linspace(-1, 1, 3), np.linspace(-1.2, 1.4, 5)
VALUES = {
    "masses": RNG.uniform(0.2, 1, (3, 3, 5)),
    "axes": AXES,
    "clouds": RNG.normal(size=(3, 15, 2)),
    "times": np.array([0.0, 1.0, 1.7]),
    "epsilon": np.array(1.5),
    "t": np.array(1.3),
}


def readouts(kind, values, tol=None):
    masses, axes, clouds, times, epsilon, t = (values[name] for name in VALUES)
    if kind == "grid":
        snapshots = [sb.Grid(mass, *axes) for mass in masses]
    else:
        snapshots = [sb.Cloud(points, mass.ravel()) for points, mass in zip(clouds, masses, strict=True)]
    bridge, w = sb.solve(snapshots, sb.Brownian(epsilon), times, tol=tol), jnp.cos(snapshots[0].mass * 5)
    return {
        "cost": bridge.cost,
        "kl": bridge.kl if kind == "grid" else bridge.cost,
        "log_plan": bridge.log_plan(1),
        "push": bridge.push(w),
        "pull": bridge.pull(w, 1),
        "log_factors": jnp.stack(bridge.log_factors()),
        "marginal": bridge.marginal(t, axes),
        "density": bridge.density(t, POINTS),
        "drift": bridge.drift(t, POINTS),
        "backward_drift": bridge.backward_drift(t, POINTS),
        "sample": bridge.sample(jax.random.key(0), 3, t[None], weighted=True)[0],
    }


@pytest.mark.parametrize(("kind", "dtype"), [("grid", "float64"), ("cloud", "float32")], indirect=["dtype"])
def test_both_modes(dtype, kind):
    direction = jax.tree.map(lambda value: 0.1 * RNG.normal(size=value.shape), VALUES)
    function = jax.jit(lambda values: readouts(kind, values))
    with jax.enable_x64(True):
        # A difference divides the solve's error by its step.
        accurate = jax.jit(lambda values: readouts(kind, values, tol=1e-12))
        up, down = (
            accurate(jax.tree.map(lambda v, d, h=h: v + h * d, VALUES, direction)) for h in (1e-4, -1e-4)
        )
        wanted = {name: np.asarray(up[name] - down[name]) / 2e-4 for name in up}
    if dtype == np.float32:
        wanted["sample"] *= 0  # the precisions draw different noise
    values, direction = jax.tree.map(jnp.asarray, (VALUES, direction))
    tolerance = 1e-2 if dtype == np.float32 else 1e-5
    forward, pull_back = jax.jvp(function, (values,), (direction,))[1], jax.vjp(function, values)[1]
    for name in (name for name in wanted if wanted[name].any()):
        assert np.abs(forward[name] - wanted[name]).max() < tolerance * np.abs(wanted[name]).max(), name
        (gradient,) = pull_back({key: jnp.asarray(value * (key == name)) for key, value in wanted.items()})
        found = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction)))
        assert found == pytest.approx((wanted[name] ** 2).sum(), tolerance), name


def test_a_large_mostly_empty_raster():
    rng, axis = np.random.default_rng(1), np.arange(26.0)
    a, b = rng.uniform(size=(2, 26, 26)) * (rng.uniform(size=(2, 26, 26)) < 0.3)
    w, into = rng.normal(size=(26, 26)), rng.uniform(size=(26, 26))

    def loss(a, epsilon):
        bridge = sb.solve([sb.Grid(a, axis, axis), sb.Grid(b, axis, axis)], sb.Brownian(epsilon))
        return bridge.cost + 1e4 * (bridge.push(w) ** 2).sum()

    with jax.enable_x64(True):
        value = [float(loss(a + k * 1e-4 * into, 2 + k * 1e-4)) for k in range(3)]
    by_mass, by_epsilon = jax.jit(jax.grad(loss, (0, 1)))(a, 2.0)
    wanted = (4 * value[1] - value[2] - 3 * value[0]) / 2e-4
    assert (by_mass * into).sum() + by_epsilon == pytest.approx(wanted, 1e-2)
