"""NeMo's archives and folders: a YAML config beside weights in one of Megatron's layouts."""

from __future__ import annotations

from typing import Any, Mapping

from lazyload.errors import CheckpointError
from lazyload.formats.opaque import attributes
from lazyload.formats.side_files import read_yaml
from lazyload.formats.tensor_file import TensorFile
from lazyload.layouts import megatron
from lazyload.layouts.base import Layout, Query
from lazyload.layouts.corrections import NEMO_CONFIG
from lazyload.layouts.megatron import torch_dist
from lazyload.layouts.single import SingleFile
from lazyload.rules import Replicate, RuleTable
from lazyload.storage.base import Folder

FAMILY = "NeMo"
WEIGHTS = "model_weights.ckpt"
RANK_FOLDER = r"mp_rank_(\d{2,5})|tp_rank_(\d{2,5})_pp_rank_(\d{3})"


def detect(folder: Folder, query: Query) -> Layout | None:
    found = {(int(m[1] or m[2]), int(m[3] or 0)): m[0] for m in folder.matches(RANK_FOLDER)}
    if found:
        is_ours = folder.has(NEMO_CONFIG) or folder.has(f"{found[min(found)]}/{WEIGHTS}")
        if is_ours and any(folder.has(f"{name}/{WEIGHTS}") for name in found.values()):
            return Nemo(folder, query, found)
        return None
    if folder.has(NEMO_CONFIG) and folder.has(WEIGHTS):
        return _Whole(folder, query)
    # NeMo 2 keeps its settings under `config`, in another file.
    for name, config in (("model_weights", NEMO_CONFIG), ("weights", "context/model.yaml")):
        weights = folder.subfolder(name)
        if weights and folder.has(config):
            settings = read_yaml(folder.file(config))
            settings = settings if config == NEMO_CONFIG else attributes(settings.get("config"))
            layout = torch_dist.detect(weights, query, megatron.args_of(settings))
            if layout:
                layout.family, layout.tag, layout.config_folders = FAMILY, "", [folder]
            return layout
    return None


def _read_config(folder: Folder) -> dict[str, Any]:
    return read_yaml(folder.file(NEMO_CONFIG)) if folder.has(NEMO_CONFIG) else {}


def _version(config: Mapping[str, Any]) -> float:
    """With megatron_legacy, qkv is in Megatron's first order."""
    return 0 if config.get("megatron_legacy") else torch_dist.VERSION


class Nemo(megatron.Megatron):
    family = FAMILY

    def __init__(self, folder: Folder, query: Query, found: dict[tuple[int, int], str]) -> None:
        if not folder.has(NEMO_CONFIG) and any(stage for _, stage in found):
            raise CheckpointError(
                f"{folder.path} is missing {NEMO_CONFIG}, which says how its pipeline stages join. "
                "Copy it there."
            )
        super().__init__(folder, query, found)
        self.tag = ""

    def read_settings(self, file: TensorFile) -> tuple[Mapping[str, Any], object]:
        config = _read_config(self.folder)
        return megatron.args_of(config), _version(config)

    def folder_name(self, rank: int, stage: int | None) -> str:
        if stage is None:
            return f"mp_rank_{rank:02d}"
        return f"tp_rank_{rank:02d}_pp_rank_{stage:03d}"

    def file_name(self, folder: Folder) -> str:
        return WEIGHTS


class _Whole(SingleFile):
    """Any model on one rank, such as a speech model. Only splitting it needs the config."""

    family = FAMILY
    linear = (*SingleFile.linear, *megatron.Megatron.linear)

    def __init__(self, folder: Folder, query: Query) -> None:
        super().__init__(folder.file(WEIGHTS), folder, query)

    def rule_table(self) -> RuleTable:
        config = _read_config(self.folder)
        args = megatron.args_of(config)
        return megatron.rules(self.probe.tensors, args, _version(config), 1, Replicate())
