"""The tensors that a rank can give, once cast and quantized. A destination chooses among them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Dict, Mapping, NamedTuple

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression, cast
from lazyload.core.manifest import Shape
from lazyload.quantization.compressed import CompressedScheme
from lazyload.quantization.glm import GlmScheme
from lazyload.quantization.scheme import Scheme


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

    @property
    def is_compressed(self) -> bool:
        """Whether it is a compressed-tensors model, which only a folder can hold."""
        return isinstance(self.scheme, CompressedScheme)


class TensorSpec(NamedTuple):
    """Tied names share one, which has the first of them."""

    name: str
    tensor: Expression

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


TensorSpecs = Dict[str, TensorSpec]


def make_specs(
    source: str, tensors: Mapping[str, Expression], target: Target, is_linear: Callable[[str], bool]
) -> TensorSpecs:
    if target.dtype or target.scheme:
        tensors = _transformed(source, tensors, target, is_linear)
    specs: TensorSpecs = {}
    first_names: dict[Expression, str] = {}
    for name, tensor in tensors.items():
        first = first_names.setdefault(tensor, name) if tensor.nbytes else name
        specs[name] = TensorSpec(name, tensor) if first is name else specs[first]
    return specs


def distinct(specs: TensorSpecs) -> list[TensorSpec]:
    return [spec for name, spec in specs.items() if spec.name == name]


def distinct_bytes(specs: TensorSpecs) -> int:
    return sum([spec.tensor.nbytes for spec in distinct(specs)])


def _transformed(
    source: str, tensors: Mapping[str, Expression], target: Target, is_linear: Callable[[str], bool]
) -> dict[str, Expression]:
    scheme, dtype = target.scheme, target.dtype
    linear = scheme.select(source, tensors, is_linear) if isinstance(scheme, GlmScheme) else ()
    results: dict[str, Expression] = {}
    for name, tensor in tensors.items():
        if dtype and tensor.dtype.kind == "float" and name not in target.spared:
            tensor = cast(tensor, dtype)
        if scheme and name in linear:
            results.update(scheme.apply(name, tensor))
        else:
            results[name] = tensor
    return results
