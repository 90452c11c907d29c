"""The code in the README, the docs and the lessons runs. A block fenced as `py` needs a cluster."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.docs
ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(path.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def only_built_in_data(monkeypatch):
    monkeypatch.delenv("LENS_PROBES_DATA", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_lesson_runs_and_its_solutions_pass_its_checks(path, tmp_path):
    import nbclient
    import nbformat

    notebook, cells = nbformat.read(path, 4), []
    assert len(notebook.cells) < 40 and "pip install" in notebook.cells[0].source
    for cell in notebook.cells:
        cells.append(cell)
        if cell.source.startswith("<details>"):  # Run the solution, then the check above it again.
            solved = BLOCK.search(cell.source)[1] + cells[-2].source
            cells.append(nbformat.v4.new_code_cell(solved, metadata={"tags": ["solved"]}))
    notebook.cells = cells
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    nbformat.write(notebook, tmp_path / path.name)
    solved = [cell for cell in cells if "solved" in cell.metadata.get("tags", ())]
    assert solved and all("Right" in str(cell.outputs) for cell in solved)
    assert any(
        "application/vnd.plotly.v1+json" in output.get("data", {})
        for cell in cells
        for output in cell.get("outputs", ())
    )


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_pages_code_runs(path, tmp_path):
    code = "import lens_probes as lp\n" + "\n".join(BLOCK.findall(path.read_text("utf-8")))
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
