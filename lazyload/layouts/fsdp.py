"""FSDP's files of one rank each, as verl saves them: model_world_size_W_rank_R.pt."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any, Sequence

from lazyload.core.dtypes import UINT8
from lazyload.core.expression import Expression, Joined, Piece, join, views_of
from lazyload.core.manifest import Shape, Stored
from lazyload.core.text import listing, name_tensors
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import attributes, members
from lazyload.formats.payload import Shard, select
from lazyload.formats.tensor_classes import DTensor, RankPart, ShardedTensor
from lazyload.formats.tensor_file import Deferred, TensorFile
from lazyload.formats.unpickler import check_size, is_shape
from lazyload.layouts.base import Layout, Query, count_ranks, positive
from lazyload.layouts.dcp import tiles
from lazyload.layouts.huggingface import splits
from lazyload.rules import RuleTable
from lazyload.storage.base import Folder

RANK_FILE = r"model_world_size_([1-9]\d{0,5})_rank_(0|[1-9]\d{0,5})\.pt"
ROLES = ("actor", "critic")
_ABSENT = Joined(UINT8, (0,), 0, ())


def detect(folder: Folder, query: Query) -> Layout | None:
    matches = folder.matches(RANK_FILE)
    if matches:
        degrees = sorted({int(match[1]) for match in matches})
        if len(degrees) > 1:
            raise CheckpointError(
                f"{folder.path} holds the files of several runs, with "
                f"{listing(map(str, degrees))} ranks. Move away all but one run's."
            )
        file_name = f"model_world_size_{degrees[0]}_rank_{{}}.pt".format
        count_ranks(folder, {int(match[2]) for match in matches}, file_name, degrees[0])
        return Fsdp(folder, query, list(map(file_name, range(degrees[0]))))
    roles = [role for role in map(folder.subfolder, ROLES) if role and role.matches(RANK_FILE)]
    if len(roles) > 1:
        raise CheckpointError(
            f"{folder.path} holds two models, the actor and the critic. Pass the folder of one, "
            f"such as {roles[0].path}."
        )
    return detect(roles[0], query) if roles else None


def holds_parts(file: TensorFile, key: str | None) -> bool:
    """Whether its weights say where they lie in the whole."""
    return any(isinstance(part, RankPart) for part in _read_rank(file, key, True)[1].values())


def _read_rank(
    file: TensorFile, key: str | None, may_be_empty: bool = False
) -> tuple[Shard, dict[str, Any]]:
    parts: dict[str, RankPart] = {}

    def set_aside(tensor: Deferred, name: str) -> Expression:
        if not isinstance(tensor, RankPart):
            return tensor.resolve(name)
        parts[name] = tensor
        return _ABSENT

    shard = select(file, key, may_be_empty, set_aside)
    return shard, {**shard.tensors, **parts}


class Fsdp(Layout):
    """The ranks shared the data, so together they hold one whole model."""

    family = "FSDP"

    def __init__(self, folder: Folder, query: Query, names: list[str]) -> None:
        super().__init__(folder, query)
        self._names = names
        self.config_folders = [*filter(None, [folder.subfolder("huggingface")]), folder]

    def read_shard(self, index: int) -> Shard:
        files = self.query.open_all(self.folder, self._names)
        shards = [_read_rank(file, self.query.key) for file in files]
        ranks = [rank for _, rank in shards]
        for file, rank in zip(files, ranks):
            odd = rank.keys() ^ ranks[0].keys()
            if odd:
                raise self._unfit(min(odd), f"only one of rank 0 and {file.source.name} has it")
        tensors, differing = {}, []
        for name in ranks[0]:
            held = [rank[name] for rank in ranks]
            if any(isinstance(part, RankPart) for part in held):
                tensors[name] = self._assemble(name, held)
            else:
                tensors[name] = held[0]
                if len({(t.shape, *(v.record.crc for v in views_of(t))) for t in held}) > 1:
                    differing.append(name)
        self._check_replicas(differing, ranks)
        return replace(shards[0][0], tensors=tensors, files=files, payload=None)

    def rule_table(self) -> RuleTable:
        return splits.rules(self)

    def _check_replicas(self, differing: list[str], ranks: Sequence[dict[str, Any]]) -> None:
        """Buffers, such as a batch norm's, may drift apart. Bare slices must not pass for them."""
        if not differing:
            return
        is_sharded = any(isinstance(part, RankPart) for part in ranks[0].values())
        if not is_sharded or any(len({rank[n].shape for rank in ranks}) > 1 for n in differing):
            raise CheckpointError(
                f"{self.name}: the ranks hold different plain tensors as "
                f"{name_tensors(differing)}, and nothing records how they join. Save FSDP's "
                "sharded or full state dict."
            )
        self.notes.append(f"the ranks' copies of {name_tensors(differing)} differ; took rank 0's")

    def _assemble(self, name: str, parts: list[Any]) -> Expression:
        kinds = {part.kind if isinstance(part, RankPart) else "" for part in parts}
        shape: Any = parts[0].whole_shape if len(kinds) == 1 else None
        if not is_shape(shape) or any(part.whole_shape != shape for part in parts):
            raise self._unfit(name, "they disagree on its kind or its shape")
        placed = self._place_dtensors(name, parts) if isinstance(parts[0], DTensor) else None
        pieces: dict[tuple[Shape, Shape], Piece] = {}
        for origin, view in placed or _place_shards(parts):
            if type(view) is not Stored or not is_shape(origin):
                raise self._unfit(name, "one of them is not a plain tensor")
            if not len(origin) == len(view.shape) == len(shape):
                raise self._unfit(name, "one of them has other axes than the whole")
            pieces.setdefault((origin, view.shape), Piece(origin, view))  # replicas count once
        dtypes = {piece.tensor.dtype for piece in pieces.values()}
        filled = [piece for piece in pieces.values() if piece.tensor.nbytes]
        if len(dtypes) != 1 or not (tiles(filled, shape) if prod(shape) else not filled):
            raise self._unfit(name, "they overlap, differ in dtype, or leave a part missing")
        (dtype,) = dtypes
        return join(Joined(dtype, shape, check_size(self.name, shape, dtype), ()), shape, filled)

    def _place_dtensors(self, name: str, parts: list[DTensor]) -> list[tuple[Any, Any]]:
        """The mesh's shape comes from the ranks' places, which every torch pickles alike."""
        meshes = (attributes(part.spec.get("mesh")) for part in parts)
        places = [tuple(members(mesh.get("_coordinate_on_dim")) or ()) for mesh in meshes]
        placements, shape = parts[0].placements, parts[0].whole_shape
        if not all(is_shape(place) and len(place) == len(placements) > 0 for place in places):
            raise self._unfit(name, "a rank does not say where in the mesh it was")
        mesh_shape = [max(along) + 1 for along in zip(*places)]
        cuts = _cuts(parts[0], mesh_shape)
        if cuts is None:
            raise CheckpointError(
                f"{self.name}: {name!r} is a DTensor with the placements "
                f"{listing(kind for kind, _ in placements)}, which lazyload can't join. Save its "
                "full_tensor()."
            )
        placed = []
        for part, place in zip(parts, places):
            origin, lengths = [0] * len(shape), list(shape)
            for mesh_axis, axis in cuts:  # as torch.chunk cuts
                step = -(-lengths[axis] // mesh_shape[mesh_axis])
                start = min(step * place[mesh_axis], lengths[axis])
                origin[axis] += start
                lengths[axis] = min(step, lengths[axis] - start)
            held = getattr(part.local, "shape", None)
            if held != tuple(lengths) and (prod(lengths) or held is None or prod(held)):
                raise self._unfit(name, "one of them has another shape than its placement gives")
            placed.append((tuple(origin), part.local._replace(shape=tuple(lengths))))
        return placed

    def _unfit(self, name: str, why: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name}: the ranks' parts of {name!r} do not make up a whole: {why}. The files "
            "may be from different runs, or renamed."
        )


def _place_shards(parts: list[ShardedTensor]) -> list[tuple[Any, Any]]:
    return [(tuple(offsets or ()), tensor) for part in parts for offsets, tensor in part.shards]


def _cuts(part: DTensor, mesh_shape: list[int]) -> list[tuple[int, int]] | None:
    """Each axis of the mesh with the tensor's axis that it cuts, in the order of cutting."""
    plain, strided, axes = [], [], len(part.whole_shape)
    for mesh_axis, (kind, fields) in enumerate(part.placements):
        axis = fields.get("dim")
        if kind in ("Shard", "_StridedShard") and type(axis) is int and -axes <= axis < axes:
            if kind == "Shard":
                plain.append((mesh_axis, axis % axes))
            else:
                strided.append((mesh_axis, axis % axes, positive(fields.get("split_factor"))))
        elif kind != "Replicate":
            return None
    for order in () if strided else part.shard_orders:
        if not is_shape(order) or list(order) != sorted(order):
            return None
    # Under tensor parallelism FSDP cuts what that left, although its axis of the mesh comes first.
    for mesh_axis, axis, factor in reversed(strided):
        earlier = [other for other, cut in plain if cut == axis]
        if factor != prod(mesh_shape[other] for other in earlier if other > mesh_axis):
            return None
        plain.append((mesh_axis, axis))
    return plain
