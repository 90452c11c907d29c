from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lens_probes.data.keywords import key_spans


@pytest.mark.parametrize(
    "question, expected",
    [
        ("What is the capital of New Zealand?", ["capital", "New Zealand"]),
        ("What is Ada Lovelace's occupation?", ["Ada Lovelace's occupation"]),
        ("Who sang 'As it was' in 2022?", ["sang", "As it was", "2022"]),
        ("Joan of Arc was born in which village?", ["Joan of Arc", "village"]),
        ("when was the eiffel tower built", ["eiffel tower built"]),
        ("who is it", []),
        ("Paris", []),
        ("", []),
    ],
)
def test_key_words(question, expected):
    assert [question[start:end] for start, end in key_spans(question)] == expected


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(["Who", "of", "Rome", "'", '"', "7", " "]) | st.text(max_size=4)))
def test_ranges_are_ordered_and_leave_something_unmarked(pieces):
    question = " ".join(pieces)
    ranges = key_spans(question)
    edges = [edge for span in ranges for edge in span]
    assert all(a < b for a, b in pairwise([-1, *edges, len(question) + 1]))
    assert not ranges or sum(end - start for start, end in ranges) < len(question.strip())
