"""The workloads at their usual sizes, with their targets and their peers."""

from functools import partial

from . import training
from .compare import Row
from .solvers import STREAMED
from .workloads import batch, cloud, features, image, minibatch, small

ROWS = {
    "cloud": Row(cloud, 15),
    "features": Row(features, 10),
    "image128": Row(partial(image, size=128), 10),
    "image256": Row(partial(image, size=256), 10),
    "batch": Row(partial(batch, epsilon=0.8), 10),
    "batch-cold": Row(partial(batch, epsilon=0.1), 5),
    "minibatch": Row(minibatch, 5),
    "training": Row(minibatch, 8, training.SOLVERS),
    "large3": Row(partial(cloud, size=50_000, dimension=3), 5, STREAMED),
    "large64": Row(partial(features, size=50_000, dimension=64, epsilon=1.0), 5, STREAMED),
    "small": Row(small, 1),
}
