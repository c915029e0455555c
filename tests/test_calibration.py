"""benchmarks/calibration.py, at a smaller size."""

import runpy
from pathlib import Path

from helpers import KEY, STANDARD_ERRORS
from scipy import stats

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "calibration.py"))


def most_alarms(count):
    """The share that a rate of one in a hundred passes only once in a thousand times."""
    return stats.binom.ppf(0.999, count, 0.01) / count


def test_ranks_are_uniform_over_simulated_data_sets():
    p_values, alarms = SCRIPT["calibration"](KEY, 300)
    assert min(p_values.values()) > 1e-4
    assert alarms <= most_alarms(300)


def test_errors_cover_with_automatic_stopping():
    covered, count, alarms = SCRIPT["coverage"](
        KEY, 100, *SCRIPT["known_posteriors"]()["hierarchical"]
    )
    assert abs(covered - 0.95) < STANDARD_ERRORS * (0.95 * 0.05 / count) ** 0.5
    assert alarms <= most_alarms(100)
