"""Optional packages, imported when first needed."""

import importlib
from typing import Any


def optional(module: str, extra: str) -> Any:
    """The module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {module.partition(".")[0]}. Install it: pip install "jaxmc[{extra}]"',
            name=error.name,
        ) from error
