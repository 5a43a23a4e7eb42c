"""Gives a checkpoint's tensors the model's names: through its wrappers, as its framework would."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Callable, Collection, Mapping
from weakref import WeakKeyDictionary

import torch
from torch import nn

from lazyload.core.expression import join
from lazyload.errors import CheckpointError, UsageError
from lazyload.frameworks import frameworks_in
from lazyload.frameworks.base import Computed, Framework, Mapped, Origin, count_fitting, renamed
from lazyload.frameworks.wrappers import plain_names, stand_in
from lazyload.model.extra_state import EXTRA_STATE
from lazyload.model.tensors import ModelTensor, saved_prefix
from lazyload.planning.specs import Target, TensorSpecs, make_specs
from lazyload.runtime import devices
from lazyload.runtime.dtensor import local_tensor

# These parts of a stored name can only be a wrapper's, unlike `module.`.
WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
# The tensors that an adapter has filled, by module. A base that is loaded later leaves them.
_from_adapter: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@dataclass
class Translation:
    """By the names of the model's state dict. See `Mapped`."""

    specs: TensorSpecs
    computed: dict[str, Computed] = field(default_factory=dict)  # their specs have only a shape
    excused: set[str] = field(default_factory=set)
    new: set[str] = field(default_factory=set)
    growing: set[str] = field(default_factory=set)
    derived: set[str] = field(default_factory=set)
    head: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)  # copies that lose values of their own
    of_adapter: set[str] = field(default_factory=set)
    own_name: Callable[[str], str] = str  # for any other stored name, such as a module's


class Names:
    """A model's names, with and without its wrappers."""

    def __init__(self, model: nn.Module, rewriting: tuple[str, ...], emptied: set[int]) -> None:
        """`rewriting` has the prefixes under which the model's own code may take other names."""
        self._model, self._rewriting, self.plain = model, rewriting, plain_names(model)
        self._emptied = emptied
        self.obstacle = ""  # why a framework can't be asked

    @cached_property
    def frameworks(self) -> list[tuple[str, Framework]]:
        """Each on a stand-in, with the plain prefix of its names."""
        found = []
        for prefix, real in frameworks_in(self._model):
            try:
                real.check()
                found.append((self.plain(prefix), type(real)(stand_in(real.model))))
            except UsageError as error:
                self.obstacle = f"{error} Until then, the model is filled as any module is."
        return found

    def translate(
        self, named: Mapping[str, ModelTensor], specs: TensorSpecs, origin: Origin
    ) -> Translation:
        is_exact = specs.keys() <= named.keys() and (
            len(specs) == len(named) or {named[name] for name in specs} == {*named.values()}
        )
        if is_exact and not (origin.is_published and self.frameworks):
            return Translation(specs)
        own = {self.plain(name): name for name in named}
        state = {plain: named[name].tensor for plain, name in own.items()}
        readings = [(read, self._map(read, specs, origin)) for read in self._readings(specs, named)]
        read, (tensors, parts) = max(readings, key=lambda each: count_fitting(each[1][0], state))

        result = Translation({}, own_name=lambda name: self._wrapped(read(name)))
        for prefix, mapped in parts:
            for key in ("excused", "new", "growing", "derived"):
                getattr(result, key).update(_own(own, prefix, getattr(mapped, key)))
            result.head += [prefix + name for name in mapped.head]
            if mapped.part == "adapter":
                result.of_adapter.update(_own(own, prefix, mapped.tensors))
            elif mapped.part == "base":
                start = self._wrapped(prefix)
                kept = {n for n in named if n.startswith(start) and _is_kept(named[n])}
                for name, source in mapped.copies.items():
                    name, original = own[prefix + name], state[prefix + source]
                    if name in kept or self._is_blank(named[name].tensor):
                        continue
                    if self._is_blank(original):  # so peft itself has loaded an adapter
                        kept.add(name)
                    elif _differ(named[name].tensor, original):
                        result.replaced.append(name)
                result.excused |= kept
                result.derived -= kept
                tensors = {name: t for name, t in tensors.items() if own.get(name) not in kept}
        stored = {read(name): name for name in specs}
        names = {n: own.get(n) or self._unmatched(n, stored.get(n, n), named) for n in tensors}
        expressions = renamed(tensors, names)
        for name, tensor in expressions.items():
            if isinstance(tensor, Computed):
                result.computed[name] = tensor
                expressions[name] = _placeholder(name, tensor, specs)
        result.specs = make_specs(origin.name, expressions, Target(), bool)
        return result

    def _is_blank(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or id(tensor) in self._emptied

    def _readings(self, specs: TensorSpecs, named: Collection[str]) -> list[Callable[[str], str]]:
        """From a stored name to a plain one. A wrapped model's file may have been saved so too."""

        def bare(name: str) -> str:
            return name if name in named and self.plain(name) == name else without_wrappers(name)

        def unwrapped(name: str) -> str:
            if name in named:
                return self.plain(name)
            name = bare(name)
            return name[len("module.") :] if name.startswith("module.") else name

        if not without_wrappers(self._wrapped("")):
            return [lambda name: self.plain(name) if name in named else bare(name)]
        if all(name in named for name in specs):
            return [unwrapped]
        return [bare, unwrapped] if any(bare(n) != unwrapped(n) for n in specs) else [bare]

    def _map(
        self, read: Callable[[str], str], specs: TensorSpecs, origin: Origin
    ) -> tuple[dict[str, Any], list[tuple[str, Mapped]]]:
        tensors: dict[str, Any] = {name: spec.tensor for name, spec in specs.items()}
        tensors, parts = renamed(tensors, {name: read(name) for name in tensors}), []
        for prefix, framework in self.frameworks:
            names = [name for name in tensors if name.startswith(prefix)]
            mapped = framework.map_saved({n[len(prefix) :]: tensors.pop(n) for n in names}, origin)
            tensors.update({prefix + name: tensor for name, tensor in mapped.tensors.items()})
            parts.append((prefix, mapped))
        return tensors, parts

    def _unmatched(self, plain: str, stored: str, named: Collection[str]) -> str:
        """It is reported under its stored name, unless the model's own code may want it."""
        own = self._wrapped(plain)
        is_wanted = own.startswith(self._rewriting) or EXTRA_STATE in own
        return own if is_wanted or stored in named else stored

    def _wrapped(self, plain: str) -> str:
        prefix = plain
        while (prefix := prefix[: prefix.rfind(".") + 1]) not in self._prefixes:
            prefix = prefix[:-1]
        return self._prefixes[prefix] + plain[len(prefix) :]

    @cached_property
    def _prefixes(self) -> dict[str, str]:
        """A wrapper and the module inside it have one plain prefix, and the inner comes later."""
        modules = self._model.named_modules(remove_duplicate=False)
        return {self.plain(name and f"{name}."): saved_prefix(name) for name, _ in modules}


def without_wrappers(name: str) -> str:
    for wrapper in WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def remember_adapter(entries: Collection[ModelTensor]) -> None:
    for entry in entries:
        for module, key in entry.holders:
            _from_adapter.setdefault(module, set()).add(key)


def _is_kept(entry: ModelTensor) -> bool:
    is_filled = any(key in _from_adapter.get(module, ()) for module, key in entry.holders)
    return is_filled and not entry.tensor.is_meta


def _differ(*pair: torch.Tensor) -> bool:
    first, second = map(local_tensor, pair)
    return not torch.equal(first, second.to(first.device, first.dtype))


def _own(own: Mapping[str, str], prefix: str, names: Collection[str]) -> list[str]:
    return [own[prefix + name] for name in names if prefix + name in own]


def _placeholder(name: str, tensor: Computed, specs: TensorSpecs) -> Any:
    dtype = devices.dtype_of(tensor.dtype)
    if dtype is None:
        raise CheckpointError(f"{name!r} is converted to {tensor.dtype}, which can't be loaded.")
    return join(next(iter(specs.values())).tensor._replace(dtype=dtype), tensor.shape, [])
