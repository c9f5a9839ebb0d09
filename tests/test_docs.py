"""The README and the manual: their examples run, and what they point at exists."""

import ast
import pkgutil
import re
import sys
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import LAST_RELEASE, ROOT, environment, peer, run
from tests.test_public_names import MODULES

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
API = sorted((ROOT / "docs" / "api").glob("*.md"))
every_page = pytest.mark.parametrize("page", [README, *MANUAL, *API], ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def blocks(page):
    """The Python blocks, each on the lines that it has in the page, for the sake of tracebacks."""
    found = (token for token in tokens(page) if token.type == "fence" and token.info == "python")
    return ["\n" * (token.map[0] + 1) + token.content for token in found]


def script(page):
    return "".join(block.lstrip("\n") for block in blocks(page))


def is_new(page):
    """Whether its examples differ from the last release's, which `test_releases.py` runs."""
    released = LAST_RELEASE / f"{page.stem}.txt"
    old = released.read_text(encoding="utf-8") if released.exists() else ""
    return ast.dump(ast.parse(script(page))) != ast.dump(ast.parse(old))


def need_peers(source):
    for name in re.findall(r"^(?:from|import) (torch|tensorboardX)\b", source, re.M):
        peer(name)


def run_examples(page, root):
    """Each has its own names and its own folder, as if it were pasted alone."""
    home, folder, file = root / "home", root / "work", root / "examples.py"
    home.mkdir()
    folder.mkdir()
    source = f"""import os, tempfile
for block in {blocks(page)!r}:
    os.chdir(tempfile.mkdtemp(dir={str(folder)!r}))
    exec(compile(block, {page.name!r}, "exec"), {{"__name__": "__main__"}})
"""
    file.write_text(source, encoding="utf-8")
    return run([sys.executable, "-W", "error", file], folder, **environment(home))


def anchors(page):
    """As GitHub makes them of the headings."""
    found = tokens(page)
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or link.fragment in anchors(target))

    links = filter(None, (token.attrGet("href") or token.attrGet("src") for token in tokens(page)))
    return [link for link in links if not urlsplit(link).scheme and not resolves(urlsplit(link))]


def unknown_names(page):
    def exists(name):
        try:
            pkgutil.resolve_name(re.sub(r"^jn\b", "jaxnets", name))
        except (AttributeError, ImportError):
            return False
        return True

    names = re.findall(r"(?<![\w./\"-])(?:jn|jaxnets)(?:\.\w+)+", page.read_text(encoding="utf-8"))
    return [name for name in names if not exists(name)]


@pytest.mark.parametrize(
    "page",
    [
        README,
        *(
            pytest.param(page, marks=pytest.mark.once)
            for page in MANUAL
            if script(page) and is_new(page)
        ),
    ],
    ids=lambda page: page.name,
)
def test_the_examples_run_alone_on_a_bare_machine(page, tmp_path):
    assert script(page)
    need_peers(script(page))
    done = run_examples(page, tmp_path)
    assert done.returncode == 0, done.stderr


@every_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@every_page
def test_the_names_exist(page):
    assert unknown_names(page) == []


@pytest.mark.parametrize("contents", [README, ROOT / "docs" / "index.md"], ids=["README", "index"])
def test_every_page_is_listed(contents):
    tables = "".join(re.findall(r"(?m)^\|.*", contents.read_text(encoding="utf-8")))
    rows = re.findall(r"\]\((.+?)\)", tables)
    pages = {*MANUAL, ROOT / "docs" / "api" / "index.md"} - {ROOT / "docs" / "index.md"}
    assert sorted(contents.parent / row for row in rows) == sorted(pages)


def test_the_api_reference_has_every_public_module():
    reference = "".join(page.read_text(encoding="utf-8") for page in API)
    documented = set(re.findall(r"automodule:: (\S+)", reference))
    # What these two export is described under `jaxnets`.
    assert documented == {*MODULES} - {"jaxnets.checkpoint", "jaxnets.predictor"}


FAULTY = """\
# `Dense`, and more

[Here](#dense-and-more), [there](faulty.md#gone), ![a chart](gone.svg), `jn.Dense.init`, `jn.Gone`.

```python
import os
from pathlib import Path

assert not [*Path().iterdir(), *Path.home().iterdir()]
assert os.environ["JAXNETS_OFFLINE"] == "1" and "JAXNETS_DATA" not in os.environ
zero = 0
```

```sh
not Python
```

1. In a list:

   ```python
   1 / zero
   ```
"""


def test_the_checks_find_planted_faults(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXNETS_DATA", str(tmp_path))
    page = tmp_path / "faulty.md"
    page.write_text(FAULTY)
    assert broken_links(page) == ["faulty.md#gone", "gone.svg"]
    assert unknown_names(page) == ["jn.Gone"]
    done = run_examples(page, tmp_path)
    assert done.returncode == 1
    assert re.search(r'faulty\.md", line 21,.*NameError', done.stderr, re.S)
