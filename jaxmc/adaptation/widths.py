"""Judge a metric by the draws that it whitens.

Warm-up learns from curvature, which understates the length of a bent ridge, and may turn the metric
along the ridge's middle and across its ends. The draws' plain sds can then do far better.
"""

import numpy as np

_ITERATIONS = 8


def widest(white: np.ndarray) -> float:
    """The largest sd of `(coordinate, draw, chain)` along any direction, within chains.

    Half the chains find the direction and half measure it, or noise would look wide.
    """
    white = white - white.mean(1, keepdims=True)
    finding, measuring = (white[..., half::2].reshape(len(white), -1) for half in (0, 1))
    direction = finding[:, abs(finding).max(0).argmax()]
    for _ in range(_ITERATIONS):
        direction = finding @ (direction @ finding)
        direction /= np.linalg.norm(direction)
    return float((direction @ measuring).std())
