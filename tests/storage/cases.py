"""One result of each kind, and what can be read from it. Run this file to load and read some saved ones."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

import sbridge_jax as sb
from sbridge_jax._references.drift.fields import SmoothField

TOWNS = pd.Index(["Sejong", "$a$", "0"], name="town")
FLOWS = pd.DataFrame([[800, 150, 50], [160, 700, 140], [40, 170, 790]], TOWNS, TOWNS)
COUNTS = [FLOWS.sum(axis=1), FLOWS.sum(axis=0)]
FAR = pd.DataFrame([[0, 1, 2], [1, 0, 1.5], [2, 1.5, 0]], TOWNS, TOWNS)
DATES = pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-04"], utc=True)
POINTS = [[0.0, 1.0], [0.2, 0.7, 1.5], [0.5, 2.0]]
CLOUDS = list(map(sb.Cloud, POINTS))
AXIS = np.linspace(0, 2, 9)
GRIDS = [sb.Grid(np.exp(-((AXIS - mean) ** 2)), AXIS) for mean in (0.5, 1.2)]


class Cost(eqx.Module):
    scale: jax.Array

    def __call__(self, p, q):
        return (self.scale * (p - q) ** 2).sum()


def cost():
    return Cost(jnp.ones(1))


def gravity():
    return sb.Jump.gravity(FAR, COUNTS[0], rate=0.2)


def learnt():
    """As `fit` would leave it."""
    field = SmoothField(
        jnp.ones(1), jnp.ones(1), jnp.array([[-0.5], [0.5]]), jnp.array([[1.0], [-2.0], [0.3], [0.1]])
    )
    return sb.Drift(0.5, field, steps=8, coordinates=["x"])


CASES = {
    "drift": lambda: sb.solve(CLOUDS, sb.Drift(0.5, Cost(jnp.array([0.4])), gradient=True, steps=8)),
    "learnt_drift": lambda: sb.solve([sb.Cloud(pd.DataFrame({"x": x})) for x in POINTS], learnt()),
    "brownian": lambda: sb.solve(
        [sb.Cloud(np.add(x, 5e6)) for x in POINTS],
        sb.Brownian(0.02),
        DATES,
        unit="h",
        history=True,
        max_steps=99,
    ),
    "potential": lambda: sb.solve(GRIDS, sb.Brownian(0.5, AXIS, walls=True)),
    "linear": lambda: sb.solve([CLOUDS[0], sb.Soft(CLOUDS[1], 2.0)], sb.OrnsteinUhlenbeck(0.5, -0.3, 0.1)),
    "sparse": lambda: sb.solve(COUNTS, sb.Gibbs(sparse.csr_array(FAR.where(FAR < 2, -1).to_numpy() + 1))),
    "callable": lambda: sb.solve(CLOUDS[:2], sb.Gibbs(Cost(jnp.array([2.5])))),
    "jump": lambda: sb.solve(COUNTS, sb.Jump.from_flows(FLOWS)),
    "known": lambda: sb.solve(COUNTS, sb.Known(gravity(), stayers=pd.Series([800, np.nan, 700], TOWNS))),
    "birth_death": lambda: sb.solve(CLOUDS, sb.BirthDeath(sb.Brownian(0.5), 0.2, 0.3)),
    "growth": lambda: sb.solve(CLOUDS, sb.Growth(sb.Brownian(0.5), [[0, 1], [1, 0, -1]], penalty=2.0)),
    "inertial": lambda: sb.solve(CLOUDS, sb.Inertial(1.0), [0, 1, 2]),
    "pairwise": lambda: sb.solve(CLOUDS, sb.Inertial(1.0, objective="pairwise"), [0, 1, 2]),
    "three_point": lambda: sb.solve(CLOUDS, sb.ThreePoint(1.0), [0, 1, 2]),
    "fit": lambda: sb.fit(COUNTS, sb.LogLinear({"array": FAR}, stay=0.0), sb.Flows(FLOWS)),
    "fit_holdout": lambda: sb.fit(COUNTS, gravity(), [sb.Holdout(0.5, COUNTS[0]), sb.Flows(FLOWS)]),
}


def readouts(result):
    """Numbers that no release may change, beyond the tolerance."""
    if isinstance(result, sb.Fit):
        own = jax.tree.leaves(
            (result.stderr, result.reference.learned(), result.intervals(), result.curve().values)
        )
        return np.concatenate([*map(np.ravel, own), [result.loss, result.steps], readouts(result.bridge)])
    parts = [result.table(0, -1), result.cost, result.entropy(), result.times, result.status]
    return np.concatenate([np.ravel(part).astype(float) for part in parts])


if __name__ == "__main__":
    for path in sys.argv[1:]:
        np.save(path + ".npy", readouts(sb.load(path, cost())))
