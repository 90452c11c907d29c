"""The commands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import lens_probes as lp
from lens_probes.cli import options as o
from lens_probes.cli import running
from lens_probes.cli.running import Job, listed, reporting

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_STANDARD = ["boolq,rte,winogrande,arc_challenge,openbookqa"]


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
    """A tour on built-in data: heads, the lens, pruning and pathways. A few minutes on a laptop."""
    from lens_probes.cli import demo

    folder = running.writable(out or Path("out", "demo"))
    running.write(demo.demo(lp.load_model(model, device=device)), folder, f"lens_probes on {model}")


@app.command()
@reporting
def lens(
    job: Job,
    *,
    task: o.Tasks = None,
    limit: o.Limit = None,
    column: o.Columns = None,
    template: o.Template = None,
    chat: o.Chat = False,
    heads: o.Ablate = None,
    ablation: o.Ablation = "zero",
    site: o.Site = "z",
    reference: o.Reference = None,
    prune: o.Prune = None,
    sparsity: o.Sparsity = "0.5",
    calibration: o.Calibration = "c4",
    samples: o.Samples = 128,
    length: o.Length = None,
    whole_answer: Annotated[
        bool, Option("--whole-answer", help="Score all of the answer's tokens.")
    ] = False,
) -> dict[str, Any]:
    """Read the answer off every layer, intact, with heads ablated, and pruned."""
    tasks = running.tasks(task or ["capitals"], limit, column, template, chat)
    edits = running.ablated(heads, ablation, site, reference, tasks)
    edits |= job.pruned(prune or (), sparsity, calibration, samples, length)
    scoring: Any = "whole_answer" if whole_answer else "first_token"
    return {"Logit lens": lp.logit_lens(job.model, tasks, edits, scoring=scoring, **job.options)}


@app.command()
@reporting
def evaluate(
    job: Job,
    *,
    task: o.Tasks = None,
    limit: o.Limit = None,
    column: o.Columns = None,
    template: o.Template = None,
    chat: o.Chat = False,
    heads: o.Ablate = None,
    ablation: o.Ablation = "zero",
    site: o.Site = "z",
    reference: o.Reference = None,
    prune: o.Prune = None,
    sparsity: o.Sparsity = "0.5",
    calibration: o.Calibration = "c4",
    samples: o.Samples = 128,
    length: o.Length = None,
) -> dict[str, Any]:
    """Score tasks zero-shot by lm-eval's rules: the five standard ones unless given."""
    tasks = running.tasks(task or _STANDARD, limit, column, template, chat)
    edits = running.ablated(heads, ablation, site, reference, tasks)
    edits |= job.pruned(prune or (), sparsity, calibration, samples, length)
    return {"Zero-shot scores": lp.evaluate(job.model, tasks, edits, **job.options)}


@app.command()
@reporting
def prune(
    job: Job,
    *,
    method: o.Prune = None,
    sparsity: o.Sparsity = "0.5",
    calibration: o.Calibration = "c4",
    samples: o.Samples = 128,
    length: o.Length = None,
    task: o.Tasks = None,
    limit: o.Limit = None,
    text: Annotated[
        str | None, Option(help="Also measure perplexity, on wikitext2, c4 or a file.")
    ] = None,
    max_windows: Annotated[
        int | None, Option(min=1, help="Use the first windows of that text.")
    ] = None,
    inspect: Annotated[
        bool, Option("--inspect", help="Also look inside: layers and heads.")
    ] = False,
    save: Annotated[
        Path | None, Option(help="Export each pruned model to a folder under this one.")
    ] = None,
) -> dict[str, Any]:
    """Prune (by Wanda unless given), and score the pruned model (on capitals unless given)."""
    tasks = running.tasks(task or ["capitals"], limit)
    pruned = job.pruned(method or ["wanda"], sparsity, calibration, samples, length)
    for name, weights in pruned.items():
        print(f"{name}: {weights.sparsity:.2%} of the blocks' weights are zero")
        if save:
            weights.save_pretrained(save / name)
    results = {"Zero-shot scores": lp.evaluate(job.model, tasks, pruned, **job.options)}
    if text:
        results["Perplexity"] = lp.perplexity(
            job.model, text, pruned, max_windows=max_windows, **job.options
        )
    if inspect:
        results["From inside"] = lp.inspect_pruning(
            job.model, tasks, pruned, screen=20, **job.options
        )
    return results


@app.command()
@reporting
def heads(
    job: Job,
    *,
    task: o.Tasks = None,
    limit: o.Limit = None,
    column: o.Columns = None,
    template: o.Template = None,
    chat: o.Chat = False,
    ablation: o.Ablation = "zero",
    site: o.Site = "z",
    reference: o.Reference = None,
    metric: o.Metric = "kl",
    screen: o.Screen = None,
    k: Annotated[
        int | None,
        Option(
            "--k", "-k", min=1, help="Also search for a group of k heads, with a quarter held out."
        ),
    ] = None,
) -> dict[str, Any]:
    """Ablate each head alone and rank them, on your prompts (or 64 of IOI)."""
    tasks = running.tasks(task or ["ioi"], limit or (None if task else 64), column, template, chat)
    settings: dict[str, Any] = {
        "ablate": running.ablation(ablation, site, reference, tasks),
        "metric": metric,
        "screen": screen,
    } | job.options
    results = {"Each head alone": lp.sweep_heads(job.model, tasks, **settings)}
    if k:
        results["Group search"] = lp.search_heads(job.model, tasks, k=k, held_out=0.25, **settings)
    return results


@app.command()
@reporting
def compare(
    job: Job,
    *,
    task: o.Tasks = None,
    limit: o.Limit = None,
    heads: Annotated[
        list[str] | None, Option(metavar="NAME=9.6,9.9", help="A series of heads, in order.")
    ] = None,
    prompts: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="Prompts to search for a series on.")
    ] = None,
    prompt_limit: Annotated[
        int | None, Option(min=1, help="Use the first prompts of each set.")
    ] = None,
    column: o.Columns = None,
    template: o.Template = None,
    chat: o.Chat = False,
    metric: o.Metric = "angle",
    screen: o.Screen = None,
    max_heads: Annotated[int, Option(min=1, help="The most heads to ablate.")] = 5,
    mean: Annotated[
        str, Option(help="The mean is over the layer's heads, or over a dataset.")
    ] = "heads",
    random_draws: Annotated[int, Option(min=0, help="Random series for the band.")] = 4,
    prune: o.Prune = None,
    sparsity: o.Sparsity = "0.5",
    calibration: o.Calibration = "c4",
    samples: o.Samples = 128,
    length: o.Length = None,
) -> dict[str, Any]:
    """Ablated heads against Wanda and SparseGPT. --column, --template and --chat concern --prompts."""
    from lens_probes.head import as_heads
    from lens_probes.models.network import Network

    if not heads and not prompts:
        raise ValueError("Give --heads NAME=9.6,9.9, or --prompts NAME=FILE to search on.")
    named = running.pairs([own if "=" in own else f"heads={own}" for own in heads or ()], "--heads")
    files = running.pairs(
        [own if "=" in own else f"{Path(own).stem}={own}" for own in prompts or ()], "--prompts"
    )
    series = {name: as_heads(listed([own])) for name, own in named.items()}
    sets = {
        name: running.tasks([own], prompt_limit, column, template, chat)[0]
        for name, own in files.items()
    }
    tasks = running.tasks(task or _STANDARD, limit)
    Network(job.model).check_heads(head for own in series.values() for head in own)
    pruned = job.pruned(prune or ["wanda,sparsegpt"], sparsity, calibration, samples, length)
    settings: dict[str, Any] = {
        "max_heads": max_heads,
        "mean": mean,
        "metric": metric,
        "screen": screen,
        "random_draws": random_draws,
    } | job.options
    return {
        "Ablation against pruning": lp.compare(
            job.model, tasks, heads=series, prompts=sets, pruning=pruned, **settings
        )
    }


@app.command()
@reporting
def pathways(
    job: Job,
    *,
    task: o.Tasks = None,
    limit: o.Limit = None,
    column: o.Columns = None,
    template: o.Template = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 12,
    controls: Annotated[
        str, Option(help="Which of the paper's controls to run, with commas between.")
    ] = "random,patching,answer_only,saliency",
) -> dict[str, Any]:
    """Q- and A-anchored pathways with their controls, on questions (capital_questions unless given)."""
    tasks = running.tasks(task or ["capital_questions"], limit, column)
    return {
        "Pathways": lp.pathways(
            job.model,
            tasks,
            template=running.unescaped(template),
            max_new_tokens=max_new_tokens,
            controls=controls.replace(",", " ").split(),
            **job.options,
        )
    }


@app.command()
def check(
    model: o.ModelName,
    backend: o.Backend = "bridge",
    device: o.Device = None,
    dtype: o.Dtype = None,
) -> None:
    """Say which features work on a model."""
    place: Any = {"backend": backend, "device_map" if device == "auto" else "device": device}
    for row in lp.check_model(lp.load_model(model, dtype=dtype, **place)).itertuples():
        print(
            f"{'yes' if row.works else 'no ':4} {row.feature}{'' if row.works else ': ' + row.note}"
        )


@app.command()
def run(
    study: Annotated[Path, Argument(help="A study file, in TOML.")],
    out: o.Out = None,
    model: Annotated[
        list[str] | None, Option(help="Run this model in place of the file's.")
    ] = None,
    limit: o.Limit = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the work, with time and memory estimates.")
    ] = False,
    cache: o.Cache = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Run a whole study. Run it again to resume."""
    from lens_probes.jobs.workers import cluster
    from lens_probes.study_files.estimate import estimate
    from lens_probes.study_files.running import Study

    if dry_run:
        table = estimate(Study(study, model or (), limit))
        print(table.to_string(index=False, float_format="{:.1f}".format))
        print(
            f"Estimate: {table['minutes'].sum():.1f} minutes in one process, and "
            f"{table['memory_gb'].max():.1f} GB of memory."
        )
        return
    folder = running.writable(out or Path("out", study.stem))
    with cluster(workers, scheduler) as client:
        results = lp.run_study(
            study, folder, models=model or (), limit=limit, cache=cache, client=client
        )
    running.show(results, folder)
