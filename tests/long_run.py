"""A run that test_checkpoint.py kills: python long_run.py DIRECTORY MODE [FAULT NUMBER]"""

import itertools
import os
import resource
import signal
import sys

import jax
import numpy as np
from helpers import KEY, gaussian

import jaxmc as mc
from jaxmc.chains import checkpoint, collect

TARGET = gaussian([1, 2, 3], np.diag([0.1, 1, 10]))
# Slow enough that a run to an ESS thins its draws as it goes.
SLOW = mc.hmc(gaussian(), step_size=0.3, num_steps=1)
RUNS = {
    "fixed": lambda **on: mc.sample(KEY, TARGET, num_draws=60, thin=5, **on),
    "converged": lambda **on: mc.sample(KEY, SLOW, num_chains=64, ess=3000, **on),
}


def die_at(event, number):
    """Kill the process just before it raises this audit event, on the directory, so many times."""
    count = itertools.count(1)

    def hook(name, arguments):
        if name == event and sys.argv[1] in str(arguments[0]) and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def fill_the_disk_at(number):
    """From that save on, no file may hold more than a few bytes."""
    count, save = itertools.count(1), checkpoint.Checkpoint._write

    def limited(*arguments, **named):
        if next(count) == number:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        save(*arguments, **named)

    checkpoint.Checkpoint._write = limited


if __name__ == "__main__":
    directory, mode, *fault = sys.argv[1:]
    jax.config.update("jax_compilation_cache_dir", f"{directory}.compiled")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    checkpoint.SECONDS_BETWEEN_SAVES, collect._SECONDS_PER_CHUNK = (0, 0), 0.005
    if fault and fault[0] == "full":
        fill_the_disk_at(int(fault[1]))
    elif fault:
        die_at(fault[0], int(fault[1]))
    print(RUNS[mode](checkpoint=directory).mean())
