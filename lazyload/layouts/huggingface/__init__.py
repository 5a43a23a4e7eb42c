"""Hugging Face folders: whole tensors in one file or several, with or without an index."""

from __future__ import annotations

from dataclasses import replace

from lazyload.core.limits import MAX_SETTINGS_BYTES
from lazyload.core.text import listing, name_tensors
from lazyload.errors import CheckpointError
from lazyload.formats.payload import Shard, choose, select
from lazyload.formats.side_files import decode_text, read_json
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.tree.flatten import Flattener
from lazyload.formats.tree.search import top_wrapper
from lazyload.layouts.base import Layout, Query, unite
from lazyload.layouts.converted import Converted
from lazyload.layouts.corrections import HF_CONFIG, NAMED_WEIGHTS
from lazyload.layouts.huggingface import files, splits
from lazyload.layouts.huggingface.files import FileSet
from lazyload.rules import RuleTable
from lazyload.storage.base import Folder
from lazyload.storage.names import is_safe_name
from lazyload.storage.reader import Reader


def detect_model(folder: Folder, query: Query) -> Layout | None:
    """Only a model's plain files, which unlike an adapter come before the other families."""
    return detect(folder, query, plain_only=True)


def detect(folder: Folder, query: Query, plain_only: bool = False) -> Layout | None:
    named, fault = None, None
    try:
        if query.variant is None and folder.has(HF_CONFIG):
            named = read_json(folder.file(HF_CONFIG)).get(NAMED_WEIGHTS)
    except CheckpointError as error:
        if not _is_dispensable(folder):
            raise
        fault = error
    if named is None:
        layout = _open_usual(folder, query, plain_only)
        if layout and fault:
            layout.notes.append(f"its config is not used, since {fault}")
        return layout
    if is_safe_name(named, nested=True) and folder.has(named):
        if named.endswith(".json"):
            return open_index(folder, named, query)
        return open_set(folder, FileSet([named]), query)
    layout = _open_usual(folder, query, plain_only=True)
    if layout and layout.conversion:  # an earlier `convert` copied the config as it was
        return layout
    raise CheckpointError(
        f"{folder.path}: {HF_CONFIG} gives {NAMED_WEIGHTS} as {named!r:.200}, and that folder "
        "holds no such file. Download it, or pass the path of the weights that you want."
    )


def open_index(folder: Folder, index: str, query: Query) -> Layout:
    return open_set(folder, files.complete(folder, files.read_index(folder, index)), query)


def _is_dispensable(folder: Folder) -> bool:
    """Whether the usual files are the weights, whatever a broken config was meant to say."""
    try:
        with Reader(folder.file(HF_CONFIG)) as reader:
            return NAMED_WEIGHTS not in decode_text(reader.read(MAX_SETTINGS_BYTES))
    except CheckpointError:
        return not folder.is_on_network  # where it may well be read at the next try


def _open_usual(folder: Folder, query: Query, plain_only: bool) -> Layout | None:
    chosen = files.plain_set(folder) if plain_only else files.choose_set(folder, query.variant)
    if chosen is None:
        return None
    layout = open_set(folder, chosen, query)
    others = [] if plain_only or query.variant else files.other_weights(folder)
    if others:
        layout.notes.append(f"took {chosen.label}. For {listing(others)}, pass that file's path")
    return layout


def open_set(folder: Folder, chosen: FileSet, query: Query) -> Layout:
    layout: Layout = HuggingFace(folder, query, chosen)
    stamp = layout.probe.files[0].stamp
    if stamp:
        layout = Converted(folder, query, [chosen.names], stamp)
    layout.stem, layout.index_file = chosen.stem, chosen.index
    return layout


class HuggingFace(Layout):
    family = "Hugging Face"

    def __init__(self, folder: Folder, query: Query, chosen: FileSet) -> None:
        super().__init__(folder, query)
        self._names, self._weight_map = chosen.names, chosen.weight_map

    def read_shard(self, index: int) -> Shard:
        shards = []
        for name, file in zip(self._names, self.query.open_all(self.folder, self._names)):
            shard = select(file, self._key_in(file), resolve=self.query.resolve)
            own = {k: v for k, v in shard.tensors.items() if self._weight_map.get(k, name) == name}
            shards.append(replace(shard, tensors=own))
        whole = unite(self.name, shards)
        lost = [key for key in self._weight_map if key not in whole.tensors]
        if lost:
            raise CheckpointError(
                f"{self.name}: {name_tensors(lost)} is missing from {self._weight_map[lost[0]]}, "
                "where the index puts it. Download the index and that file again."
            )
        return choose(self.name, whole, self.query.key)

    def _key_in(self, file: TensorFile) -> str | None:
        """The caller's key applies to the names, once the files are united."""
        if self._weight_map or self.query.key == "":
            return ""
        if self.query.key is None and not self.query.may_be_empty:
            return None
        return top_wrapper(Flattener(file.source.name).branch(file.payload))

    def rule_table(self) -> RuleTable:
        return splits.rules(self)
