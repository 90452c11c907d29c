"""`help()` is enough to call every public function, and its examples run."""

import doctest
import inspect
import shutil

import pytest

import lens_probes as lp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FUNCTIONS = [name for name in lp.__all__ if inspect.isfunction(getattr(lp, name))]


@pytest.mark.parametrize("name", sorted(set(lp.__all__) - {"RunOptions"}))
def test_the_examples_run(name, load, tmp_path, monkeypatch):
    if name == "save_figure" and not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    monkeypatch.chdir(tmp_path)
    scope = {"lp": lp, "model": load("llama")}
    tests = doctest.DocTestFinder().find(getattr(lp, name), name, globs=scope)
    assert any(test.examples for test in tests), "it has no example"
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not sum(runner.run(test).failed for test in tests)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_help_says_what_the_shared_arguments_may_be(name):
    function = getattr(lp, name)
    parameters, text = inspect.signature(function).parameters, function.__doc__
    if {"examples", "tasks", "questions"} & set(parameters):
        assert "may be a task's name" in text
    if {"intervention", "interventions"} & set(parameters):
        assert "(hook_name, fn)" in text
    if "options" in parameters:
        assert all(f"{option}:" in text for option in lp.RunOptions.__annotations__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_misspelt_option_names_the_function_and_the_nearest_option(name):
    function = getattr(lp, name)
    parameters = inspect.signature(function).parameters
    real = "batch_tokens" if "options" in parameters else next(iter(parameters))
    with pytest.raises(TypeError, match=rf"^{name}\(\) has no option .* Did you mean '{real}'"):
        function(**{real + "z": 1})
