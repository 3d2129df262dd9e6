"""Random pairings of rows with columns, from many Markov chains at once.

A pairing's weight is the product of its cells. A row with no partner takes the last column, and a column
with none the last row. Each step proposes many moves that share no row or column. They are chosen without
looking at the state, and each is its own reverse.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from ..._numerics.logs import LOG_ZERO

_CHAINS = 64
_DRAWS = 16  # from each chain. In all they give a score's variance to about 5%
_BURN_IN = 10  # draws that are thrown away
_STEPS = 40  # between two draws, in which a particle is offered about twenty moves
_ROUNDS = 64  # sets of moves
_LEAST_SHARE = 1e-6  # of the largest cell, for a pair to be worth proposing


def draw_pairings(log_weights: np.ndarray) -> np.ndarray:
    """Each row's partner, in each of many pairings."""
    rng = np.random.default_rng(0)
    n, m = (length - 1 for length in log_weights.shape)
    pairs = log_weights[:n, :m]
    shares = np.exp(pairs - log_weights[:n].max())
    # Between roots, rivals for a column stand out even when one of them nearly always wins it.
    roots = sparse.csr_array(np.where(shares > _LEAST_SHARE, np.sqrt(shares), 0))
    closed = n == m and (log_weights[:n, m] <= LOG_ZERO).all()
    row_moves = _disjoint(rng, sparse.triu(roots @ roots.T, 1), offset=0)
    if closed:
        first = linear_sum_assignment(pairs, maximize=True)[1]
    else:
        first = np.where(pairs.max(axis=1) > np.log(0.6), pairs.argmax(axis=1), m)
    column_moves = [] if closed else _disjoint(rng, sparse.triu(roots.T @ roots, 1), offset=0)
    links = [] if closed else _disjoint(rng, roots, offset=n)

    partners = np.tile(first, (_CHAINS, 1))
    draws = []
    for _ in range(_BURN_IN + _DRAWS):
        for index in rng.integers(_ROUNDS, size=_STEPS):
            _swap(rng, log_weights, partners, *row_moves[index])
            if not closed:
                owners = _inverse(partners, m)
                _swap(rng, log_weights.T, owners, *column_moves[index])
                partners = _inverse(owners, n)
                _toggle(rng, log_weights, partners, owners, *links[index])
        draws.append(partners.copy())
    return np.concatenate(draws[_BURN_IN:])


def _disjoint(rng: np.random.Generator, affinities: Any, offset: int) -> list[tuple]:
    """Random sets of entries with no end in common, favouring large ones. Columns count from `offset`."""
    entries = sparse.coo_array(affinities)
    rows, columns = entries.coords
    sets = []
    for _ in range(_ROUNDS):
        # Each entry starts a timer, and is chosen if its own runs out first at both of its ends.
        times = rng.exponential(size=entries.nnz) / entries.data
        soonest = np.full(offset + max(affinities.shape), np.inf)
        np.minimum.at(soonest, rows, times)
        np.minimum.at(soonest, offset + columns, times)
        chosen = (times == soonest[rows]) & (times == soonest[offset + columns])
        sets.append((rows[chosen], columns[chosen]))
    return sets


def _accepted(rng: np.random.Generator, gain: np.ndarray) -> np.ndarray:
    # Barker's rule. Metropolis' own would always swap two equal states, and so go round in step.
    return rng.logistic(size=gain.shape) < gain


def _swap(
    rng: np.random.Generator,
    log_weights: np.ndarray,
    partners: np.ndarray,
    one: np.ndarray,
    other: np.ndarray,
) -> None:
    """Offer each two rows one another's partners."""
    mine, theirs = partners[:, one], partners[:, other]
    gain = (log_weights[one, theirs] - log_weights[one, mine]) + (
        log_weights[other, mine] - log_weights[other, theirs]
    )
    swapped = _accepted(rng, gain)
    partners[:, one] = np.where(swapped, theirs, mine)
    partners[:, other] = np.where(swapped, mine, theirs)


def _toggle(
    rng: np.random.Generator,
    log_weights: np.ndarray,
    partners: np.ndarray,
    owners: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Offer to join each row and column that are both alone, or to part them if they are a pair."""
    n, m = (length - 1 for length in log_weights.shape)
    now = partners[:, rows]
    free = (now == columns) | (now == m) & (owners[:, columns] == n)
    gain = log_weights[rows, columns] - log_weights[rows, m] - log_weights[n, columns]
    joined = _accepted(rng, np.broadcast_to(gain, now.shape))
    partners[:, rows] = np.where(free, np.where(joined, columns, m), now)


def _inverse(partners: np.ndarray, others: int) -> np.ndarray:
    """The same pairings, from the side of the `others`."""
    size = partners.shape[1]
    inverse = np.full((len(partners), others + 1), size)
    np.put_along_axis(inverse, partners, np.arange(size)[None], axis=1)
    return inverse[:, :others]
