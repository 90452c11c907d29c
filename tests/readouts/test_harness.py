"""The lm-eval adapter against lm-eval's own Hugging Face back end."""

import json

import numpy as np
import pytest

import lens_probes as lp
from tests import tiny

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run(tmp_path):
    """Scores a model on three local tasks, one for each kind of request."""
    from lm_eval.tasks import TaskManager

    rows = [
        {
            "prompt": e.prompt,
            "choices": list(e.choices),
            "gold": e.gold,
            "text": tiny.TEXT * (1 + 2 * i),
        }
        for i, e in enumerate(lp.load_task("capitals", limit=5))
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.json")},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
    }
    tasks = [
        {
            "task": "pick",
            "output_type": "multiple_choice",
            "doc_to_text": "prompt",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
            "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        },
        {
            "task": "roll",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
        {
            "task": "write",
            "output_type": "generate_until",
            "doc_to_text": "prompt",
            "doc_to_target": "prompt",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 8},
            "metric_list": [{"metric": "exact_match"}],
        },
    ]
    return lambda lm: lm_eval.simple_evaluate(
        lm,
        tasks=[common | task for task in tasks],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )


def replies(output, task):
    return [sample["filtered_resps"] for sample in output["samples"][task]]


def test_the_intact_model_scores_as_in_lm_evals_own_back_end(run, model, folder_of):
    from lm_eval.models.huggingface import HFLM

    ours, theirs = (
        run(lp.harness_model(model)),
        run(HFLM(folder_of("llama"), device="cpu", dtype="float32")),
    )
    np.testing.assert_allclose(replies(ours, "pick"), replies(theirs, "pick"), atol=1e-3)
    np.testing.assert_allclose(replies(ours, "roll"), replies(theirs, "roll"), rtol=1e-5)
    assert replies(ours, "write") == replies(theirs, "write")
    assert ours["results"]["pick"] == theirs["results"]["pick"]


def test_under_an_ablation_it_scores_as_evaluate_does(run, model):
    edit = lp.scale_heads(["0.1", "1.2"])
    output, result = (
        run(lp.harness_model(model, edit)),
        lp.evaluate(model, "capitals", {"edit": edit}, limit=5),
    )
    clean, edited = (own["loglikelihoods"].tolist() for _, own in result.rows.groupby("condition"))
    np.testing.assert_allclose(np.array(replies(output, "pick"))[..., 0], edited, atol=1e-3)
    assert not np.allclose(edited, clean, atol=1e-2)
    for row in result.summary().query("condition == 'edit'").itertuples():
        assert output["results"]["pick"][f"{row.metric},none"] == pytest.approx(row.value)
