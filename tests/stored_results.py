"""One small result of every kind, and the call whose checkpoint is in stored/.

python tests/stored_results.py NAME writes them to NAME.zip in the present format. Those of an
earlier format are never written again: they show that later releases still read it.
"""

import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from helpers import KEY, of_x

import jaxmc as mc

GAMMA = of_x(lambda x: 2 * jnp.log(x) - 2 * x, mc.positive())
PROPOSAL = {"x": mc.dist.Gamma(1, 0.5)}
MIXED = mc.Target(
    lambda p: jnp.log(p["w"]).sum() - (p["u"] - p["k"]) ** 2,
    {"w": mc.simplex(2), "u": mc.interval(0, 2), "k": mc.discrete([0, 1])},
)


def resumable(path, num_draws):
    return mc.sample(KEY, GAMMA, num_chains=8, num_draws=num_draws, thin=2, checkpoint=path)


def _chains(**options):
    return mc.sample(KEY, GAMMA, num_chains=8, num_draws=40, **options)


def _doubled(position):
    return {"x": 2 * position["x"]}


RESULTS = {
    "chains": _chains,
    "thinned": lambda: _chains(thin=2),
    "nothing_kept": lambda: _chains(keep=()),
    "mapped": lambda: _chains().map(_doubled),
    "reweighted": lambda: _chains().reweight(of_x(lambda x: jnp.log(x) - 2 * x, mc.positive())),
    "direct": lambda: mc.direct(KEY, {"x": mc.dist.Poisson(3.0)}, 50),
    "importance": lambda: mc.importance(KEY, GAMMA, PROPOSAL, num_draws=300),
    "rejection": lambda: mc.rejection(KEY, GAMMA, PROPOSAL, num_draws=50),
    "laplace": lambda: mc.laplace(GAMMA).draws(KEY, 50),
    "smc": lambda: mc.smc(KEY, GAMMA, PROPOSAL, num_particles=256),
    "abc": lambda: mc.abc(KEY, PROPOSAL, lambda _, p: p["x"], 1.0, num_simulations=2000),
    "grid": lambda: mc.grid(GAMMA, points=64),
    "mixed_grid": lambda: mc.grid(MIXED, {"u": (0, 2)}, 9, "simpson"),
    "resampled": lambda: mc.grid(GAMMA, points=64).resample(KEY, 50),
}


def figures(draws):
    summary = draws.summary()
    columns = {heading: column.tolist() for heading, column in summary.columns.items()}
    sums = [float(np.sum(x)) for x in jax.tree.leaves((draws.values, draws.stats))]
    return {"names": summary.names, "columns": columns, "sums": sums}


if __name__ == "__main__":
    warnings.simplefilter("ignore", mc.InferenceWarning)
    with tempfile.TemporaryDirectory() as work:
        results = {name: make() for name, make in RESULTS.items()}
        for name, draws in results.items():
            draws.save(Path(work, name))
        results["checkpoint"] = resumable(Path(work, "checkpoint"), 40)
        Path(work, "figures.json").write_text(
            json.dumps({name: figures(draws) for name, draws in results.items()})
        )
        shutil.make_archive(sys.argv[1], "zip", work)
