"""Draw the picture at the top of the README."""

import pathlib

from matplotlib import pyplot

import sbridge_jax as sb

bridge = sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.3))
figure, axes = pyplot.subplots(1, 3, figsize=(12, 2.9), layout="constrained")
for draw, ax in zip((sb.plot.densities, sb.plot.paths, sb.plot.plan), axes, strict=True):
    draw(bridge, ax=ax)
figure.savefig(pathlib.Path(__file__).parents[1] / "docs" / "images" / "two_suburbs.png", dpi=80)
