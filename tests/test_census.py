"""Real populations, with default options in float32."""

import runpy

import numpy as np
import pandas as pd
from matplotlib.image import imread

import sbridge_jax as sb


def test_the_national_raster(data):
    raster = np.load(data / "us_population_grid" / "conus_20km.npz")
    snapshots = [sb.Grid(raster[year], raster["y_km"], raster["x_km"]) for year in ("pop2000", "pop2020")]
    bridge = sb.solve(snapshots, sb.Brownian(40.0**2))
    arrivals = bridge.push(np.ones(raster["pop2000"].shape))
    assert np.abs(arrivals - raster["pop2020"] / raster["pop2020"].sum()).sum() <= bridge.error < 2e-4


def test_the_counties(data):
    table = pd.read_csv(data / "us_county_population" / "counties.csv").fillna(0)
    latitude, longitude = np.radians([table.lat, table.lon])
    points = 6371 * np.column_stack(
        [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    )
    bridge = sb.solve(
        [sb.Cloud(points, table.pop2010), sb.Cloud(points, table.pop2020)], sb.Brownian(50.0**2)
    )
    arrivals = np.asarray(bridge.plan(), float).sum(0)
    assert np.abs(arrivals - table.pop2020 / table.pop2020.sum()).sum() <= bridge.error < 2e-4


def test_the_shipped_table():
    counties = sb.datasets.us_counties()
    assert counties.population_2019.sum() == 328_239_523
    chicago, houston = (counties.points[counties.fips == code][0] for code in (17031, 48201))
    assert abs(np.linalg.norm(chicago - houston) - 1500) < 30


def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["sbridge_jax"])
    runpy.run_module("sbridge_jax", run_name="__main__")
    text = capsys.readouterr().out
    assert (
        "Converged" in text
        and text.count(" -> ") == 10
        and "not a count of real movers" in " ".join(text.split())
    )
    for name in ("us_migration.png", "two_suburbs.png"):
        assert imread(tmp_path / name).std() > 0.05
