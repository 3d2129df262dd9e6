"""Moves between regions, and colloids that come and go. Run `python -m benchmarks.populations`."""

import os
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import sbridge_jax as sb

from .report import duration, publish, table

_FAR = 200  # km. Past a few hours' drive a move is for a new job, and distance matters less
_NEIGHBOURS = 6  # of a county, on average, as of any cell in a plane


def margins(flows):
    return [flows.sum(axis=1), flows.sum(axis=0)]


def overlap(bridge, truth):
    """The plan's share of movers, and twice those that it has in common with the truth, over both."""
    movers = ~np.eye(len(truth), dtype=bool)
    guess, true = np.asarray(bridge.plan(), float)[movers], truth[movers] / truth.sum()
    return [f"{guess.sum():.1%}", f"{2 * np.minimum(guess, true).sum() / (guess + true).sum():.3f}"]


def coverage(fit, bridge, truth):
    try:
        low, high = fit.intervals(bridge)
    except ValueError:
        return ["refused", ""]
    inside = (low <= truth) & (truth <= high)
    return [f"{inside[~np.eye(len(truth), dtype=bool)].mean():.1%}", f"{inside.diagonal().mean():.0%}"]


def geography(distances, sizes, neighbours):
    """Covariates that need no flows. Large places trade with each other over longer distances."""
    logs = np.log(np.maximum(distances, 1))
    logs -= logs.mean()
    large = np.log(np.asarray(sizes, np.float32))
    large -= np.average(large, weights=sizes)
    return {
        "distance": logs,
        "distance²": logs**2,
        "neighbours": neighbours,
        "both large": np.outer(large, large),
        "distance, if large": logs * (large[:, None] + large[None]),
    }


def nearest(distances, count):
    """Whether either of two places is among the other's nearest."""
    near = distances <= np.partition(distances, count, axis=1)[:, count, None]
    return near | near.T


def interstate(folder):
    """Each reference learns from 2010 to 2018, and predicts 2019 from its two margins."""
    states = pd.read_csv(folder / "us_state_migration" / "states.csv").set_index("abbr")
    people = (
        pd.read_csv(folder / "us_state_migration" / "flows.csv").set_index(["year", "origin", "dest"]).people
    )

    def pooled(first, last):
        pairs = people.loc[first:last].groupby(["origin", "dest"]).sum()
        return pairs.unstack().loc[states.index, states.index].fillna(0).to_numpy()

    earlier, truth = pooled(2010, 2018), pooled(2019, 2019)
    distances = np.asarray(sb.great_circle(states.lon, states.lat))
    leaving = 1 - earlier.diagonal() / earlier.sum(axis=1)

    # Two states share a border if they hold neighbouring counties.
    counties = pd.read_csv(folder / "us_county_population" / "counties.csv")
    member = np.float32(counties.state.to_numpy()[:, None] == states.index.to_numpy()[None])
    borders = (
        member.T @ nearest(np.asarray(sb.great_circle(counties.lon, counties.lat)), _NEIGHBOURS) @ member > 0
    )
    covariates = geography(distances, states.census2010, borders)

    def row(name, reference, evidence=earlier, stayers=None, **options):
        def given(motion, flows):
            return motion if stayers is None else sb.Known(motion, stayers=stayers(flows))

        fit = sb.fit(margins(evidence), given(reference, evidence), sb.Flows(evidence), **options)
        motion = fit.reference if stayers is None else fit.reference.motion
        bridge = sb.solve(margins(truth), given(motion, truth))
        cells = [name, *overlap(bridge, truth), *coverage(fit, bridge, truth)]
        print(*cells, sep="  ", flush=True)
        return cells

    each_state = sb.Jump.gravity(distances, states.census2010, rate=leaving)
    return [
        row("Brownian, on great circles", sb.Gibbs(distances**2 / 2, 1e5)),
        row("`Jump.gravity`: rate and power", sb.Jump.gravity(distances)),
        row("`Jump.gravity`, with state sizes", sb.Jump.gravity(distances, states.census2010)),
        row("The same, with each state's earlier leaving rate", each_state, where=lambda chain: chain.power),
        row(
            "`LogLinear`, with one `stay`",
            sb.LogLinear({**covariates, **by_size(states.census2010)}, stay=0.0),
        ),
        row(
            "`LogLinear`, with a `stay` for each state", sb.LogLinear(covariates, stay=np.zeros(len(states)))
        ),
        row(
            "`LogLinear`, with 2019's stayers `Known`",
            sb.LogLinear(covariates, stay=-np.inf),
            stayers=np.diagonal,
        ),
        row(
            "`Jump.from_flows` of 2010–17, fitted to 2018",
            sb.Jump.from_flows(pooled(2010, 2017)),
            pooled(2018, 2018),
        ),
        ["The truth", f"{1 - truth.trace() / truth.sum():.1%}", "1", "", ""],
    ]


def by_size(sizes):
    return {"size": np.log(np.asarray(sizes, np.float32) / np.mean(sizes))[None]}


def counties(folder):
    """Fitted and scored on the one table of 2017–18, in which a pair that is absent counts as nobody."""
    places = pd.read_csv(folder / "us_county_population" / "counties.csv").set_index("fips")
    pairs = pd.read_csv(folder / "us_county_migration" / "flows.csv.gz")
    places = places[places.index.isin(pairs.orig)]
    flows = pairs.pivot(index="orig", columns="dest", values="people")
    flows = flows.reindex(index=places.index, columns=places.index).fillna(0).to_numpy()
    distances, sizes = np.asarray(sb.great_circle(places.lon, places.lat)), flows.sum(axis=1)
    covariates = geography(distances, sizes, nearest(distances, _NEIGHBOURS))
    covariates["same state"] = places.state.to_numpy()[:, None] == places.state.to_numpy()[None]
    # As in models of intervening opportunities: how many live nearer than the destination.
    order = np.argsort(distances, axis=1)
    nearer = np.take_along_axis(np.log(np.cumsum(sizes[order], axis=1)), np.argsort(order, axis=1), axis=1)
    nearer = np.float32(nearer + nearer.T) / 2
    covariates["people nearer"] = nearer - nearer.mean()
    covariates["far"] = np.log(np.maximum(distances / _FAR, 1))

    def fitted(reference):
        return sb.fit(margins(flows), reference, sb.Flows(flows)).bridge

    def product():
        return (matrix @ matrix).block_until_ready()

    matrix, gravity = jnp.asarray(distances), sb.Jump.gravity(distances, sizes, rate=0.05)
    tasks = {
        "One product of two such matrices": (2, product),
        "`Jump.from_flows`": (2, lambda: sb.Jump.from_flows(flows)),
        "Solve under `Jump.gravity`, unfitted": (2, lambda: sb.solve(margins(flows), gravity)),
        "Fit `Jump.gravity`": (1, lambda: fitted(sb.Jump.gravity(distances, sizes))),
        "Fit `LogLinear`, with one `stay`": (
            1,
            lambda: fitted(sb.LogLinear({**covariates, **by_size(sizes)}, stay=0.0)),
        ),
        "The same, with the stayers `Known`": (
            1,
            lambda: fitted(sb.Known(sb.LogLinear(covariates, stay=-np.inf), stayers=flows.diagonal())),
        ),
    }
    rows = []
    for name, (repeats, task) in tasks.items():
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            result = jax.block_until_ready(task())
            times.append(duration(time.perf_counter() - start))
        score = overlap(result, flows)[1] if isinstance(result, sb.Bridge) else ""
        rows.append([name, times[0], "".join(times[1:]), score])
        print(*rows[-1], sep="  ", flush=True)
    return rows


def colloids(folder):
    """Every pair of frames one second apart, each fitted by itself."""
    tracks = pd.read_csv(folder / "tracks.csv").set_index(["frame", "particle"])
    most, found = tracks.groupby("frame").size().max(), []

    def padded(points):  # to one size, so that every fit shares its compiled code
        return sb.Cloud(np.pad(points, ((0, most - len(points)), (0, 0))), np.arange(most) < len(points))

    for frame in range(0, tracks.index.levels[0].max() - 23, 24):
        before, after = tracks.loc[frame], tracks.loc[frame + 24]
        both = before.index.intersection(after.index)
        same, seen = [padded(before.loc[both]), padded(after.loc[both])], [padded(before), padded(after)]
        closed = sb.fit(same, sb.Brownian(1.0), sb.NoDrift()).reference
        opened = sb.fit(seen, sb.BirthDeath(sb.Brownian(1.0), 0.1, 0.1), sb.NoDrift()).reference.motion
        tracked = ((after - before).dropna() ** 2).to_numpy().mean()
        found.append([tracked, *(reference.epsilon for reference in (closed, opened))])
    found = np.array(found, float)
    names = (
        "Tracked",
        "The same particles in both frames",
        "All particles, `BirthDeath`",
    )
    return [
        [name, f"{values.mean():.3g}", f"{min(values / found[:, 0]):.2f} to {max(values / found[:, 0]):.2f}"]
        for name, values in zip(names, found.T, strict=True)
    ]


def main():
    if not (data := os.environ.get("SBRIDGE_DATA")):
        print("Skipped: set SBRIDGE_DATA to the folder of validation data.")
        return
    folder = pathlib.Path(data)
    header = ["Reference", "Moving in 2019", "Score on movers", "Moves in 90% intervals", "Stayers in them"]
    moves = table(header, interstate(folder))
    large = table(["3,141 counties", "First call", "Warm", "Score on movers"], counties(folder))
    header = ["Colloids", "Mean ε, µm²/s", "Over the tracked value, pair by pair"]
    print(frames := table(header, colloids(folder / "colloids_brownian")))
    publish("populations", f"{moves}\n\n{large}\n\n{frames}")


if __name__ == "__main__":
    main()
