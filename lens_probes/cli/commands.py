"""The commands. The imports inside them keep PyTorch and pandas out of --help."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import lens_probes as lp
from lens_probes.arguments import MAX_RANDOM_DRAWS
from lens_probes.cli import options as o
from lens_probes.cli import running, values
from lens_probes.cli.running import Job, Results, reporting
from lens_probes.studies.pathway.settings import CONTROLS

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
    """A tour on built-in data: heads, the lens, pruning and pathways. A few minutes on a laptop."""
    from lens_probes.cli import demo

    folder = out or Path("out", "demo")
    running.check_output(folder, demo.HEADINGS[1:])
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
) -> Results:
    """Read the answer off every layer, intact, with heads ablated, and pruned."""
    tasks = values.tasks(task or ["capitals"], limit, column, template, chat)
    edits = {}
    if heads:
        edits[heads] = values.ablation(ablation, site, reference, tasks)(job.heads(heads))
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
) -> Results:
    """Score tasks zero-shot by lm-eval's rules: the five standard ones unless given."""
    from lens_probes.studies.comparison import STANDARD_TASKS

    tasks = values.tasks(task or STANDARD_TASKS, limit, column, template, chat)
    edits = {}
    if heads:
        edits[heads] = values.ablation(ablation, site, reference, tasks)(job.heads(heads))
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
) -> Results:
    """Prune (by Wanda unless given), and score the pruned model (on capitals unless given)."""
    perplexity_heading, inside_heading = "Perplexity", "From inside"
    if text:
        running.check_output(job.folder, [perplexity_heading])
    if inspect:
        running.check_output(job.folder, [inside_heading])
    tasks = values.tasks(task or ["capitals"], limit)
    pruned = job.pruned(method or ["wanda"], sparsity, calibration, samples, length)
    for name, weights in pruned.items():
        print(f"{name}: {weights.sparsity:.2%} of the blocks' weights are zero")
        if save:
            weights.save_pretrained(save / name)
    results = {"Zero-shot scores": lp.evaluate(job.model, tasks, pruned, **job.options)}
    if text:
        results[perplexity_heading] = lp.perplexity(
            job.model, text, pruned, max_windows=max_windows, **job.options
        )
    if inspect:
        results[inside_heading] = lp.inspect_pruning(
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
) -> Results:
    """Ablate each head alone and rank them, on your prompts (or 64 of IOI)."""
    search_heading = "Group search"
    if k:
        running.check_output(job.folder, [search_heading])
    if not task:
        task, limit = ["ioi"], limit or 64
    tasks = values.tasks(task, limit, column, template, chat)
    settings: dict[str, Any] = {
        "ablate": values.ablation(ablation, site, reference, tasks),
        "metric": metric,
        "screen": screen,
    } | job.options
    results = {"Each head alone": lp.sweep_heads(job.model, tasks, **settings)}
    if k:
        results[search_heading] = lp.search_heads(job.model, tasks, k=k, held_out=0.25, **settings)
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
    random_draws: Annotated[
        int, Option(min=0, max=MAX_RANDOM_DRAWS, help="Random series for the band.")
    ] = 4,
    prune: o.Prune = None,
    sparsity: o.Sparsity = "0.5",
    calibration: o.Calibration = "c4",
    samples: o.Samples = 128,
    length: o.Length = None,
) -> Results:
    """Ablated heads against Wanda and SparseGPT. --column, --template and --chat concern --prompts."""
    from lens_probes.studies.comparison import STANDARD_TASKS

    if not heads and not prompts:
        raise ValueError("Give --heads NAME=9.6,9.9, or --prompts NAME=FILE to search on.")
    head_lists = values.named(heads, "--heads", default_name=lambda _: "heads")
    sources = values.named(prompts, "--prompts", default_name=lambda source: Path(source).stem)
    prompt_sets = {
        name: values.tasks([source], prompt_limit, column, template, chat)[0]
        for name, source in sources.items()
    }
    tasks = values.tasks(task or STANDARD_TASKS, limit)
    series = {name: job.heads(text) for name, text in head_lists.items()}
    pruned = job.pruned(prune or ["wanda", "sparsegpt"], sparsity, calibration, samples, length)
    settings: dict[str, Any] = {
        "max_heads": max_heads,
        "mean": mean,
        "metric": metric,
        "screen": screen,
        "random_draws": random_draws,
    } | job.options
    result = lp.compare(
        job.model, tasks, heads=series, prompts=prompt_sets, pruning=pruned, **settings
    )
    return {"Ablation against pruning": result}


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
    ] = ",".join(CONTROLS),
) -> Results:
    """Q- and A-anchored pathways with their controls, on questions (capital_questions unless given)."""
    tasks = values.tasks(task or ["capital_questions"], limit, column)
    return {
        "Pathways": lp.pathways(
            job.model,
            tasks,
            template=values.template(template),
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
    loaded = lp.load_model(model, **values.loading(backend, device, dtype))
    for row in lp.check_model(loaded).itertuples():
        print(f"yes  {row.feature}" if row.works else f"no   {row.feature}: {row.note}")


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
    from lens_probes.study_files.study import Study

    if dry_run:
        table = estimate(Study(study, model or (), limit))
        print(table.to_string(index=False, float_format="{:.1f}".format))
        print(
            f"Estimate: {table['minutes'].sum():.1f} minutes in one process, and "
            f"{table['memory_gb'].max():.1f} GB of memory."
        )
        return
    folder = out or Path("out", study.stem)
    running.check_output(folder)
    with cluster(workers, scheduler) as client:
        results = lp.run_study(
            study, folder, models=model or (), limit=limit, cache=cache, client=client
        )
    running.show(results, folder)
