"""The questions that a load and a save ask of a model's framework."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Framework:
    """One model, as its framework knows it. Names are plain: see `wrappers.plain_names`."""

    name: ClassVar[str]  # of the package
    model: Any
