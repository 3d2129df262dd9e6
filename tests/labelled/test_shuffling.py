"""Shuffling the rows and columns of every labelled argument changes no labelled answer."""

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sbridge_jax as sb

RNG = np.random.default_rng(0)
TOWNS = pd.Index(["Oak", "Elm", "Ash", "Yew", "Fir"], name="town")
PLACES = pd.DataFrame(RNG.uniform(0, 3, (5, 2)), TOWNS, ["lon", "lat"])
FLOWS = pd.DataFrame(RNG.integers(5, 40, (5, 5)) + np.diag([900, 500, 700, 300, 400]), TOWNS, TOWNS)
BEFORE, AFTER = FLOWS.sum(axis=1), FLOWS.sum(axis=0)
COST = pd.DataFrame(RNG.uniform(1, 4, (5, 5)) * (1 - np.eye(5)), TOWNS, TOWNS)
RATES = pd.Series(RNG.uniform(0.05, 0.2, 5), TOWNS)
KINDS = pd.Series(["0", "1", "0", "2", "1"], TOWNS)
CELLS = pd.DataFrame(RNG.normal(size=(18, 2)), [f"cell {k}" for k in range(18)], ["u", "v"])
CELLS = CELLS.assign(
    day=np.repeat([0, 1, 3], [5, 6, 7]), kind=RNG.choice(["a", "b"], 18), rate=RNG.normal(size=18)
)
FIELD = xr.DataArray(
    RNG.uniform(0.5, 1, (2, 5, 5)), {"time": [0, 2], "lat": np.arange(5.0), "lon": 0.9 * np.arange(5) - 1}
)


def shuffler(seed):
    rng = np.random.default_rng(seed)

    def shuffled(value):
        if isinstance(value, xr.DataArray):
            value = value.transpose(*rng.permutation(value.dims))
            return value.isel({dim: rng.permutation(size) for dim, size in value.sizes.items()})
        return value.iloc[tuple(map(rng.permutation, value.shape))]

    return shuffled if seed else lambda value: value


def assert_unchanged(answers, tolerance=2e-3):
    wanted = answers(shuffler(0))
    for seed in 1, 2, 3:
        for found, answer in zip(answers(shuffler(seed)), wanted, strict=True):
            if isinstance(answer, xr.DataArray):
                found = found.transpose(*answer.dims).sel(answer.coords)
            elif isinstance(answer, pd.Series | pd.DataFrame):
                assert found.shape == answer.shape
                found = found.reindex_like(answer)
            np.testing.assert_allclose(
                found, answer, tolerance, 1e-5 * float(np.abs(np.asarray(answer)).max()), False
            )


def gravity(s):
    return sb.Jump.gravity(sb.great_circle(s(PLACES.lon), s(PLACES.lat)), s(BEFORE), rate=s(RATES))


REFERENCES = {
    "Gibbs": lambda s: sb.Gibbs(s(COST)),
    "Jump": lambda s: sb.Jump(s(COST), s(RATES) / 9),
    "graph": lambda s: sb.Jump.graph(s(COST), s(RATES)),
    "gravity": gravity,
    "from_flows": lambda s: sb.Jump.from_flows(s(FLOWS - np.diag(np.diag(FLOWS))), sizes=s(BEFORE)),
    "LogLinear": lambda s: sb.LogLinear(
        {"far": s(COST), "pull": s(RATES.to_frame().T)}, {"far": -1, "pull": 3}, stay=s(1 + RATES)
    ),
    "Known": lambda s: sb.Known(
        gravity(s), s(FLOWS.where(COST > 3)), stayers=s(BEFORE.where(RATES > 0.1) * 0.8)
    ),
    "BirthDeath": lambda s: sb.BirthDeath(sb.Gibbs(s(COST)), s(RATES), s(RATES**2), birthplaces=s(AFTER)),
    "Growth": lambda s: sb.Growth(sb.Gibbs(s(COST)), s(RATES)),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_regions(name):
    def answers(s):
        bridge = sb.solve([s(BEFORE), s(AFTER), s(AFTER)], REFERENCES[name](s))
        order = bridge.table().index
        return (
            bridge.table(),
            bridge.table(0, 2, by=s(KINDS)),
            bridge.expect(s(PLACES), of=0, given=2),
            bridge.carry(s(RATES), 0, 2),
            pd.Series(np.asarray(bridge.push(s(RATES))), order),
            pd.Series(np.asarray(bridge.pull(s(RATES))), order),
            bridge.cost,
        )

    assert_unchanged(answers)


def test_the_unshuffled_answer_is_that_of_plain_arrays():
    labelled = sb.solve([BEFORE, AFTER], gravity(shuffler(1)))
    plain = sb.Jump.gravity(sb.great_circle(*PLACES.to_numpy().T), BEFORE.to_numpy(), rate=RATES.to_numpy())
    np.testing.assert_allclose(
        labelled.plan(), sb.solve([BEFORE.to_numpy(), AFTER.to_numpy()], plain).plan(), 1e-4
    )


def test_soft_snapshots_starts_and_divergence():
    def answers(s):
        reference = sb.Gibbs(s(COST))
        first = sb.solve([s(BEFORE), s(AFTER)], reference)
        warm = sb.solve([s(BEFORE), s(AFTER)], reference, init=first)
        assert warm.steps <= 2
        soft = sb.solve([sb.Soft(s(BEFORE), 1.0), sb.Soft(s(AFTER), 2.0)], reference)
        return warm.table(), soft.table(), sb.divergence(s(BEFORE), s(RATES), reference)

    assert_unchanged(answers)


def test_fits():
    def answers(s):
        reference = sb.Jump.gravity(s(COST), s(BEFORE), rate=0.1)
        evidence = [sb.Flows(s(FLOWS)), sb.Holdout(0.5, s((BEFORE + AFTER) // 2))]
        fit = sb.fit([s(BEFORE), s(AFTER)], reference, evidence)
        later = sb.solve([s(AFTER), s(BEFORE)], fit.reference)
        return fit.reference.rate, later.table(), fit.intervals(later)[1], later.densities([0.5])

    assert_unchanged(answers, 1e-2)


def test_cells():
    def answers(s):
        snapshots = sb.snapshots(s(CELLS), "day", points=list(s(CELLS[["u", "v"]]).columns))
        drift = pd.DataFrame([[-0.2, 0.5], [-0.3, 0.1]], ["u", "v"], ["u", "v"])
        motion = sb.OrnsteinUhlenbeck(0.5, s(drift), s(drift.u))
        bridge = sb.solve(snapshots, sb.Growth(motion, s(CELLS.rate)))
        new = s(CELLS[["u", "v"]].iloc[:3] + 0.1)
        return (
            bridge.table(0, 2),
            bridge.table(1, 2, by=s(CELLS.kind)),
            bridge.expect(s(CELLS.kind), at=new),
            bridge.carry(s(CELLS.kind == "a"), 2, 0),
            pd.Series(np.asarray(bridge.density(0.5, new)), new.index),
        )

    assert_unchanged(answers)


def test_clouds_that_are_built_apart():
    def answers(s):
        clouds = [sb.Cloud(s(PLACES), s(BEFORE)), sb.Cloud(s(PLACES), s(AFTER))]
        return [sb.solve(clouds, each).table() for each in (sb.Brownian(1.0), sb.Jump(s(COST)))]

    assert_unchanged(answers)


def test_grids():
    def answers(s):
        first, second = s(FIELD.isel(time=0)), s(FIELD.isel(time=1))
        apart = [sb.Grid(first, FIELD.lon, FIELD.lat), sb.Grid(second, FIELD.lat.values, FIELD.lon.values)]
        bridges = sb.solve(s(FIELD), sb.Brownian(0.5)), sb.solve(apart, sb.Brownian(0.5), [0, 2])
        answers = [(each.carry(s(FIELD.isel(time=0)) ** 2), each.densities([1.0])) for each in bridges]
        xr.testing.assert_allclose(
            answers[0][0].sortby(["lat", "lon"]).transpose("lat", "lon"),
            answers[1][0].transpose("lat", "lon"),
            atol=1e-3,
        )
        opened = sb.BirthDeath(sb.Brownian(0.5), 0.1, s(FIELD.isel(time=1)) / 9)
        return *answers[0], *answers[1], sb.solve(s(FIELD), opened).expect(s(FIELD.isel(time=0)))

    assert_unchanged(answers)


def test_labels_survive_jit_and_new_ones_compile_nothing(compilations):
    s = shuffler(1)
    snapshots = sb.snapshots(pd.DataFrame({0: BEFORE, 1: AFTER}))
    traced = jax.jit(sb.solve)(snapshots, sb.Gibbs(s(COST)))
    eager = sb.solve(snapshots, sb.Gibbs(s(COST)))
    pd.testing.assert_frame_equal(traced.table(), eager.table(), rtol=1e-3)
    eager.expect(KINDS), eager.carry(RATES), eager.sample(jax.random.key(0), 3, start="Oak")
    compilations.clear()
    upper = [each.rename(str.upper) for each in (BEFORE, AFTER, KINDS, RATES)]
    again = sb.solve(upper[:2], sb.Gibbs(s(COST.rename(index=str.upper, columns=str.upper))))
    (
        again.table(),
        again.expect(upper[2]),
        again.carry(upper[3]),
        again.sample(jax.random.key(0), 3, start="OAK"),
    )
    assert compilations == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.solve([BEFORE, AFTER.rename({"Elm": "Ulm"})], sb.Gibbs(COST)), "lacks 'Elm'.*'Ulm'"),
        (lambda: sb.solve([BEFORE, AFTER.rename({"Elm": "Ulm"})], sb.Gibbs(COST.to_numpy())), "lacks 'Elm'"),
        (lambda: sb.solve([BEFORE[:4], AFTER[:4]], sb.Jump(COST)), "alone has 'Fir'"),
        (lambda: sb.solve([BEFORE, AFTER.rename({"Elm": "Oak"})], sb.Jump(COST)), "repeats 'Oak'"),
        (lambda: sb.solve([BEFORE, AFTER.where(TOWNS != "Ash")], sb.Jump(COST)), "Ash is NaN"),
        (
            lambda: sb.solve([BEFORE, AFTER.astype("Int64").where(TOWNS != "Ash")], sb.Jump(COST)),
            "Ash is NaN",
        ),
        (
            lambda: sb.solve([BEFORE, AFTER], sb.Gibbs(COST.where(COST.Yew.Elm != COST))),
            r"\(Elm, Yew\) is NaN",
        ),
        (
            lambda: sb.solve([BEFORE, AFTER], sb.Jump.gravity(COST, BEFORE.replace(BEFORE.Yew, -1))),
            "Yew is -1",
        ),
        (
            lambda: sb.solve([BEFORE, AFTER], sb.Jump.gravity(COST.to_numpy(), BEFORE[::-1])),
            "distances has no",
        ),
        (
            lambda: sb.solve([BEFORE, AFTER], sb.Jump.from_flows(FLOWS.to_numpy(), sizes=BEFORE[::-1] * 2)),
            "order",
        ),
        (
            lambda: sb.solve([sb.Cloud(PLACES.where(PLACES.lat.Fir != PLACES))] * 2, sb.Brownian(1.0)),
            "Fir, lat",
        ),
        (lambda: sb.Jump.from_flows(FLOWS.where(COST.Yew.Elm != COST)), r"\(Elm, Yew\) is NaN"),
        (lambda: sb.Flows(FLOWS.mask(COST.Yew.Elm == COST, -2)), r"\(Elm, Yew\) is -2"),
        (lambda: sb.great_circle(PLACES.lon, PLACES.lat.where(TOWNS != "Oak")), "Oak is NaN"),
        (lambda: sb.solve([BEFORE, AFTER], sb.Gibbs(COST)).expect(RATES.where(TOWNS != "Oak")), "Oak is NaN"),
        (
            lambda: sb.solve([BEFORE, AFTER], sb.Gibbs(COST)).table(by=KINDS.where(TOWNS != "Oak")),
            "Oak is NaN",
        ),
        (lambda: sb.solve([BEFORE, AFTER], sb.Gibbs(COST)).push(KINDS), "names, not numbers"),
        (lambda: sb.solve([BEFORE, AFTER], sb.Gibbs(COST)).carry(RATES[:2]), "lacks 'Ash'"),
    ],
)
def test_what_does_not_match_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_row_numbers_are_no_labels():
    rows = pd.DataFrame({"year": [1, 2] * 5, "people": np.c_[BEFORE, AFTER].ravel()})
    found = sb.solve([rows.people[rows.year == year] for year in (1, 2)], sb.Jump(COST.to_numpy()))
    np.testing.assert_allclose(found.plan(), sb.solve([BEFORE, AFTER], sb.Jump(COST)).plan())
