"""The process in which chat templates run: `python sandbox.py SECONDS BYTES CHARACTERS`.

A template comes with a model, so it is a stranger's program. Jinja's sandbox keeps it from Python's
internals, but not from looping or allocating without end. Only a process can be stopped at that.

It answers each line of JSON, `[template, variables]`, with `{"text": ...}` or `{"error": ...}`. It
exits if a template takes too long. It does not import jaxnets, so that it starts quickly.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import sys
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox


class _Generation(jinja2.ext.Extension):
    """Ignores `{% generation %}`, with which some templates mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    """Compiles a template with the settings and the helpers that `transformers` gives it."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)


def _answer(request: str, most_characters: int) -> dict[str, str]:
    pieces, count = [], 0
    try:
        source, variables = json.loads(request)
        for piece in _compiled(source).generate(variables):
            if (count := count + len(piece)) > most_characters:
                return {"error": f"it wrote more than the limit of {most_characters:,} characters"}
            pieces.append(piece)
    except MemoryError:
        return {"error": "it went over its limit of memory"}
    except Exception as error:
        return {"error": f"{error!s:.300}"}
    return {"text": "".join(pieces)}


def _serve(seconds: int, most_bytes: int, most_characters: int) -> None:
    with contextlib.suppress(ImportError, ValueError):  # only Linux enforces this
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    for request in sys.stdin:
        # This timer needs no interpreter, so it also ends one long operation on huge numbers.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer = _answer(request, most_characters)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
