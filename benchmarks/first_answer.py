"""One library's first answer, for `first_call.py` to time. Each imports only what it needs."""

import sys
import time


def of_jaxmc(name, posteriordb, key):
    import jaxmc as mc

    if name.startswith("numpyro."):
        target = mc.Target.from_numpyro(numpyro_model(name))
    else:
        target = mc.Target(*load(name, posteriordb))
    draws = mc.sample(key, target)
    return draws.values, lambda values: values


def of_numpyro(name, posteriordb, key, dense):
    from numpyro.infer import MCMC, NUTS

    options = {"num_warmup": 500, "num_samples": 1000, "progress_bar": False}
    if name.startswith("numpyro."):
        run = MCMC(NUTS(numpyro_model(name), dense_mass=dense), **options)
        run.run(key)
        return run.get_samples(group_by_chain=True), lambda values: values

    # NumPyro is handed a ready density and start, so it does none of its usual model tracing.
    import jax
    import numpy as np

    import jaxmc as mc

    target = mc.Target(*load(name, posteriordb))
    kernel = NUTS(potential_fn=lambda x: -target.unconstrained_log_density(x), dense_mass=dense)
    run = MCMC(kernel, **options)
    run.run(key, init_params=np.random.default_rng(0).uniform(-2, 2, target.space.size))
    constrain = jax.vmap(jax.vmap(lambda x: target.space.constrain(x)[0]))
    return run.get_samples(group_by_chain=True), constrain


def numpyro_model(name):
    import numpyro_models

    return getattr(numpyro_models, name.removeprefix("numpyro."))


def load(name, posteriordb):
    import posteriors

    return posteriors.load(name, posteriordb)


def main(library, name, posteriordb, output):
    import jax
    import numpy as np

    arguments = name, posteriordb, jax.random.key(0)
    values, finish = (
        of_jaxmc(*arguments) if library == "jaxmc" else of_numpyro(*arguments, library == "dense")
    )
    jax.block_until_ready(values)
    print(time.time())
    np.savez(output, **finish(values))


if __name__ == "__main__":
    main(*sys.argv[1:])
