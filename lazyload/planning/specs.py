"""The tensors that a rank can give, once cast and quantized. A destination chooses among them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Callable, Dict, Mapping, NamedTuple

from lazyload.core.dtypes import DType
from lazyload.core.manifest import Shape, Tensor
from lazyload.planning.quantization import Scheme, stored_scales

_new = tuple.__new__  # skips a named tuple's own constructor, which is Python code


@dataclass(frozen=True)
class Target:
    """What the weights are to become."""

    world_size: int | None = None
    dtype: DType | None = None
    scheme: Scheme | None = None
    spared: frozenset[str] = frozenset()  # the names that are not cast

    @property
    def quantize(self) -> str | None:
        return self.scheme.name if self.scheme else None


class Quantizing(NamedTuple):
    """How a stored weight becomes several results."""

    name: str
    scheme: Scheme
    dtype: DType  # what it is cast to first
    results: tuple[str, ...]


class TensorSpec(NamedTuple):
    """Tied names share one, which has the first of them."""

    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    tensor: Tensor
    quantizing: Quantizing | None = None


TensorSpecs = Dict[str, TensorSpec]


def make_specs(
    source: str, tensors: Mapping[str, Tensor], target: Target, is_linear: Callable[[str], bool]
) -> TensorSpecs:
    scheme, cast = target.scheme, target.dtype
    linear = scheme.select(source, tensors, is_linear) if scheme else ()
    uncast = stored_scales(tensors) | target.spared if cast else ()
    specs: TensorSpecs = {}
    plain_names: dict[Tensor, str] = {}
    quantized_names: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        dtype, shape, nbytes = tensor[:3]
        if cast and dtype.kind == "float" and name not in uncast:
            dtype, nbytes = cast, prod(shape) * cast.itemsize
        if scheme and name in linear:
            made = _quantized(quantized_names.setdefault(tensor, name), tensor, dtype, scheme)
            for (result, _, _), spec in zip(scheme.results(name, shape), made):
                specs[result] = specs.get(spec.name, spec)
            continue
        first = plain_names.setdefault(tensor, name) if nbytes else name
        if first is name:
            specs[name] = _new(TensorSpec, (name, dtype, shape, nbytes, tensor, None))
        else:
            specs[name] = specs[first]
    return specs


def distinct(specs: TensorSpecs) -> list[TensorSpec]:
    return [spec for name, spec in specs.items() if spec.name == name]


def distinct_bytes(specs: TensorSpecs) -> int:
    return sum([spec.nbytes for spec in distinct(specs)])


def _quantized(name: str, tensor: Tensor, dtype: DType, scheme: Scheme) -> list[TensorSpec]:
    results = scheme.results(name, tensor.shape)
    how = Quantizing(name, scheme, dtype, tuple(result for result, _, _ in results))
    return [
        TensorSpec(n, d, shape, prod(shape) * d.itemsize, tensor, how) for n, d, shape in results
    ]
