"""Time against error, as a picture. Run `python -m benchmarks.accuracy`."""

from matplotlib.figure import Figure

from .compare import measure
from .measure import isolated
from .report import PAGE
from .rows import ROWS
from .solvers import OURS, SOLVERS

PEERS = {
    "cloud": ["OTT default", "OTT momentum 1.8"],
    "image128": ["OTT default", "OTT kernel"],
    "minibatch": ["OTT default", "POT default"],
}


def main():
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for ax, (name, peers) in zip(figure.subplots(1, len(PEERS)), PEERS.items(), strict=True):
        for solver in [OURS, *peers]:
            tasks = [(ROWS[name].make, SOLVERS[solver], 0, tol) for tol in (3e-2, 3e-3, 3e-4, 3e-5)]
            results = [isolated(measure, task, 15) for task in tasks]
            ax.loglog([r.error for r in results], [r.warm for r in results], "o-", label=solver)
        ax.set(title=name, xlabel="L1 error, checked in float64", ylabel="seconds")
        ax.invert_xaxis()
        ax.legend()
    figure.savefig(PAGE.parent / "images" / "time_against_error.png", dpi=100)


if __name__ == "__main__":
    main()
