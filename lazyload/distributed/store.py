"""A process group's store, used so that no call on it can hang.

Waiting is done only by polling counters with add(key, 0): torch 1.12's store has no `check`, and
after a `wait` or `get` that timed out it answers later calls wrongly. So a value is set first,
and a counter then says that it may be read.
"""

from __future__ import annotations

import json
import queue
import threading
import time
from contextlib import suppress
from typing import Any

from lazyload.errors import CheckpointError

POLL_SECONDS, CLOSE_SECONDS = 0.05, 2.0


class StoreLost(CheckpointError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            "Lost the process group's store, which rank 0 (or its launcher) hosts: rank 0 was "
            f"killed, has ended or can't be reached. Look at its log. ({cause})"
        )


class Store:
    """Calls go through a thread, since they block for good when the store's host freezes."""

    def __init__(self, store: Any, timeout: float) -> None:
        self.timeout = timeout
        self.prefix = ""
        self._store = store
        self._lost: StoreLost | None = None
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="lazyload-store", daemon=True)
        self._thread.start()

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._call("add", key, amount))

    def count(self, key: str) -> int:
        return self.add(key, 0)

    def set(self, key: str, value: object) -> None:
        self._call("set", key, json.dumps(value))

    def get(self, key: str) -> Any:
        return json.loads(self._call("get", key))

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join(POLL_SECONDS if self._lost else CLOSE_SECONDS)

    def _call(self, method: str, key: str, *arguments: object) -> Any:
        """A key that starts with "/" belongs to the whole job, and any other to this call."""
        if self._lost:
            raise self._lost
        key = f"lazyload{key}" if key.startswith("/") else f"lazyload{self.prefix}/{key}"
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests.put((answers, method, (key, *arguments)))
        answer = self._await(answers)
        if isinstance(answer, Exception):
            self._lost = StoreLost(str(answer).partition("\n")[0])
            raise self._lost
        return answer

    def _await(self, answers: queue.SimpleQueue[Any]) -> Any:
        """In short waits, since one would sleep through a Ctrl-C that went to another thread."""
        started = time.monotonic()
        while True:
            is_last = time.monotonic() - started >= self.timeout
            with suppress(queue.Empty):
                return answers.get(timeout=POLL_SECONDS)
            if is_last:
                return TimeoutError(f"no answer in {self.timeout:g} s")

    def _serve(self) -> None:
        for answers, method, arguments in iter(self._requests.get, None):
            try:
                answers.put(getattr(self._store, method)(*arguments))
            except Exception as error:
                answers.put(error)
