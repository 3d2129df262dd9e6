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
    moves = table(
        ["Reference", "Moving in 2019", "Score on movers"], interstate(folder / "us_state_migration")
    )
    print(moves, flush=True)
    header = ["Colloids", "Mean ε, µm²/s", "Over the tracked value, pair by pair"]
    print(frames := table(header, colloids(folder / "colloids_brownian")))
    publish("populations", f"{moves}\n\n{frames}")


if __name__ == "__main__":
    main()
