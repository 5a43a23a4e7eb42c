"""All the files of a checkpoint, with the training state that a load never opens."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, field
from typing import Iterable

from lazyload.core.training_state import is_training_file, mentions_training_state
from lazyload.formats import torch_zip
from lazyload.layouts import dcp, deepspeed
from lazyload.layouts.deepspeed import universal, zero3
from lazyload.layouts.huggingface.files import TRAINING_ARGS, WEIGHTS_FILE
from lazyload.storage.base import Folder
from lazyload.storage.reader import Reader

MAX_DEPTH = 3
_RANK_FILE = re.compile(f"{zero3.FILE}|{deepspeed.RANK_FILE}|{deepspeed.EXPERT_FILE}")
_STATE_FOLDERS = ("train", universal.PARAMETERS)


@dataclass
class Inventory:
    files: list[tuple[Folder, str]] = field(default_factory=list)
    distributed: list[Folder] = field(default_factory=list)  # of torch.distributed.checkpoint
    other_weights: list[str] = field(default_factory=list)  # they may be another checkpoint's


def take_inventory(folders: Iterable[Folder]) -> Inventory:
    """Of their subfolders, only those of ranks and of training state count."""
    found, pending = Inventory(), [(folder, 0, False) for folder in folders]
    seen = set()
    for folder, depth, holds_state in pending:
        if folder.path in seen or depth > MAX_DEPTH:
            continue
        seen.add(folder.path)
        if dcp.is_distributed(folder):
            found.distributed.append(folder)
        for name in folder.names:
            is_state = holds_state or name in _STATE_FOLDERS or mentions_training_state(name)
            if re.fullmatch(rf"{WEIGHTS_FILE}|[^.].*\.pkl", name) and not folder.subfolder(name):
                if _belongs(folder, name, holds_state):
                    found.files.append((folder, name))
                else:
                    found.other_weights.append(posixpath.join(folder.path, name))
            elif (is_state or name.startswith("mp_rank_")) and (inner := folder.subfolder(name)):
                pending.append((inner, depth + 1, is_state))
    return found


def _belongs(folder: Folder, name: str, holds_state: bool) -> bool:
    is_known = is_training_file(name) or name.startswith(TRAINING_ARGS) or _RANK_FILE.match(name)
    if is_known and not name.endswith(".pkl"):
        return True
    if not (is_known or holds_state):
        return False
    with Reader(folder.file(name)) as reader:  # it may be a plain pickle, or raw data
        return torch_zip.recognises(reader.read(4))
