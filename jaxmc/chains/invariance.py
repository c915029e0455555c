"""A test that a kernel leaves a distribution as it is."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import scipy

from jaxmc.chains.drivers import enter
from jaxmc.chains.runner import Runner
from jaxmc.compilation import usual_promotion
from jaxmc.draws.draws import Draws
from jaxmc.failure import real_number, whole_number
from jaxmc.kernels.base import visible
from jaxmc.kernels.user import adopt
from jaxmc.model.data import as_arrays
from jaxmc.randomness import as_key
from jaxmc.trees import Key, PyTree, entry_name, list_names, named_leaves

_FEWEST_DRAWS = 100
_MOST_PAIRED = 200


@dataclass(frozen=True, repr=False)
class KernelCheck:
    passed: bool
    drifted: list[str]  # The entries that a failed test involves, the worst first.
    p_value: float  # Corrected for the number of tests.
    false_alarm: float
    moved: float  # The share of draws that the kernel changed.
    message: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message


@usual_promotion()
def check_kernel(
    key: Key, kernel: Any, exact_draws: PyTree, *, num_steps: int = 20, false_alarm: float = 1e-4
) -> KernelCheck:
    """Run one chain from each exact draw, and test that their distribution has not changed.

    `exact_draws` is a `Draws`, or a position with a leading axis, of independent draws. A valid
    kernel fails with a probability of about `false_alarm` or less. With 10,000 draws, a shift of
    0.1 sd shows.
    """
    num_steps = whole_number("num_steps", num_steps)
    if not 0 < real_number("false_alarm", false_alarm) < 1:
        raise ValueError(f"false_alarm must be between 0 and 1, got {false_alarm}.")
    start = _as_positions(exact_draws)
    states = jax.vmap(adopt(kernel).init)(start)
    kernel, chains = enter(as_key(key), kernel, states)
    before = jax.tree.map(np.asarray, visible(chains.states)[0])
    runner, tests = Runner(kernel, chains, 1), []
    blocks = runner.split(chains)
    # A fault that a second step undoes shows only after the first.
    for steps in filter(None, (1, num_steps - 1)):
        out = jax.tree.map(
            lambda x: np.empty((*x.shape[:-1], 1, x.shape[-1]), x.dtype), visible(chains.states)
        )
        blocks, _ = runner.fill(kernel, blocks, out, steps, steps, 0)
        after = jax.tree.map(lambda x: x[..., 0, :], out[0])
        tests += _compare(before, after)

    tests.sort(key=lambda test: -test[0])
    corrected = [
        min(2 * float(scipy.special.ndtr(-score)) * len(tests), 1) for score, _, _ in tests
    ]
    failed = [test for test, p in zip(tests, corrected, strict=True) if p < false_alarm]
    drifted = list(dict.fromkeys(name for _, _, names in failed for name in names))
    moved = (_rows(before) != _rows(after)).any(0)
    if failed:
        score, what, names = failed[0]
        message = (
            f"The kernel changes the distribution of {list_names(drifted)}. Most clearly, "
            f"the {what} of {' and '.join(names)} moved by {score:.1f} standard errors. Look for "
            "a missing Hastings term or Jacobian, a wrong conditional, or draws that are not exact."
        )
    else:
        message = (
            f"No drift in {len(moved):,} draws after {num_steps} steps, at a false-alarm rate "
            f"of {false_alarm:g}. The kernel moved {moved.mean():.0%} of them."
        )
    return KernelCheck(not failed, drifted, corrected[0], false_alarm, float(moved.mean()), message)


def _as_positions(draws: PyTree) -> PyTree:
    if isinstance(draws, Draws):
        draws = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), draws.of_parameters().values)
    draws = as_arrays(draws)
    shapes = {name: leaf.shape for name, leaf in named_leaves(draws)}
    counts = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(counts) != 1 or counts.pop() < _FEWEST_DRAWS:
        raise ValueError(
            f"exact_draws needs one leading axis of at least {_FEWEST_DRAWS} draws on every "
            f"leaf; got shapes {shapes}."
        )
    return draws


def _rows(position: PyTree) -> np.ndarray:
    """`(entry, draw)`, from leaves whose last axis runs over draws."""
    return np.concatenate([x.reshape(-1, x.shape[-1]) for x in jax.tree.leaves(position)])


def _compare(before: PyTree, after: PyTree) -> list[tuple[float, str, list[str]]]:
    """For each feature: its mean change in standard errors, what it is, and of which entries."""
    names = [
        entry_name(name, leaf.shape[:-1], i)
        for name, leaf in named_leaves(before)
        for i in range(leaf[..., 0].size)
    ]
    rows = np.stack([_rows(before), _rows(after)], axis=1)
    if len(broken := np.flatnonzero(~np.isfinite(rows[:, 1]).all(1))):
        return [(np.inf, "share of finite values", [names[i]]) for i in broken]
    # Ranks give every feature light tails, whatever the distribution.
    shares = np.stack([_shares(row) for row in rows])
    z = scipy.special.ndtri(shares)
    features = {"centre": z, "spread": z**2, "skew": z**3 - 3 * z, "peak": np.exp(-2 * z**2)}
    features |= {"lower tail": shares < 0.02, "upper tail": shares > 0.98}
    tests = [
        (_score(f[i, 1] - 1.0 * f[i, 0]), what, [name])
        for what, f in features.items()
        for i, name in enumerate(names)
    ]
    # Pairs catch a kernel that keeps every marginal and loses their dependence.
    for what, f in {"correlation": z, "joint spread": abs(z) - np.sqrt(2 / np.pi)}.items():
        for i, name in enumerate(names):
            later = slice(i + 1, None if len(names) <= _MOST_PAIRED else i + 3)
            changes = f[i, 1] * f[later, 1] - f[i, 0] * f[later, 0]
            tests += [
                (_score(c), what, [name, n]) for c, n in zip(changes, names[later], strict=True)
            ]
    return tests


def _shares(x: np.ndarray) -> np.ndarray:
    """Each value's mid-rank among all of them, as a share."""
    _, where, counts = np.unique(x, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / x.size)[where].reshape(x.shape)


def _score(changes: np.ndarray) -> float:
    """Self-normalized, so that a few changed draws cannot make it large."""
    return float(abs(changes.sum()) / np.sqrt(changes @ changes + 1e-12))
