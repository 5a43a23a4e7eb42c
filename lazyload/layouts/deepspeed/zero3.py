"""DeepSpeed ZeRO-3: each parameter lies in slices across the ranks' optimizer files."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, Iterator, Mapping, Sequence

from lazyload.core.dtypes import UINT8
from lazyload.core.expression import Expression, unflatten, views_of
from lazyload.core.limits import MAX_RANKS
from lazyload.core.manifest import Shape, Stored
from lazyload.core.slicing import concatenate, narrow
from lazyload.errors import CheckpointError, NoWeights, damaged
from lazyload.formats.opaque import attributes, members
from lazyload.formats.payload import Shard, choose
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.tree import as_mapping
from lazyload.formats.unpickler import check_size, is_shape
from lazyload.layouts.base import Layout, Query, count_ranks
from lazyload.storage.base import Folder

FILE = r"(bf16_|)zero_pp_rank_(0|[1-9]\d{0,5})_mp_rank_(\d+)_(model|optim)_states\.pt"


def model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def detect(folder: Folder, query: Query) -> Layout | None:
    matches = folder.matches(FILE)
    if not any(match[4] == "model" for match in matches):
        return None  # stages 1 and 2 keep whole weights in mp_rank files
    if any(int(match[3]) for match in matches):
        raise CheckpointError(
            f"{folder.path} combines ZeRO-3 with model parallelism, which lazyload does not "
            "support."
        )
    optimizers = {int(match[2]): match[0] for match in matches if match[4] == "optim"}
    if not optimizers:
        raise NoWeights(
            f"{folder.path} is missing its *_optim_states.pt files, where ZeRO-3 keeps the "
            "weights; the model files hold only placeholders. Download or copy them."
        )
    return Zero3(folder, query, optimizers)


class Zero3(Layout):
    family = "DeepSpeed ZeRO-3"

    def __init__(self, folder: Folder, query: Query, optimizers: dict[int, str]) -> None:
        super().__init__(folder, query)
        self.tag = folder.name
        self._model = query.open(folder.file(model_file(0)))
        self._optimizers = query.open_all(folder, [optimizers[r] for r in sorted(optimizers)])
        prefix = min(optimizers.values()).partition("zero")[0]
        count_ranks(
            folder,
            optimizers,
            lambda rank: f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
            _optimizer_state(self._optimizers[0]).get("partition_count"),
            payload_of(self._model).get("dp_world_size"),
        )

    def read_shard(self, index: int) -> Shard:
        payload = payload_of(self._model)
        tensors, models = untrained(self, self._model, len(self._optimizers))
        ranks, start = [_FlatGroups(file) for file in self._optimizers], 0
        for name, shape in trained_shapes(self._model).items():
            if len({flat.dtype for flat in ranks}) > 1:
                raise _unfit(self.name, name)
            check_size(self.name, shape, UINT8)
            length = -(-prod(shape) // len(ranks))  # each parameter is padded, not each group
            vectors = partial(_slices, ranks, start, length, prod(shape))
            tensors[name], start = unflatten(ranks[0].dtype, shape, vectors), start + length
        for flat in ranks:
            flat.check_length(start)
        tie(tensors, payload)
        others = {key: value for key, value in payload.items() if key != "module"}
        files = [self._model, *self._optimizers, *models[1:]]
        return choose(self.name, Shard(tensors, files, "", others), self.query.key)


def buffers(payload: Mapping[Any, Any]) -> dict[str, Expression]:
    module = as_mapping(payload.get("module")) or {}
    names = (name for name in members(payload.get("buffer_names")) or () if type(name) is str)
    return {name: module[name] for name in names if type(module.get(name)) is Stored}


def untrained(
    layout: Layout, model: TensorFile, degree: int
) -> tuple[dict[str, Expression], list[TensorFile]]:
    """The buffers and the frozen parameters, and the model files that hold them."""
    tensors = buffers(payload_of(model))
    frozen = _shapes(model, [payload_of(model).get("frozen_param_shapes")])
    if not frozen:
        return tensors, [model]
    models = layout.query.open_all(layout.folder, map(model_file, range(min(degree, MAX_RANKS))))
    stores = [attributes(payload_of(file).get("frozen_param_fragments")) for file in models]
    for name, shape in frozen.items():
        slices = [_vector(file, store.get(name)) for file, store in zip(models, stores)]
        tensors[name] = assemble(layout.name, name, slices, shape)
    return tensors, models


def trained_shapes(model: TensorFile) -> dict[str, Shape]:
    return _shapes(model, members(payload_of(model).get("param_shapes")) or ())


def tie(tensors: dict[str, Expression], payload: Mapping[Any, Any]) -> None:
    shared = payload.get("shared_params")
    for pair in members(shared) or attributes(shared).items():
        names: Any = members(pair) or ()
        if len(names) == 2 and all(type(n) is str for n in names) and names[1] in tensors:
            tensors[names[0]] = tensors[names[1]]


def assemble(source: str, name: str, slices: Sequence[Stored], shape: Shape) -> Expression:
    check_size(source, shape, UINT8)
    length = sum(piece.shape[0] for piece in slices)
    if length < prod(shape) or len({piece.dtype for piece in slices}) > 1:
        raise _unfit(source, name)
    views = list(views_of(narrow(concatenate(slices, 0), 0, 0, prod(shape))))
    return unflatten(slices[0].dtype, shape, views.copy)


def _shapes(model: TensorFile, groups: Any) -> dict[str, Shape]:
    shapes = {name: shape for group in groups for name, shape in attributes(group).items()}
    if not all(type(name) is str and is_shape(shape) for name, shape in shapes.items()):
        raise damaged(model.source.name, "its param_shapes are invalid")
    return shapes


def _unfit(source: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"{source}: the ranks' slices of {name!r} do not make up its shape. The files may be from "
        "different runs."
    )


class _FlatGroups:
    """One rank's master weights, read as one vector."""

    def __init__(self, file: TensorFile) -> None:
        self._name = file.source.name
        groups = members(_optimizer_state(file).get("fp32_flat_groups")) or [None]
        self._groups = [_vector(file, group) for group in groups]
        if len({group.dtype for group in self._groups}) > 1:
            raise damaged(self._name, "its fp32_flat_groups differ in dtype")
        self.dtype = self._groups[0].dtype
        self._starts = [0, *accumulate(group.shape[0] for group in self._groups)]

    def runs(self, position: int, end: int) -> Iterator[Stored]:
        while position < end:
            index = bisect_right(self._starts, position) - 1
            dtype, _, _, record, offset, strides, fixes = self._groups[index]
            count = min(end, self._starts[index + 1]) - position
            offset += (position - self._starts[index]) * (strides[0] if strides else dtype.itemsize)
            kept = strides if count > 1 else None
            yield Stored(dtype, (count,), count * dtype.itemsize, record, offset, kept, fixes)
            position += count

    def check_length(self, expected: int) -> None:
        if expected != self._starts[-1]:
            raise CheckpointError(
                f"{self._name} holds {self._starts[-1]:,} values, which does not match "
                "param_shapes. The files may be from different runs."
            )


def _slices(ranks: Sequence[_FlatGroups], start: int, length: int, total: int) -> Iterator[Stored]:
    for index, flat in enumerate(ranks):
        yield from flat.runs(start, start + min(length, total - index * length))


def payload_of(file: TensorFile) -> Mapping[Any, Any]:
    return as_mapping(file.payload) or {}


def _optimizer_state(file: TensorFile) -> Mapping[Any, Any]:
    return as_mapping(payload_of(file).get("optimizer_state_dict")) or {}


def _vector(file: TensorFile, value: Any) -> Stored:
    if type(value) is Stored and len(value.shape) == 1:
        return value
    if file.damage:
        raise damaged(file.source.name, file.damage)
    raise CheckpointError(
        f"{file.source.name}: its slice of the weights is missing. With NVMe offload, ZeRO-3 keeps "
        "them in files of its own. Use DeepSpeed's zero_to_fp32.py, or save the gathered model."
    )
