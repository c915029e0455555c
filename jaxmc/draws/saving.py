"""Write a tree to one file, which is NumPy's zip of arrays."""

import os
import uuid
from typing import Any

import numpy as np

from jaxmc.encoding import encode
from jaxmc.failure import local_path
from jaxmc.trees import PyTree


def save(tree: PyTree, path: Any) -> None:
    """Whatever was at `path` stays there until the new file is whole."""
    path, arrays = local_path(path), encode(tree)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not an ordinary file. Give the name of one.")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
