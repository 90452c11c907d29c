import importlib.util
import json
import os
import re
import runpy
from pathlib import Path

import datasets
import jinja2.nativetypes
import pytest
import yaml

import lens_probes as lp
from lens_probes.data import text
from lens_probes.data.named import BUILT_IN, FOLDER_ONLY, PUBLISHED
from lens_probes.data.tasks import load_task
from lens_probes.data.text import as_texts, load_text

FOLDER = os.environ.get("LENS_PROBES_DATA")
needs_folder = pytest.mark.skipif(not FOLDER, reason="LENS_PROBES_DATA names no data folder")

CHOICES = {"choices": {"text": ["ice", "steam", "ice"], "label": ["1", "2", "3"]}, "answerKey": "3"}
HARNESS = {
    "boolq": ("super_glue/boolq/default", {"passage": "It is.", "question": "is it", "label": 1}),
    "rte": ("glue/rte/default", {"sentence1": "It rains.", "sentence2": "It is dry.", "label": 1}),
    "winogrande": (
        "winogrande/default",
        {"sentence": "Al beat Bo so _ smiled. ", "option1": "Al", "option2": "Bo", "answer": "1"},
    ),
    "arc_easy": ("arc/arc_easy", {"question": "What is cold?", **CHOICES}),
    "arc_challenge": ("arc/arc_easy", {"question": "What is cold?", **CHOICES}),
    "openbookqa": ("openbookqa/openbookqa", {"question_stem": "Water freezes to", **CHOICES}),
    "piqa": ("piqa/piqa", {"goal": "Dry it", "sol1": "wipe it ", "sol2": " wet it", "label": 0}),
    "hellaswag": (
        "hellaswag/hellaswag",
        {
            "activity_label": "Tea",
            "ctx_a": "[header] How to brew [title] Boil water. [step]",
            "ctx_b": "then YOU",
            "endings": ["pour. [substeps]  Wait.", " [title] sleep"],
            "label": "0",
        },
    ),
    "lambada_openai": ("lambada/lambada_openai", {"text": "Tom waved.\n\nShe waved at  Tom"}),
}


@pytest.fixture
def hub(monkeypatch):
    """Stand in for the hub: serve `rows`, and record the calls."""

    def load_dataset(*args, **options):
        load_dataset.calls.append((*args, options))
        return load_dataset.rows

    load_dataset.calls = []
    monkeypatch.delenv("LENS_PROBES_DATA", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return load_dataset


def harness(name):
    """lm-eval's configuration, and a function from a row to its scored pairs and gold index."""
    package = importlib.util.find_spec("lm_eval") or pytest.skip("lm-eval is not installed")
    path = Path(package.origin).parent / "tasks" / f"{HARNESS[name][0]}.yaml"
    config = yaml.load(path.read_text(), yaml.BaseLoader)
    keys = ("doc_to_text", "doc_to_choice", "doc_to_target")
    if name == "winogrande":
        code = runpy.run_path(path.with_name("preprocess_winogrande.py"))
        return config, lambda row: (
            [(context, " " + code["doc_to_target"](row)) for context in code["doc_to_choice"](row)],
            code["doc_to_text"](row),
        )
    code = runpy.run_path(path.with_name("utils.py")) if name == "hellaswag" else None
    engine = jinja2.nativetypes.NativeEnvironment()
    templates = {
        key: (engine if key == "doc_to_choice" else jinja2.Environment()).from_string(config[key])
        for key in keys
        if "{{" in config.get(key, "")
    }

    class Single(dict):
        def map(self, function):
            return self | function(self)

    def requests(row):
        row = code["process_docs"](Single(row)) if code else row
        context, choices, target = (
            templates[key].render(row)
            if key in templates
            else row[value]
            if isinstance(value := config.get(key), str)
            else value
            for key in keys
        )
        if choices is None:
            return [(context, target)], 0
        return [(context, " " + choice) for choice in choices], int(target)

    return config, requests


def our_requests(example):
    assert example.meta["verbatim"]
    if "continuation" in example.meta:
        rest = " " + example.meta["continuation"]
        return [(example.prompt + choice, rest) for choice in example.choices], example.gold
    pairs = [(example.prompt, " " + choice) for choice in example.choices or example.answers]
    return pairs, example.gold if example.choices else 0


@pytest.mark.parametrize("name", HARNESS)
def test_hub_tasks_have_the_source_and_prompts_of_lm_eval(name, hub):
    config, requests = harness(name)
    hub.rows = datasets.Dataset.from_list([HARNESS[name][1]])
    assert our_requests(load_task(name)[0]) == requests(HARNESS[name][1])
    ((repository, subset, options),) = hub.calls
    expected = "ARC-Challenge" if name == "arc_challenge" else config["dataset_name"]
    split = config.get("test_split", "null").replace("null", "validation")
    assert (repository, subset or "null") == (config["dataset_path"], expected)
    assert options == {"split": split}


@needs_folder
@pytest.mark.parametrize("name", HARNESS)
def test_every_real_row_has_the_prompt_of_lm_eval(name):
    _, requests = harness(name)
    with Path(FOLDER, name, f"{PUBLISHED[name].split}.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    if name == "boolq":
        rows = [{"label": row.get("answer"), **row} for row in rows]
    assert [our_requests(example) for example in load_task(name)] == list(map(requests, rows))


def test_a_split_without_labels_is_refused(hub):
    hub.rows = [{**HARNESS["rte"][1], "label": -1}]
    with pytest.raises(ValueError, match=r"rte \(test\), row 1: .* no public label"):
        load_task("rte", split="test")


def test_popqa_marks_subject_and_relation(hub):
    row = {"subj": "what", "prop": "place of birth", "obj": "Rome", "s_pop": 7}
    aliases = '["Roma", "", "Rome"]'
    hub.rows = [{**row, "question": "In what city was what born?", "possible_answers": aliases}]
    (example,) = load_task("popqa")
    assert example.answers == ("Rome", "Roma")
    assert example.ranges("subject") == [(17, 21)]
    assert example.ranges("key") == [(8, 12), (17, 21), (22, 26)]
    assert example.meta == {
        "relation": "place of birth",
        "group": "what",
        "popularity": 7,
        "bare_question": True,
    }


@pytest.mark.parametrize(
    "name, answer",
    [
        ("trivia_qa", {"value": "Me", "aliases": ["", "Me"]}),
        ("hotpot_qa", "Me"),
        ("nq_open", ["Me"]),
    ],
)
def test_a_question_without_key_words_is_kept(name, answer, hub):
    hub.rows = [{"question": text, "answer": answer} for text in ("who is it", "who wrote emma")]
    plain, keyed = load_task(name)
    assert (plain.answers, plain.spans, keyed.spans) == (("Me",), {}, {"key": [(4, 14)]})


def test_named_texts_choose_their_split_by_purpose(hub, monkeypatch):
    monkeypatch.setitem(text.C4_DOCUMENTS, "train", 2)
    hub.rows = [{"text": "a"}, {"text": ""}, {"text": "c"}]
    assert as_texts("wikitext2", "perplexity") == ["a", "", "c"]
    assert as_texts("c4", "calibration") == ["a", ""]
    load_text("c4")
    assert [call[2]["split"] for call in hub.calls] == ["test", "train", "validation"]
    assert hub.calls[1][2]["streaming"]


def test_an_unreachable_hub_points_to_the_folder(hub, monkeypatch):
    def offline(*args, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(ConnectionError, match="LENS_PROBES_DATA"):
        load_task("piqa")


def test_the_folder_replaces_the_hub(hub, monkeypatch, tmp_path):
    (tmp_path / "wikitext2").mkdir()
    (tmp_path / "wikitext2/test.txt").write_text(" \n = Title = \n \n Text . \n")
    monkeypatch.setenv("LENS_PROBES_DATA", str(tmp_path))
    assert load_text("wikitext2") == ["", " = Title = \n", "", " Text . \n"]
    with pytest.raises(FileNotFoundError, match=r"splits there are \['test'\]"):
        load_text("wikitext2", split="train")
    assert not hub.calls


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_tasks_get_no_warning(name):
    assert load_task(name).warnings == load_task(list(load_task(name))).warnings == ()


@needs_folder
@pytest.mark.parametrize(
    "file",
    [
        "as-published/ARC-Challenge-Test.jsonl",
        "as-published/openbookqa_test.tsv",
        "as-published/movie_qa_test.csv",
        "popqa_longtail/test.jsonl",
        "piqa/validation.jsonl",
    ],
)
def test_clean_published_files_get_no_warning(file):
    assert load_task(Path(FOLDER, file)).warnings == ()


def test_the_recipe_for_c4_joins_and_cuts_as_wanda_does(hub, model):
    hub.rows = [{"text": "The capital of France is Paris ."}] * 300
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text("utf-8")
    (call,) = re.findall(r"`(lp\.perplexity\(.*)\)`", page)
    result = eval(f"{call}, window=4, bos=False)", {"lp": lp, "model": model})
    joined = " ".join(row["text"] for row in hub.rows)
    assert result.meta["tokens"] == len(model.tokenizer.encode(joined, add_special_tokens=False))
    assert len(result.rows) == 256


@needs_folder
@pytest.mark.parametrize("name", ["popqa", *FOLDER_ONLY])
def test_real_facts_have_subjects(name):
    for example in load_task(name):
        ((start, end),) = example.ranges("subject")
        assert example.text[start:end] == example.meta["group"] and "{}" not in example.text


@needs_folder
@pytest.mark.parametrize("name", ["trivia_qa", "hotpot_qa", "nq_open"])
def test_real_questions_nearly_all_have_key_words(name):
    task = load_task(name, limit=500, seed=0)
    assert sum("key" in example.spans for example in task) >= 495
    assert all(example.answers and all(example.answers) for example in task)


@needs_folder
@pytest.mark.parametrize(
    "file, name",
    [("ARC-Challenge-Test.jsonl", "arc_challenge"), ("openbookqa_test.tsv", "openbookqa")],
)
def test_files_as_published_agree_with_the_named_tasks(file, name):
    for ours, named in zip(
        load_task(Path(FOLDER, "as-published", file)), load_task(name), strict=True
    ):
        assert ours.prompt.strip() in named.prompt and ours.gold == named.gold
        assert ours.choices == tuple(choice.strip() for choice in named.choices)
