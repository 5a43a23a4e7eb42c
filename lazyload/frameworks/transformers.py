"""What transformers knows of a PreTrainedModel."""

from __future__ import annotations

from lazyload.frameworks.base import Framework


class Transformers(Framework):
    name = "transformers"
