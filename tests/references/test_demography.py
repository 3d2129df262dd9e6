"""What is known beside two censuses: cells of the plan, births and deaths, and covariates."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import sparse
from scipy.linalg import expm
from scipy.special import rel_entr
from scipy.stats import poisson

import sbridge_jax as sb
from sbridge_jax._numerics.poisson import log_series_below

N = 12
RNG = np.random.default_rng(0)
PLACES = RNG.uniform(size=(N, 2))
DISTANCES = np.linalg.norm(PLACES[:, None] - PLACES[None], axis=2)
SIZES = RNG.lognormal(10, 0.7, N)
STAYS = np.eye(N, dtype=bool)
COVARIATES = {
    "distance": np.log(np.where(STAYS, np.nan, DISTANCES)),
    "border": DISTANCES < 0.3,
    "income {$}": RNG.normal(50_000, 8000, N)[None],
}
TRUTH = {"distance": -1.2, "border": 0.5, "income {$}": 2e-5, "stay": 7.0}
LOGS = np.where(STAYS, TRUTH["stay"], sum(TRUTH[name] * each for name, each in COVARIATES.items()))
MEANS = SIZES[:, None] * np.exp(LOGS) / np.exp(LOGS).sum(axis=1, keepdims=True)
FLOWS = RNG.poisson(MEANS)


def margins(flows):
    return [flows.sum(axis=1), flows.sum(axis=0)]


def fitted_proportionally(kernel, rows, columns):
    for _ in range(2000):
        kernel = kernel * (rows / kernel.sum(axis=1).clip(1e-300))[:, None]
        kernel = kernel * (columns / kernel.sum(axis=0).clip(1e-300))[None]
    return kernel


def test_known_cells_are_kept_and_the_rest_is_a_bridge(dtype):
    chain = sb.Jump.gravity(DISTANCES, SIZES, rate=0.3)
    rates = np.float64(chain.matrix())
    early, late, whole = (expm((rates - np.diag(rates.sum(axis=1))) * t) for t in (0.3, 0.7, 1))
    cells = np.full((N, N), np.nan)
    cells[0], cells[3, 5], cells[4, 6] = FLOWS[0], 0, FLOWS[4, 6]
    stayers = np.ma.array(FLOWS.diagonal(), mask=np.arange(N) > 8)
    bridge = sb.solve(margins(FLOWS), sb.Known(chain, cells, stayers=stayers))

    cells[np.arange(9), np.arange(9)] = FLOWS.diagonal()[:9]
    given = np.nan_to_num(cells)
    plan = given + fitted_proportionally(whole * np.isnan(cells), *margins(FLOWS - given))
    np.testing.assert_allclose(bridge.plan() * FLOWS.sum(), plan, 2e-3)
    np.testing.assert_allclose(bridge.push(np.ones(N)) * FLOWS.sum(), FLOWS.sum(axis=0), 1e-4)
    plan /= FLOWS.sum()
    assert bridge.kl == pytest.approx(rel_entr(plan, plan.sum(axis=1)[:, None] * whole).sum(), 1e-3)
    between = np.einsum("ij,ik,kj->k", plan / whole, early, late)
    np.testing.assert_allclose(bridge.marginal(0.3), between, 1e-4)
    paths = np.asarray(bridge.sample(jax.random.key(0), 20_000, [0.3]))
    np.testing.assert_allclose(np.bincount(paths[:, 0]) / 20_000, between, atol=0.01)
    with pytest.raises(ValueError, match="Known"):
        bridge.log_factors()


def test_movers_alone_and_a_derivative_in_the_stayers(float64):
    movers = FLOWS * ~STAYS
    bridge = sb.solve(margins(movers), sb.Known(sb.Gibbs(DISTANCES, 0.3), stayers=0))
    wanted = fitted_proportionally(np.exp(-DISTANCES / 0.3) * ~STAYS, *margins(movers))
    np.testing.assert_allclose(bridge.plan() * movers.sum(), wanted, 1e-6)

    @jax.jit
    def read(share, epsilon):
        reference = sb.Known(sb.Gibbs(DISTANCES, epsilon), stayers=share * FLOWS.diagonal())
        bridge = sb.solve(margins(FLOWS), reference, tol=1e-12)
        return bridge.cost + 100 * bridge.plan()[1, 2]

    differences = [read(0.9 + a, 0.3 + b) - read(0.9 - a, 0.3 - b) for a, b in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(jax.grad(read, (0, 1))(0.9, 0.3), np.array(differences) / 2e-6, 1e-5)


def test_known_stayers_on_a_sparse_graph_keep_their_times():
    nodes = np.arange(260)
    edges = sparse.coo_array((np.ones(260), (nodes, (nodes + 1) % 260)))
    bridge = sb.solve([np.ones(260)] * 2, sb.Known(sb.Jump.graph(edges, 0.5), stayers=0.7))
    np.testing.assert_allclose(260 * bridge.plan().diagonal(), 0.7, 1e-5)
    np.testing.assert_allclose(260 * bridge.marginal(0.5), 1, 1e-4)


def test_known_cells_at_their_limits():
    reference = sb.Gibbs(DISTANCES)
    everything = sb.solve(margins(FLOWS), sb.Known(reference, FLOWS))
    np.testing.assert_allclose(everything.plan() * FLOWS.sum(), FLOWS, 1e-5)
    with pytest.raises(sb.BridgeError, match="more than the snapshots"):
        sb.solve(margins(FLOWS), sb.Known(reference, stayers=FLOWS.sum(axis=1) + 5))
    with pytest.raises(ValueError, match="not negative"):
        sb.solve(margins(FLOWS), sb.Known(reference, stayers=-1))
    with pytest.raises(ValueError, match="shape"):
        sb.solve(margins(FLOWS), sb.Known(reference, stayers=[1, 2]))


def test_a_population_that_follows_its_own_rates_needs_no_steering():
    births, deaths = np.linspace(0, 0.3, N), np.linspace(0.2, 0.05, N)
    chain = sb.Jump.gravity(DISTANCES, SIZES, rate=np.linspace(0.1, 0.4, N))
    rates = np.float64(chain.matrix())
    plan = (SIZES * np.exp(-deaths))[:, None] * expm(rates - np.diag(rates.sum(axis=1)))
    newborn = SIZES * np.exp(-deaths) * np.expm1(births)
    bridge = sb.solve([SIZES, plan.sum(axis=0) + newborn], sb.BirthDeath(chain, births, deaths))
    np.testing.assert_allclose(bridge.plan(), plan, 2e-3)
    np.testing.assert_allclose(bridge.births(), newborn, 2e-3)
    np.testing.assert_allclose(bridge.deaths(), -SIZES * np.expm1(-deaths), 2e-3)
    with pytest.raises(ValueError, match="deaths has shape"):
        sb.solve([SIZES, SIZES], sb.BirthDeath(chain, 0.1, [0.1, 0.2]))


def regression(counts, columns):
    rows, ends = np.nonzero(~np.isnan(counts))
    design = [np.broadcast_to(each, (N, N))[rows, ends] for each in columns]
    design = np.column_stack([*design, np.eye(N)[rows], np.eye(N)[ends][:, 1:]])
    found = sm.GLM(counts[rows, ends], design, sm.families.Poisson()).fit(tol=1e-12)
    return found.params[: len(columns)], found.bse[: len(columns)]


def test_a_fit_is_a_poisson_regression(dtype):
    found = sb.fit(margins(FLOWS), sb.LogLinear(COVARIATES, stay=0.0), sb.Flows(FLOWS))
    values, errors = regression(
        np.float64(FLOWS), [*(np.where(STAYS, 0, x) for x in COVARIATES.values()), STAYS]
    )
    assert (np.abs([found.reference.coefficients[name] for name in TRUTH] - values) < 0.03 * errors).all()
    np.testing.assert_allclose([found.stderr[name] for name in TRUTH], errors, 0.02)


@pytest.mark.parametrize("known", [False, True], ids=["movers alone", "known stayers"])
def test_a_fit_without_stayers_is_a_regression_off_the_diagonal(known):
    covariates = {name: COVARIATES[name] for name in ("distance", "border")}
    model, table = sb.LogLinear(covariates, stay=-np.inf), FLOWS if known else FLOWS * ~STAYS
    found = sb.fit(
        margins(table), sb.Known(model, stayers=FLOWS.diagonal()) if known else model, sb.Flows(table)
    )
    values, errors = regression(np.where(STAYS, np.nan, FLOWS), list(covariates.values()))
    coefficients = found.reference.learned()
    assert (np.abs([coefficients[name] for name in covariates] - values) < 0.03 * errors).all()
    np.testing.assert_allclose([found.stderr[name] for name in covariates], errors, 0.02)


def test_covariates_that_cannot_serve():
    def solve(*arguments, **options):
        return sb.solve(margins(FLOWS), sb.LogLinear(*arguments, **options))

    with pytest.raises(ValueError, match=r"'distance' holds NaN.*give `stay`"):
        solve(COVARIATES)
    with pytest.raises(ValueError, match=r"x\[None, :\]"):
        solve({"size": SIZES})
    with pytest.raises(ValueError, match="'near' has shape"):
        solve({"near": DISTANCES[1:]})
    with pytest.raises(ValueError, match="which covariates does not"):
        solve({"near": DISTANCES}, {"far": 1.0})
    with pytest.raises(sb.BridgeError, match="pin"):
        sb.fit(margins(FLOWS), sb.LogLinear({"near": DISTANCES, "size": SIZES[None]}), sb.Flows(FLOWS))


@pytest.mark.parametrize("count", [1, 2, 20, 80])
def test_the_chance_of_a_small_count(count):
    means = np.geomspace(1e-6, 500, 60)
    value, slope = jax.jvp(
        lambda logs: log_series_below(count, jax.numpy.asarray(logs)),
        (np.float32(np.log(means)),),
        (np.ones(60, "f"),),
    )
    np.testing.assert_allclose(value, poisson.logcdf(count - 1, means) + means, 1e-5, 1e-9)
    ratio = np.exp(poisson.logcdf(count - 2, means) - poisson.logcdf(count - 1, means))
    np.testing.assert_allclose(slope, means * ratio, 1e-4)


def test_suppressed_cells_are_known_to_be_small():
    below = 70  # four cells in ten
    published = np.where(below > FLOWS, np.nan, FLOWS)
    found = sb.fit(margins(FLOWS), sb.LogLinear(COVARIATES, stay=0.0), sb.Flows(published, below=below))

    def likelihood(nudges):
        values = {name: found.reference.coefficients[name] + nudges.get(name, 0) for name in TRUTH}
        model = sb.LogLinear(COVARIATES, stay=values.pop("stay"), coefficients=values)
        with jax.enable_x64(True):
            means = np.asarray(sb.solve(np.float64(margins(FLOWS)), model).plan()) * FLOWS.sum()
        return np.where(below > FLOWS, poisson.logcdf(below - 1, means), poisson.logpmf(FLOWS, means)).sum()

    for name, value in TRUTH.items():
        error = float(found.stderr[name])
        assert abs(found.reference.coefficients[name] - value) < 3 * error
        assert likelihood({}) > max(likelihood({name: sign * error / 10}) for sign in (1, -1))
    with pytest.raises(ValueError, match="count everyone"):
        sb.fit(
            [each / FLOWS.sum() for each in margins(FLOWS)], found.reference, sb.Flows(published, below=below)
        )


@pytest.mark.parametrize(("cluster", "misfit"), [(1, 0), (1, 0.4), (30, 0.2)])
def test_intervals_cover_another_table(cluster, misfit):
    rng = np.random.default_rng(1)
    places, sizes = rng.uniform(size=(40, 2)), rng.lognormal(13, 0.7, 40)
    distances = np.linalg.norm(places[:, None] - places[None], axis=2)
    rates = np.float64(sb.Jump.gravity(distances, sizes, rate=0.05, power=1).matrix())
    rates *= rng.lognormal(0, misfit, rates.shape)
    means = sizes[:, None] * expm(rates - np.diag(rates.sum(axis=1)))
    earlier, later = (cluster * rng.poisson(years * means / cluster) for years in (5, 1))
    found = sb.fit(margins(earlier), sb.Jump.gravity(distances, sizes), sb.Flows(earlier))
    bridge = sb.solve(margins(later), found.reference)
    for level in 0.5, 0.9:
        low, high = found.intervals(bridge, level)
        inside = (low <= later) & (later <= high)
        assert inside.mean() == pytest.approx(level, abs=0.05)
        assert inside.diagonal().mean() == pytest.approx(level, abs=0.25)
    with pytest.raises(ValueError, match="total"):
        found.intervals(sb.solve(margins(later / later.sum()), found.reference))


def test_a_reference_made_from_its_own_flows_has_no_intervals():
    found = sb.fit(margins(FLOWS), sb.Jump.from_flows(FLOWS), sb.Flows(FLOWS))
    with pytest.raises(ValueError, match="another period"):
        found.intervals()


def test_known_cells_do_not_hide_a_cost_that_is_too_large():
    cost = np.array([[0, 1e12, 1e12], [1e12, 0, 1e12 + 1e6], [1e12, 1e12 + 3e6, 0]], np.float32)
    with pytest.raises(sb.BridgeError, match="float64"):
        sb.solve([[5, 3, 2], [2, 3, 5]], sb.Known(sb.Gibbs(cost), stayers=[1, np.nan, np.nan]))
