"""The page in Chromium and Firefox, with a model trained briefly on the real MNIST."""

import os
import shutil
import sys

import jax
import numpy as np
import pytest

import jaxnets as jn
from experiments.web.page import STATIC
from tests.experiments.browser import Line, Page, chromium, firefox, serving
from tests.experiments.drawings import DIGITS, FLAGGED_ONES, SEVENS, moved, prepared
from tests.experiments.npm import installed
from tests.support import real_data, run

pytestmark = pytest.mark.once
RELEASE = {"type": "pointerUp", "button": 0}
NOT_LOADED = "The model did not load. Check your connection and try again."


only_in_chromium = pytest.mark.parametrize("driver", [chromium], indirect=True)  # for a phone


@pytest.fixture(scope="module", params=[chromium, firefox])
def driver(request):
    with request.param() as driver:
        yield driver


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `run` and `page`."""
    home = tmp_path_factory.mktemp("digits")
    options = ["--data", real_data("mnist"), "--max-steps", "400", "--batch-size", "50"]
    folders = ["--out", "run", "--web", "page", "--runtime", installed()]
    done = run([sys.executable, "-m", "experiments.mnist", *options, *folders], home)
    assert done.returncode == 0, done.stderr
    return home


@pytest.fixture(scope="module")
def url(home):
    with serving(home / "page") as url:
        yield url


@pytest.fixture
def page(driver, url):
    page = Page(driver, url)
    assert page.text("problem") == ""
    return page


@pytest.fixture
def copy(home, tmp_path):
    return shutil.copytree(home / "page", tmp_path / "page")


def test_it_reads_every_digit_as_jax_does(page, home, url):
    images, shown = [], []
    # A drawing that it is unsure of shows differences that probabilities near 0 and 1 hide.
    scrawl = [[[0.2, 0.3], [0.8, 0.5], [0.3, 0.7]], [[0.5, 0.2], [0.6, 0.8]]]
    for digit, strokes in enumerate([*DIGITS, scrawl]):
        page.draw(strokes)
        images.append(page.seen())
        shown.append(page.probabilities())
        assert strokes is scrawl or page.text("digit") == str(digit)
        assert np.abs(images[-1] - prepared(strokes)).mean() < 0.01
        page.clear()
    logits = jn.Predictor(*jn.load(home / "run/model.safetensors"))(np.stack(images)[..., None])
    np.testing.assert_allclose(np.log(shown), jax.nn.log_softmax(logits), atol=1e-4)
    fetched = page.script("return performance.getEntriesByType('resource').map(r => r.name)")
    assert {*fetched} <= {f"{url}runtime.js", f"{url}model.onnx"}
    assert sum(file.stat().st_size for file in (home / "page").iterdir()) < 1_000_000


@only_in_chromium
def test_it_tells_a_flagged_one_from_a_seven(page, home):
    predict = jn.Predictor(*jn.load(home / "run/model.safetensors"))
    for digit, drawings in (1, FLAGGED_ONES), (7, SEVENS):
        read = predict(np.stack([prepared(strokes) for strokes in drawings])[..., None]).argmax(-1)
        assert (read != digit).sum() <= 1, read  # this model has trained for only a few seconds
        page.draw(drawings[-4])
        assert page.text("digit") == str(digit)
        page.clear()


def test_size_and_place_do_not_matter(page):
    for digit, strokes, pointer in [
        (3, moved(DIGITS[3], 0.15, 0.8, 0.02), "mouse"),
        (2, moved(DIGITS[2], 1.45, -0.25, -0.22), "touch"),
    ]:
        page.draw(strokes, pointer)
        assert page.text("digit") == str(digit)
        assert np.abs(page.seen() - prepared(DIGITS[digit])).mean() < 0.02
        page.clear()
    page.draw([[[0.9, 0.1]]])
    assert page.has_ink()
    assert page.seen().sum() == pytest.approx(np.pi * 1.25**2, rel=0.1)  # a tap stays a dot


@only_in_chromium
def test_a_finger_on_a_phone(driver, url):
    page = Page(driver, url, 375, 667, phone=True)
    page.draw(DIGITS[4], "touch")
    assert page.text("digit") == "4"
    assert page.script("return [document.documentElement.scrollWidth, scrollY]") == [375, 0]
    chart = page.element("chart").rect
    assert chart["y"] + chart["height"] <= 667
    page.resize(667, 375, phone=True)
    page.wait(lambda: page.element("chart").rect["x"] > 200)
    assert page.has_ink()


@only_in_chromium
def test_clear_is_in_view_and_off_the_pad(page):
    for width, height in (1100, 760), (1280, 560), (375, 667), (320, 568), (667, 375):
        page.resize(width, height)
        pad, clear = page.box("pad"), page.box("clear")
        gaps = clear["top"] - pad["bottom"], pad["top"] - clear["bottom"]
        assert max(gaps) >= 8, (width, height)
        assert clear["right"] <= width
        assert clear["bottom"] <= height


@only_in_chromium
def test_a_tap_on_clear_counts_straight_after_a_quick_stroke(driver, url):
    page = Page(driver, url, 375, 667, phone=True)
    page.flick([[0.5, y] for y in np.linspace(0.1, 0.9, 6)])
    assert page.has_ink()
    page.tap("clear")
    page.wait(lambda: not page.has_ink(), seconds=5)


def test_the_chart_follows_a_stroke_and_clear_empties_it(page):
    page.act(page.press([[0.73, 0.2], [0.6, 0.85]]))
    page.wait(lambda: page.text("digit") == "1")
    page.act(page.moves([[0.73, 0.2], [0.27, 0.2]]))
    page.wait(lambda: page.text("digit") == "7")
    page.wait(lambda: np.allclose(page.bar_heights(), page.probabilities(), atol=0.01))
    assert page.busy()

    page.act([*page.moves([[1.2, 0.2]]), RELEASE])  # lifted outside the pad
    page.wait(lambda: not page.busy())
    before = page.seen()
    page.act([*page.press([[0.1, 0.9], [0.9, 0.9]], button=1), RELEASE | {"button": 1}])
    np.testing.assert_array_equal(page.seen(), before)

    assert page.has_ink()
    page.clear()
    assert (page.has_ink(), page.seen().any(), page.text("digit")) == (False, False, "")


def test_the_pixels_are_prepared_as_mnists_are(driver):
    random = np.random.default_rng(0)
    scrawls = [random.random((2, 4, 2)).tolist() for _ in range(10)]
    drawings = [*DIGITS, *scrawls, [[[0.1, 0.5], [0.9, 0.5]]]]
    convert = "({toPixels}) => arguments[0].map(strokes => [...toPixels(strokes)])"
    with serving(STATIC) as url:
        driver.get(f"{url}pixels.js")
        found = driver.execute_script(f"return import('./pixels.js').then({convert})", drawings)
    found = np.reshape(found, (-1, 28, 28)) / 255
    np.testing.assert_allclose(found, [prepared(strokes) for strokes in drawings], atol=0.2)

    def traits(images):
        """The centre of mass, the longer side of the box, and the amount of ink."""
        profiles, ink = (images.sum(1), images.sum(2)), images.sum((1, 2))
        sides = [(images.max(axis) > 0.3).sum(1) for axis in (1, 2)]
        centre = [profile @ np.arange(28) / ink for profile in profiles]
        return np.median([*centre, np.maximum(*sides), ink], axis=1)

    real = jn.datasets.mnist(real_data("mnist")).train.images[:5000, ..., 0]
    assert (np.abs(traits(found[:10]) - traits(real)) <= [0.1, 0.1, 1, 15]).all()


def test_a_stray_dot_is_left_out_and_a_near_mark_is_not(page):
    for digit in 0, 4, 7:
        small = moved(DIGITS[digit], 0.3, 0.05, 0.1)
        page.draw(small)
        alone = page.seen()
        page.draw([[[0.9, 0.85]]])
        np.testing.assert_array_equal(page.seen(), alone)
        assert page.text("digit") == str(digit)
        page.ink([[[0.31, 0.3]]])
        page.wait(lambda alone=alone: (page.seen() != alone).any())
        page.clear()


@pytest.mark.parametrize("lifted", [False, True])
def test_a_finger_draws_while_another_rests(page, lifted):
    drawing = [*page.press(DIGITS[7][0]), RELEASE]
    pause = {"type": "pause", "duration": 0}
    resting = [*page.press([[0.25, 0.75]]), *[pause] * len(drawing), *[RELEASE] * lifted]
    page.act_together(("touch", resting), ("touch", [pause, pause, *drawing]))
    try:
        assert page.read() == "7"
        assert np.abs(page.seen() - prepared(DIGITS[7][:1])).max() < 0.5
    finally:
        page.driver.execute("clearActionState")


def test_a_drawing_made_before_anything_else_arrives_is_shown_and_then_read(driver, home):
    line = Line(stalled=100_000)
    with serving(home / "page", line) as url:
        page = Page(driver, url, wait=False)
        page.ink(DIGITS[7])
        assert page.has_ink()
        page.wait(lambda: page.text("status") == "Loading the model… 200 kB")
        line.flowing.set()
        assert page.read() == "7"


@pytest.mark.parametrize("after", [0, 100_000])
def test_a_server_that_goes_silent_is_given_up_and_the_drawing_kept(driver, copy, after):
    index = (copy / "index.html").read_text("utf-8")
    quicker = "<script>const later = setTimeout; setTimeout = (f, ms) => later(f, ms / 5)</script>"
    (copy / "index.html").write_text(index.replace("<style>", f"{quicker}<style>"), "utf-8")
    line = Line(stalled=after)
    with serving(copy, line) as url:
        page = Page(driver, url, wait=False)
        page.ink(DIGITS[7])
        page.wait(lambda: page.text("advice") == NOT_LOADED)
        assert page.text("cause").endswith(": nothing arrived for 10 seconds")
        line.flowing.set()
        page.element("retry").click()
        assert page.read() == "7"


def test_each_download_that_is_cut_can_be_tried_again_from_the_keyboard(driver, home):
    def retry():
        driver.switch_to.active_element.send_keys("\ue007")  # Enter

    line = Line(cut=["model.onnx"])
    with serving(home / "page", line) as url:
        page = Page(driver, url)
        page.ink(DIGITS[7])
        place = page.box("pad")
        assert page.text("advice") == NOT_LOADED
        assert page.text("cause").startswith("model.onnx: ")
        line.cut = {"runtime.js"}
        page.script("document.getElementById('retry').focus()")
        retry()
        page.wait(lambda: page.text("cause").startswith("runtime.js: "))
        assert driver.switch_to.active_element == page.element("retry")
        line.cut = set()
        retry()
        assert page.read() == "7"
        assert (page.text("problem"), page.box("pad")) == ("", place)
        assert driver.switch_to.active_element == page.element("clear")


@pytest.mark.parametrize("file", ["runtime.js", "model.onnx"])
def test_a_retry_replaces_a_cut_file_that_the_browser_has_cached(driver, copy, file):
    whole, times = (copy / file).read_bytes(), (copy / file).stat()
    (copy / file).write_bytes(whole[: len(whole) // 2])
    with serving(copy, Line(caching=True)) as url:
        page = Page(driver, url)
        assert page.text("cause") == f"{file}: the file is damaged or incomplete"
        (copy / file).write_bytes(whole)
        os.utime(copy / file, (times.st_atime, times.st_mtime))  # so the server says "not modified"
        page.element("retry").click()
        page.draw(DIGITS[1])
        assert page.text("digit") == "1"


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.onnx", None, "HTTP 404"),
        ("model.onnx", b"", "the file is damaged or incomplete"),
        ("runtime.js", None, "HTTP 404"),
        ("runtime.js", b"let valid;", "the file is damaged or incomplete"),
    ],
)
def test_what_fails_to_load_is_named(file, content, cause, driver, copy):
    (copy / file).unlink() if content is None else (copy / file).write_bytes(content)
    with serving(copy) as url:
        assert Page(driver, url).text("cause") == f"{file}: {cause}"


def test_a_browser_that_cannot_parse_the_script_says_so(driver, copy):
    index = (copy / "index.html").read_bytes()
    (copy / "index.html").write_bytes(
        index.replace(b'type="module">', b'type="module">future syntax;')
    )
    with serving(copy) as url:
        assert Page(driver, url).text("status") == "This page cannot run in this browser."


def test_opened_as_a_file_it_says_how_to_serve_it(driver, home):
    page = Page(driver, (home / "page" / "index.html").as_uri())
    assert "python -m http.server 8000 --bind 127.0.0.1" in page.text("problem")
    assert not page.element("retry").is_displayed()
