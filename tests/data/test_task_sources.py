import datasets
import numpy as np
import pandas as pd
import pytest

from lens_probes.data.example import Example
from lens_probes.data.tasks import as_task, as_tasks, load_task
from lens_probes.data.text import as_texts, load_text

CHAT = [{"role": "user", "content": "Hi"}]


def shapes(source, **options):
    return [(task.name, len(task)) for task in as_tasks(source, **options)]


def test_limit_takes_the_first_rows_and_a_seed_samples():
    whole = load_task("capitals")
    sample = load_task("capitals", limit=20, seed=0)
    assert load_task("capitals", limit=20) == whole[:20] != sample
    assert load_task(whole, limit=5, seed=0) == sample[:5] != load_task(whole, limit=5, seed=1)
    assert load_task("capitals", limit=10**6) == whole


def test_a_template_moves_the_spans_and_keeps_braces():
    (example,) = load_task("capitals", limit=1, template="{x} {prompt}", chat=True)
    assert example.prompt == [{"role": "user", "content": "{x} The capital of France is"}]
    assert example.ranges("subject") == [(19, 25)]


def test_a_key_function_sees_the_bare_question():
    task = load_task(["a b", "c"], key=lambda text: text.split()[1:], template="Q: {prompt}")
    assert [example.spans for example in task] == [{"key": [(5, 6)]}, {}]


def test_lists_hold_examples_or_tasks(tmp_path):
    (path := tmp_path / "mine.txt").write_text("one\ntwo\n")
    assert shapes(Example("a")) == [("examples", 1)]
    assert shapes(["a", CHAT, Example("b")]) == [("examples", 3)]
    assert shapes(prompt for prompt in ("capitals", "The cat sat")) == [("examples", 2)]
    assert shapes(["ioi", str(path)], limit=3) == [("ioi", 3), ("mine", 2)]
    assert shapes([path, load_task(["a"]), "ioi"], limit=1)[1] == ("examples", 1)
    assert shapes({"x": ["a"], "y": path}) == [("x", 1), ("y", 2)]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: load_task("capital"), ValueError, "Did you mean 'capitals'"),
        (lambda: load_task("A long prompt. " * 99), ValueError, "literal prompt goes in a list"),
        (lambda: load_task("absent.csv"), FileNotFoundError, "absent.csv"),
        (lambda: load_task("ioi", limit=0), ValueError, "limit"),
        (lambda: load_task("ioi", split="test"), ValueError, "no splits"),
        (lambda: load_task("ioi", columns={"prompt": "a"}), ValueError, "no effect"),
        (lambda: load_task(CHAT), TypeError, "list of its own"),
        (lambda: as_tasks([]), ValueError, "no examples"),
        (lambda: as_tasks({}), ValueError, "no tasks"),
        (lambda: as_tasks(["ioi", "capitls"]), ValueError, "Did you mean 'capitals'"),
        (lambda: as_tasks(["absent.csv"]), FileNotFoundError, "absent.csv"),
        (lambda: as_tasks(["a b"], names_only=True), ValueError, "neither a task nor a file"),
        (lambda: as_tasks(["ioi", "ioi"]), ValueError, "used 2 times"),
        (lambda: as_tasks({"average": "ioi"}), ValueError, "mean over tasks"),
        (lambda: as_task(["ioi", "capitals"]), ValueError, "one task"),
        (lambda: load_text("Some text"), ValueError, "Literal texts go in a list"),
        (lambda: as_texts([" "], "perplexity"), ValueError, "no text"),
    ],
)
def test_bad_sources_say_why(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_frames_and_data_sets_agree():
    frame = pd.DataFrame(
        {"Question": ["a", "b"], "answer": [1984.0, 7], "n": [np.arange(2), np.arange(1)]}
    )
    dataset = datasets.Dataset.from_pandas(frame)
    task = load_task(frame)
    assert [(e.answers, e.meta) for e in task] == [
        (("1984",), {"n": [0, 1]}),
        (("7",), {"n": [0]}),
    ]
    assert as_task(dataset.with_format("numpy")) == task
    assert load_task(datasets.DatasetDict(a=dataset, b=dataset), split="b") == task


def test_an_answer_that_pandas_lost_is_an_error():
    with pytest.raises(ValueError, match=r"row 2.*keep_default_na"):
        load_task(pd.DataFrame({"question": ["a", "b"], "answer": ["x", np.nan]}))


def test_a_text_file_is_one_document_and_a_table_several(tmp_path):
    (tmp_path / "book.txt").write_bytes(b" One.\r\n\r\nTwo.\r\n")
    (tmp_path / "web.jsonl").write_text('{"url": "u", "text": " a "}\n{"url": "v", "text": "b"}\n')
    assert load_text(tmp_path / "book.txt") == [" One.\n\nTwo.\n"]
    assert as_texts(str(tmp_path / "web.jsonl"), "calibration") == [" a ", "b"]
    assert load_text(tmp_path / "web.jsonl", column="url") == ["u", "v"]
