"""What diffusers knows of a ModelMixin."""

from __future__ import annotations

from lazyload.frameworks.base import Framework


class Diffusers(Framework):
    name = "diffusers"
