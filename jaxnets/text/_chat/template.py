"""Renders a chat template in the process of `sandbox.py`, which is started on first use."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError
from jaxnets._pretrained.hub import one_line
from jaxnets.text._tokenizers.prompts import MOST_CHARACTERS

# For one conversation. Real templates take about a millisecond.
MOST_SECONDS, MOST_BYTES = 3, 1 << 30


class _Sandbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, request: str) -> str:
        """Returns the line that answers a line, or nothing if the process ended."""
        with self._lock:
            answer = ""
            try:
                process = self._started()
                with contextlib.suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                answer = process.stdout.readline()
            finally:
                if not answer:  # after Ctrl-C too, or the next request would get this one's answer
                    self.stop()
            return answer

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _started(self) -> Any:
        if self._process and self._process.poll() is not None:
            self.stop()
        script, limits = Path(__file__).with_name("sandbox.py"), (MOST_SECONDS, MOST_BYTES)
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", script, *map(str, (*limits, MOST_CHARACTERS))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C in a terminal is for this process alone
        )
        return self._process


_sandboxes: dict[int, _Sandbox] = {}  # by process, since a fork must not share its parent's


@atexit.register
def _stop() -> None:
    if sandbox := _sandboxes.get(os.getpid()):
        sandbox.stop()


def render(template: str, variables: dict[str, Any]) -> str:
    """Returns the template's text. The variables are values that JSON can hold."""
    sandbox = _sandboxes.setdefault(os.getpid(), _Sandbox())
    try:
        request = json.dumps([template, variables])
    except TypeError as error:
        raise InputError(
            f"messages and chat_variables hold only what JSON can ({error}); give a tool as its "
            "JSON schema"
        ) from None
    line = sandbox.ask(request)
    answer = json.loads(line) if line else {"error": f"it ran past its limit of {MOST_SECONDS} s"}
    if "error" in answer:
        raise InputError(
            f"the chat template failed ({one_line(answer['error'])}); check the messages and the "
            "model's template"
        )
    return answer["text"]
