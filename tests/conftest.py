import gc

import jax
import numpy as np
import pytest

from jaxmc.compilation import make_room

# Tracing makes many short-lived objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000, 20, 100)

collect_ignore = ["on_four_devices.py", "one_host.py"]  # They need processes of their own.


@pytest.fixture(autouse=True)
def _room_to_compile():
    make_room()


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Runs a test in each of JAX's two modes."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def pyplot():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")
