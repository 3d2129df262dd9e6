"""The worked examples learn what they say they do."""

import pathlib
import runpy

import numpy as np


def run(name, *arguments):
    return runpy.run_path(str(pathlib.Path(__file__).parents[1] / "docs" / "examples" / f"{name}.py"))[
        "main"
    ](*arguments)


def test_generator():
    points = run("generator")
    radii = np.linalg.norm(points, axis=1)
    assert abs(radii.mean() - 2) < 0.1 and radii.std() < 0.3 and np.abs(points.mean(axis=0)).max() < 0.2


def test_end_marginal():
    found, truth = run("end_marginal")
    assert np.abs(found - truth).sum() < 0.05


def test_neural_cost():
    predicted, truth = run("neural_cost")
    assert np.minimum(predicted, truth).sum() > 0.95


def test_bridge_matching():
    centres = 3 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    distances = np.linalg.norm(np.asarray(run("bridge_matching"))[:, None] - centres, axis=2)
    assert (distances.min(axis=1) < 1).mean() > 0.85
    np.testing.assert_allclose(np.bincount(distances.argmin(axis=1)) / 2000, 0.25, atol=0.05)


def test_million_people(data, tmp_path):
    rasters = data / "us_population_grid" / "conus_20km.npz"
    bridge, halfway = run("million_people", rasters, tmp_path / "map.png", 4000)
    counts = np.load(rasters)["pop2010"]
    assert bridge.converged and (tmp_path / "map.png").stat().st_size > 10_000
    by_region = [mass.reshape(5, 32, 8, 32).sum(axis=(1, 3)) for mass in (halfway, counts / counts.sum())]
    assert np.abs(by_region[0] - by_region[1]).sum() < 0.15
