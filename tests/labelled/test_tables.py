"""Snapshots from the tables and the times that users hold."""

import datetime

import anndata
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import sbridge_jax as sb

WIDE = pd.DataFrame({2020: [45, 35, 20], 2010: [50, 30, 20]}, pd.Index(["b", "a", "c"], name="town"))
LONG = WIDE.reset_index().melt("town", var_name="year", value_name="people")
CHAIN = pd.DataFrame([[0, 1, 2], [1, 0, 3], [2, 1, 0]], WIDE.index, WIDE.index) / 100
CLOUDS = [sb.Cloud([0.0, 1.0]), sb.Cloud([0.5, 2.0])]


@pytest.mark.parametrize(
    "snapshots",
    [
        lambda: WIDE,
        lambda: WIDE.rename(columns=str),
        lambda: sb.snapshots(WIDE.T.rename_axis("year"), "year"),
        lambda: sb.snapshots(LONG, "year", site="town", mass="people"),
        lambda: sb.snapshots(LONG.set_index(["year", "town"]), "year", mass="people"),
        lambda: sb.snapshots(
            LONG.astype({"year": "category", "town": "category"}), "year", site="town", mass="people"
        ),
        lambda: xr.DataArray(WIDE, dims=["town", "time"]),
        lambda: WIDE.astype(">f8"),
    ],
)
def test_censuses(snapshots):
    wanted = sb.solve([WIDE[2010].to_numpy(), WIDE[2020].to_numpy()], sb.Jump(CHAIN.to_numpy()), [2010, 2020])
    found = sb.solve(snapshots(), sb.Jump(CHAIN))
    np.testing.assert_allclose(found.table().loc[WIDE.index, WIDE.index], 100 * wanted.plan(), 1e-4)
    assert found.times.tolist() == [2010, 2020]


@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_matrix])
def test_cells(matrix):
    rng = np.random.default_rng(0)
    points, days = rng.normal(size=(12, 3)).astype(np.float32), rng.permutation(np.repeat([2, 10], 6))
    obs = pd.DataFrame({"day": pd.Categorical(days.astype(str))}, [f"cell {k}" for k in range(12)])
    cells = anndata.AnnData(matrix(points), obs, obsm={"X_pca": matrix(points)})
    wanted = sb.solve([sb.Cloud(points[days == day]) for day in (2, 10)], sb.Brownian(0.2), [2, 10])
    for key in None, "X_pca":
        table = sb.solve(sb.snapshots(cells, "day", points=key), sb.Brownian(0.2)).table()
        np.testing.assert_allclose(table, 6 * wanted.plan(), 1e-4)
        assert table.index.tolist() == obs.index[days == 2].tolist()
    with pytest.raises(TypeError, match="sb.snapshots"):
        sb.Cloud(cells)
    with pytest.raises(ValueError, match="X_pca"):
        sb.snapshots(cells, "day", points="X_umap")


@pytest.mark.parametrize(
    ("times", "middle"),
    [
        (np.array(["2020-01-01", "2020-01-11"], "datetime64[ns]"), np.datetime64("2020-01-05")),
        (["2020-01-01", "2020-01-11"], "2020-01-05"),
        ([datetime.date(2020, 1, 1), datetime.date(2020, 1, 11)], datetime.datetime(2020, 1, 5)),
        (
            pd.to_datetime(["2020-01-01", "2020-01-11"], utc=True),
            pd.Timestamp("2020-01-05 09:00", tz="Asia/Seoul"),
        ),
        (pd.PeriodIndex(["2020-01-01", "2020-01-11"], freq="D"), pd.Period("2020-01-05")),
        (pd.to_timedelta([3, 13], "D"), pd.Timedelta(days=7)),
    ],
)
def test_dates_are_counted_in_days_or_in_the_unit(times, middle):
    wanted = sb.solve(CLOUDS, sb.Brownian(0.1), [0, 10]).density(4, [0.3])
    np.testing.assert_allclose(sb.solve(CLOUDS, sb.Brownian(0.1), times).density(middle, [0.3]), wanted, 1e-4)
    for unit in "hour", "h", np.timedelta64(60, "m"):
        bridge = sb.solve(CLOUDS, sb.Brownian(0.1 / 24), times, unit=unit)
        np.testing.assert_allclose(bridge.density(middle, [0.3]), wanted, 1e-4)
    assert bridge.sample(jax.random.key(0), 2, [middle]).shape == (2, 1, 1)
    (first,), (later,) = (bridge.densities([t]).indexes["time"] for t in (0, middle))
    assert later - first == pd.Timedelta(days=4)


def test_a_dated_holdout():
    middle = sb.Holdout("2021-07-02 12:00", sb.Cloud([-0.5, 0.5] * 50))
    fit = sb.fit([sb.Cloud([0.0])] * 2, sb.Brownian(3.0), middle, ["2021-01-01", "2022-01-01"], unit="year")
    assert fit.reference.epsilon == pytest.approx(1, 1e-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.solve(LONG, sb.Jump(CHAIN)), "list of its columns"),
        (lambda: sb.snapshots(LONG, "when", site="town", mass="people"), "no column 'when'"),
        (lambda: sb.snapshots(pd.concat([LONG, LONG[:1]]), "year", site="town", mass="people"), "2020.*'b'"),
        (
            lambda: sb.solve(sb.snapshots(LONG[1:], "year", site="town", mass="people"), sb.Jump(CHAIN)),
            "lacks 'b'",
        ),
        (lambda: sb.snapshots(LONG.assign(year="day 1"), "year", site="town", mass="people"), "'day 1'"),
        (lambda: sb.solve(CLOUDS, sb.Brownian(1.0), ["01/02/2024", "01/03/2024"]), "01/02/2024"),
        (lambda: sb.solve(CLOUDS, sb.Brownian(1.0), [2010, 2020], unit="year"), "plain numbers"),
        (lambda: sb.solve(CLOUDS, sb.Brownian(1.0), ["2010-01", "2020-01"], unit="eon"), "'eon'"),
        (lambda: sb.solve(CLOUDS, sb.Brownian(1.0)).density("2020-01-01", [0.0]), "plain numbers"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
