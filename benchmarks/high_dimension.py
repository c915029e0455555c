"""A 2,000-dimensional Gaussian: scales over four orders of magnitude, five correlated directions.

python benchmarks/high_dimension.py
"""

import time

import jax
import numpy as np
import score

import jaxmc as mc

SIZE = 2000
STRETCH = np.array([30, 10, 5, 0.1, 0.03])


def log_density(p, data):
    z = p["x"] / data["scale"]
    z = z + data["basis"] @ ((1 / STRETCH - 1) * (z @ data["basis"]))
    return -z @ z / 2


def main():
    print("| Seed | Seconds | ESS | Worst mean, in sds | Worst sd |\n|---|---|---|---|---|")
    for seed in range(3):
        rng = np.random.default_rng(seed)
        scale = rng.permutation(np.logspace(-2, 2, SIZE))
        basis = np.linalg.qr(rng.normal(size=(SIZE, len(STRETCH)))).Q
        target = mc.Target(log_density, {"x": mc.real(SIZE)}, {"scale": scale, "basis": basis})
        began = time.perf_counter()
        x = np.asarray(mc.sample(jax.random.key(seed), target)["x"])
        seconds = time.perf_counter() - began

        values = {"x": x, "along": x / scale @ basis}
        truth = {
            "x": {"mean": 0, "sd": scale * np.sqrt(1 + basis**2 @ (STRETCH**2 - 1))},
            "along": {"mean": 0, "sd": STRETCH},
        }
        of_mean, of_sd = score.errors(values, truth)
        ess = score.smallest_ess(values)
        print(f"| {seed} | {seconds:.1f} | {ess:,.0f} | {of_mean:.3f} | {of_sd:.1%} |", flush=True)


if __name__ == "__main__":
    main()
