"""The manual's examples run, and it covers the public names."""

import ast
import dataclasses
import inspect
import pydoc
import re

import matplotlib.pyplot as plt
import pytest

import jaxboost as jb
from benchmarks import measure
from benchmarks.cases import Case
from experiments import gauntlet, gauntlet_cases, quickstart
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.step import step
from jaxboost.objectives.names import OBJECTIVE_OPTIONS
from jaxboost.training import reference
from jaxboost.training.inputs import DATASET_OPTIONS
from jaxboost.training.keywords import TrainParams
from jaxboost.training.params import SPECS, TRACED, Params
from tests.support import ROOT

PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize(
    "name", sorted(name for name, text in PAGES.items() if "```python" in text)
)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL))
    exec(compile(code, name, "exec"), {})
    plt.close("all")


def test_every_public_name_is_documented():
    manual = "\n".join(PAGES.values())
    names = [*dir(jb), *jb.functional.__all__, *jb.objectives.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []


def parameters_named_in(page):
    """The names that a page's prose gives as `name` or `name=value`. Examples explain nothing."""
    prose = re.sub(r"```.*?```", "", page, flags=re.DOTALL)
    spans = re.findall(r"`([^`]+)`", prose)
    return {span.partition("=")[0] for span in spans}


def test_every_parameter_is_documented():
    documented = set().union(*map(parameters_named_in, PAGES.values()))
    assert {field.name for field in dataclasses.fields(Params)} - documented == set()


def test_help_and_editors_show_every_keyword():
    keywords = {*SPECS, *OBJECTIVE_OPTIONS, *DATASET_OPTIONS, "enable_categorical", "verbosity"}
    assert set(TrainParams.__annotations__) == keywords
    assert (ROOT / "jaxboost/training/keywords.py").read_text(
        "utf-8"
    ) == reference.keywords_source()
    shown = " ".join(pydoc.plain(pydoc.render_doc(jb.train)).split())
    assert [name for name in keywords if f" {name} (" not in shown] == []
    assert "reg_lambda (float): L2 penalty on leaf values. Default: 1.0." in shown


def test_the_traced_parameters_are_those_of_the_table():
    assert set(Hyperparams._fields) == {"round", *TRACED}


def test_the_step_fits_a_screen_and_has_no_branch():
    source = inspect.getsource(step)
    branches = (ast.If, ast.IfExp, ast.Match, ast.BoolOp)
    assert not any(isinstance(node, branches) for node in ast.walk(ast.parse(source)))
    assert source.count("\n") <= 50


def test_a_lookalike_does_not_document_a_parameter():
    page = "`adam.update`, `update.py`, `gamma`, `booster='dart'`\n```python\nf(update=1)\n```"
    assert parameters_named_in(page) & {"update", "gamma", "booster"} == {"gamma", "booster"}


def test_demo(tmp_path, capsys):
    quickstart.main(tmp_path / "plot.png", 2)
    *robust, squared = map(
        float, re.findall(r"\| (\d+\.\d) \| \d+\.\d \|", capsys.readouterr().out)
    )
    assert len(robust) == 4 and max(robust) < squared
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_gauntlet():
    constant, ours, _, rival = gauntlet.compare(
        gauntlet_cases.TUNED["absolute"], "heavy tails", 1e6, 1
    )
    assert constant - ours > 0.95 * (constant - rival) > 0


def test_benchmark_compares_like_with_like():
    losses = [
        measure.fit_and_predict(Case("5000x20", rounds=20), name)["loss"]
        for name in ("jaxboost", "xgboost", "lightgbm", "sklearn")
    ]
    assert max(losses) < 1.03 * min(losses)
