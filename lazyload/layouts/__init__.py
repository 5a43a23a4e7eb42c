"""A path to its shards and their rules. Each family is one file and one line of FAMILIES."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from typing import Callable, Iterator, Mapping

from lazyload.core.manifest import Source
from lazyload.core.text import listing
from lazyload.errors import CheckpointError, NoWeights
from lazyload.formats.side_files import read_line
from lazyload.layouts import (
    converted,
    dcp,
    dcp_safetensors,
    deepspeed,
    fsdp,
    huggingface,
    llama,
    megatron,
    rank_files,
    subfolders,
)
from lazyload.layouts.base import Layout, Query
from lazyload.layouts.deepspeed import pipeline, universal, zero3
from lazyload.layouts.huggingface import diffusers, files
from lazyload.layouts.megatron import nemo, torch_dist
from lazyload.layouts.single import SingleFile
from lazyload.storage.base import Folder
from lazyload.storage.locate import enclosed, folder_around, locate
from lazyload.storage.names import is_safe_name

# The first that knows the folder wins. Universal, pipeline and ZeRO-3 folders also look like
# DeepSpeed's, NeMo's like Megatron's, and torch_dist like any distributed checkpoint.
FAMILIES: tuple[Callable[[Folder, Query], Layout | None], ...] = (
    converted.detect,
    universal.detect,
    pipeline.detect,
    zero3.detect,
    deepspeed.detect,
    nemo.detect,
    megatron.detect,
    torch_dist.detect,
    dcp.detect,
    huggingface.detect_model,
    fsdp.detect,
    llama.detect,
    dcp_safetensors.detect,
    rank_files.detect,
    huggingface.detect,
)

VARIANT = r"\.(?:b?fp?\d\d?|non_ema|ema)(?=\.\w+$)"
MAX_DESCENT = 8
MAX_SEARCH_DEPTH = 3  # down to here, every subfolder is looked into
MAX_OPENED = 16  # loose files, to see which of them hold weights


def open_layout(path: str, query: Query) -> Layout:
    found, name = locate(path), posixpath.basename(path)
    if isinstance(found, Folder):
        return _open_root(found, query)
    folder = folder_around(path)
    if name in diffusers.INDEX_FILES:
        return _open_root(folder, query)
    if re.fullmatch(dcp.DATA_FILE, name):
        raise CheckpointError(
            f"{path} holds one rank's slices of a distributed checkpoint, and only {dcp.METADATA} "
            "says where they belong. Pass its folder."
        )
    if not re.fullmatch(files.INDEX_FILE, name):
        return SingleFile(found, folder, query)
    layout = huggingface.open_index(folder, name, query)
    layout.root = folder
    return layout


def open_components(
    pipeline: Folder, components: Mapping[str, Folder], variant: str | None
) -> dict[str, Layout]:
    """As in diffusers, a component that lacks the variant gives its plain weights."""
    having = [name for name, folder in components.items() if variant in files.variants(folder)]
    if variant is not None and not having:
        raise _no_variant(pipeline, variant, *components.values())
    return {
        name: _open_root(folder, Query(variant=variant if name in having else None))
        for name, folder in components.items()
    }


def _open_root(folder: Folder, query: Query) -> Layout:
    layout = _open_folder(folder, query, 0)
    layout.root = folder
    return layout


def checkpoint_folders(path: str) -> list[Folder]:
    """The folder at a path, and the step that it names or the subfolders with its weights."""
    found = locate(path)
    if not isinstance(found, Folder):
        return []
    folders, tracked = [found], _follow_tracker(found)
    if isinstance(tracked, Folder):
        return [found, tracked]
    if not _loose(found):
        folders += subfolders.steps(found)[-1:]
    inner = [] if _loose(folders[-1]) else subfolders.others(folders[-1])
    distributed = list(filter(dcp.is_distributed, inner))
    return folders + distributed if len(distributed) == 1 else folders


def weights_files(path: str) -> Iterator[Source]:
    """The files of a checkpoint folder that may be too damaged for any family to know it."""
    pending = [(locate(path), 0)]
    for folder, depth in pending:
        if not isinstance(folder, Folder) or depth > MAX_DESCENT:
            continue
        tracked = _follow_tracker(folder)
        names = _weights_names(folder)
        if isinstance(tracked, Folder):
            pending.append((tracked, depth + 1))
        elif names:
            yield from map(folder.file, names)
        else:
            inner = [*filter(None, (folder.subfolder(m[0]) for m in folder.matches(r"mp_rank_.*")))]
            inner += subfolders.steps(folder)[-1:]
            pending += ((each, depth + 1) for each in inner or filter(None, [enclosed(folder)]))


def _weights_names(folder: Folder) -> list[str]:
    return [
        match[0] for match in folder.matches(files.WEIGHTS_FILE) if not folder.subfolder(match[0])
    ]


def _open_folder(folder: Folder, query: Query, depth: int) -> Layout:
    tracked = _follow_tracker(folder)
    has_variant = query.variant is not None and query.variant in files.variants(folder)
    if isinstance(tracked, Folder) and depth < MAX_DESCENT and not has_variant:
        return _open_step(folder, tracked, query, depth)
    # A `latest` that leads nowhere is a usual leftover beside exported weights.
    layout = _detect(folder, query)
    if layout:
        return layout
    converted.refuse_unfinished(folder)
    loose = _loose(folder)
    if folder.has(universal.TRACKER) and depth < MAX_DESCENT and not loose:
        tracker = folder.file(universal.TRACKER)
        tracked = _named_folder(folder, tracker, read_line(tracker))
        if isinstance(tracked, Folder):
            return _open_folder(tracked, query, depth + 1)
    if isinstance(tracked, CheckpointError):
        raise tracked

    diffusers.refuse_pipeline(folder, loose)
    try:
        return _open_files(folder, loose, query)
    except NoWeights:
        layout = _open_inner(folder, query, depth) if depth < MAX_DESCENT else None
        if layout:
            return layout
        if query.wants_weights or loose or not _weights_names(folder):
            raise
    # For a caller who takes whatever is stored, training state will do.
    name = _choose_file(folder, _weights_names(folder), query.variant)
    return SingleFile(folder.file(name), folder, query)


def _loose(folder: Folder) -> list[str]:
    return list(filter(files.may_be_weights, _weights_names(folder)))


def _open_files(folder: Folder, loose: list[str], query: Query) -> Layout:
    indexed = None if query.variant else files.other_set(folder, loose)
    if indexed:
        return huggingface.open_set(folder, indexed, query)
    if len(loose) > 1:
        loose = _with_weights(folder, loose, query)
    if not loose:
        state = ", which is only training state" if _weights_names(folder) else ""
        raise NoWeights(
            f"{folder.path} is no checkpoint folder of a known layout: it holds "
            f"{listing(folder.names) or 'nothing'}{state}. Pass the folder that holds the "
            "weights, or one file."
        )
    return SingleFile(folder.file(_choose_file(folder, loose, query.variant)), folder, query)


def _with_weights(folder: Folder, names: list[str], query: Query) -> list[str]:
    """Among many files, one stands for all whose names differ from it only in their numbers."""
    kinds = {name: re.sub(r"\d+", "0", name) if len(names) > MAX_OPENED else name for name in names}
    examples = {kind: name for name, kind in kinds.items()}
    if len(examples) > MAX_OPENED:
        return names

    def holds_weights(name: str) -> bool:
        return subfolders.holds_weights(lambda q: SingleFile(folder.file(name), folder, q), query)

    verdicts = dict(zip(examples, folder.for_each(holds_weights, examples.values())))
    return [name for name in names if verdicts[kinds[name]]]


def _open_inner(folder: Folder, query: Query, depth: int) -> Layout | None:
    def open_folder(inner: Folder, query: Query) -> Layout:
        return _open_folder(inner, query, depth + 1)

    inner = None if subfolders.steps(folder) else enclosed(folder)
    if inner is None:
        is_searched = depth < MAX_SEARCH_DEPTH
        return subfolders.open_subfolder(folder, query, open_folder) if is_searched else None
    if not isinstance(inner, Folder):
        return SingleFile(inner, folder, query)
    layout = open_folder(inner, query)
    if _weights_names(folder):  # a trainer's own files
        subfolders.adopt_configs(layout, folder)
    return layout


def _detect(folder: Folder, query: Query) -> Layout | None:
    if query.variant is not None:  # no other family has variants
        layout = huggingface.detect(folder, query)
        if layout is None and (
            files.variants(folder) or _detect(folder, replace(query, variant=None))
        ):
            raise _no_variant(folder, query.variant)
        return layout
    try:
        return next(filter(None, (detect(folder, query) for detect in FAMILIES)), None)
    except NoWeights as error:
        return _weights_beside(folder, query, error)


def _open_step(folder: Folder, step: Folder, query: Query, depth: int) -> Layout:
    """transformers' Trainer saves whole weights beside DeepSpeed's step."""
    beside = [m[0] for m in folder.matches(files.SET_FILE) if m[1] != files.ADAPTER]
    try:
        layout = _open_folder(step, query, depth + 1)
    except NoWeights as error:
        return _weights_beside(folder, query, error)
    if beside:
        other = next((name for name in beside if name.endswith(".json")), beside[0])
        layout.notes.append(
            f"took the step that {folder.path} names. For the weights beside it, pass the path of "
            f"{other}"
        )
    return layout


def _weights_beside(folder: Folder, query: Query, error: NoWeights) -> Layout:
    layout = huggingface.detect(folder, query)
    if layout is None:
        raise error
    return layout


def _choose_file(folder: Folder, names: list[str], variant: str | None) -> str:
    """Under any name, a variant stands before the extension."""
    if variant is not None:
        chosen = [name for name in names if name.rpartition(".")[0].endswith(f".{variant}")]
        if not chosen:
            raise _no_variant(folder, variant)
    else:
        plain = {name for name in names if not re.search(VARIANT, name)}
        chosen = [name for name in names if name in plain or re.sub(VARIANT, "", name) not in plain]
    if len(chosen) > 1:
        raise CheckpointError(
            f"{folder.path} is no checkpoint folder of a known layout, and holds several weights "
            f"files: {listing(chosen)}. Pass the path of the one that you want."
        )
    return chosen[0]


def _no_variant(folder: Folder, variant: str, *inner: Folder) -> CheckpointError:
    others = sorted({word for each in (folder, *inner) for word in files.variants(each)})
    choice = f"Choose among {listing(others)}, or leave" if others else "Leave"
    return CheckpointError(f"{folder.path} has no variant {variant!r}. {choice} variant out.")


def _follow_tracker(folder: Folder) -> Folder | CheckpointError | None:
    """Where the file that names the current checkpoint leads, if there is such a file."""
    refs = folder.subfolder("refs")
    if folder.has("latest"):
        linked = folder.subfolder("latest")
        if linked:
            return linked
        tracker = folder.file("latest")
        tag = read_line(tracker)
    elif folder.has(megatron.TRACKER):
        tracker = folder.file(megatron.TRACKER)
        step = read_line(tracker)
        tag = f"global_step_{step}"  # verl's
        if tag not in folder.names:
            tag = megatron.iteration_folder(step)
    elif refs and refs.has("main") and folder.has("snapshots"):  # the Hugging Face hub's cache
        tracker = refs.file("main")
        tag = f"snapshots/{read_line(tracker)}"
    else:
        return None
    return _named_folder(folder, tracker, tag)


def _named_folder(folder: Folder, tracker: Source, tag: str) -> Folder | CheckpointError:
    found = folder.subfolder(tag) if is_safe_name(tag, nested=True) else None
    return found or CheckpointError(
        f"{tracker.name} names the folder {tag[:200]!r}, which is missing. Beside it are: "
        f"{listing(folder.names)}. Correct that file, or pass the folder that you want."
    )
