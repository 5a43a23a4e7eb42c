"""A LoRA's tensors, merged into the expressions of a model's as peft's merge_and_unload does."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from math import prod
from typing import Iterator, Mapping

from lazyload.core.dtypes import DTYPES
from lazyload.core.expression import Expression, arithmetic, cast, operate, product, rescaled
from lazyload.core.manifest import Shape
from lazyload.core.slicing import concatenate, crop, narrow
from lazyload.core.strides import box_at, contiguous_strides
from lazyload.core.text import name_tensors
from lazyload.core.views import Geometry, select
from lazyload.errors import CheckpointError
from lazyload.export.names import without_wrappers
from lazyload.export.settings import USE_PEFT, Settings
from lazyload.export.skeleton import Parameter, Part, Skeleton
from lazyload.quantization.scheme import Tensors

FLOAT32 = DTYPES["float32"]
_ROLE = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)"
)
HOLDERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.|$)")


@dataclass
class Merge:
    """`tensors` starts as the source's, and each step replaces some of its expressions."""

    source: str
    tensors: dict[str, Expression]
    skeleton: Skeleton
    settings: Settings
    placeless: list[str] = field(default_factory=list)
    tied_changes: set[str] = field(default_factory=set)  # layers whose change reaches another
    is_untied: bool = False

    def run(self, adapter: Tensors) -> None:
        """In the order in which peft loads and merges them."""
        layers: dict[str, dict[str, Expression]] = {}
        copies = {}
        for key, tensor in adapter.items():
            name = re.sub(r"^base_model\.model\.", "", without_wrappers(key))
            role = _ROLE.fullmatch(name)
            if role:
                layers.setdefault(role[1], {})[role[2]] = tensor
            elif self.settings.is_saved_whole(name) and ".original_module." not in name:
                copies[HOLDERS.sub("", name)] = tensor
            else:
                self._replace(HOLDERS.sub("", name), tensor)
        # Embeddings come before a head that is tied to them.
        for layer in sorted(layers, key=lambda layer: "lora_A.weight" in layers[layer]):
            self._merge_layer(HOLDERS.sub("", layer), layers[layer])
        for name, tensor in copies.items():
            if not self.settings.is_set("ensure_weight_tying"):
                self._untie(name)
            self._replace(name, tensor)
        if self.placeless:
            raise self._misfit(f"there is no place for {name_tensors(self.placeless)}")

    def _merge_layer(self, layer: str, own: dict[str, Expression]) -> None:
        def take(*roles: str) -> list[Expression]:
            return [own.pop(role) for role in roles] if own.keys() >= {*roles} else []

        weight = f"{layer}.weight"
        if found := take("token_adapter.trainable_tokens_delta"):
            self._replace_tokens(layer, *found)
        if found := take("lora_embedding_A", "lora_embedding_B"):
            self._add(weight, self._matrix(layer, found[0], found[1], True), is_rounded=True)
            self._refuse_dora(layer)
        if found := take("lora_A.weight", "lora_B.weight"):
            norms = take("lora_magnitude_vector") if self.settings.is_set("use_dora") else [None]
            if not norms:
                raise self._misfit(f"use_dora is set, and {layer!r} has no lora_magnitude_vector")
            self._merge_factors(layer, found[0], found[1], norms[0])
            if found := take("lora_B.bias"):
                scale = self.settings.scale(layer)
                self._add(f"{layer}.bias", arithmetic("mul", cast(found[0], FLOAT32), scale))
        self.placeless += (f"{layer}.{role}" for role in own)

    def _merge_factors(
        self, layer: str, a: Expression, b: Expression, norms: Expression | None
    ) -> None:
        targeted = self._targeted_parameters(layer)
        # peft nests one wrapper for each of a module's parameters, so only the shapes tell which.
        fitting = [name for name, own in targeted.items() if _fits(own.shape, a.shape, b.shape)]
        if targeted and len(fitting) != 1:
            raise self._misfit(f"the factors of {layer!r} don't fit just one of its parameters")
        name = fitting[0] if fitting else f"{layer}.weight"
        key, parameter = name if fitting else layer, self._find(name)
        if parameter is None:
            self.placeless += (f"{layer}.lora_A.weight", f"{layer}.lora_B.weight")
        elif fitting and len(parameter.shape) == 3:
            self._refuse_dora(layer)
            self._add(name, self._stack(name, parameter, a, b), is_rounded=True)
        else:
            is_transposed = parameter.is_transposed
            if len(parameter.shape) != 2 or fitting:
                is_transposed = False
            elif is_transposed is None and len(set(parameter.shape)) == 2:
                is_transposed = parameter.shape[:1] != b.shape[:1]
            elif is_transposed is None:
                is_transposed = self.settings.is_set("fan_in_fan_out")
            delta = self._matrix(key, a, b, is_transposed)
            if is_transposed or len(parameter.parts) > 1:
                self._refuse_dora(layer)
            self._add(name, delta, bool(fitting), norms)

    def _refuse_dora(self, layer: str) -> None:
        """Each of its norms would take all the rows of a weight, where a block has only a few."""
        if self.settings.is_set("use_dora"):
            raise CheckpointError(
                f"{self.settings.source} sets use_dora, and DoRA is merged only into linear and "
                f"convolutional layers, not into {layer!r}. {USE_PEFT}"
            )

    def _matrix(self, key: str, a: Expression, b: Expression, is_transposed: bool) -> Expression:
        """A convolution's A has the kernel's axes too, and its B has them with a length of 1."""
        rank = self._rank(key, a, b, 1)
        (rows, *ones), (_, *columns) = b.shape, a.shape
        if ones[1:] != [1] * len(columns[1:]) or (is_transposed and len(columns) > 1):
            raise self._misfit(f"the factors of {key!r} are {list(a.shape)} and {list(b.shape)}")
        first, *others = contiguous_strides(a.shape, 1)
        if is_transposed:
            left = _view(a, (*columns, 1, rank), (1, 0, first))
            right = _view(b, (1, rows, rank), (0, rank, 1))
        else:
            left = _view(b, (rows, *[1] * len(columns), rank), (rank, *[0] * len(columns), 1))
            right = _view(a, (1, *columns, rank), (0, *others, first))
        return product(left, right, self.settings.scale(key))

    def _stack(self, name: str, parameter: Parameter, a: Expression, b: Expression) -> Expression:
        """A's rows are by expert and then by rank, and B's columns the other way round."""
        (experts, height, width), inputs, outputs = parameter.shape, a.shape[1], b.shape[0]
        rank, is_transposed = self._rank(name, a, b, experts), height == inputs
        if height == width:  # peft once took every stack for a transposed one
            is_transposed = bool(parameter.is_transposed)
            if parameter.is_transposed is None or (
                not is_transposed and self.settings.is_older_than(0, 19)
            ):
                raise CheckpointError(
                    f"{self.settings.source}: the experts in {name!r} are square, and nothing "
                    f"tells which of their axes the adapter took for the inputs. {USE_PEFT}"
                )
        of_a, of_b = (rank * inputs, 1, 1, inputs), (1, *[rank * experts] * 2, experts)
        if is_transposed:
            left = _view(a, (experts, inputs, 1, rank), of_a)
            right = _view(b, (experts, 1, outputs, rank), of_b)
        else:
            left = _view(b, (experts, outputs, 1, rank), of_b)
            right = _view(a, (experts, 1, inputs, rank), of_a)
        return product(left, right, self.settings.scale(name))

    def _rank(self, key: str, a: Expression, b: Expression, experts: int) -> int:
        rank = self.settings.rank(key)
        is_valid = len(a.shape) == len(b.shape) > 1 and a.nbytes and b.nbytes and rank % 1 == 0
        if not (is_valid and a.shape[0] == b.shape[1] == rank * experts):
            raise CheckpointError(
                f"{self.settings.source} gives {key!r} the rank {rank:g}, but its factors are "
                f"{list(a.shape)} and {list(b.shape)}. Use the config that was saved with them."
            )
        if not a.dtype.kind == b.dtype.kind == "float":
            raise self._misfit(f"the factors of {key!r} are {a.dtype} and {b.dtype}")
        return int(rank)

    def _add(
        self,
        name: str,
        delta: Expression,
        is_rounded: bool = False,
        norms: Expression | None = None,
    ) -> None:
        """peft rounds some kinds of delta to the weight's dtype first."""
        for stored, own in self._parts(name, delta):
            weight = self.tensors[stored]
            if weight.dtype.kind != "float":
                raise self._misfit(f"{stored!r} is {weight.dtype}")
            if is_rounded:
                total = arithmetic("add", weight, cast(own, weight.dtype))
            else:
                wide = weight.dtype if weight.dtype.itemsize > FLOAT32.itemsize else FLOAT32
                total = operate("add", wide, (weight, own))
            if norms is not None:
                if prod(norms.shape) != own.shape[0] or norms.dtype.kind != "float":
                    raise self._misfit(f"the magnitudes of {name!r} are {list(norms.shape)}")
                total = rescaled(total, _view(norms, own.shape[:1], (1,)))
            self.tensors[stored] = cast(total, weight.dtype)
            if self._tie(name):
                self.tied_changes.add(name)

    def _replace(self, name: str, tensor: Expression) -> None:
        for stored, own in self._parts(name, tensor, may_resize=True):
            dtype = self.tensors[stored].dtype
            if own.dtype is not dtype and not own.dtype.kind == dtype.kind != "raw":
                raise self._misfit(f"{stored!r} is {dtype}, and the adapter's is {own.dtype}")
            self.tensors[stored] = cast(own, dtype)

    def _replace_tokens(self, layer: str, rows: Expression) -> None:
        name, indices = f"{layer}.weight", self.settings.token_indices(layer)
        parameter = self._find(name)
        if parameter is None or len(parameter.parts) != 1:
            self.placeless.append(f"{layer}.token_adapter.trainable_tokens_delta")
            return
        table = self.tensors[parameter.parts[0].name]
        if not (
            isinstance(indices, list)
            and all(type(index) is int and 0 <= index < table.shape[0] for index in indices)
            and rows.shape == (len(indices), *table.shape[1:])
            and rows.dtype.kind == table.dtype.kind == "float"
        ):
            raise self._misfit(f"trainable_token_indices don't fit {name!r}, {list(table.shape)}")
        runs, start = [], 0
        for index, row in sorted({index: row for row, index in enumerate(indices)}.items()):
            new = cast(narrow(rows, 0, row, row + 1), table.dtype)
            runs += [narrow(table, 0, start, index), new]
            start = index + 1
        self._replace(name, concatenate([*runs, narrow(table, 0, start, table.shape[0])], 0))

    def _parts(
        self, name: str, value: Expression, may_resize: bool = False
    ) -> Iterator[tuple[str, Expression]]:
        """The stored tensors of a parameter, and those tied to it, with their boxes of `value`."""
        parameter = self._find(name)
        if parameter is None:
            self.placeless.append(name)
            return
        if parameter.obstacle:
            raise CheckpointError(
                f"{self.settings.source} changes {name!r}, which transformers makes from the "
                f"stored tensors with {parameter.obstacle}. {USE_PEFT}"
            )
        first = self.tensors[parameter.parts[0].name]
        is_whole = len(parameter.parts) == 1 and len(first.shape) == len(parameter.shape)
        shape, free = first.shape if is_whole else parameter.shape, int(may_resize and is_whole)
        if (len(shape), shape[free:]) != (len(value.shape), value.shape[free:]):
            raise self._misfit(f"{name!r} is {list(shape)}, and the adapter's {list(value.shape)}")
        if is_whole:
            names = self._tie(name).values() or [parameter.parts[0].name]
            yield from ((stored, value) for stored in names if stored in self.tensors)
            return
        for stored, origin in parameter.parts:
            own = self.tensors[stored].shape
            box = crop(value, box_at(origin, (*[1] * (len(origin) - len(own)), *own)))
            yield stored, select(box, Geometry(own, contiguous_strides(own, 1), 0))

    def _find(self, name: str) -> Parameter | None:
        """An adapter has the names of its day's model: today's, or those of the file."""
        known, renamed = self.skeleton.parameters, self.skeleton.rename(name)
        if name in known or (renamed in known and name not in self.tensors):
            return known.get(name) or known[renamed]
        names = (name, renamed, *self._tie(name).values())
        stored = next((each for each in names if each in self.tensors), None)
        if stored is None:
            return None
        shape = self.tensors[stored].shape
        return Parameter(shape, (Part(stored, (0,) * len(shape)),))

    def _targeted_parameters(self, layer: str) -> dict[str, Parameter]:
        if not self.settings.is_set("target_parameters"):
            return {}
        names = self.skeleton.parameters or self.tensors
        inside = (n for n in names if n.startswith(layer) and n.rpartition(".")[0] == layer)
        found = {name: self._find(name) for name in inside if self.settings.targets_parameter(name)}
        return {name: parameter for name, parameter in found.items() if parameter}

    def _tie(self, name: str) -> Mapping[str, str]:
        names = {name, self.skeleton.rename(name)}
        return next((t for t in self.skeleton.ties if not names.isdisjoint([*t, *t.values()])), {})

    def _untie(self, name: str) -> None:
        """A trained copy stands alone, so what was tied to it must now be stored too."""
        tie = self._tie(name)
        stored = [each for each in tie.values() if each in self.tensors]
        if not stored:
            return
        if len(tie) > 2 or len(self.skeleton.ties) > 1:
            raise CheckpointError(
                f"{self.settings.source} holds a copy of {name!r}, and the model's config can't "
                f"untie just that one of {name_tensors(tie)}. {USE_PEFT}"
            )
        shared, parameters = self.tensors[stored[0]], dict(self.skeleton.parameters)
        for member, own in tie.items():
            self.tensors.setdefault(own, shared)
            parameters[member] = Parameter(shared.shape, (Part(own, (0,) * len(shared.shape)),))
        self.skeleton, self.is_untied = Skeleton(parameters, (), self.skeleton.rename), True

    def _misfit(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"{self.settings.source.rpartition('/')[0]} does not fit {self.source}: {fault}. Pass "
            "the model that the adapter was trained on. If only its names differ, pass its config "
            "with --config and install transformers 5, or use --rename."
        )


def _fits(shape: Shape, a: Shape, b: Shape) -> bool:
    return len(shape) in (2, 3) and sorted(shape[-2:]) == sorted((*a[1:], *b[:1]))


def _view(factor: Expression, shape: Shape, strides: Shape) -> Expression:
    return cast(select(factor, Geometry(shape, strides, 0)), FLOAT32)
