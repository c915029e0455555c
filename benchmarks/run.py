"""Time every public method beside its fastest peer, and list the ratios with the worst first.

python benchmarks/run.py path/to/posteriordb [--mode quick|gpu] [part of a name ...]
"""

import argparse
import importlib
import math
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
from measure import Mode, log

SUITES = ["sampling", "first_call", "nuts", "kernels", "approximate", "integration", "results"]
SUITES += ["diagnostics", "distributions", "exact"]
# For each suite, the seconds after which it begins no more cases.
BUDGETS = {
    "full": dict.fromkeys(SUITES, math.inf),
    "quick": dict.fromkeys(SUITES, 20),
    "gpu": {"sampling_on_gpu": 400} | dict.fromkeys(SUITES[3:], 8),
}


def run_suite(suite, mode, parts, budget):
    warnings.simplefilter("ignore")
    rows, deadline = {}, time.monotonic() + budget
    for name, measure in importlib.import_module(suite).cases(mode):
        if any(part in f"{suite} {name}" for part in parts):
            rows[suite, name] = measure()
            log(line(suite, name, rows[suite, name]))
            if time.monotonic() > deadline:
                log(f"The rest of {suite} is left out for time.")
                break
    return rows, f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


def line(suite, name, row):
    def pair(figures, unit=1):
        return ", ".join(f"{x / unit:.3g}" for x in figures if not math.isnan(x))

    ratio = f"{row.ratio:.2f}x" if row.is_right else "WRONG"
    cells = ratio, suite, name, row.peer, pair(row.seconds), pair(row.first_call)
    return f"| {' | '.join(cells)} | {pair(row.memory, 1e6)} |"


def report(rows):
    print("| Ratio | Suite | Call | Fastest peer | Seconds: ours, its | First call | Peak MB |")
    print("|---" * 7 + "|")
    for key, row in sorted(rows.items(), key=lambda item: (item[1].is_right, item[1].ratio)):
        print(line(*key, row))
    print(
        "\n| Suite | Cases | Geometric mean | Range | Slower than the peer |\n" + "|---" * 5 + "|"
    )
    for suite in dict.fromkeys(suite for suite, _ in rows):
        ratios = [row.ratio for (own, _), row in rows.items() if own == suite]
        mean = statistics.geometric_mean([x for x in ratios if 0 < x < math.inf] or [math.nan])
        spread, slower = f"{min(ratios):.2g}x to {max(ratios):.3g}x", sum(x < 1 for x in ratios)
        print(f"| {suite} | {len(ratios)} | {mean:.1f}x | {spread} | {slower} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb")
    parser.add_argument("parts", nargs="*", default=[""])
    parser.add_argument("--mode", choices=BUDGETS, default="full")
    parser.add_argument("--suite", action="append", choices=[*SUITES, "sampling_on_gpu"])
    options = parser.parse_intermixed_args()
    mode, budgets, rows = (
        Mode(options.posteriordb, options.mode != "full"),
        BUDGETS[options.mode],
        {},
    )
    # A process for each suite frees its programs and its memory.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for suite in options.suite or budgets:
            job = suite, mode, options.parts, budgets.get(suite, 0)
            more, machine = pool.submit(run_suite, *job).result()
            rows |= more
    print(machine, end="\n\n")
    report(rows)
    raise SystemExit(not all(row.is_right for row in rows.values()))


if __name__ == "__main__":
    main()
