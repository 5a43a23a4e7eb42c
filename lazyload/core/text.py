"""Sizes, lists and foreign text, worded for messages."""

from __future__ import annotations

import logging
import re
from collections import Counter
from typing import Iterable

log = logging.getLogger("lazyload")

MAX_LISTED = 12
MAX_NAME_CHARACTERS = 200  # in a list
MAX_WORD_CHARACTERS, MAX_LINE_CHARACTERS, MAX_MESSAGE_CHARACTERS = 500, 4_000, 12_000
_LONG_WORD = re.compile(rf"(?<!\S)\S{{{MAX_WORD_CHARACTERS + 1},}}")


def shortened(text: str, limit: int) -> str:
    """Keeps both ends: a name's last part, or a message's next step."""
    kept = (limit - len("[...]")) // 2
    return text if len(text) <= limit else f"{text[:kept]}[...]{text[-kept:]}"


def printable(text: str) -> str:
    """One line of bounded length, with whatever a terminal would act on spelled out."""
    text = _bounded(text)
    if text.isprintable():
        return text
    return _bounded("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))


def printable_lines(text: str) -> str:
    return shortened("\n".join(map(printable, text.split("\n"))), MAX_MESSAGE_CHARACTERS)


def _bounded(line: str) -> str:
    if len(line) <= MAX_WORD_CHARACTERS:
        return line
    short_words = _LONG_WORD.sub(lambda word: shortened(word[0], MAX_WORD_CHARACTERS), line)
    return shortened(short_words, MAX_LINE_CHARACTERS)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_make_printable)


def size(nbytes: float) -> str:
    for unit, scale in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << scale:
            return f"{nbytes / (1 << scale):.{2 if scale >= 30 else 1}f} {unit}"
    return f"{nbytes:.0f} bytes"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Iterable[str]) -> str:
    items = list(items)
    shown = ", ".join(
        shortened(printable(item), MAX_NAME_CHARACTERS) for item in items[:MAX_LISTED]
    )
    return f"{shown} and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else shown


def name_ranks(ranks: Iterable[int]) -> str:
    return listing(f"rank {rank}" for rank in ranks)


def without_numbers(name: str) -> str:
    """`layers.3.weight` as `layers.*.weight`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def name_tensors(names: Iterable[str]) -> str:
    """Lists names. Repeated layers are folded if the list would not be shown whole."""
    names = list(names)
    if len(names) <= MAX_LISTED:
        return listing(names)
    counts = Counter(map(without_numbers, names))
    example = {without_numbers(name): name for name in names}
    return listing(f"{key} (x{n})" if n > 1 else example[key] for key, n in counts.items())
