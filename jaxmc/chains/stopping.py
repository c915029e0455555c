"""When a run to an ESS looks at its draws, and when it has enough."""

import math
from typing import NamedTuple

from jaxmc.chains.request import FIRST_DRAWS
from jaxmc.diagnostics.health import GOOD_RHAT
from jaxmc.draws.chains import Checkup

_MOST_GROWTH = 8
_MOST_GROWTH_IF_SLOW = 1.3
_WATCHED_ENTRIES = 2
# Keeping about four draws per effective draw loses only a few percent of the information.
_DRAWS_PER_EFFECTIVE_DRAW = 4
_CHAINS_AT_GOOD_RHAT = 256
_HOPELESS_AFTER = 1000


class Outlook(NamedTuple):
    """What one check hands to the next."""

    goal: int  # The steps per chain at which that is due.
    ess: float = 0.0
    watched: tuple[int, ...] = ()  # The slowest entries, once nothing else is amiss.


def first_outlook(wanted: int, chains: int) -> Outlook:
    return Outlook(max(FIRST_DRAWS, math.ceil(max(wanted / 6, 1000) / chains)))


def next_outlook(last: Outlook, checkup: Checkup, is_slow: bool) -> tuple[Outlook, float] | None:
    """And the ESS so far; or None if there is enough, or no hope of it."""
    wanted, chains = int(checkup.report.wanted_ess), checkup.chains

    def growth(shortfall: float) -> float:
        # A projection from few draws is pessimistic, so a long way is covered in two goes.
        projected = 1.05 * shortfall if shortfall < 2.5 else shortfall / 1.5
        # Slow chains' ESS moves in jumps, and beside their steps a check costs little.
        return min(projected, _MOST_GROWTH_IF_SLOW if is_slow else _MOST_GROWTH)

    def after(factor: float) -> int:
        return math.ceil(checkup.steps * factor)

    # Examining every entry can cost as much as drawing, so ask the slowest few first.
    if last.watched and (ess := checkup.ess_among(list(last.watched))) < wanted:
        return last._replace(goal=after(growth(wanted / ess))), ess
    if not checkup.is_measurable:
        return None
    ess = checkup.smallest_ess
    if any(checkup.unconverged()):
        stalled = ess < 1.2 * last.ess and ess < 10 * chains
        if stalled and checkup.steps >= _HOPELESS_AFTER:
            return None
        return Outlook(after(max(2, growth(wanted / ess))), ess), ess
    # R-hat is about 1 + 1 / (ESS per chain), which very many chains need not each reach.
    rhat_excess = min(0.05, (GOOD_RHAT - 1) * max(1, chains / _CHAINS_AT_GOOD_RHAT))
    shortfall = max(wanted / ess, (checkup.largest_rhat - 1) / rhat_excess)
    if shortfall <= 1:
        return None
    return Outlook(after(growth(shortfall)), ess, checkup.slowest(_WATCHED_ENTRIES)), ess


def spare_thinning(length: int, chains: int, ess: float) -> int:
    """By how much to thin draws that are far more than their ESS."""
    spare = length * chains / ess / _DRAWS_PER_EFFECTIVE_DRAW
    return max(1, min(int(spare), length // FIRST_DRAWS))
