"""The workloads at their usual sizes, with their peers."""

from functools import partial

from . import training
from .compare import Row
from .solvers import STREAMED
from .workloads import batch, cloud, features, image, minibatch, small

ROWS = {
    "cloud": Row(cloud),
    "features": Row(features),
    "image128": Row(partial(image, size=128)),
    "image256": Row(partial(image, size=256)),
    "batch": Row(partial(batch, epsilon=0.8)),
    "batch-cold": Row(partial(batch, epsilon=0.1)),
    "minibatch": Row(minibatch),
    "training": Row(minibatch, training.SOLVERS),
    "large3": Row(partial(cloud, size=50_000, dimension=3), STREAMED),
    "large64": Row(partial(features, size=50_000, dimension=64, epsilon=1.0), STREAMED),
    "small": Row(small),
}
