"""Interstate moves, and colloids that come and go. Run `python -m benchmarks.populations`."""

import os
import pathlib

import numpy as np
import pandas as pd

import sbridge_jax as sb

from .report import publish, table


def margins(flows):
    return [flows.sum(axis=1), flows.sum(axis=0)]


def interstate(folder):
    """Each reference learns from 2010 to 2018, and predicts 2019 from its two margins."""
    states = pd.read_csv(folder / "states.csv").set_index("abbr")
    people = pd.read_csv(folder / "flows.csv").set_index(["year", "origin", "dest"]).people
    earlier, truth = (
        years.groupby(["origin", "dest"]).sum().unstack().loc[states.index, states.index].fillna(0).to_numpy()
        for years in (people.loc[:2018], people.loc[2019:])
    )
    distances = sb.great_circle(states.lon, states.lat)
    starts = {
        "Brownian, on great circles": sb.Gibbs(distances**2 / 2, 1e5),
        "`Jump.gravity`: rate and power": sb.Jump.gravity(distances),
        "`Jump.gravity`, with state sizes": sb.Jump.gravity(distances, states.census2010),
    }
    references = {
        name: sb.fit(margins(earlier), r, sb.Flows(earlier)).reference for name, r in starts.items()
    }
    references["`Jump.from_flows`"] = sb.Jump.from_flows(earlier)
    movers, rows = ~np.eye(len(truth), dtype=bool), []
    for name, reference in references.items():
        guess, true = (
            np.asarray(sb.solve(margins(truth), reference).plan())[movers],
            truth[movers] / truth.sum(),
        )
        score = 2 * np.minimum(guess, true).sum() / (guess + true).sum()
        rows.append([name, f"{guess.sum():.1%}", f"{score:.3f}"])
    return [*rows, ["The truth", f"{true.sum():.1%}", "1"]]


def colloids(folder):
    """Pairs of frames one second apart, each fitted by itself."""
    tracks = pd.read_csv(folder / "tracks.csv").set_index(["frame", "particle"])
    rows = []
    for frame in range(0, tracks.index.levels[0].max() - 23, 72):
        before, after = tracks.loc[frame], tracks.loc[frame + 24]
        both = before.index.intersection(after.index)
        same, seen = (
            [sb.Cloud(each) for each in pair]
            for pair in ((before.loc[both], after.loc[both]), (before, after))
        )
        closed = [sb.fit(clouds, sb.Brownian(1.0), sb.NoDrift()).reference.epsilon for clouds in (same, seen)]
        opened = sb.fit(seen, sb.BirthDeath(sb.Brownian(1.0), 0.1, 0.1), sb.NoDrift()).reference
        values = ((after - before).dropna() ** 2).to_numpy().mean(), *closed, opened.motion.epsilon
        rows.append([f"{frame} and {frame + 24}", *(f"{value:.3g}" for value in values)])
    return rows


def main():
    if not (data := os.environ.get("SBRIDGE_DATA")):
        print("Skipped: set SBRIDGE_DATA to the folder of validation data.")
        return
    folder = pathlib.Path(data)
    moves = table(
        ["Reference", "Moving in 2019", "Score on movers"], interstate(folder / "us_state_migration")
    )
    print(moves, flush=True)
    header = [
        "Frames",
        "Tracked ε, µm²/s",
        "The same particles",
        "All seen, closed",
        "All seen, `BirthDeath`",
    ]
    print(frames := table(header, colloids(folder / "colloids_brownian")))
    publish("populations", f"{moves}\n\n{frames}")


if __name__ == "__main__":
    main()
