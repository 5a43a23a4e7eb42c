"""Which subfolder holds the weights, in a folder that has none of its own."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Callable

from lazyload.core.text import listing
from lazyload.core.training_state import is_training_key
from lazyload.errors import CheckpointError, NoWeights, RemoteError
from lazyload.layouts.base import CONFIG_FILES, Layout, Query
from lazyload.storage.base import Folder
from lazyload.storage.names import WORK_FOLDER

STEP = r"checkpoint[-_](\d{1,18})"  # of transformers' Trainer, and of accelerate
MAX_SEARCHED = 32
_UNFINISHED = re.compile(rf"tmp-{STEP}")
Open = Callable[[Folder, Query], Layout]


def steps(folder: Folder) -> list[Folder]:
    """The latest comes last."""
    names = sorted(folder.matches(STEP), key=lambda match: int(match[1]))
    return [*filter(None, (folder.subfolder(match[0]) for match in names))]


def others(folder: Folder) -> list[Folder]:
    """Those that may hold weights, and are no steps. Empty if they are too many to search."""
    names = [name for name in folder.names if name[0] != "." and not is_training_key(name)]
    names = [
        name for name in names if not (re.fullmatch(STEP, name) or _UNFINISHED.fullmatch(name))
    ]
    found = [*filter(None, map(folder.subfolder, names))]
    return found if len(found) <= MAX_SEARCHED else []


def open_subfolder(folder: Folder, query: Query, open_folder: Open) -> Layout | None:
    """The latest step, or the only other subfolder with weights."""
    saved = steps(folder)
    # A conversion into a subfolder must find its source again when it resumes.
    finished = (inner for inner in others(folder) if not inner.has(WORK_FOLDER))
    rivals = [inner for inner in finished if holds_weights(partial(open_folder, inner), query)]
    found = [*rivals, *saved[-1:]]
    if len(found) > 1:
        raise CheckpointError(
            f"{folder.path} has weights in several folders: {listing(f.name for f in found)}. Pass "
            f"the one that you want, such as {found[-1].path}."
        )
    if rivals:
        layout = open_folder(rivals[0], query)
        layout.notes.append(f"took the only folder in {folder.path} that holds weights")
        adopt_configs(layout, folder)
        return layout
    return _open_latest(folder, saved, query, open_folder) if saved else None


def holds_weights(open_layout: Callable[[Query], Layout], query: Query) -> bool:
    """Weights that can't be opened count too, so that others never stand in for them."""
    try:
        layout = open_layout(replace(query, key=None, variant=None, may_be_empty=False))
        return bool(layout.probe.tensors)
    except RemoteError:
        raise
    except CheckpointError as error:
        return not isinstance(error, NoWeights)


def adopt_configs(layout: Layout, folder: Folder) -> None:
    """Weights that have no config of their own go with the files of the folder around them."""
    own = layout.config_folders
    if not any(each.path == folder.path or any(map(each.has, CONFIG_FILES)) for each in own):
        layout.config_folders = [*own, folder]


def _open_latest(folder: Folder, saved: list[Folder], query: Query, open_folder: Open) -> Layout:
    try:
        layout = open_folder(saved[-1], query)
    except NoWeights as error:
        if len(saved) == 1:
            raise
        raise CheckpointError(
            f"{error}\nIt is the latest step, and may be unfinished. The one before it is "
            f"{saved[-2].path}."
        ) from None
    earlier = listing(step.name for step in saved[-2::-1])
    advice = f". For an earlier one ({earlier}), pass its folder" if earlier else ""
    layout.notes.append(f"took {saved[-1].name}, the latest step in {folder.path}{advice}")
    return layout
