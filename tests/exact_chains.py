"""Exact figures of Metropolis-Hastings kernels on N(0, 1), from their transition matrices."""

import numpy as np
from scipy.stats import norm

POINTS = np.linspace(-6.5, 6.5, 1301)
MASS = norm.pdf(POINTS) / norm.pdf(POINTS).sum()


def transitions(slope, sd):
    """Of proposals from N(slope x, sd)."""
    flow = MASS[:, None] * norm.pdf(POINTS, slope * POINTS[:, None], sd) * (POINTS[1] - POINTS[0])
    moves = np.minimum(flow, flow.T) / MASS[:, None]
    return moves + np.diag(1 - moves.sum(1))


def random_walk(scale):
    return transitions(1, scale)


def hmc(step, count):
    one = [[1 - step**2 / 2, step], [step**3 / 4 - step, 1 - step**2 / 2]]
    slope, sd = np.linalg.matrix_power(one, count)[0]
    return transitions(slope, abs(sd))


def ess(matrix, lags=1500):
    moved, total = POINTS, -1.0
    for _ in range(lags):
        total, moved = total + 2 * MASS @ (POINTS * moved), matrix @ moved
    return 1 / total


def squared_jump(matrix):
    return MASS @ (matrix * (POINTS - POINTS[:, None]) ** 2).sum(1)


def after(steps, start, function):
    """The mean of `function` over the first `steps` draws, from N(start, 0.5)."""

    def of_matrix(matrix):
        share, total = norm.pdf(POINTS, start, 0.5) * (POINTS[1] - POINTS[0]), 0
        for _ in range(steps):
            share = share @ matrix
            total += share @ function(POINTS) / steps
        return total

    return of_matrix


def slope(statistic, kernel, at, step=1e-3):
    return (statistic(kernel(at + step)) - statistic(kernel(at - step))) / (2 * step)
