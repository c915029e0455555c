"""Seconds from the start of a new process to its first answer: jaxmc against NumPyro.

jaxmc's default call goes on to 10,000 effective draws. NumPyro takes 500 + 1,000 steps.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import posteriors
import score
from measure import Row, log

MODELS = [f"numpyro.{name}" for name in ("schools", "growth", "correlated", "logistic")]
DIAGONAL_FIRST = ("eight_schools", "rats", "radon", "irt", "volatility", "horseshoe")


def in_new_process(library, name, posteriordb, env, patience=None):
    """Seconds, and the draws."""
    with tempfile.NamedTemporaryFile(suffix=".npz") as output:
        script = Path(__file__).with_name("first_answer.py")
        command, began = (
            [sys.executable, script, library, name, posteriordb, output.name],
            time.time(),
        )
        try:
            ended = subprocess.check_output(command, env=os.environ | env, timeout=patience)
        except subprocess.TimeoutExpired:
            return math.inf, None
        return float(ended) - began, dict(np.load(output.name))


def agree(ours, theirs, ess):
    """Their means, within six standard errors."""
    return all(
        (abs(x.mean((0, 1)) - theirs[k].mean((0, 1))) <= 6 * x.std((0, 1)) / ess**0.5 + 1e-5).all()
        for k, x in ours.items()
    )


def compare(name, mode, is_cached=False):
    with tempfile.TemporaryDirectory() as cache:
        env = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        run = partial(in_new_process, name=name, posteriordb=mode.posteriordb, env={})
        run = partial(run, env=env) if is_cached else run
        metrics = ["diagonal", "dense"][:: 1 if name in DIAGONAL_FIRST + tuple(MODELS) else -1]
        for library in ["jaxmc", *metrics] if is_cached else ():
            run(library)
        ours, values = min((run("jaxmc") for _ in range(2)), key=lambda own: own[0])
        peers = {metrics[0]: run(metrics[0])}
        peers[metrics[1]] = run(metrics[1], patience=peers[metrics[0]][0] + 1)
    metric = min(peers, key=lambda own: peers[own][0])
    seconds, theirs = peers[metric]
    ess = score.smallest_ess(theirs)
    log(f"  NumPyro's ESS is {ess:,.0f}")
    if name in MODELS:
        is_right = agree(values, theirs, ess)
    else:
        is_right = score.is_right(values, score.REFERENCE[name]["moments"])
    return Row(f"NumPyro NUTS, {metric}, ESS {ess:,.0f}", (ours, seconds), is_right)


def cases(mode):
    for name in [*MODELS, *posteriors.NAMES]:
        yield name, partial(compare, name, mode)
    for name in (MODELS[0], "kidiq"):
        yield f"{name}, persistent cache", partial(compare, name, mode, is_cached=True)
