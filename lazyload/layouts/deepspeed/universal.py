"""DeepSpeed's universal checkpoint: each parameter is whole, in zero/NAME/fp32.pt."""

from __future__ import annotations

from math import prod
from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.core.manifest import Shape, Stored
from lazyload.core.text import listing, name_tensors
from lazyload.errors import CheckpointError
from lazyload.formats.payload import Shard, choose, select
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.tree import as_mapping
from lazyload.layouts import deepspeed
from lazyload.layouts.base import Layout, Query, positive
from lazyload.layouts.deepspeed import zero3
from lazyload.storage.base import Folder

TRACKER, PARAMETERS, WEIGHT = "latest_universal", "zero", "fp32.pt"


def detect(folder: Folder, query: Query) -> Layout | None:
    zero = folder.subfolder(PARAMETERS)
    inner = filter(None, map(zero.subfolder, zero.names)) if zero else ()
    if zero and any(each.has(WEIGHT) for each in inner):
        return Universal(folder, query, zero)
    return None


class Universal(Layout):
    """The model's file, which the converter copies along, has the shapes and all else."""

    family = "DeepSpeed universal"

    def __init__(self, folder: Folder, query: Query, zero: Folder) -> None:
        super().__init__(folder, query)
        self.tag, self._zero = folder.name, zero

    def read_shard(self, index: int) -> Shard:
        name = next(filter(self.folder.has, (zero3.model_file(0), deepspeed.rank_file(0))), None)
        model = self.query.open(self.folder.file(name)) if name else None
        payload = zero3.payload_of(model) if model else {}
        shapes = zero3.trained_shapes(model) if model else {}
        is_cut = (positive(payload.get("mp_world_size")) or 1) > 1
        stored = (name for name in self._zero.names if self._zero.subfolder(name))
        names = list(dict.fromkeys((*shapes, *stored)))
        lost = [name for name in names if name not in self._zero.names]
        if lost:
            raise CheckpointError(
                f"{self.name} is missing {listing(f'{PARAMETERS}/{n}/{WEIGHT}' for n in lost)}. "
                "Download or copy it."
            )
        files = self.query.open_all(self._zero, (f"{name}/{WEIGHT}" for name in names))
        tensors = {n: self._weight(n, file, shapes.get(n)) for n, file in zip(names, files)}
        if model and name == zero3.model_file(0) and not is_cut:
            degree = positive(payload.get("dp_world_size")) or 1
            untrained, models = zero3.untrained(self, model, degree)
            tensors, files = {**untrained, **tensors}, [*models, *files]
        elif model:
            tensors, files = self._with_module(tensors, model, is_cut), [model, *files]
        zero3.tie(tensors, payload)
        others = {key: value for key, value in payload.items() if key != "module"}
        return choose(self.name, Shard(tensors, files, "", others), self.query.key)

    def _weight(self, name: str, file: TensorFile, shape: Shape | None) -> Expression:
        """From ZeRO-3 it is bare and flat. Otherwise it has its shape, and lies under `param`."""
        if as_mapping(file.payload) is not None:
            return next(iter(select(file, "param").tensors.values()))
        (tensor,) = select(file, "").tensors.values()
        if type(tensor) is not Stored or len(tensor.shape) != 1:
            return tensor
        if shape is None or prod(shape) > tensor.shape[0]:
            raise CheckpointError(
                f"{file.source.name} is flat, and the param_shapes of {zero3.model_file(0)} give "
                "it no shape that fits. Copy that file from the checkpoint that was converted."
            )
        return zero3.assemble(self.name, name, [tensor], shape)

    def _with_module(
        self, tensors: dict[str, Expression], model: TensorFile, is_cut: bool
    ) -> dict[str, Expression]:
        """Buffers and frozen parameters are in no optimizer, and so may be only in `module`."""
        payload: Mapping[Any, Any] = zero3.payload_of(model)
        if not as_mapping(payload.get("module")):
            return tensors
        module, buffers = select(model, "module").tensors, zero3.buffers(payload)
        trained = zero3.trained_shapes(model) or tensors
        tied = {name: tensors[name] for name in trained}
        zero3.tie(tied, payload)
        # For these the converter copies the first rank's tensor, which may be a slice.
        lost = [name for name in module if name not in tied and name not in buffers]
        if lost and is_cut:
            raise CheckpointError(
                f"{self.name} has {name_tensors(lost)} only in its ranks' model files, and nothing "
                "records how they join. Pass the checkpoint that it was converted from."
            )
        # The converter makes floats of the integer buffers too.
        exact = {name: t for name, t in buffers.items() if t.dtype.kind != "float"}
        return {**module, **tensors, **exact}
