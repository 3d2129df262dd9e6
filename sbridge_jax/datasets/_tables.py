"""The tables that ship with the package."""

import importlib.resources

import numpy as np


def columns(name: str) -> list[np.ndarray]:
    import pandas  # slow to import, and needed nowhere else

    with (importlib.resources.files("sbridge_jax.datasets") / f"{name}.csv.gz").open("rb") as file:
        return [np.array(column.tolist()) for _, column in pandas.read_csv(file, compression="gzip").items()]
