"""The demo: `python -m sbridge_jax`."""

import argparse
import textwrap
import time

import jax
import numpy as np
from matplotlib.figure import Figure

import sbridge_jax as sb

NOISE_KM = 50.0  # how far diffusion alone carries a person, along each axis, over the whole period
YEARS = (2010, 2019)

MEANING = (
    "Brownian flows are the least movement that explains the change in each county's share of the "
    "population, plus diffusion. They are not a count of real movers: moves that cancel are invisible, "
    "long moves appear as chains of short ones, and births, deaths and immigration count as movement."
)


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m sbridge_jax",
        description="Solve the bridge between US county populations, and save two pictures in this folder.",
    ).parse_args()
    counties = sb.datasets.us_counties()
    populations = counties.population_2010, counties.population_2019
    snapshots = [sb.Cloud(counties.points, population) for population in populations]
    reference = sb.Brownian(NOISE_KM**2 / (YEARS[1] - YEARS[0]))
    print(
        f"{len(counties.fips):,} US counties, {YEARS[0]} to {YEARS[1]} (U.S. Census Bureau, public domain)."
    )
    print(f"Reference: Brownian motion that spreads by {NOISE_KM:g} km over the period.\n")

    start = time.perf_counter()
    bridge = jax.block_until_ready(sb.solve(snapshots, reference, times=YEARS))
    seconds = time.perf_counter() - start
    print(f"Converged in {bridge.steps} steps to an L1 error of {bridge.error:.1e}.")
    print(f"Time: {seconds:.1f} s, compilation included.\n")

    print_flows(counties, np.asarray(bridge.plan()) * populations[0].sum())
    print(f"\n{textwrap.fill(MEANING, 100)}\n")
    for name, figure in ("us_migration.png", draw_map(counties, bridge)), ("two_suburbs.png", draw_suburbs()):
        figure.savefig(name, dpi=130)
        print(f"Saved {name}")


def print_flows(counties: sb.datasets.Counties, people: np.ndarray, count: int = 10) -> None:
    net = people - people.T
    largest = np.argpartition(-net.ravel(), count)[:count]
    print(f"Largest net flows, in people of {YEARS[0]}:")
    for index in sorted(largest, key=lambda index: -net.flat[index]):
        source, target = (
            f"{counties.name[k]}, {counties.state[k]}" for k in np.unravel_index(index, net.shape)
        )
        print(f"{round(float(net.flat[index]), -3):>10,.0f}  {source} -> {target}")


def draw_map(counties: sb.datasets.Counties, bridge: sb.Bridge) -> Figure:
    before, after = (p / p.sum() for p in (counties.population_2010, counties.population_2019))
    figure = Figure(figsize=(12, 7), layout="constrained")
    axes = figure.subplots()
    change = 100 * (after / before - 1)
    style = {"cmap": "RdBu", "vmin": -20, "vmax": 20, "linewidths": 0}
    dots = axes.scatter(*counties.points.T, s=6 + 2e4 * before, c=change, **style)
    sb.plot.moves(bridge, spacing=120, ax=axes)
    shown = counties.points[~np.isin(counties.state, ["Alaska", "Hawaii"])]
    xlim, ylim = zip(shown.min(axis=0) - 60, shown.max(axis=0) + 60, strict=True)
    title = f"Mean move under the Brownian bridge, {YEARS[0]} to {YEARS[1]} (arrows to scale)"
    axes.set(xlim=xlim, ylim=ylim, title=title)
    axes.set_axis_off()
    figure.colorbar(dots, shrink=0.6, extend="both", label="change in share of the population (%)")
    figure.supxlabel(
        "The least movement that explains the change, plus diffusion: not a count of real movers. "
        "Alaska and Hawaii are solved but not shown. Data: U.S. Census Bureau.",
        fontsize=9,
    )
    return figure


def draw_suburbs() -> Figure:
    snapshots = sb.datasets.two_suburbs()
    bridge = sb.solve(snapshots, sb.Brownian(0.8), method=sb.Sinkhorn(), history=True)
    figure = Figure(figsize=(11, 8), layout="constrained")
    data, errors, densities, plan = figure.subplots(2, 2).flat
    sb.plot.densities(bridge, [0, 1], ax=data).set_title("Snapshots")
    sb.plot.convergence(bridge, ax=errors).set_title("Error of the plain iteration")
    sb.plot.densities(bridge, ax=densities).set_title("The bridge, ε = 0.8")
    sb.plot.plan(bridge, ax=plan).set_title("Plan")
    return figure


if __name__ == "__main__":
    main()
