import random
from collections import Counter, defaultdict

import pytest

from lens_probes.data.named import BUILT_IN, induction, ioi
from lens_probes.data.tasks import load_task


def marked(example, name):
    return [example.text[start:end] for start, end in example.ranges(name)]


@pytest.fixture(scope="module")
def gpt2_tokens():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except OSError:
        pytest.skip("gpt2's tokenizer cannot be downloaded")
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_tasks_repeat_and_leave_the_global_generator_alone(name):
    state = random.getstate()
    assert load_task(name).fingerprint == load_task(name).fingerprint
    assert random.getstate() == state
    assert len({example.prompt for example in load_task(name)}) == len(load_task(name)) >= 150


def test_ioi_answers_the_name_that_is_not_repeated():
    for example in load_task("ioi"):
        (io,), (s1,), (s2,) = (marked(example, name) for name in ("io", "s1", "s2"))
        assert example.answers == (io,) and s1 == s2 != io
        assert set(example.choices) == {io, s1}
        assert (example.ranges("io") < example.ranges("s1")) == (example.meta["order"] == "ABBA")


@pytest.mark.parametrize("limit", [4, 16, 64, 512])
def test_every_start_of_ioi_balances_order_and_gold_position(limit):
    cells = Counter((e.meta["order"], e.gold) for e in load_task("ioi", limit=limit))
    assert list(cells.values()) == [limit // 4] * 4


def test_ioi_abc_differs_from_ioi_only_in_its_three_names():
    names = set(ioi.NAMES.split())
    for example, reference in zip(load_task("ioi"), load_task("ioi_abc"), strict=True):
        ours, theirs = example.text.split(), reference.text.split()
        assert [w for w in ours if w not in names] == [w for w in theirs if w not in names]
        assert len(names & set(theirs) - set(ours)) == 3
        assert example.meta == reference.meta


def test_examples_of_a_template_align_in_gpt2_tokens(gpt2_tokens):
    words = f"{ioi.NAMES} {ioi.PLACES} {ioi.THINGS} {induction.WORDS}".split()
    assert [word for word in words if len(gpt2_tokens(" " + word)) > 1] == []
    assert [word for word in induction.WORDS.split() if len(gpt2_tokens(word)) > 1] == []
    lengths = defaultdict(set)
    for example in [*load_task("ioi"), *load_task("ioi_abc"), *load_task("induction")]:
        lengths[example.meta["template"]].add(len(gpt2_tokens(example.text)))
    assert {len(found) for found in lengths.values()} == {1}


def test_induction_answers_the_word_after_the_earlier_occurrence():
    for example in load_task("induction"):
        words = example.text.split()
        assert example.answers == (words[words.index(words[-1]) + 1],)
        assert marked(example, "match") == words[-1:]
        assert marked(example, "source") == list(example.answers)
        assert len(set(example.choices)) == 4


def test_capitals_never_hold_their_answer():
    task = load_task("capitals")
    assert (task[0].prompt, task[0].answers) == ("The capital of France is", ("Paris",))
    for example in task:
        assert len(set(example.choices) - set(example.answers)) == 3
        assert marked(example, "subject") == [example.meta["group"]]
        assert example.answers[0] not in example.text.split()


def test_capital_questions_ask_each_fact_both_ways():
    forward, reverse = load_task("capital_questions", limit=2)
    assert marked(forward, "key") == ["capital", "France"]
    assert (marked(reverse, "subject"), reverse.answers) == (["Paris"], ("France",))
    assert forward.meta["group"] == reverse.meta["group"] == "France"
