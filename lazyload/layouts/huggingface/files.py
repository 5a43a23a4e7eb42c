"""The sets of weights files that transformers, diffusers and peft save, and which one counts."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Collection, Iterator

from lazyload.core.limits import MAX_HEADER_BYTES
from lazyload.core.text import listing
from lazyload.core.training_state import is_training_file
from lazyload.errors import CheckpointError, RemoteError, damaged
from lazyload.formats.side_files import read_json
from lazyload.layouts.converted import refuse_unfinished
from lazyload.storage.base import Folder
from lazyload.storage.names import is_safe_name

MODEL, DIFFUSERS, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"
# In the order in which the libraries prefer them.
MODEL_KINDS = (
    (MODEL, "safetensors"),
    (DIFFUSERS, "safetensors"),
    ("pytorch_model", "bin"),
    (DIFFUSERS, "bin"),
)
ADAPTER_KINDS = ((ADAPTER, "safetensors"), (ADAPTER, "bin"))
_PART, _WORD = r"-\d{5}-of-\d{5}", r"[\w.-]+?"
# Any file of any set. The groups are the stem and each place where a variant may stand.
SET_FILE = (
    rf"({MODEL}|pytorch_model|{DIFFUSERS}|{ADAPTER})(?:\.({_WORD}))??(?:{_PART}(?:\.({_WORD}))??)?"
    rf"\.(?:safetensors|bin)(?:\.index(?:\.({_WORD}))?\.json)?"
)
INDEX_FILE = r".*\.index(\.[\w.-]+)?\.json"
WEIGHTS_FILE = r"[^.].*\.(?:safetensors|pt|pth|bin|ckpt)"
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
TRAINING_ARGS = "training_args."  # how the name of the Trainer's pickled settings starts


@dataclass(frozen=True)
class FileSet:
    names: list[str]
    index: str = ""
    weight_map: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The file whose path chooses this set, or its first one if there is none."""
        return self.index or self.names[0]

    @property
    def stem(self) -> str:
        """What its library calls the weights once they are safetensors."""
        return next((stem for stem in (DIFFUSERS, ADAPTER) if self.label.startswith(stem)), MODEL)

    def lost(self, folder: Folder) -> list[str]:
        return [name for name in self.names if not folder.has(name)]


def part_file(part: int, parts: int, stem: str = MODEL, extension: str = "safetensors") -> str:
    return f"{stem}-{part + 1:05d}-of-{parts:05d}.{extension}"


def index_file(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def read_index(folder: Folder, index: str) -> FileSet:
    source = folder.file(index)
    weight_map = read_json(source, MAX_HEADER_BYTES).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise damaged(source.name, "it has no weight_map")
    if not all(is_safe_name(name, nested=True) for name in weight_map.values()):
        raise damaged(source.name, "its weight_map names a file outside its folder")
    return FileSet(sorted(set(weight_map.values())), index, weight_map)


def variants(folder: Folder) -> list[str]:
    return sorted({word for m in folder.matches(SET_FILE) for word in m.groups()[1:] if word})


def other_weights(folder: Folder) -> list[str]:
    """The files that may hold weights, and belong to no set."""
    names = (match[0] for match in folder.matches(WEIGHTS_FILE))
    return [name for name in names if may_be_weights(name) and not re.fullmatch(SET_FILE, name)]


def may_be_weights(name: str) -> bool:
    return not (is_training_file(name) or name.startswith(TRAINING_ARGS))


def plain_set(folder: Folder) -> FileSet | None:
    found = _first_present(folder, MODEL_KINDS, None, [])
    return complete(folder, found) if found else None


def choose_set(folder: Folder, variant: str | None) -> FileSet | None:
    """The first set that is whole. An index of which no shard was downloaded stands for nothing."""
    orphans: list[FileSet] = []
    for kinds in (MODEL_KINDS, ADAPTER_KINDS):
        found = _first_present(folder, kinds, variant, orphans)
        if not found and variant is None:
            found = _only_variant(folder, kinds, orphans)
        if found:
            return complete(folder, found)
        if orphans:  # an adapter is no stand-in for the model
            raise incomplete(folder, orphans[0])
    return None


def other_set(folder: Folder, loose: Collection[str]) -> FileSet | None:
    """The set under any other stem, if the `loose` weights files all belong to it."""
    sets = []
    for match in folder.matches(INDEX_FILE):
        try:
            sets.append(read_index(folder, match[0]))
        except RemoteError:
            raise
        except CheckpointError:  # it may be no index of weights
            continue
    numbered = (re.fullmatch(rf"(.+){_PART}\.(\w+)", name) for name in loose)
    for stem, extension in sorted({match.groups() for match in numbered if match}):
        sets += _numbered(folder, stem, extension, "")
    found = next((files for files in sets if loose and set(loose) <= set(files.names)), None)
    return complete(folder, found) if found else None


def complete(folder: Folder, files: FileSet) -> FileSet:
    if files.lost(folder):
        raise incomplete(folder, files)
    return files


def incomplete(folder: Folder, files: FileSet) -> CheckpointError:
    refuse_unfinished(folder)
    lost = files.lost(folder)
    asked = f", which {files.index} names" if files.index else ""
    others = [other.label for other in _whole_sets(folder) if other.index or len(other.names) == 1]
    others += other_weights(folder)
    advice = f" Or pass the path of other weights beside it: {listing(others)}." if others else ""
    return CheckpointError(
        f"{folder.path} is missing {listing(lost)}{asked}. Download or copy it.{advice}"
    )


def _only_variant(
    folder: Folder, kinds: tuple[tuple[str, str], ...], orphans: list[FileSet]
) -> FileSet | None:
    sets = {word: _first_present(folder, kinds, word, orphans) for word in variants(folder)}
    present = {word: files for word, files in sets.items() if files}
    if len(present) > 1:
        raise CheckpointError(
            f"{folder.path} holds no plain weights, but the variants {listing(present)}. Choose "
            "one with variant."
        )
    return next(iter(present.values()), None)


def _first_present(
    folder: Folder, kinds: tuple[tuple[str, str], ...], variant: str | None, orphans: list[FileSet]
) -> FileSet | None:
    """Adds to `orphans` the indexes that it passes."""
    for stem, extension in kinds:
        files = _find(folder, stem, extension, variant)
        if files and len(files.lost(folder)) < len(files.names):
            return files
        orphans += filter(None, [files])
    return None


def _whole_sets(folder: Folder) -> Iterator[FileSet]:
    """Only for advice, so a fault in one of them is no reason to stop."""
    try:
        for variant in (None, *variants(folder)):
            for stem, extension in (*MODEL_KINDS, *ADAPTER_KINDS):
                files = _find(folder, stem, extension, variant)
                if files and not files.lost(folder):
                    yield files
    except CheckpointError:
        return


def _find(folder: Folder, stem: str, extension: str, variant: str | None) -> FileSet | None:
    word = f".{variant}" if variant else ""
    whole, index = f"{stem}{word}.{extension}", f"{stem}.{extension}.index{word}.json"
    indexed = read_index(folder, index) if folder.has(index) else None
    is_indexed = indexed is not None and not indexed.lost(folder)
    if folder.has(whole):
        if indexed and is_indexed and indexed.names != [whole]:
            raise CheckpointError(
                f"{folder.path} holds both {whole} and the files of {index}. Pass the path of the "
                "one that you want, or move the older of the two away."
            )
        return FileSet([whole])
    if is_indexed:
        return indexed
    numbered = _numbered(folder, stem, extension, word)
    if indexed is None:
        if len(numbered) > 1:
            raise CheckpointError(
                f"{folder.path} holds files of several checkpoints, and {index}, which would "
                "choose, is missing. Download it."
            )
        return next(iter(numbered), None)
    for files in numbered:
        if not files.lost(folder):
            raise CheckpointError(
                f"{folder.path}: the index {index} names files that are missing "
                f"({listing(indexed.lost(folder))}), while another set is whole "
                f"({listing(files.names)}). If the index is stale, from another build, move it "
                "away, and that set loads without it. Otherwise download the files that it names."
            )
    return indexed


def _numbered(folder: Folder, stem: str, extension: str, word: str) -> list[FileSet]:
    """Older releases put the variant after the numbers."""
    sets = []
    for head, tail in dict.fromkeys([(stem + word, extension), (stem, f"{word}.{extension}"[1:])]):
        pattern = rf"{re.escape(head)}-\d{{5}}-of-(\d{{5}})\.{re.escape(tail)}"
        for total in sorted({int(match[1]) for match in folder.matches(pattern)} - {0}):
            sets.append(FileSet([part_file(part, total, head, tail) for part in range(total)]))
    return sets
