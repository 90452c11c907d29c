"""The `lens-probes` command: arguments in, report out. It loads PyTorch only once a command runs."""

from __future__ import annotations

import io
import os
import sys
import warnings

from lens_probes.cli.commands import app


def main() -> None:
    """Run the command. An error is one line and a non-zero exit, unless LENS_PROBES_DEBUG is set."""
    for stream in (sys.stdout, sys.stderr):  # Redirected on Windows, they could not encode Δ.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", category=UserWarning, module="lens_probes")
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {message}\n"
    try:
        sys.exit(app(standalone_mode=False))
    except Exception as error:
        if os.environ.get("LENS_PROBES_DEBUG"):
            raise
        text = error.format_message() if hasattr(error, "format_message") else str(error)
        print("Error:", " ".join(text.split()) or type(error).__name__, file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
