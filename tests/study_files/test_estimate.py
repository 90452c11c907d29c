"""The tokens and the memory that `--dry-run` gives, against counts made on Hugging Face's model."""

from functools import partial
from math import inf
from pathlib import Path

import pytest
import torch

import lens_probes as lp
from lens_probes.engine.runner import Runner
from lens_probes.study_files.estimate import estimate
from lens_probes.study_files.functions import with_defaults
from lens_probes.study_files.rates import bytes_a_second
from lens_probes.study_files.study import Study
from lens_probes.study_files.work import Work
from tests import tiny
from tests.simulated_device import simulated

PROMPTS = ["The capital of France is", "The capital of Peru is", "Mary went to"]
STUDY = """
models = ['{model}']
tasks.own.source = {prompts}
[interventions]
zero = {{ kind = "scale_heads", heads = "0.1" }}
wanda = {{ kind = "prune", method = "wanda", samples = 10, length = 16 }}
[analyses]
lens = {{ kind = "logit_lens", examples = "own", interventions = ["zero", "wanda"] }}
scores = {{ kind = "evaluate", tasks = "own", interventions = ["zero"] }}
text = {{ kind = "perplexity", text = "text.txt", window = 8, max_windows = 3 }}
replies = {{ kind = "generate", examples = "own", max_new_tokens = 5 }}
probes = {{ kind = "fit_probes", examples = "own", max_new_tokens = 5 }}
paths = {{ kind = "pathways", questions = "own", max_new_tokens = 5 }}
sweep = {{ kind = "sweep_heads", examples = "own" }}
screened = {{ kind = "sweep_heads", examples = "own", screen = 4 }}
search = {{ kind = "search_heads", examples = "own", k = 2, random_draws = 3 }}
inside = {{ kind = "inspect_pruning", examples = "own", pruned = ["wanda"] }}
direct = {{ kind = "attribute_logits", examples = "own" }}
flow = {{ kind = "sweep_knockout", examples = "own", keys = {{ a = 1, b = 2 }} }}
[analyses.versus]
kind = "compare"
tasks = "own"
heads.a = ["0.1"]
prompts.b = "own"
max_heads = 2
random_draws = 1
samples = 10
length = 16
[analyses.alike]
kind = "compare_removal"
tasks = "own"
ranking = ["0.1", "1.1"]
sparsities = [0.5]
head_sparsities = [0.5]
samples = 10
length = 16
[analyses.levels]
kind = "sweep_sparsity"
tasks = "own"
sparsities = [0.2, 0.5]
samples = 10
length = 16
"""
WITH_DRAWS = [(f'"{k}"', f'"{k}"\ncalibration_draws = 3') for k in ("compare", "sweep_sparsity")]


@pytest.fixture(scope="module")
def study(folder_of, tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "s.toml"
    path.write_text(STUDY.format(model=folder_of("llama"), prompts=PROMPTS))
    path.with_name("text.txt").write_text(tiny.TEXT)
    return path


@pytest.fixture(scope="module")
def table(study):
    return estimate(Study(study, (), None)).set_index("step")


def block_weights(hf):
    return sum(matrix.numel() for matrix in hf.model.layers.parameters() if matrix.ndim == 2)


def test_the_tokens_of_every_kind_of_step(table, hf):
    # A pass computes each distinct prefix once, and BOS is one more.
    encoded = [tiny.tokenizer().encode(prompt) for prompt in PROMPTS]
    one_pass = 1 + len({tuple(ids[: end + 1]) for ids in encoded for end in range(len(ids))})
    unembedding = hf.lm_head.weight.numel() / block_weights(hf)
    lens = one_pass + 3 * tiny.LAYERS * unembedding
    answers = 3 * 5 * (1 + unembedding)
    sweep = (1 + tiny.LAYERS * tiny.HEADS / 2) * one_pass
    both_prunings = (1.7 + 3.0) * 10 * 16
    expected = {
        "wanda": 1.7 * 10 * 16,
        "lens": 3 * lens,
        "scores": 2 * one_pass * (1 + unembedding / 4),
        "text": 3 * 7 * (1 + unembedding),
        "replies": one_pass + answers,
        "sweep": sweep,
        "screened": (1 + 3 + 4 / 2 + (tiny.HEADS + 4) / 32) * one_pass,
        "search": 2 * (sweep + 3 * one_pass),
        "inside": 2 * (sweep + 2 * lens),
        "direct": sweep + tiny.LAYERS * one_pass,
        "flow": 2 * 0.6 * tiny.LAYERS * one_pass,
        "versus": both_prunings + 4 * 2 * sweep + (3 + 0.75 * (4 * 2 + 2) * 2) * one_pass,
        "alike": both_prunings + 1.7 * 10 * 16 + (3 + 3 * 4) * one_pass,
        "levels": 2 * (both_prunings + 2 * one_pass),
    }
    table = table.drop(["probes", "paths"])  # The next test counts what these really run.
    assert table["tokens"].to_dict() == {step: round(value) for step, value in expected.items()}
    speeds = table["tokens"] / table["minutes"]
    assert speeds.min() > 0 and speeds.tolist() == pytest.approx([speeds.mean()] * 14, rel=0.02)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("generate", {"ask": "question"}),
        ("fit_probes", {"ask": "question"}),
        ("fit_probes", {"template": "{prompt} That is a hard question, and the answer to it is"}),
        ("pathways", {"controls": [], "permutations": 1}),
        ("pathways", {"controls": ["random", "patching", "answer_only"], "permutations": 1}),
    ],
)
def test_questions_count_as_they_are_really_asked(tmp_path, kind, settings):
    tiny.build("llama", tmp_path, max_position_embeddings=1024)
    model, task = lp.load_model(tmp_path), lp.load_task("capital_questions", limit=40)
    settings = settings | {"max_new_tokens": 4, "correct": lambda e, _: len(e.text) % 2 == 0}
    run, counts = partial(getattr(lp, kind), model, task, **settings), []
    run()  # The model's self-checks run once, and are not counted.
    first_mlp = model.blocks[0].mlp
    first_mlp.register_forward_hook(lambda *call: counts.append(call[-1].shape[:-1].numel()))
    run()
    work = Work(Runner(model), with_defaults({"kind": kind, "examples": task, **settings}))

    assert work.total() == pytest.approx(sum(counts), rel=0.15)


def test_the_minutes_count_every_probe_and_every_upload(study, hf, monkeypatch):
    def minutes(device=None, **rates):
        free = {"tokens_a_second": inf, "seconds_a_probe": 0, "bytes_a_second": inf}
        for name, rate in (free | rates).items():
            monkeypatch.setattr(f"lens_probes.study_files.rates.{name}", lambda *_, r=rate: r)
        table = estimate(Study(study, (), None, device)).set_index("step")["minutes"]
        return table[table > 0].to_dict()

    # Five folds for each cross-validation, and ten pairs of folds.
    assert minutes(seconds_a_probe=60) == {"probes": 20 * tiny.LAYERS, "paths": 25 * tiny.LAYERS}
    a_pruning_a_minute = 4 * block_weights(hf) / 60
    assert minutes(bytes_a_second=a_pruning_a_minute) == {}
    with simulated():
        uploads = minutes("mps", bytes_a_second=a_pruning_a_minute)
        assert bytes_a_second(torch.device("mps")) > 0
    assert uploads == pytest.approx({"lens": 1, "inside": 1, "versus": 2, "levels": 4, "alike": 2})


def test_each_calibration_draw_costs_its_prunings_and_their_scoring(study, table):
    repeated = study.with_name("repeated.toml")
    repeated.write_text(study.read_text().replace(*WITH_DRAWS[0]).replace(*WITH_DRAWS[1]))
    added = estimate(Study(repeated, (), None)).set_index("step")["tokens"] - table["tokens"]
    one_draw = table["tokens"]["levels"] / 2  # Of both methods, at one sparsity.
    assert added[added != 0].to_dict() == pytest.approx(
        {"versus": 2 * one_draw, "levels": 4 * one_draw}, abs=2
    )


def test_the_memory_of_every_kind_of_step(table, hf):
    model = 4 * sum(parameter.numel() for parameter in hf.parameters())
    batch = 4 * (1024 * 32 * (tiny.LAYERS + 24) + 512 * tiny.VOCAB)
    pruning, features = 4 * block_weights(hf), 4 * 3 * tiny.LAYERS * 32
    more = {"probes": features, "paths": 2 * features, "versus": 2 * pruning, "levels": pruning}
    more["alike"] = pruning
    assert (table["memory_gb"] * 2**30).to_dict() == {
        step: model + batch + pruning + more.get(step, 0) for step in table.index
    }


def test_a_dry_run_prints_the_table_takes_the_limit_and_writes_nothing(run, study, table):
    def tokens(flags):
        lines = run(f"run {study} --dry-run {flags}")[1].splitlines()
        assert lines[-1].startswith("Estimate:")
        return {words[1]: int(words[3]) for words in map(str.split, lines[1:-1])}

    assert tokens("") == table["tokens"].to_dict()
    limited = tokens("--limit 2")
    assert limited["wanda"] == round(1.7 * 2 * 16)
    assert all(limited[step] < table["tokens"][step] for step in table.index)
    assert list(Path().iterdir()) == []
