"""Every Python block of the README, the docs and the notebooks runs."""

import json
import re
import runpy
import socket
from pathlib import Path

import pytest
from helpers import output_of, python

import jaxmc as mc

ROOT = Path(__file__).parent.parent


def code_of(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    notebook = json.loads(text)
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    # The first cell sets a notebook's sizes, and its metadata has smaller ones.
    smaller = [f"{name} = {size}" for name, size in notebook["metadata"]["test_sizes"].items()]
    return "\n".join([cells[0], *smaller, *cells[1:]])


PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_examples_run_without_warnings(page, capsys, pyplot):
    exec(compile(code_of(page), str(page), "exec"), {})
    assert capsys.readouterr().out
    for number in pyplot.get_fignums():
        pyplot.figure(number).draw_without_rendering()


@pytest.mark.parametrize("page", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda page: page.name)
def test_notebooks_hold_their_pictures_and_no_errors(page):
    cells = json.loads(page.read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]


def test_the_script_for_many_hosts_runs_on_one(tmp_path):
    page = (ROOT / "docs" / "large-runs.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    alone = f"initialize({address!r}, 1, 0, coordinator_bind_address={address!r})"
    for old, new in {"initialize()": alone, "10**6": "256", "/shared": str(tmp_path)}.items():
        script = script.replace(old, new)
    output_of(python("-c", script))
    assert abs(mc.load(tmp_path / "draws.npz").sd() - 1).max() < 0.05


@pytest.mark.quick
def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
    assert builder["PAGE"].read_text(encoding="utf-8") == builder["text"]()


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
