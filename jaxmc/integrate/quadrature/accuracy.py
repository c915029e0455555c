"""How far a grid can be trusted: from a coarser one, and from the mass near its edges."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.diagnostics import weighted
from jaxmc.diagnostics.columns import Array
from jaxmc.draws.entries import COARSEST_POSITION, rounded_density, rounded_position
from jaxmc.integrate.quadrature.axes import Axis, Bounded, Listed
from jaxmc.integrate.quadrature.sweep import Grid, Sums

_EDGE_SLABS = 32
_MOST_CUT = 1e-3
_MOST_CUT_VARIANCE = 0.02
_LARGEST_DISAGREEMENT = 0.03
_HEAVIEST_CELL = 0.45
_MOST_BESIDE_FAILURE = 1e-2


class Margin(NamedTuple):
    """Figures of one axis, or of all along a first axis."""

    mean: Array
    sd: Array
    shift: Array  # Of the mean, on the coarser grid.
    stretch: Array  # Of the sd.
    heaviest: Array  # The largest share of one cell; zero for a discrete axis.
    cut: Array  # The shares of the mass and of the variance beyond each end, as (kind, end).
    ends: Array


class Accuracy(NamedTuple):
    log_evidence: Array
    evidence_change: Array
    beside_failure: Array
    margins: Margin

    @property
    def rounding(self) -> Array:
        return np.finfo(self.log_evidence.dtype).eps * (abs(self.log_evidence) + 10)

    @property
    def cut_shift(self) -> Array:
        """A bound on what the mass beyond the edges would do to a mean, in sds."""
        return ((self.margins.cut[:, 0] * self.margins.cut[:, 1]) ** 0.5).sum()

    @property
    def evidence_error(self) -> Array:
        return abs(self.evidence_change) + self.margins.cut[:, 0].sum() + self.rounding

    def disagreement(self) -> np.ndarray:
        """For each axis, in its sds; on the host."""
        margins = self.margins
        moved = np.maximum(abs(margins.shift), abs(margins.stretch) / 2)
        unit = np.where(margins.sd > 0, margins.sd, np.inf).astype(float)
        return np.maximum(moved / unit, abs(self.evidence_change))

    def is_resolved(self, tolerance: float) -> bool:
        """Or beyond what more points could mend."""
        if not self.rounding < tolerance:
            return True
        is_cut = self.margins.cut[:, 1].max() > _MOST_CUT_VARIANCE  # Then moments never settle.
        change = abs(self.evidence_change) if is_cut else self.disagreement().max()
        return bool(change < tolerance and self.margins.heaviest.max() < _HEAVIEST_CELL)

    def problems(self, grid: Grid) -> Iterator[str]:
        margins = self.margins

        def named(mask: np.ndarray) -> str:
            return grid.target.space.named(mask) if mask.any() else ""

        if self.beside_failure * max(grid.counts) > _MOST_BESIDE_FAILURE:
            yield (
                "The log-density is NaN or +inf at points beside the posterior's mass, which got "
                "no weight. Where the density is zero, return -inf or declare the bound; else "
                "mend the overflow."
            )
        is_cut = (margins.cut[:, 0] > _MOST_CUT) | (margins.cut[:, 1] > _MOST_CUT_VARIANCE)
        for i, end in zip(*is_cut.nonzero(), strict=True):
            yield _edge_problem(
                grid.target.space.coordinate_names()[i],
                grid.axes[i],
                end,
                margins.ends[i, end],
                margins.cut[i, 0, end],
            )
        yield from rounded_density(self.log_evidence)
        # One cell with all the mass has no spread, which says nothing about rounding.
        is_spread = (margins.heaviest > 0) & (margins.heaviest < _HEAVIEST_CELL)
        coarse = np.spacing(abs(margins.mean)) > COARSEST_POSITION * margins.sd
        yield from rounded_position(named(coarse & is_spread))
        if spiked := named(margins.heaviest > _HEAVIEST_CELL):
            yield (
                f"One cell holds {margins.heaviest.max():.0%} of the mass of {spiked}, so the peak "
                "falls between points. Narrow the bounds, leave them out, or raise points."
            )
        elif not is_cut.any() and not (moved := self.disagreement()).max() <= _LARGEST_DISAGREEMENT:
            yield (
                f"A coarser grid differs by up to {moved.max():.2g} in the log evidence or in sds "
                f"of {named(~(moved < moved.max() / 2))}, so a peak or a ridge may fall between "
                "points. Raise points, or centre the predictors if parameters are correlated."
            )


def assess(grid: Grid, sums: Sums, coarse: Grid, coarse_sums: Sums) -> Accuracy:
    jobs = zip(grid.axes, sums.marginals, coarse.axes, coarse_sums.marginals, strict=True)
    margins = jax.tree.map(lambda *rows: jnp.stack(rows), *(_margin(*job) for job in jobs))
    return Accuracy(
        sums.log_total, coarse_sums.log_total - sums.log_total, sums.beside_failure, margins
    )


def _margin(axis: Axis, mass: jax.Array, coarse: Axis, coarse_mass: jax.Array) -> Margin:
    values, coarse_values = (a.points(jnp.arange(a.count))[0].astype(float) for a in (axis, coarse))
    mean, sd = weighted.spread(values, mass)
    coarse_mean, coarse_sd = weighted.spread(coarse_values, coarse_mass)
    changes, ends = (coarse_mean - mean, coarse_sd - sd), values[np.array([0, -1])]
    if isinstance(axis, Listed):
        return Margin(mean, sd, *changes, jnp.zeros(()), jnp.zeros((2, 2)), ends)
    values, mass, centre, unit = jax.lax.stop_gradient((values, mass, mean, sd))
    variance = jnp.where(unit > 0, (jnp.sqrt(mass) * (values - centre) / unit) ** 2, 0)
    cut = _beyond(axis, jnp.stack([mass, variance]))
    if isinstance(axis, Bounded):
        ends = jnp.stack([axis.low, axis.high])
        cut *= jnp.stack([axis.low > axis.inner[0], axis.high < axis.inner[1]])
    return Margin(mean, sd, *changes, mass.max(), cut, ends)


def _beyond(axis: Axis, shares: jax.Array) -> jax.Array:
    """What lies past each end of each row, if it goes on falling as over the last two slabs."""
    length = -(-axis.count // _EDGE_SLABS)
    slabs = jnp.stack([shares[:, : 2 * length], shares[:, : -2 * length - 1 : -1]], axis=1)
    widths = axis.rule.weight(jnp.arange(2 * length)).reshape(2, length).sum(1)
    heights = slabs.reshape(len(shares), 2, 2, length).sum(-1) / widths
    outer, inner = heights[..., 0], heights[..., 1]
    rate = jnp.maximum(jnp.log(inner / outer) / widths.mean(), 1)
    # An empty last cell means that the density has ended.
    return jnp.where(slabs[..., 0] > 0, outer * jnp.exp(-rate * widths[0] / 2) / rate, 0)


def _edge_problem(name: str, axis: Axis, end: int, value: float, share: float) -> str:
    where = f"{('lower', 'upper')[end]} edge of {name}, at {value:.4g}"
    if isinstance(axis, Bounded):
        return (
            f"The grid cuts off the posterior at the {where}: roughly {min(share, 1):.2%} of the "
            "mass lies beyond. Widen its bounds, or leave them out; if the density ends there, "
            "declare that in the support."
        )
    if share > _MOST_CUT:
        return (
            f"Mass remains at the {where}, after the grid was widened. The posterior may be "
            "improper: check the priors. Or it has peaks too narrow for these points, or lies too "
            "close to a bound for these floats."
        )
    return (
        f"The tail at the {where}, is so heavy that the variance may be infinite, and the mean "
        "with it. Use quantiles and intervals."
    )
