"""What peft knows of a PeftModel."""

from __future__ import annotations

from lazyload.frameworks.base import Framework


class Peft(Framework):
    name = "peft"
