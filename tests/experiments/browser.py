"""Headless browsers, a file server on loopback, and the page as a user meets it."""

import contextlib
import functools
import http.server
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np

from tests.support import lacking

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def program(setting, *names):
    found = filter(
        None, map(shutil.which, [os.environ[setting]] if setting in os.environ else names)
    )
    return next(found, None) or lacking(f"{names[0]} on the PATH, or in ${setting}")


def chromium():
    """With both programs named, Selenium downloads nothing."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program(
        "JAXNETS_TEST_CHROMIUM", "chromium", "chromium-browser", "google-chrome"
    )
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # it will not start in its sandbox
    for flag in *FLAGS, *["--no-sandbox"] * as_root:
        options.add_argument(flag)
    service = webdriver.ChromeService(program("JAXNETS_TEST_CHROMEDRIVER", "chromedriver"))
    return webdriver.Chrome(options, service)


def firefox():
    """It can resolve no name, so it reaches only the addresses that the tests give it."""
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = program("JAXNETS_TEST_FIREFOX", "firefox-esr", "firefox")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    service = webdriver.FirefoxService(program("JAXNETS_TEST_GECKODRIVER", "geckodriver"))
    return webdriver.Firefox(options, service)


class Line:
    """The way to a server.

    It breaks off the files in `cut`. While `stalled`, it stops after that many bytes of each file
    but the page; at 0, before the headers. With `caching`, a browser may keep the files.
    """

    def __init__(self, cut=(), stalled=None, caching=False):
        self.cut, self.stalled, self.caching = set(cut), stalled, caching
        self.flowing = threading.Event()

    def pause_at(self, place):
        if self.stalled == place:
            self.flowing.wait(60)


class _Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, *args, line, **kwargs):
        self.line = line
        super().__init__(*args, **kwargs)

    def do_GET(self):
        if self.path != "/":
            self.line.pause_at(0)
        super().do_GET()

    def copyfile(self, source, output):
        name, body = Path(source.name).name, source.read()
        if self.path != "/" and self.line.stalled:
            output.write(body[: self.line.stalled])
            body = body[self.line.stalled :]
            self.line.pause_at(self.line.stalled)
        output.write(body[:1000] if name in self.line.cut else body)

    def end_headers(self):
        # A later server may get the same port.
        self.send_header("Cache-Control", "max-age=600" if self.line.caching else "no-store")
        super().end_headers()

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the browser has left the page
            super().handle()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(folder, line=None):
    line = line or Line()
    handler = functools.partial(_Handler, directory=folder, line=line)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            line.flowing.set()
            server.shutdown()


class Page:
    """Opens `url`, and by default waits until it has loaded its model or given up."""

    def __init__(self, driver, url, width=1100, height=760, phone=False, wait=True):
        self.driver, self.script = driver, driver.execute_script
        self.resize(width, height, phone)
        driver.get(url)
        if wait:
            self.wait(lambda: "Loading" not in self.text("status"))

    def resize(self, width, height, phone=False):
        if self.driver.name == "firefox":
            return self.driver.set_window_size(width, height + 100)
        screen = {"width": width, "height": height, "mobile": phone, "deviceScaleFactor": 1 + phone}
        return self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def wait(self, condition, seconds=60):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.driver, seconds, 0.02).until(lambda _: condition())

    def element(self, name):
        return self.driver.find_element("id", name)

    def text(self, name):
        """What is visible of it."""
        return self.element(name).text

    def box(self, name):
        return self.script("return arguments[0].getBoundingClientRect()", self.element(name))

    def act(self, actions, pointer="mouse"):
        self.act_together((pointer, actions))

    def act_together(self, *pointers):
        """WebDriver's input goes through the browser, so the page gets trusted events."""
        sources = [
            {"type": "pointer", "id": f"{kind}{i}", "parameters": {"pointerType": kind}}
            | {"actions": actions}
            for i, (kind, actions) in enumerate(pointers)
        ]
        self.driver.execute("actions", {"actions": sources})

    def moves(self, points):
        box = self.box("pad")
        places = (np.array(points) * box["width"] + [box["x"], box["y"]]).round().astype(int)
        return [{"type": "pointerMove", "duration": 0, "x": x, "y": y} for x, y in places.tolist()]

    def press(self, points, button=0):
        first, *rest = self.moves(points)
        return [first, {"type": "pointerDown", "button": button}, *rest]

    def _touch(self, places):
        """Stamps the events 10 ms apart, so the finger is as quick on a busy machine."""
        first, *rest = [[{"x": x, "y": y}] for x, y in places]
        events = [("touchStart", first), *[("touchMove", at) for at in rest], ("touchEnd", [])]
        start = time.time()
        for i, (kind, points) in enumerate(events):
            event = {"type": kind, "touchPoints": points, "timestamp": start + i / 100}
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", event)

    def flick(self, points):
        """A stroke whose finger lifts while it is still moving."""
        self._touch([(move["x"], move["y"]) for move in self.moves(points)])

    def tap(self, name):
        box = self.box(name)
        self._touch([(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)])

    def ink(self, strokes, pointer="mouse"):
        for stroke in strokes:
            self.act([*self.press(stroke), {"type": "pointerUp", "button": 0}], pointer)

    def read(self):
        self.wait(lambda: self.text("digit") and not self.busy())
        return self.text("digit")

    def draw(self, strokes, pointer="mouse"):
        self.ink(strokes, pointer)
        self.read()

    def busy(self):
        return self.element("status").get_attribute("aria-busy") == "true"

    def clear(self):
        self.element("clear").click()
        self.wait(lambda: not self.probabilities().any())

    def probabilities(self):
        read = "column => +column.style.getPropertyValue('--probability')"
        return np.array(
            self.script(f"return [...document.querySelectorAll('.column')].map({read})")
        )

    def bar_heights(self):
        share = "bar => bar.offsetHeight / bar.parentElement.offsetHeight"
        return np.array(self.script(f"return [...document.querySelectorAll('.bar')].map({share})"))

    def _canvas(self, name):
        image = "c.getContext('2d').getImageData(0, 0, c.width, c.height)"
        return f"const c = document.getElementById('{name}'), data = {image}.data;"

    def seen(self):
        rgba = self.script(f"{self._canvas('seen')} return [...data]")
        return (np.reshape(rgba, (28, 28, 4))[..., 0] / 255).astype(np.float32)

    def has_ink(self):
        return self.script(f"{self._canvas('pad')} return data.some(Boolean)")
