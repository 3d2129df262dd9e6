"""The tables that ship with the package."""

import csv
import gzip
import importlib.resources

import numpy as np


def columns(name: str) -> list[np.ndarray]:
    """Each column of a table, as strings."""
    path = importlib.resources.files("sbridge_jax.datasets") / f"{name}.csv.gz"
    _, *rows = csv.reader(gzip.decompress(path.read_bytes()).decode().splitlines())
    return [np.array(column) for column in zip(*rows, strict=True)]
