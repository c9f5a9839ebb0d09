import collections
import hashlib
import http.server
import json
import queue
import socket
import threading
import time
from pathlib import Path

import huggingface_hub.hf_api
import numpy as np
import pytest
from huggingface_hub import constants

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets._pretrained import hub as _hub
from jaxnets._pretrained.tokenizer.build import read_tokenizer
from tests.interop.bert import (
    hidden_states,
    ids_of,
    new_tensors,
    write,
    write_classifier,
    write_modules,
    write_tokenizer,
)

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028"]
WORDS += ["cafe", "café", "Café", "##s", ",", "中", "文", "中文", "<s>"]
REFUSALS = {
    "unknown": (401, "RepoNotFound"),
    "gated": (403, "GatedRepo"),
    "busy": (503, ""),
}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the server's folder as the model `us/tiny`."""

    def do_HEAD(self):
        if self.path.startswith("/api/"):
            return self.list_files(self.path.partition("?")[0].rpartition("/")[2])
        self.server.requests.append((self.command, Path(self.path).name))
        revision, name = self.path.split("/", 5)[4:]
        commit = self.server.branches.get(revision, revision)
        path = self.server.commits.get(commit, Path("gone")) / name
        lacking = "EntryNotFound" if commit in self.server.commits else "RevisionNotFound"
        found = (200, "") if path.is_file() else (404, lacking)
        if self.server.failures[name] > 0:
            self.server.failures[name] -= 1
            found = 404, ""
        status, code = REFUSALS.get(self.path.split("/")[2], found)
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        if status == 200 or not self.server.is_mirror:
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def list_files(self, commit):
        self.server.requests.append(("LIST", commit))
        folder = self.server.commits.get(commit) if self.server.has_lists else None
        files = [
            {"type": "file", "path": p.relative_to(folder).as_posix(), "size": 1, "oid": "0"}
            for p in (folder.rglob("*.*") if folder else ())
        ]
        body = json.dumps(files).encode()
        self.send_response(200 if folder else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def aim(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The only hub that these tests can reach, and an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAXNETS_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    huggingface_hub.close_session()
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = write(tmp_path / "served"), []
        server.branches, server.commits = {"main": "a" * 40}, {"a" * 40: server.folder}
        server.is_mirror = False  # whose 404s say no more than that
        server.has_lists = True
        server.failures = collections.Counter()  # the 404s still to be given for each file
        aim(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def refusal(function, *arguments, **keywords):
    start = time.monotonic()
    with pytest.raises(InputError) as caught:
        function(*arguments, **keywords)
    assert time.monotonic() - start < 10
    assert "\n" not in str(caught.value)
    return str(caught.value)


def downloads(hub):
    return [name for method, name in hub.requests if method == "GET"]


def test_a_folder_is_read_in_place(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("served", "~/served", hub.folder):
        assert _hub.fetch(folder, "config.json").samefile(hub.folder / "config.json")
    assert _hub.fetch_optional("served", "absent.json") is None
    assert "served has no absent.json" in refusal(_hub.fetch, "served", "absent.json")
    assert "is a file; give the" in refusal(_hub.fetch, "served/config.json", "config.json")
    assert not hub.requests


@pytest.mark.parametrize("folder", ["./gone", "/no/such", "~nobody-here/x", "a/b/c", "", Path("x")])
def test_a_missing_folder_is_not_sought_on_the_hub(hub, folder):
    assert "there is no folder" in refusal(_hub.fetch_optional, folder, "config.json")
    assert not hub.requests


@pytest.mark.parametrize("has_lists", [True, False])
def test_only_what_is_needed_is_downloaded_and_only_once(hub, monkeypatch, has_lists, capsys):
    hub.has_lists = has_lists
    (hub.folder / "pytorch_model.bin").write_text("large")
    assert jn.interop.load_pretrained("us/tiny").metadata["features"] == 8
    assert _hub.fetch_optional("us/tiny", "absent.json") is None
    assert downloads(hub) == ["config.json", "model.safetensors"]
    hub.requests.clear()
    for offline in ("0", "1"):
        monkeypatch.setenv("JAXNETS_OFFLINE", offline)
        path = _hub.fetch("us/tiny", "model.safetensors")
        assert path.read_bytes() == (hub.folder / "model.safetensors").read_bytes()
        assert "us/tiny has no absent.json" in refusal(_hub.fetch, "us/tiny", "absent.json")
    assert not hub.requests
    assert "Assuming" not in capsys.readouterr().err


def test_a_pickle_is_not_downloaded(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    assert "save_pretrained(" in refusal(jn.interop.load_pretrained, "us/tiny")
    assert downloads(hub) == ["config.json"]


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub):
    write(hub.folder, model_type="bart")
    assert "bart" in refusal(jn.interop.load_pretrained, "us/tiny")
    assert downloads(hub) == ["config.json"]


@pytest.mark.parametrize("variable", ["JAXNETS_OFFLINE", "HF_HUB_OFFLINE"])
def test_offline_and_not_cached(hub, monkeypatch, variable):
    _hub.fetch("us/tiny", "config.json")
    hub.requests.clear()
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", variable == "HF_HUB_OFFLINE")
    assert f"{variable} forbids" in refusal(jn.interop.load_pretrained, "us/tiny")
    assert f"{variable} forbids" in refusal(_hub.fetch_optional, "us/other", "a.json")
    assert f"{variable} forbids" in refusal(_hub.fetch_optional, "us/tiny", "a.json")
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "expected"),
    [("unknown", "neither a folder nor"), ("gated", "is gated; ask for"), ("busy", "HTTP 503")],
)
def test_the_hub_refuses(name, expected):
    assert expected in refusal(_hub.fetch_optional, f"us/{name}", "config.json")


def test_no_network(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        aim(monkeypatch, deaf.getsockname()[1])
        assert "check the name and the network" in refusal(_hub.fetch, "us/tiny", "config.json")
        deaf.listen()
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
        assert "no answer in 0.3 s" in refusal(_hub.fetch, "us/tiny", "config.json")


def test_the_timeout_may_be_set_to_the_librarys_default(monkeypatch):
    waited = []

    def give_up(self, timeout):
        waited.append(timeout)
        raise queue.Empty

    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "10")
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(queue.Queue, "get", give_up)
    assert "no answer in 10 s" in refusal(_hub.fetch, "us/tiny", "config.json")
    assert waited == [10]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert "set HF_HOME" in refusal(_hub.fetch, "us/tiny", "config.json")


def write_vocabulary(folder, words=WORDS, newline="\n", **config):
    (folder / "vocab.txt").write_bytes("".join(word + newline for word in words).encode())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def ids(source, text):
    return read_tokenizer(source).encode(text).ids


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [2, 6, 9, 10, 4, 11, 12, 1, 3]),
        ({"do_lower_case": False}, [2, 8, 9, 10, 4, 11, 12, 1, 3]),
        ({"strip_accents": False}, [2, 7, 9, 10, 4, 11, 12, 1, 3]),
        ({"tokenize_chinese_chars": False}, [2, 6, 9, 10, 4, 13, 1, 3]),
        ({"cls_token": {"content": "<s>"}}, [14, 6, 9, 10, 4, 11, 12, 1, 3]),
        ({"added_tokens_decoder": {"15": {"content": "tea"}}}, [2, 6, 9, 10, 4, 11, 12, 15, 3]),
    ],
)
def test_a_vocabulary_and_its_config(tmp_path, config, expected, newline):
    write_vocabulary(tmp_path, newline=newline, **config)
    assert ids(tmp_path, "Cafés,[MASK] 中文 Tea") == expected


def test_the_older_files_of_added_tokens(hub):
    write_vocabulary(hub.folder)
    (hub.folder / "added_tokens.json").write_text('{"[E]": 16, "tea": 15}')
    special = {"sep_token": "<s>", "additional_special_tokens": ["[E]"]}
    (hub.folder / "special_tokens_map.json").write_text(json.dumps(special))
    assert ids("us/tiny", "Tea[E] [e]") == [2, 15, 16, 1, 1, 1, 14]


def test_tokenizer_json_comes_first_and_neither_pads_nor_truncates(hub):
    tokenizer = read_tokenizer(write_vocabulary(hub.folder))
    tokenizer.enable_padding(length=16)
    tokenizer.enable_truncation(3)
    tokenizer.save(str(hub.folder / "tokenizer.json"))
    assert ids("us/tiny", "Cafés,") == [2, 6, 9, 10, 3]
    assert downloads(hub) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    write_vocabulary(hub.folder, [], do_lower_case=False)
    assert ids(hub.folder, "Cafés,") == [2, 8, 9, 10, 3]


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("tokenizer.json", b'{"model', "tokenizer.json is damaged"),
        ("tokenizer.json", b'{"model": 3}', "is damaged"),
        ("vocab.txt", b"", "it has no [UNK]"),
        ("vocab.txt", b"\xff", "is damaged"),
        ("vocab.txt", b"[UNK]\n[CLS]\n[SEP]\nA\n", "set do_lower_case"),
        ("tokenizer_config.json", b'{"do_lower_case": "no"}', "is damaged"),
        ("tokenizer_config.json", b'{"tokenizer_class": "BertJapaneseTokenizer"}', "Japanese"),
        ("tokenizer_config.json", b'{"do_basic_tokenize": false}', "does not split words"),
    ],
)
def test_a_tokenizer_that_cannot_be_read(tmp_path, file, content, expected):
    (write_vocabulary(tmp_path) / file).write_bytes(content)
    assert expected in refusal(read_tokenizer, tmp_path)


def test_no_tokenizer():
    assert "has no tokenizer.json or vocab.txt" in refusal(read_tokenizer, "us/tiny")


def move_main(hub, tmp_path):
    hub.commits["b" * 40] = write_vocabulary(write(tmp_path / "later", vocab_size=24), WORDS[::-1])
    hub.branches |= {"main": "b" * 40, "v1": "a" * 40}


@pytest.mark.parametrize("is_mirror", [False, True])
def test_every_file_comes_from_one_commit(hub, tmp_path, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    write_vocabulary(hub.folder)
    jn.interop.load_pretrained("us/tiny")
    move_main(hub, tmp_path)
    for offline in ("0", "1"):
        monkeypatch.setenv("JAXNETS_OFFLINE", offline)
        assert ids("us/tiny", "cafe") == [2, 6, 3]
        assert jn.text.Encoder.load("us/tiny").embed(["cafe"]).shape == (1, 8)


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("has_lists", [False, True])
def test_a_cached_commit_that_is_gone_is_not_taken_for_missing_files(
    hub, tmp_path, is_mirror, has_lists
):
    hub.is_mirror, hub.has_lists = is_mirror, has_lists
    write_modules(hub.folder, {}, "Transformer", "Pooling")
    jn.interop.load_pretrained("us/tiny")
    move_main(hub, tmp_path)
    del hub.commits["a" * 40]
    assert "run `hf download us/tiny`" in refusal(_hub.fetch_optional, "us/tiny", "modules.json")


def test_a_revision(hub, tmp_path):
    write_classifier(hub.folder)
    move_main(hub, tmp_path)
    for revision in ("v1", "a" * 40):
        assert jn.interop.load_pretrained("us/tiny", revision=revision).metadata["vocabulary"] == 23
        assert len(jn.text.Classifier.load("hf:us/tiny", revision=revision).classes) == 3
    assert "of shape (24, 8)" in refusal(jn.interop.load_pretrained, "us/tiny")
    assert "has no revision v9" in refusal(jn.interop.load_pretrained, "us/tiny", revision="v9")


def test_a_mirror_that_lacks_the_first_file_or_the_whole_model(hub):
    hub.is_mirror = True
    write_vocabulary(hub.folder)
    assert ids("us/tiny", "cafe") == [2, 6, 3]
    hub.commits.clear()
    assert "HTTP 404" in refusal(read_tokenizer, "us/other")


def test_offline_an_encoder_does_not_guess_its_pooling(hub, monkeypatch):
    write_modules(hub.folder, {}, "Transformer", "Pooling")
    jn.interop.load_pretrained("us/tiny"), read_tokenizer("us/tiny")
    monkeypatch.setenv("JAXNETS_OFFLINE", "1")
    assert "its modules.json is not in the" in refusal(jn.text.Encoder.load, "us/tiny")


def first_token_model(hub):
    """Returns the embedding that the served model gives the text "a b"."""
    files = {"1_Pooling/config.json": {"pooling_mode": "cls"}}
    write_modules(hub.folder, files, "Transformer", "Pooling")
    return hidden_states(new_tensors(), ids_of("a b"))[:1]


def write_language_model(folder):
    shapes = {"embed_tokens": (23, 8), "norm": (8,)}
    shapes |= {f"layers.0.{name}_layernorm": (8,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (8, 8) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (8, 8) for name in ("gate", "up", "down")}
    tensors = {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": 2}
    write(
        folder,
        tensors,
        **config,
        num_hidden_layers=1,
        intermediate_size=8,
        tie_word_embeddings=True,
    )


def embed(name="us/tiny"):
    return jn.text.Encoder.load(name).embed(["a b"])


@pytest.mark.parametrize("has_lists", [False, True])
def test_one_plain_404_from_a_mirror_changes_nothing(hub, tmp_path, has_lists):
    expected, hub.is_mirror, hub.has_lists = first_token_model(hub), True, has_lists
    hub.failures["modules.json"] = 1
    np.testing.assert_allclose(embed(), expected, atol=1e-5)
    assert not list(tmp_path.rglob(".no_exist"))


def test_a_file_that_a_mirror_lists_but_does_not_serve(hub, tmp_path):
    expected, hub.is_mirror = first_token_model(hub), True
    hub.failures["modules.json"] = 100
    assert "modules.json from" in refusal(embed)
    hub.failures.clear()
    np.testing.assert_allclose(embed(), expected, atol=1e-5)


def test_a_mirror_with_no_lists_that_keeps_denying_the_modules(hub):
    expected, hub.is_mirror, hub.has_lists = first_token_model(hub), True, False
    hub.failures["modules.json"] = 100
    assert "has a 1_Pooling/config.json, but no modules.json" in refusal(embed)
    hub.failures.clear()
    np.testing.assert_allclose(embed(), expected, atol=1e-5)


def test_the_list_of_files_overrules_a_wrong_record_in_the_cache(hub, tmp_path):
    expected = first_token_model(hub)
    record = _hub.fetch("us/tiny", "config.json").parents[2] / ".no_exist" / ("a" * 40)
    record.mkdir(parents=True)
    (record / "modules.json").touch()
    np.testing.assert_allclose(embed(), expected, atol=1e-5)


def test_the_hubs_prefix_before_a_name(hub):
    expected = first_token_model(hub)
    np.testing.assert_allclose(embed("hf:us/tiny"), expected, atol=1e-5)
    assert jn.interop.load_pretrained("hf:us/tiny", revision="main").metadata["features"] == 8
    assert jn.interop.load_tokenizer("hf:us/tiny").encode("a b").ids == ids_of("a b")


@pytest.mark.parametrize(
    "missing", ["tokenizer_config.json", "sentence_bert_config.json", "added_tokens.json"]
)
def test_offline_a_file_that_is_not_cached_does_not_count_as_absent(hub, monkeypatch, missing):
    files = {"tokenizer_config.json": {}, "sentence_bert_config.json": {"max_seq_length": 4}}
    files |= {"config_sentence_transformers.json": {}, "special_tokens_map.json": {}}
    write_modules(hub.folder, files | {"added_tokens.json": {}}, "Transformer", "Pooling")
    for path in hub.folder.rglob("*.*"):
        if path.name != missing:
            huggingface_hub.hf_hub_download("us/tiny", path.relative_to(hub.folder).as_posix())
    with pytest.raises(huggingface_hub.errors.RemoteEntryNotFoundError):
        huggingface_hub.hf_hub_download("us/tiny", "tokenizer.json")
    monkeypatch.setenv("JAXNETS_OFFLINE", "1")
    assert f"its {missing} is not in the" in refusal(embed)


def test_offline_a_language_model_does_not_guess_its_end_tokens(hub, monkeypatch):
    write_language_model(hub.folder)
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": [2, 5]}')
    for file in "config.json", "model.safetensors":
        huggingface_hub.hf_hub_download("us/tiny", file)
    monkeypatch.setenv("JAXNETS_OFFLINE", "1")
    assert "its generation_config.json is not" in refusal(jn.interop.load_pretrained, "us/tiny")
    monkeypatch.delenv("JAXNETS_OFFLINE")
    assert jn.interop.load_pretrained("us/tiny").metadata["end"] == [2, 5]


def test_offline_a_cache_without_a_list_needs_no_record_of_rare_files(hub, monkeypatch, capsys):
    for file in "config.json", "model.safetensors":
        huggingface_hub.hf_hub_download("us/tiny", file)
    monkeypatch.setenv("JAXNETS_OFFLINE", "1")
    assert jn.interop.load_pretrained("us/tiny").metadata["features"] == 8
    assert "Assuming that us/tiny has no adapter_config.json" in capsys.readouterr().err


def test_a_file_beyond_its_limit_is_not_downloaded(hub):
    (write_tokenizer(hub.folder) / "tokenizer_config.json").write_text("{}" + " " * 8_000_000)
    assert "the limit is 8 MB" in refusal(read_tokenizer, "us/tiny")
    assert "tokenizer_config.json" not in downloads(hub)


def test_the_tokenizers_class_may_stand_in_the_models_config(tmp_path):
    write_vocabulary(write(tmp_path, tokenizer_class="BertJapaneseTokenizer"))
    assert "Japanese" in refusal(read_tokenizer, tmp_path)


def test_a_missing_post_processor(tmp_path):
    spec = json.loads(read_tokenizer(write_vocabulary(write(tmp_path))).to_str())
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec | {"post_processor": None}))
    assert ids(tmp_path, "cafe") == [2, 6, 3]
    write(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
    assert ids(tmp_path, "cafe") == [6]
    write(tmp_path, model_type="roberta")
    assert "has no post_processor" in refusal(read_tokenizer, tmp_path)
