"""The tasks that have a name, and where each comes from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lens_probes.data.example import Example
from lens_probes.data.files.reading import read_table
from lens_probes.data.named.capitals import capital_questions, capitals
from lens_probes.data.named.greater_than import greater_than
from lens_probes.data.named.hub import FOLDER_VARIABLE, download, local_file
from lens_probes.data.named.induction import induction
from lens_probes.data.named.ioi import ioi, ioi_abc
from lens_probes.data.named.questions import hotpot_qa, nq_open, popqa, trivia_qa
from lens_probes.data.named.zero_shot import (
    arc,
    boolq,
    hellaswag,
    lambada,
    openbookqa,
    piqa,
    rte,
    winogrande,
)
from lens_probes.data.rows import examples_by_usual_names


class Published(NamedTuple):
    """A data set on the hub, its default split, and how a row becomes an example."""

    repository: str
    config: str | None
    split: str
    convert: Callable[[Mapping[str, Any]], Example]


BUILT_IN = {
    "ioi": ioi,
    "ioi_abc": ioi_abc,
    "induction": induction,
    "greater_than": greater_than,
    "capitals": capitals,
    "capital_questions": capital_questions,
}
PUBLISHED = {
    "boolq": Published("aps/super_glue", "boolq", "validation", boolq),
    "rte": Published("nyu-mll/glue", "rte", "validation", rte),
    "winogrande": Published("allenai/winogrande", "winogrande_xl", "validation", winogrande),
    "arc_challenge": Published("allenai/ai2_arc", "ARC-Challenge", "test", arc),
    "arc_easy": Published("allenai/ai2_arc", "ARC-Easy", "test", arc),
    "openbookqa": Published("allenai/openbookqa", "main", "test", openbookqa),
    "piqa": Published("baber/piqa", None, "validation", piqa),
    "hellaswag": Published("Rowan/hellaswag", None, "validation", hellaswag),
    "lambada_openai": Published("EleutherAI/lambada_openai", "default", "test", lambada),
    "popqa": Published("akariasai/PopQA", None, "test", popqa),
    "popqa_full": Published("akariasai/PopQA", None, "test", popqa),
    "trivia_qa": Published("mandarjoshi/trivia_qa", "rc.nocontext", "validation", trivia_qa),
    "hotpot_qa": Published("hotpotqa/hotpot_qa", "distractor", "validation", hotpot_qa),
    "nq_open": Published("google-research-datasets/nq_open", None, "validation", nq_open),
}
# These have no official copy on the hub. The values are their default splits.
FOLDER_ONLY = {
    "popqa_longtail": "test",
    "known_1000": "train",
    "counterfact": "train",
    "relations": "factual",
}
NAMES = (*BUILT_IN, *PUBLISHED, *FOLDER_ONLY)


def load_named(name: str, split: str | None, pick: Callable[[int], Sequence[int]]) -> list[Example]:
    """The examples of a named task at the indices `pick(number of rows)`."""
    if name in PUBLISHED:
        return _published(name, split or PUBLISHED[name].split, pick)
    if name in BUILT_IN:
        if split is not None:
            raise ValueError(f"{name!r} is built in and has no splits. Leave out split={split!r}.")
        examples = BUILT_IN[name]()
    else:
        path = local_file(name, split or FOLDER_ONLY[name])
        if path is None:
            raise FileNotFoundError(
                f"{name!r} has no official copy on the hub. Pass its file, or set "
                f"{FOLDER_VARIABLE} to a folder that holds {name}/{FOLDER_ONLY[name]}.jsonl."
            )
        examples = examples_by_usual_names(read_table(path))
    return [examples[index] for index in pick(len(examples))]


def _published(name: str, split: str, pick: Callable[[int], Sequence[int]]) -> list[Example]:
    source = PUBLISHED[name]
    if path := local_file(name, split):
        origin, rows = str(path), [row.cells for row in read_table(path).rows]
    else:
        origin, rows = f"{name} ({split})", download(name, source.repository, source.config, split)
    examples = []
    for index in pick(len(rows)):
        try:
            examples.append(source.convert(rows[index]))
        except KeyError as error:
            raise ValueError(
                f"{origin}, row {index + 1}: there is no column {error}. "
                f"The columns must be those of {source.repository}."
            ) from error
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{origin}, row {index + 1}: {error}") from error
    return examples
