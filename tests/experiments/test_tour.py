"""The notebook, run in a real kernel on a bare machine."""

import ast
import base64
import re
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import jaxnets as jn
from tests.interop.pretrained import MINILM
from tests.support import ROOT, cached, environment, run

TOUR = ROOT / "experiments" / "notebooks" / "tour.ipynb"


def test_is_valid_without_outputs_and_uses_public_names():
    notebook = nbformat.read(TOUR, 4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs")
        assert not cell.get("execution_count")
        assert not re.search(r"jaxnets_kernels|\._\w", cell.source)


class Client(NotebookClient):
    """Also keeps each version of an output that is updated in place."""

    def process_message(self, msg, cell, cell_index):
        if msg["msg_type"] == "update_display_data":
            cell.metadata.setdefault("frames", []).append(msg["content"]["data"])
        return super().process_message(msg, cell, cell_index)


@pytest.mark.once
def test_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    home, folder = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    folder.mkdir()
    # On a busy machine, matplotlib's first import reports its search for fonts.
    run([sys.executable, "-c", "import matplotlib.font_manager"], home)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(home))  # a user's own kernel may be another Python
    client = Client(nbformat.read(TOUR, 4), timeout=120)
    cells = {cell.id: cell for cell in client.execute(cwd=folder, env=environment(home)).cells}

    def printed(name):
        return "".join(output.get("text", "") for output in cells[name].outputs)

    def shown(name, kind):
        [data] = (output.data for output in cells[name].outputs if "data" in output)
        return data[kind]

    outputs = [output for cell in cells.values() for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert list(folder.iterdir()) == []

    assert re.search(
        r"<table>.*>195<.*Dense\(2, 32\).*weight \(2, 32\)", shown("table", "text/html")
    )
    assert "Waves(2, 16)" in shown("layer", "text/html")
    assert "Latch(2, 8)" in shown("cell", "text/html")
    assert all(shown(name, "image/png") for name in ("data", "train", "predict", "capture", "save"))

    assert len({frame["image/png"] for frame in cells["train"].metadata.frames}) == 20
    first, last = map(float, re.findall(r"\d\.\d+", printed("train")))
    assert last < first / 10
    suspects, wrong = map(ast.literal_eval, re.findall(r"\[.*\]", printed("gradients")))
    assert suspects == wrong

    assert "tower/embed" in shown("composite", "text/html")
    assert float(re.search(r"Captured \(1500, 2\); (.*)%", printed("capture"))[1]) > 97
    assert printed("text") == "['shipping', 'billing']\n"
    assert printed("encoder").startswith("Skipped")

    assert '<progress value="1000" max="1000">' in shown("fit", "text/html")
    svg = base64.b64decode(re.search(r'base64,(.*?)"', shown("fit", "text/html"))[1]).decode()
    depths = [float(y) for y in re.findall(r",([\d.]+)", re.search(r'points=".*?"', svg)[0])]
    assert len(depths) > 50
    assert depths[-1] > depths[0] + 100  # downwards, in pixels
    held_out = re.findall(r"Validation .* loss (\S+)", shown("fit", "text/plain"))
    assert float(held_out[-1]) < min(0.01, float(held_out[0]) / 2)
    assert len(re.findall(r"softmax +[1-9]\d* µs", printed("timing"))) == 2


@pytest.mark.once
def test_the_encoder_finds_the_nearest_text_where_it_can_be_had(capsys):
    cached(MINILM)
    cells = {cell.id: cell.source for cell in nbformat.read(TOUR, 4).cells}
    exec(f"{cells['text']}\n{cells['encoder']}", {"jn": jn, "np": np})
    assert capsys.readouterr().out.endswith("Nearest: My parcel has not arrived\n")
