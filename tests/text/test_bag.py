import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets.text import Classifier, _saving
from jaxnets.text._recipes import bag, bag_step
from jaxnets.text._recipes.bag_step import FusedTrainer
from tests.support import FIXTURES, SAMPLE, needs_native, real_data
from tests.text.test_tasks import noisy, tickets

NEWS = jn.datasets.ag_news(SAMPLE)


@needs_native
def test_one_program_serves_every_step_and_fold_and_copies_no_table(monkeypatch):
    calls, real = [], FusedTrainer._step

    def spy(trainer, *arrays):
        calls.append(
            (trainer, jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arrays))
        )
        return real(trainer, *arrays)

    monkeypatch.setattr(FusedTrainer, "_step", spy)
    table = Classifier.fit(*NEWS.train).params["0"]["table"]
    [(trainer, shapes)] = calls
    program = jax.jit(lambda *a: real(trainer, *a), donate_argnums=0).lower(*shapes).compile()
    assert "jaxnets_bag_step" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 8


@pytest.mark.slow
@needs_native
@pytest.mark.parametrize("data", [NEWS.train, tickets()], ids=["one", "several"])
def test_the_fused_step_gives_what_the_general_one_does(data, monkeypatch):
    options = {"epochs": 2, "weights": np.arange(len(data[0])) % 3, "class_weights": "balanced"}
    fused = Classifier.fit(*data, **options)
    monkeypatch.setattr(bag_step, "runs_native_kernels", lambda devices: False)
    general = Classifier.fit(*data, **options)
    assert_allclose(*([r["loss"] for r in c.history] for c in (fused, general)), rtol=1e-4)
    assert_allclose(fused.probabilities(data[0]), general.probabilities(data[0]), atol=2e-3)


def test_a_run_that_the_first_release_began_goes_on_as_it_would_have(tmp_path, capsys):
    expected = json.loads((FIXTURES / "unfinished_run_v1_expected.json").read_text())
    folder = shutil.copytree(FIXTURES / "unfinished_run_v1", tmp_path / "run")
    for message in "Resuming", "already finished":
        options = {"epochs": 4, "batch_size": 8, "folder": folder, "resume": True}
        fitted = Classifier.fit(expected["texts"], expected["labels"], **options)
        assert message in capsys.readouterr().err
        assert_allclose([record["loss"] for record in fitted.history], expected["losses"], 1e-4)


@pytest.mark.parametrize(
    ("trained", "asked"),
    [
        (["it works?", "it works."], ["does it work?", "it does work."]),
        (["ok :)", "ok :("], ["well :)", "well :("]),
        (["C++", "C#"], ["I like C++", "I like C#"]),
        (["(:", ":("], ["(:", ":("]),
        (["bien؟", "bien"], ["mal؟", "bien"]),
        (["kırık", "iyi ilgi"], ["KIRIK", "İYİ İLGİ"]),
        (["IŞIK", "İZİN"], ["ışık", "I\u0307zin"]),
    ],
)
def test_signs_and_turkish_capitals(trained, asked):
    assert Classifier.fit(trained, ["a", "b"]).predict(asked) == ["a", "b"]


@pytest.mark.parametrize("mark", ["3", "qz"])
def test_codes_are_told_apart_by_what_is_inside_them(mark):
    random = np.random.default_rng(0)
    codes = ["".join(random.choice(list("abcdefghijklmnop"), 10)) for _ in range(600)]
    codes[::2] = [c[: i % 8] + mark + c[i % 8 + len(mark) :] for i, c in enumerate(codes[::2])]
    labels = ["with", "without"] * 300
    found = Classifier.fit(codes[:400], labels[:400]).predict(codes[400:])
    assert np.mean(np.equal(found, labels[400:])) > 0.98


def test_with_plenty_of_rows_a_few_are_spared_instead_of_fitting_twice(monkeypatch):
    monkeypatch.setattr(_saving, "current_defaults", lambda: {"plenty_of_rows": 1000})
    texts = [f"{text} only{i}" for i, text in enumerate(noisy(1200, 3, 0.8)[0])]
    fitted = Classifier.fit(texts, noisy(1200, 3, 0.8)[1])
    ids, _ = fitted.encode([f"only{i}" for i in range(1200)])
    untrained = ~np.asarray(fitted.params["0"]["table"])[ids[:, 0]].any(-1)
    assert untrained.sum() == fitted._training["validation_examples"] == 30


@pytest.mark.slow
def test_unknown_words_lower_the_confidence_and_change_no_prediction():
    fitted = Classifier.fit(*NEWS.train, progress=False)
    plain = jn.Sequential(*fitted.model.layers)
    texts = [*NEWS.test.texts, "", "qqq", "a goal", "a goal xqzv jjwq vvkx"]
    ids, mask = fitted.encode(texts)
    logits, before = (
        model.apply(fitted.params, ids, mask=mask, state=fitted.state)
        for model in (fitted.model, plain)
    )
    found = fitted.probabilities(texts)
    assert_allclose(found, jax.nn.softmax(logits), atol=1e-5)
    assert (found.argmax(-1) == before.argmax(-1)).all()
    assert found[-1].max() < found[-2].max() - 0.1


@pytest.mark.slow
def test_max_size(tmp_path):
    fitted = Classifier.fit(*NEWS.train, max_size=60_000)
    fitted.save(tmp_path)
    assert 45_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 60_000
    loaded, (texts, labels) = Classifier.load(tmp_path), NEWS.test
    ids, mask = loaded.encode(texts)
    logits = loaded.model.apply(loaded.params, ids, mask=mask, state=loaded.state)
    assert_allclose(fitted.probabilities(texts), jax.nn.softmax(logits), atol=1e-5)
    small, full = (
        np.equal(c.predict(texts), labels) for c in (loaded, Classifier.fit(*NEWS.train))
    )
    assert small.mean() > full.mean() - 0.05


def test_idf_counts_texts_and_what_was_never_seen_adds_nothing():
    fitted = jn.text.Classifier.fit(["a a", "a", "b", ""], list("xxyy"), max_steps=1)
    ids, mask = fitted.encode(["a", "b", "c"])
    idf = np.asarray(fitted.state["0"]["idf"])[ids[:2, 0]]
    assert_allclose(idf, [np.log(5 / 3) + 1, np.log(5 / 2) + 1], rtol=1e-6)
    assert not np.asarray(fitted.params["0"]["table"])[ids[2, mask[2]]].any()


def test_the_table_stays_small_with_many_classes():
    sizes = {classes: 4 * classes * bag.most_rows(classes) for classes in (2, 14, 200, 5000)}
    assert max(sizes[2], sizes[14]) < 28e6
    assert sizes[200] < 50e6
    assert sizes[5000] < 100e6


@pytest.mark.once
def test_accuracy_on_the_real_data(tmp_path):
    folder, data = real_data("ag_news"), jn.datasets.ag_news()
    assert data.folder.resolve() == folder
    fitted = jn.text.Classifier.fit(*data.train)
    assert np.mean(np.equal(fitted.predict(data.test.texts), data.test.labels)) > 0.9
    fitted.save(tmp_path / "run")
    assert (tmp_path / "run" / "model.safetensors").stat().st_size < 30e6
    small = Classifier.fit(*data.train, max_size=10**6)
    assert np.mean(np.equal(small.predict(data.test.texts), data.test.labels)) > 0.915
