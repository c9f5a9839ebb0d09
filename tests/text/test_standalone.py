"""`jaxnets export --c` and `--js`, with a C compiler, Node and Chromium, against Python."""

import gzip
import itertools
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.cli import main
from jaxnets.text import Classifier, Regressor
from jaxnets.text._regressor import load_either
from jaxnets.text._standalone.tables import RISES, folding
from jaxnets.text._texts import each_half, halves
from jaxnets.text._tokenizers.normalize import TABLES
from tests.experiments.browser import chromium, program, serving
from tests.support import FIXTURES, mistake, real_data
from tests.text.samples import unicode_texts

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O1"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LABELS = ['"};*/ #include </script>\n', "??/ \\ ${x} `é`", "日本\u2028%s"]
SEEN = unicode_texts(600)
TEXTS = [
    *SEEN[:300],
    *unicode_texts(300, seed=1),
    "",
    "Oil",
    "i\u0307\u0307 I\u00ad\u0307",
    " ".join(SEEN),
]
IN_JS = "texts.map((own) => [(model.probabilities ?? model.score)(...own)].flat())"


def export(run, target, *flags):
    main(["export", str(run), "--c" if target.suffix == ".c" else "--js", str(target), *flags])
    return target


def in_python(model, texts):
    return (
        model.predict(texts)[:, None]
        if isinstance(model, Regressor)
        else model.probabilities(texts)
    )


def tolerance(model):
    """A score may have any size, so its tolerance is also relative."""
    return 1e-4 * isinstance(model, Regressor)


def compiled(source, *flags):
    driver, binary = Path(__file__).with_name("driver.c"), source.with_suffix("")
    command = [program("CC", "cc"), *STRICT, *flags, f'-DMODEL="{source}"', driver, "-pthread"]
    subprocess.run([*command, "-o", binary], check=True)
    return binary


def in_c(binary, strings, shape):
    """Returns the answers, and the classes."""
    data = b"".join(len(own).to_bytes(4, sys.byteorder) + own for own in strings)
    output = subprocess.run([binary], input=data, stdout=subprocess.PIPE, check=True).stdout
    found = np.frombuffer(output, np.float32, shape[0] * (shape[1] + 1)).reshape(shape[0], -1)
    answers, likeliest = found[:, :-1], found[:, -1].astype(int)
    assert_array_equal(answers[np.arange(len(found)), likeliest], answers.max(-1))
    return answers, tuple(output[found.nbytes :].decode().split("\0")[:-1])


def check_c(model, binary, texts):
    """C gets a lone surrogate as three bytes that are not UTF-8."""
    strings = [half.encode(errors="surrogatepass") for half in each_half(texts)]
    check_bytes(model, binary, strings)


def check_bytes(model, binary, strings):
    texts = [own.decode(errors="replace") for own in strings]
    expected = in_python(
        model, [*zip(texts[::2], texts[1::2], strict=True)] if model._pairs else texts
    )
    found, classes = in_c(binary, strings, expected.shape)
    assert_allclose(found, expected, tolerance(model), 1e-4)
    assert classes == model._names


def check_node(model, module, texts):
    script = f"""
        import * as model from {json.dumps(module.as_uri())};
        import {{ readFileSync }} from "node:fs";
        const texts = JSON.parse(readFileSync(0, "utf8"));
        console.log(JSON.stringify([model.classes, {IN_JS}]));"""
    command = [program("JAXNETS_TEST_NODE", "node"), "--input-type=module", "-e", script]
    given = json.dumps(list(map(halves, texts)))
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True)
    classes, found = json.loads(done.stdout)
    # In JavaScript, as in JSON, two surrogates in a row may be one character.
    texts = [own if model._pairs else own[0] for own in json.loads(given)]
    assert_allclose(found, in_python(model, texts), tolerance(model), 1e-4)
    assert tuple(classes) == model._names


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, labels = tmp_path_factory.mktemp("runs"), np.random.default_rng(0).choice(LABELS, 600)
    # Only what a model has seen moves its answers, and a rare feature needs two texts.
    with jax.default_device(jax.devices()[0]):
        plain = Classifier.fit(SEEN * 2, [*labels] * 2)
        pairs = Regressor.fit(
            [*zip(SEEN, SEEN[1:] + SEEN[:1], strict=True)] * 2, [*np.char.str_len(labels)] * 2
        )
    # Calibration leaves a model of noise with logits too small to show a fault.
    table = np.random.default_rng(0).normal(0, 3, plain.params["0"]["table"].shape)
    plain.params["0"]["table"] = table.astype(np.float32)
    plain.save(root / "letters")
    pairs.params["0"]["table"] *= 10
    pairs.save(root / "pairs")
    return {"letters": root / "letters", "pairs": root / "pairs"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["letters", "pairs", "run_v2", "run_v3"])
def test_random_unicode(name, runs, tmp_path):
    model = load_either(run := runs.get(name, FIXTURES / name))
    texts = [
        *TEXTS,
        *jn.datasets.ag_news(Path(jn.__file__).parent / "data/ag_news_sample").test.texts,
    ]
    texts += json.loads((FIXTURES / "run_v3_expected.json").read_text()).get("texts", [])
    if model._pairs:
        texts = [*zip(texts, texts[1:] + texts[:1], strict=True), *((t, t[5:]) for t in texts[:99])]
    assert np.ptp(in_python(model, texts), axis=0).max() > 0.05
    check_c(model, compiled(export(run, tmp_path / "model.c"), *SANITIZED), texts)
    check_node(model, export(run, tmp_path / "model.mjs"), texts)


@pytest.mark.once
def test_any_bytes_are_safe_in_any_thread(runs, tmp_path):
    model, source = Classifier.load(runs["letters"]), export(runs["letters"], tmp_path / "model.c")
    random, strings = np.random.default_rng(0), []
    edges = np.uint8(
        [
            0,
            0x7F,
            0x80,
            0x8F,
            0x90,
            0x9F,
            0xA0,
            0xBF,
            0xC0,
            0xC1,
            0xC2,
            0xDF,
            0xE0,
            0xED,
            0xEF,
            0xF0,
            0xF4,
            0xF5,
            0xFF,
        ]
    )
    for text in TEXTS[:600] * 10:
        own = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
        broken = np.where(random.random(len(own)) < 0.1, random.choice(edges, len(own)), own)
        strings += [broken[: random.integers(len(own) + 1)].tobytes(), random.bytes(len(own))]
        strings.append(random.choice(edges, random.integers(6)).tobytes())
    beyond_the_limit = " " * (2**20 - 20) + SEEN[0] + SEEN[1]
    strings += [
        random.bytes(100_000),
        "\ufdfa".encode() * 9999,
        beyond_the_limit.encode(errors="replace"),
    ]
    check_bytes(model, compiled(source, *SANITIZED), strings)
    check_node(model, export(runs["letters"], tmp_path / "model.mjs"), [beyond_the_limit])


@pytest.mark.once
@pytest.mark.parametrize("version", [2, 3])
def test_the_runs_fold_every_code_point(version):
    runs, letters = (array.tolist() for array in folding(version))
    for (start, first), (end, last) in itertools.pairwise(runs):
        for step in range(end - start):
            own = (c - RISES + step if c >= RISES else c for c in letters[first:last])
            assert "".join(map(chr, own)) == TABLES[version].compute(start + step)
    assert (runs[0][0], runs[-1][0]) == (0, 0x110000)


@pytest.mark.once
@pytest.mark.parametrize("name", ["ag_news", "gnad"])
def test_real_data_in_c_node_and_chromium(name, tmp_path):
    if name == "ag_news":
        data = jn.datasets.ag_news(real_data(name))
        train, texts, size = data.train, data.test.texts, 1_000_000
    else:
        train = jn.text.read(real_data("tasks/gnad/train.jsonl.gz"))
        lines = gzip.decompress(real_data("tasks/gnad/test.jsonl.gz").read_bytes()).splitlines()
        texts, size = [json.loads(line)["text"] for line in lines], None
    with jax.default_device(jax.devices()[0]):
        model = Classifier.fit(*train, max_size=size, folder=tmp_path / "run")
    check_c(model, binary := compiled(export(tmp_path / "run", tmp_path / "model.c")), texts)
    assert not size or binary.stat().st_size < 2_000_000
    check_node(model, export(tmp_path / "run", tmp_path / "model.mjs"), texts)

    texts = [*texts[:100], *(text.encode(errors="replace").decode() for text in TEXTS)]
    (tmp_path / "index.html").write_text("<!doctype html><title>A model</title>")
    script = (
        f"const [texts, done] = arguments; import('/model.mjs').then((model) => done({IN_JS}));"
    )
    with serving(tmp_path) as address, chromium() as driver:
        driver.get(address)
        found = driver.execute_async_script(script, list(map(halves, texts)))
    assert_allclose(found, model.probabilities(texts), atol=1e-4)


@pytest.mark.slow
def test_int8_on_request_and_a_name_from_any_file(tmp_path, capsys):
    run, texts = FIXTURES / "run_v2", ["Oil prices rise", "The team won the cup"]
    expected = Classifier.load(run).probabilities(texts)
    binary = compiled(export(run, tmp_path / "model.c", "--int8"))
    found, _ = in_c(binary, [text.encode() for text in texts], expected.shape)
    assert 0 < np.abs(found - expected).max() < 0.01
    source = export(run, tmp_path / "2 é-topics*.c")
    assert (
        "int model_2_topics_predict(const char *utf8, size_t bytes, float *probabilities);"
        in capsys.readouterr().out
    )
    subprocess.run([program("CC", "cc"), *STRICT, "-fsyntax-only", source], check=True)


def test_what_is_not_exported(tmp_path, capsys):
    def refusal(run):
        return mistake(capsys, main, "export", run, "--js", tmp_path / "model.mjs")

    assert "export the others with --onnx" in refusal(FIXTURES / "lstm_run_v1")
    assert "train it again" in refusal(FIXTURES / "run_v1")
    assert "need the run folder" in refusal(FIXTURES / "model_v1.safetensors")
    (tmp_path / "model.mjs").write_text("my own program")
    assert "would replace" in refusal(FIXTURES / "run_v2")
