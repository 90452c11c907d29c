"""The list of commands. The imports inside their functions keep PyTorch and pandas out of --help."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import lens_probes as lp
from lens_probes.cli import checks, heads, readouts, running, studies
from lens_probes.cli import options as o
from lens_probes.cli.groups import Loading

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def top(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the version.")] = False,
) -> None:
    """Ablate attention heads, read every layer, and compare with pruned weights."""
    if version or context.invoked_subcommand is None:
        print(f"lens-probes {lp.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def demo(
    model: o.ModelName = "openai-community/gpt2", out: o.Out = None, device: o.Device = None
) -> None:
    """A tour on built-in data: heads, the lens, pruning and pathways. A minute or two on a laptop."""
    from lens_probes.cli import demo

    folder = out or Path("out", "demo")
    running.check_output(folder, [section.heading for section in demo.SECTIONS[1:]])
    results = demo.demo(Loading(device=device).load(model))
    running.write(results, folder, f"lens_probes on {model}", **demo.report_options(results))


app.command()(checks.check)
app.command()(checks.preview)
app.command()(readouts.lens)
app.command()(readouts.evaluate)
app.command()(readouts.prune)
app.command()(heads.heads)
app.command()(studies.compare)
app.command()(studies.removal)
app.command()(studies.pathways)
app.command()(studies.run)
