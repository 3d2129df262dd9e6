"""The speed and reach of the inertial solvers. Run `python -m benchmarks.inertial`."""

import functools
import os
import pathlib

import numpy as np

from .measure import isolated, timed
from .report import duration, publish, table

TOL = 1e-3
MEANS, SPREADS = [-1, 0.5, -0.3, 1, 0.2], [0.4, 0.6, 0.35, 0.5, 0.45]


def gaussians(count, cells):
    axis = np.linspace(-3.5, 3.5, cells)
    means, spreads = (np.resize(values, count)[:, None] for values in (MEANS, SPREADS))
    masses = np.exp(-((axis - means) ** 2) / (2 * spreads**2))
    return np.float32(masses / masses.sum(axis=1, keepdims=True)), np.float32(axis)


def _solving(snapshots, reference, **options):
    import jax

    import sbridge_jax as sb

    bridge, measurement = timed(
        lambda: jax.block_until_ready(
            sb.solve(snapshots, reference, np.arange(len(snapshots)), throw=False, **options)
        )
    )
    measurement.steps, measurement.error = int(bridge.steps), float(bridge.error)
    measurement.note = "" if bridge.converged else sb.Status(int(bridge.status)).name
    return measurement


def line(count=5, epsilon=1.0, tol=TOL, **options):
    import sbridge_jax as sb

    masses, axis = gaussians(count, 128)
    return _solving([sb.Grid(mass, axis) for mass in masses], sb.Inertial(epsilon, **options), tol=tol)


def plane():
    import sbridge_jax as sb

    masses, axis = gaussians(5, 48)
    return _solving(
        [sb.Grid(np.outer(a, b), axis, axis) for a, b in zip(masses, masses[::-1], strict=True)],
        sb.Inertial(1.0),
    )


def clouds():
    import sbridge_jax as sb

    rng = np.random.default_rng(0)
    return _solving([sb.Cloud(rng.normal(size=(500, 50))) for _ in range(4)], sb.ThreePoint(10.0), tol=TOL)


def cells(path):
    """One call, since it takes minutes."""
    import sbridge_jax as sb

    data = np.load(path)
    snapshots = [sb.Cloud(data["points"][data["time"] == day]) for day in range(5)]
    return _solving(snapshots, sb.ThreePoint(1.0))


def dense_bregman():
    """Plain projections, snapshot by snapshot, with the 8,192 × 8,192 kernel as a matrix."""
    import jax
    import jax.numpy as jnp

    masses, axis = gaussians(5, 128)

    @jax.jit
    def solve(masses):
        x, v = (part.ravel() for part in jnp.meshgrid(axis, jnp.linspace(-7, 7, 64), indexing="ij"))
        kernel = jnp.exp(
            -6 * (x[None] - x[:, None] - (v[:, None] + v[None]) / 2) ** 2 - (v[None] - v[:, None]) ** 2 / 2
        )

        def sweep(state):
            scalings, _, steps = state
            behind = [jnp.ones(len(x))]
            for scaling in scalings[:0:-1]:
                behind.insert(0, kernel @ (behind[0] * jnp.repeat(scaling, 64)))
            ahead, errors = jnp.ones(len(x)), []
            for k, mass in enumerate(masses):
                ahead = (ahead * jnp.repeat(scalings[k - 1], 64)) @ kernel if k else ahead
                marginal = (ahead * behind[k]).reshape(128, 64).sum(axis=1)
                errors.append(jnp.abs(scalings[k] * marginal - mass).sum())
                scalings = scalings.at[k].set(mass / (marginal + 1e-30))
            return scalings, jnp.stack(errors).max(), steps + 1

        return jax.lax.while_loop(lambda state: state[1] > TOL, sweep, (masses, jnp.inf, 0))

    (_, error, steps), measurement = timed(lambda: jax.block_until_ready(solve(masses)))
    measurement.steps, measurement.error = int(steps), float(error)
    return measurement


def main():
    fixed, default = functools.partial(line, resolution=(64, 64)), functools.partial(line, 4, tol=None)
    tasks = {
        "Plain Bregman sweeps on a dense kernel: 5 snapshots, 128 × 64": dense_bregman,
        "`Inertial`, the same": fixed,
        "`Inertial`, the same, pairwise": functools.partial(fixed, objective="pairwise"),
        "`Inertial`, 10 snapshots": functools.partial(fixed, 10),
        "`Inertial`, 20 snapshots": functools.partial(fixed, 20),
        **{
            f"`Inertial({e:g})`, 4 snapshots, default options": functools.partial(default, e)
            for e in (1, 0.1, 0.01, 0.001)
        },
        "`Inertial(1)`, 5 snapshots of 48 × 48, default options": plane,
        "`ThreePoint(10)`, 4 × 500 points in 50 dimensions": clouds,
    }
    if data := os.environ.get("SBRIDGE_DATA"):
        path = pathlib.Path(data, "embryoid_body", "pca5.npz")
        tasks["`ThreePoint(1)`, all 16,819 embryoid-body cells, default options"] = functools.partial(
            cells, path
        )
    else:
        print("Skipping the embryoid body: set SBRIDGE_DATA to the folder of validation data.")
    rows = []
    for name, task in tasks.items():
        result = isolated(task, (), 900)
        figures = [
            duration(result.warm),
            duration(result.first),
            result.steps,
            duration(result.warm / max(result.steps, 1)),
        ]
        rows.append([name, *figures, f"{result.memory:.0f}", result.note or f"{result.error:.1e}"])
        print(*rows[-1], sep="  ", flush=True)
    publish(
        "inertial", table(["Problem", "Warm", "First call", "Sweeps", "Each", "Peak MB", "L1 error"], rows)
    )


if __name__ == "__main__":
    main()
