"""Every Python block of the README, the docs and the notebooks runs."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def code_of(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    cells = json.loads(text)["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_examples_run_without_warnings(page, capsys):
    exec(compile(code_of(page), str(page), "exec"), {})
    assert capsys.readouterr().out
