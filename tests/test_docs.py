"""The code in the README and the docs runs. A block fenced as `py` needs a cluster."""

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


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_pages_code_runs(path, tmp_path):
    code = "import lens_probes as lp\n" + "\n".join(BLOCK.findall(path.read_text("utf-8")))
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
