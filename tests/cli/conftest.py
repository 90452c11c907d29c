import shlex
import sys

import pytest

from lens_probes.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the command in an empty folder. Returns its exit code, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)  # The command sets its own.

    def command(line):
        monkeypatch.setattr(sys, "argv", ["lens-probes", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit:
            main()
        output = capsys.readouterr()
        return exit.value.code or 0, output.out, output.err

    return command
