"""Fitting in float32, on threads and through the cache gives scikit-learn's probes."""

import numpy as np
import pandas as pd
import pytest

import lens_probes as lp
from lens_probes.readouts.probes import logistic
from lens_probes.readouts.probes.classifiers import CrossValidated
from tests import literal_probes, planted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def fits(monkeypatch):
    made, fit = [], logistic.fit
    monkeypatch.setattr(logistic, "fit", lambda *data: made.append(1) or fit(*data))
    return made


def test_threads_give_what_a_loop_in_float64_does(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    (features, labels), fold = literal_probes.made_up(300, 3, 768), np.arange(300) % 4
    expected = literal_probes.cross_validated(features, labels, fold, 0.01)
    ours = CrossValidated.fit(features, labels, fold, 0.01).predict(features)
    np.testing.assert_allclose(ours, expected, atol=0.005)
    assert np.abs(expected[:, 0] - expected[:, 1]).max() > 0.1


def test_a_probe_is_fitted_again_only_if_what_it_sees_has_changed(tmp_path, fits):
    (features, labels), fold = literal_probes.made_up(40, 2, 8), np.arange(40) % 4

    def n_fitted(c=0.01):
        expected = CrossValidated.fit(features, labels, fold, c).probes
        fits.clear()
        assert (CrossValidated.fit(features, labels, fold, c, tmp_path).probes == expected).all()
        return len(fits)

    assert [n_fitted(), n_fitted(), n_fitted(c=1.0)] == [8, 0, 8]
    features[0, 1, 3] += 1
    assert n_fitted() == 3
    labels[0] = not labels[0]
    assert n_fitted() == 6


@pytest.mark.parametrize("study", ["pathways", "fit_probes"])
def test_a_resumed_study_fits_nothing(planted_model, tmp_path, fits, study):
    def run():
        questions, fits[:] = planted.questions(60, "??+-"), []
        if study == "pathways":
            return planted.study(planted_model, questions, permutations=20, cache=tmp_path)
        settings = {"correct": planted.is_right, "max_new_tokens": 1, "cache": tmp_path}
        return lp.fit_probes(planted_model, questions, **settings).result

    first = run()
    assert len(fits) > 50
    pd.testing.assert_frame_equal(run().rows, first.rows)
    assert not fits
