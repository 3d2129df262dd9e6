"""How a solve or a fit went."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._bridge.base import Bridge
from .._bridge.rasters import snapshot_times
from .._learn.result import Fit
from ._canvas import canvas, on_time_axis, time_colours, time_name


def convergence(bridge: Bridge, *, ax: Axes | None = None) -> Axes:
    """Each snapshot's error at each step. The solve needs `history=True`.

    >>> bridge = sb.solve(sb.datasets.two_suburbs(), sb.Brownian(0.8), history=True)
    >>> sb.plot.convergence(bridge).get_yscale()
    'log'
    """
    if not len(bridge._single().history):
        raise ValueError("This bridge has no history. Solve it with history=True.")
    ax = canvas(ax)
    errors = np.asarray(bridge.history)[: int(bridge.steps)]
    colours = time_colours(bridge)
    for t, error in zip(snapshot_times(bridge), errors.T, strict=True):
        style = "o-" if len(errors) < 40 else "-"
        ax.semilogy(
            1 + np.arange(len(error)),
            error,
            style,
            color=colours.to_rgba(on_time_axis(bridge, t)),
            label=time_name(bridge, t),
        )
    ax.set(xlabel="step", ylabel="L1 error")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def likelihood(fit: Fit, index: int = 0, *, ax: Axes | None = None) -> Axes:
    """The log likelihood against one parameter, with the estimate and its 95% interval. See `Fit.curve`.

    >>> counts = np.array([[80, 20], [20, 80]])
    >>> found = sb.fit([counts.sum(1), counts.sum(0)], sb.Gibbs([[0, 1], [1, 0]]), sb.Flows(counts))
    >>> sb.plot.likelihood(found).get_xlabel()
    'epsilon'
    """
    ax = canvas(ax)
    curve = fit.curve(index)
    ax.plot(curve.values, curve.log_likelihood)
    if np.isinf(curve.stderr):
        ax.set_title("Not pinned down by this evidence")
    else:
        ax.axvline(curve.estimate, color="0.3", linestyle="--", label=f"estimate {curve.estimate:.3g}")
        if np.isfinite(curve.stderr):
            ax.axvspan(*curve.interval, color="0.9", zorder=0, label="95% interval")
        ax.legend()
    if curve.values[0] > 0 and curve.values[-1] > 10 * curve.values[0]:
        ax.set_xscale("log")
    ax.set_xlabel(curve.name, parse_math=False)
    ax.set_ylabel("log likelihood, less its value at the fit")
    return ax
