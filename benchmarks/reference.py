"""Write the reference moments of the simulated posteriors, from long runs of NumPyro in float64.

python benchmarks/reference.py
"""

import json

import jax
import numpy as np
import posteriors
import score
from numpyro.infer import MCMC, NUTS

import jaxmc as mc

RUNS = {
    "logistic": (8000, {"dense_mass": True}),
    "volatility": (40_000, {"target_accept_prob": 0.9}),
    "horseshoe": (60_000, {"target_accept_prob": 0.99}),
}


def rounded(x):
    return np.vectorize(lambda number: float(f"{number:.4g}"))(x).tolist()


def reference(name):
    target, (count, options) = mc.Target(*posteriors.load(name, None)), RUNS[name]
    kernel = NUTS(potential_fn=lambda x: -target.unconstrained_log_density(x), **options)
    run = MCMC(kernel, num_warmup=1000, num_samples=count, progress_bar=False)
    run.run(jax.random.key(0), init_params=np.zeros(target.space.size))
    values = score.constrained(target, run.get_samples()[None])
    ess, diverged = score.smallest_ess(values), run.get_extra_fields()["diverging"].sum()
    return {
        "source": f"NumPyro NUTS, float64: {count:,} draws, ESS {ess:,.0f}, {diverged} divergences",
        "moments": {
            key: {"mean": rounded(x.mean((0, 1))), "sd": rounded(x.std((0, 1)))}
            for key, x in values.items()
        },
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    score.SIMULATED_PATH.write_text(json.dumps({name: reference(name) for name in RUNS}) + "\n")
