import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import sbridge_jax as sb
from tests.oracles import action, entropic, gaussian

PLACES = np.random.default_rng(0).uniform(0, 3, (8, 2))
COSTS = action(PLACES, PLACES)
PLAN = entropic(COSTS, *np.random.default_rng(1).uniform(1, 3, (2, 8)), 0.4)[0]


def draw_flows(seed, size=2000):
    counts = np.random.default_rng(seed).multinomial(size, PLAN.ravel()).reshape(8, 8)
    return [sb.Cloud(PLACES, counts.sum(1)), sb.Cloud(PLACES, counts.sum(0))], counts


def regression(counts, *features):
    """The coefficients of the features, and their standard errors, with row and column effects."""
    rows, columns = np.kron(np.eye(8), np.ones((8, 1))), np.kron(np.ones((8, 1)), np.eye(8))
    design = np.column_stack([*(-feature.ravel() for feature in features), rows, columns[:, 1:]])
    result = sm.GLM(counts.ravel(), design, sm.families.Poisson()).fit(tol=1e-12)
    return result.params[: len(features)], result.bse[: len(features)]


@pytest.mark.parametrize("start", [0.004, 40.0, 4e5])
def test_flows_are_a_poisson_regression(dtype, start):
    snapshots, counts = draw_flows(0)
    fit = sb.fit(snapshots, sb.Brownian(start), sb.Flows(counts))
    (slope,), (error,) = regression(counts, COSTS)
    assert fit.converged and fit.identified and fit.bridge.converged
    assert fit.reference.epsilon == pytest.approx(1 / slope, 1e-3 if dtype == np.float32 else 1e-6)
    assert fit.stderr == pytest.approx(error / slope**2, 1e-2 if dtype == np.float32 else 1e-5)


def test_intervals_cover():
    fits = [
        sb.fit(snapshots, sb.Brownian(1.0), sb.Flows(counts))
        for snapshots, counts in map(draw_flows, range(200))
    ]
    assert 0.91 <= np.mean([abs(fit.reference.epsilon - 0.4) < 1.96 * fit.stderr for fit in fits]) <= 0.99


class Weighted(eqx.Module):
    east: float
    north: jax.Array

    def __call__(self, x, y):
        return (self.east * (x - y)[0] ** 2 + self.north * (x - y)[1] ** 2) / 2


def test_other_leaves():
    snapshots, counts = draw_flows(0)
    reference = sb.Gibbs(Weighted(250.0, jnp.array(0.025)))
    fit = sb.fit(snapshots, reference, sb.Flows(counts), where=lambda r: (r.cost.east, r.cost.north))
    slopes, errors = regression(counts, *(action(axis, axis) for axis in PLACES.T))
    np.testing.assert_allclose([fit.reference.cost.east, fit.reference.cost.north], slopes, 2e-3)
    np.testing.assert_allclose(fit.stderr, errors, 1e-2)
    assert fit.reference.epsilon == 1


def test_parameters_that_only_matter_as_a_ratio():
    snapshots, counts = draw_flows(0)
    arguments = snapshots, sb.Gibbs(Weighted(1.0, jnp.array(1.0))), sb.Flows(counts)
    fit = sb.fit(*arguments, where=lambda r: (r.cost, r.epsilon), throw=False)
    assert fit.status == sb.Status.unidentified and not fit.identified
    assert np.isinf(jax.tree.leaves(fit.stderr)).all()
    with pytest.raises(sb.BridgeError, match="does not pin"):
        sb.fit(*arguments, where=lambda r: (r.cost, r.epsilon))


@pytest.mark.parametrize(
    "counts", [np.diag(np.arange(1, 9)), np.ones((8, 8))], ids=["nobody moves", "any move"]
)
def test_epsilon_at_a_limit(dtype, counts):
    snapshots = [sb.Cloud(PLACES, counts.sum(1)), sb.Cloud(PLACES, counts.sum(0))]
    fit = sb.fit(snapshots, sb.Brownian(1.0), sb.Flows(1000 * counts), throw=False)
    assert fit.status == sb.Status.unidentified and fit.stderr == np.inf


X = np.linspace(-5, 5, 60)
ENDS = [sb.Grid(gaussian(X, -1, 0.4), X), sb.Grid(gaussian(X, 1, 0.5), X)]


@pytest.mark.parametrize("kind", ["grid", "cloud"])
def test_holdout(kind):
    points = np.asarray(sb.solve(ENDS, sb.Brownian(0.8)).sample(jax.random.key(0), 5000, [0.4]))[:, 0, 0]
    middle = (
        sb.Cloud(points)
        if kind == "cloud"
        else sb.Grid(np.bincount(np.abs(points[:, None] - X).argmin(1), minlength=60), X)
    )
    for start in (0.008, 80.0):
        fit = sb.fit(ENDS, sb.Brownian(start), sb.Holdout(0.4, middle))
        assert abs(fit.reference.epsilon - 0.8) < 3 * fit.stderr < 0.1


def test_no_drift_on_a_grid():
    spreading = [sb.Grid(gaussian(X, 0, (0.25 + 0.3 * t) ** 0.5), X) for t in (0, 1, 3)]
    for start in (0.003, 30.0):
        fit = sb.fit(spreading, sb.Brownian(start), sb.NoDrift(), times=[0, 1, 3])
        assert fit.reference.epsilon == pytest.approx(0.3, 1e-2) and np.isnan(fit.stderr)
    with pytest.raises(sb.BridgeError, match="what the grid resolves"):
        sb.fit(spreading[:1] * 3, sb.Brownian(0.3), sb.NoDrift(), times=[0, 1, 3])


def test_colloids_with_identities_hidden(data):
    tracks = pd.read_csv(data / "colloids_brownian" / "tracks.csv")
    wide = tracks.pivot(index="particle", columns="frame", values=["x_um", "y_um"]).swaplevel(axis=1)
    start, end = np.split(wide[[0, 24]].dropna().to_numpy(), 2, axis=1)
    tracked = ((end - start) ** 2).mean()
    snapshots = [sb.Cloud(start), sb.Cloud(np.random.default_rng(0).permutation(end))]
    for guess in (tracked / 100, tracked * 100):
        fit = sb.fit(snapshots, sb.Brownian(guess), sb.NoDrift())
        assert fit.reference.epsilon == pytest.approx(tracked, 0.03) and fit.stderr < 0.1


def test_bad_evidence(capsys):
    snapshots, counts = draw_flows(0)
    for evidence, message in [
        (lambda: sb.Flows(counts[:4]), "shape"),
        (lambda: sb.Flows(-counts), "non-negative"),
        (lambda: sb.Holdout(0.5, sb.Cloud([[np.nan, 0]])), "Holdout's snapshot"),
        (lambda: counts, "evidence must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sb.fit(snapshots, sb.Brownian(1.0), evidence())
    with pytest.raises(ValueError, match="empty place"):
        sb.fit(
            [sb.Cloud(PLACES, np.arange(8)), snapshots[1]], sb.Brownian(1.0), sb.Flows(counts), progress=True
        )
    assert "Fitting" in capsys.readouterr().err
