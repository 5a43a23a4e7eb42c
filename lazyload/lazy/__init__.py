"""Tensors that have no memory until they are copied."""

from __future__ import annotations

import torch

from lazyload.runtime import torch_private

MIN_TORCH = (2, 4)


def is_supported() -> bool:
    return torch_private.VERSION >= MIN_TORCH


def unsupported(what: str) -> str:
    return f"{what} needs torch 2.4 or later, and this is torch {torch.__version__}."
