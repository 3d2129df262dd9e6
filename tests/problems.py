"""One small problem, posed in each way that the library allows, and its hard variants."""

import jax
import numpy as np
import pandas as pd

import sbridge_jax as sb
from tests.oracles import A, B, X, Y, action


def half_square(x, y):
    return ((x - y) ** 2).sum() / 2


def half_squares(x, y):
    return (x[:, None] - y[None]) ** 2 / 2 if isinstance(x, jax.Array) else action(x, y)


def plane(mass, axis):
    return sb.Grid(
        (mass if isinstance(mass, jax.Array) else np.asarray(mass))[:, None], axis, np.zeros(1, np.float32)
    )


KINDS = {
    "cloud": lambda x, y, a, b, e: ([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Brownian(e)),
    "line": lambda x, y, a, b, e: ([sb.Grid(a, x), sb.Grid(b, y)], sb.Brownian(e)),
    "plane": lambda x, y, a, b, e: ([plane(a, x), plane(b, y)], sb.Brownian(e)),
    "matrix": lambda x, y, a, b, e: ([a, b], sb.Gibbs(half_squares(x, y), e)),
    "function": lambda x, y, a, b, e: ([sb.Cloud(x, a), sb.Cloud(y, b)], sb.Gibbs(half_square, e)),
}
BASE = {"x": X, "y": Y, "a": A, "b": B, "e": 0.5}
CASES = {
    "base": {},
    "empty start": {"a": [0.5, 0.5, 0]},
    "empty end": {"b": [0, 0.3, 0.7]},
    "far padding": {"x": [0, 1, 1e6], "a": [0.5, 0.5, 0], "y": [-1e15, 1.2, 3], "b": [0, 0.4, 0.6]},
    "large lengths": {"x": X * 1e4, "y": Y * 1e4, "e": 0.5e8},
    "small lengths": {"x": X * 1e-6, "y": Y * 1e-6, "e": 0.5e-12},
    "different totals": {"a": A * 1e-6, "b": B * 1e9},
    "integers": {"x": [0, 1, 2], "y": np.array([1, 2, 4]), "b": np.int32([2e9, 1e9, 2e9]), "e": 1},
    "pandas": {"x": pd.Series(X), "b": pd.Series([2, 3, 5], dtype="Int64")},
    "cost 1e3": {"e": 4.5e-3},
    "cost 1e4": {"e": 4.5e-4},
    "outlier": {"y": [0.5, 1.2, 100.0], "b": [0.5, 0.49, 0.01]},
    "tiny mass": {"a": [0.5, 1e-30, 0.5], "b": [1e-30, 0.4, 0.6]},
    "flat": {"e": 1e8},
    "nearly flat": {"e": 1e3},
    "itself": {"y": X, "b": A},
    "descending": {"x": X[::-1]},
}
