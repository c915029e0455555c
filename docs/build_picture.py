"""Draw the README's picture: python docs/build_picture.py"""

from pathlib import Path

import jax
import matplotlib.pyplot as plt

import jaxmc as mc
from jaxmc.examples import bioassay


def main() -> None:
    key, target = jax.random.key(0), bioassay.target()
    chains, grid = mc.sample(key, target, num_chains=4096, num_draws=100), mc.grid(target)
    laplace = mc.laplace(target).draws(key, 200_000)
    figure, axes = plt.subplots(
        1, 3, figsize=(13, 3.4), width_ratios=[4, 3, 3], layout="constrained"
    )
    mc.plot.trace(chains, "alpha", ax=axes[0], worst=2)
    mc.plot.contours(grid, ax=axes[1])
    mc.plot.compare({"grid": grid, "chains": chains, "Laplace": laplace}, "beta", ax=axes[2])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).with_name("bioassay.png"), dpi=110)


if __name__ == "__main__":
    main()
