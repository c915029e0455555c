"""One of the two processes of test_devices.py: python one_host.py PORT NUMBER DIRECTORY"""

import sys
from pathlib import Path

import jax

port, number, directory = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
jax.distributed.initialize(
    f"127.0.0.1:{port}", 2, number, coordinator_bind_address=f"127.0.0.1:{port}"
)

import numpy as np  # noqa: E402
import pytest  # noqa: E402
from helpers import KEY, assert_identical, gaussian  # noqa: E402

import jaxmc as mc  # noqa: E402
from jaxmc.chains import checkpoint  # noqa: E402

mesh = jax.make_mesh((jax.device_count(),), ("chains",))
target = gaussian([1, 2, 3], np.diag([0.1, 1, 10]))
checkpoint.SECONDS_BETWEEN_SAVES = (0, 0)

results = {"converged": mc.sample(KEY, target, num_chains=101, ess=30_000, mesh=mesh)}
options = {"num_chains": 1024, "thin": 4, "mesh": mesh}
results["thinned"] = mc.sample(KEY, target, num_draws=100, **options)
mc.sample(KEY, target, num_draws=50, checkpoint=directory / "run", **options)
resumed = mc.sample(KEY, target, num_draws=100, checkpoint=directory / "run", **options)
assert_identical(resumed, results["thinned"])
proposal = {"x": mc.dist.Normal([1, 2, 3], [0.2, 2, 20])}
results["weighted"] = mc.importance(KEY, target, proposal, num_draws=50_000, mesh=mesh)
with pytest.raises(ValueError, match="same call"):
    mc.sample(jax.random.key(number), target, num_draws=100, **options)
for name, draws in results.items():
    draws.save(directory / f"{name}{number}")
