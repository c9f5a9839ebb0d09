import json
import shutil
import sys

import jax
import pytest

import jaxnets_kernels
from jaxnets import cli
from jaxnets_kernels.native import library
from tests.support import CLASSES, FIXTURES, mistake, run

RUN = str(FIXTURES / "run_v1")
EXPECTED = json.loads((FIXTURES / "run_v1_expected.json").read_text())


def test_predict_prints_a_line_for_each_text(capsys):
    cli.main(["predict", RUN, *EXPECTED])
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    for (label, probability), row in zip(lines, EXPECTED.values(), strict=True):
        assert label == CLASSES[row.index(max(row))]
        assert float(probability) == pytest.approx(max(row), abs=1e-4)


@pytest.mark.parametrize("place", range(4))
def test_json_may_stand_anywhere(place, capsys):
    arguments = [RUN, *list(EXPECTED)[:2]]
    cli.main(["predict", *arguments[:place], "--json", *arguments[place:]])
    answers = map(json.loads, capsys.readouterr().out.splitlines())
    for answer, text in zip(answers, arguments[1:], strict=True):
        each = dict(zip(CLASSES, EXPECTED[text], strict=True))
        assert answer["probabilities"] == pytest.approx(each, abs=1e-5)
        assert answer["label"] == max(each, key=each.get)
        assert answer["probability"] == answer["probabilities"][answer["label"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["predict", RUN], "TEXT"),
        (["predict", RUN, "a", "--jsno"], "--jsno"),
        (["info", "extra"], "extra; see jaxnets info --help"),
        (["info", "--che"], "--che"),
        (["predict", "absent\nrun", "a"], "absent run does not exist"),
        (["predict", FIXTURES, "a"], "has no classifier.json"),
    ],
)
def test_mistakes(arguments, message, capsys):
    assert message in mistake(capsys, cli.main, *arguments)


def test_a_run_whose_model_is_cut_off_or_missing(tmp_path, capsys):
    model = shutil.copytree(RUN, tmp_path / "run") / "model.safetensors"
    model.write_bytes(model.read_bytes()[:-1])
    assert "truncated" in mistake(capsys, cli.main, "predict", model.parent, "a")
    model.unlink()
    assert f"{model}: No such file" in mistake(capsys, cli.main, "predict", model.parent, "a")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["natve", "pallas"])
def test_a_back_end_that_cannot_run_is_one_line(name, tmp_path):
    command = [sys.executable, "-m", "jaxnets", "predict", FIXTURES / "transformer_run_v1", "a"]
    done = run(command, tmp_path, JAXNETS_BACKEND=name, JAX_PLATFORMS="cpu")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert f"JAXNETS_BACKEND={name} cannot be used" in done.stderr


@pytest.mark.slow
def test_predicting_for_a_text_loads_no_reader_and_no_optimiser(tmp_path):
    code = "import sys; from jaxnets import cli; cli.main(sys.argv[1:]); print(*sys.modules)"
    loaded = run([sys.executable, "-c", code, "predict", RUN, "a"], tmp_path).stdout.split()
    assert "jaxnets.text" in loaded
    unwanted = {"jaxnets.text._reading", "flax", "optax", "pooch", "requests", "rich", "tokenizers"}
    assert not unwanted.intersection(loaded)


def test_a_bug_is_not_passed_off_as_a_mistake():
    with pytest.raises(ValueError, match="invalid literal"):
        cli.command(int)("x")


def test_info_says_why_a_back_end_is_not_live(capsys, monkeypatch):
    monkeypatch.setattr(library, "why_missing", lambda: "there was no compiler")
    cli.main(["info"])
    out = capsys.readouterr().out
    assert jax.__version__ in out
    assert "native  not live: there was no compiler" in out


@pytest.mark.slow
def test_info_check_passes(capsys):
    cli.main(["info", "--check"])
    out = capsys.readouterr().out
    assert out.count(" cross_entropy  ") == (2 if library.library() else 1)
    assert "FAILED" not in out


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_info_check_can_fail(factor, capsys, monkeypatch):
    real = jaxnets_kernels.softmax
    monkeypatch.setattr(jaxnets_kernels, "softmax", lambda *a, **k: real(*a, **k) * factor)
    with pytest.raises(SystemExit) as stop:
        cli.main(["info", "--check"])
    lines = capsys.readouterr().out.splitlines()
    assert stop.value.code == 1
    assert {line.split()[0] for line in lines if "FAILED" in line} == {"softmax"}
