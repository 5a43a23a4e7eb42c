"""What peft knows of a PeftModel, or of another model that holds its layers."""

from __future__ import annotations

import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import peft
import torch
from torch import nn

from lazyload.core.expression import Expression
from lazyload.core.patches import Patch
from lazyload.core.text import log
from lazyload.errors import CheckpointError
from lazyload.frameworks import conventions, framework_of, initial
from lazyload.frameworks.base import Framework, Mapped, Origin, Published, Tensors, renamed
from lazyload.frameworks.conversions import convert_lazily
from lazyload.frameworks.initial import Blanks, Values
from lazyload.frameworks.private_api import PrivateApi
from lazyload.frameworks.wrappers import in_torch_wrapper, plain_names, stand_in
from lazyload.layouts.huggingface.files import ADAPTER

_NAMES = {
    "peft.tuners.tuners_utils:BaseTunerLayer.adapter_layer_names": (),
    "peft.utils.other:AuxiliaryTrainingWrapper": (),
    "peft.tuners.lora:LoraLayer.reset_lora_parameters": ("adapter_name", "init_lora_weights"),
}
_WRAPPERS = ("PeftModel", "BaseTuner", "BaseTunerLayer", "AuxiliaryTrainingWrapper")
_ADAPTER_STATE = Patch(peft.peft_model, "get_peft_model_state_dict")
_CHILDREN = ("base_model", "model", "base_layer", "token_adapter", "original_module")
_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
# peft saves a resized embedding with all that its wrapper holds, and passes over that in a load.
_SAVED_TWICE = re.compile(r"(.+)\.(modules_to_save|token_adapter)\.\w+$")
_DERIVED = re.compile(r"\.(lora_magnitude_vector|trainable_tokens_delta)\.")
# The ways to initialise LoRA that neither read nor change the base's weights.
_INDEPENDENT = (True, False, "gaussian", "eva", "orthogonal", "nora")
# A difference in these changes the model's results, but none of its names or shapes.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
_NOT_LOADED = (
    "The adapter %r has a saved one's config, but new weights. For trained ones, call load_into "
    "with its folder too. PeftModel.from_pretrained loses them on the meta device."
)


class Peft(Framework):
    name = "peft"
    apis = (PrivateApi("0.17", "1", "0.22", _NAMES),)

    def check(self) -> None:
        super().check()
        if type(self._base) is not Framework:
            self._base.check()

    def map_saved(self, saved: Mapping[str, Expression], origin: Origin) -> Mapped:
        """The base and the adapter come in a call each. A whole state dict is taken as it is."""
        added = self.state.keys() - self._base_names.keys()
        if added & saved.keys():
            return Mapped(dict(saved))
        if any(layer.merged for _, layer in self._layers()):
            raise CheckpointError(
                f"{origin.name} can't be loaded while the model's adapter is merged into its base. "
                "The model is unchanged. Call unmerge_adapter() first."
            )
        marks = {name for _, layer in self._layers() for name in layer.adapter_layer_names}
        if any(marks.intersection(n.split(".")) or n == "prompt_embeddings" for n in saved):
            return self._map_adapter(saved, origin)
        return self._map_base(renamed(saved, self._base_names), origin, added)

    def initial_values(self, blanks: Blanks, stored: Callable[[str], Any], seed: int) -> Values:
        left = dict(blanks)
        for adapter, config in self.model.peft_config.items():
            if config.inference_mode and any(f".lora_A.{adapter}." in name for name in blanks):
                log.warning(_NOT_LOADED, adapter)
        for prefix, layer in self._layers():
            names = [n for n in left if n.startswith(f"{prefix}.lora_")]
            if names and _is_a(layer, "LoraLayer"):
                own = {name[len(prefix) + 1 :]: left.pop(name) for name in names}
                reset = partial(self._reset_lora, layer, own, lambda: stored(self._weight(layer)))  # noqa: B023
                for name, values in initial.made_by(reset, layer, own, seed, prefix).items():
                    yield f"{prefix}.{name}", values
        # A copy of a module gets the values of its original, and a tie has them under one name.
        base, wanted = self._base.model, {}
        known = {*self._base.state, *dict(base.named_buffers(remove_duplicate=False))}
        for name in left:
            if (source := self._plain(_COPY.sub("", name))) in known:
                wanted[name] = self._ties.get(source, [source])[0]
        if type(self._base) is not Framework:
            own = {source: left[name] for name, source in wanted.items()}
            for source, values in self._base.initial_values(own, stored, seed):
                yield from ((name, values) for name in wanted if wanted[name] == source)

    def publish(
        self, tensors: dict[str, torch.Tensor], ties: Mapping[str, str], folder: Path
    ) -> Published:
        """peft picks each adapter's tensors, and then gets none of them to write."""
        models, model = {}, self.model
        # It goes by its modules' names, which must be plain too. For a prompt, it runs the model.
        is_prompt = model.active_peft_config.is_prompt_learning
        if not is_prompt and any(map(in_torch_wrapper, model.modules())):
            model = stand_in(model)

        def take(
            pick: Callable[..., Any], *arguments: Any, adapter_name: str, **options: Any
        ) -> Any:
            place = "" if adapter_name == "default" else adapter_name
            models[place] = pick(*arguments, adapter_name=adapter_name, **options)
            return {}

        with _ADAPTER_STATE.applied(take):
            model.save_pretrained(str(folder), state_dict=tensors, safe_serialization=True)
        for place in models:
            (folder / place / f"{ADAPTER}.safetensors").unlink()
        return Published(ADAPTER, models)

    @cached_property
    def _base(self) -> Framework:
        model = stand_in(self.model, _in_peft_wrapper)
        return framework_of(model) or Framework(model)

    @cached_property
    def _plain(self) -> Callable[[str], str]:
        return plain_names(self.model, _in_peft_wrapper)

    @cached_property
    def _base_names(self) -> dict[str, str]:
        """For the names of the base's tensors in this model, those that the base gives them."""
        return {name: own for name in self.state if (own := self._plain(name)) in self._base.state}

    @cached_property
    def _ties(self) -> dict[str, list[str]]:
        """For each of the base's names, all those of its tensor."""
        state = self._base.state
        groups: dict[int, list[str]] = {}
        firsts = {target: source for source, target in conventions.declared_ties(self._base.model)}
        for name in state:
            group = groups.setdefault(id(state.get(firsts.get(name, name), state[name])), [])
            group.append(name)
        return {name: group for group in groups.values() for name in group}

    @cached_property
    def _copying(self) -> set[str]:
        return {n for n, m in self.model.named_modules() if _is_a(m, "AuxiliaryTrainingWrapper")}

    def _layers(self) -> Iterator[tuple[str, Any]]:
        return ((n, m) for n, m in self.model.named_modules() if _is_a(m, "BaseTunerLayer"))

    def _weight(self, layer: Any) -> str:
        return next(n for n, t in self.state.items() if t is layer.get_base_layer().weight)

    def _map_base(self, saved: Mapping[str, Expression], origin: Origin, added: set[str]) -> Mapped:
        self._check_independent(origin)
        base = self._base.map_saved(saved, origin)
        sources = dict(self._base_names)
        for name in added:
            tie = self._ties.get(self._plain(_COPY.sub("", name)), ())
            if found := [own for own in (self._plain(_COPY.sub("", name)), *tie) if own in tie]:
                sources[name] = next((own for own in found if own in base.tensors), found[0])
        tensors = {n: t for n, t in base.tensors.items() if n not in self._base.state}
        tensors.update({n: base.tensors[own] for n, own in sources.items() if own in base.tensors})
        excused, new, growing = (
            {name for name, own in sources.items() if own in names}
            for names in (set(base.excused), set(base.new), set(base.growing))
        )
        adapter = added - sources.keys()
        derived = list(filter(_DERIVED.search, adapter))
        excused, new = excused | adapter, new | adapter
        originals = {own: name for name, own in self._base_names.items()}
        copies = {name: originals[sources[name]] for name in added & tensors.keys()}
        return Mapped(tensors, excused, new, growing, base.head, "base", derived, copies)

    def _check_independent(self, origin: Origin) -> None:
        for config in self.model.peft_config.values():
            how = getattr(config, "init_lora_weights", True)
            is_free = (how.lower() if isinstance(how, str) else how) in _INDEPENDENT
            if not is_free or getattr(config, "layer_replication", None):
                setting = "layer_replication" if is_free else f"init_lora_weights={how!r}"
                raise CheckpointError(
                    f"{origin.name} holds a base model, and {setting} has worked on the weights "
                    "that it would replace. The model is unchanged. Load the base before the "
                    "adapter is added."
                )

    def _map_adapter(self, saved: Mapping[str, Expression], origin: Origin) -> Mapped:
        adapters = [name for _, layer in self._layers() for name in layer.active_adapters]
        adapter = adapters[0] if adapters else self.model.active_adapter
        config, settings = self.model.peft_config[adapter], origin.settings("adapter_config.json")
        for key in _SCALING:
            if key in settings and (settings[key] or 0) != (getattr(config, key, None) or 0):
                raise CheckpointError(
                    f"{origin.name} was trained with {key}={settings[key]!r}, but the model's "
                    f"adapter has {getattr(config, key, None)!r}. The model is unchanged. Build it "
                    "from PeftConfig.from_pretrained of that folder."
                )
        try:
            tensors: Tensors = convert_lazily(partial(self._loaded_by_peft, adapter), saved, origin)
        except KeyError as error:
            raise CheckpointError(
                f"{origin.name} lacks {error}, which the model's adapter has. The model is "
                "unchanged. Build it from PeftConfig.from_pretrained of that folder."
            ) from None
        for name in tensors.keys() - self.state.keys():
            if (twin := _SAVED_TWICE.match(name)) and twin[1] in self._copying:
                del tensors[name]
        own = tuple(
            f"{name}.{adapter}."
            for name, module in self.model.named_modules(remove_duplicate=False)
            if isinstance(module, (nn.ModuleDict, nn.ParameterDict)) or _is_a(module, "BufferDict")
        )
        excused = [n for n in self.state if n in self._base_names or not f"{n}.".startswith(own)]
        return Mapped(tensors, excused, part="adapter")

    def _loaded_by_peft(self, adapter: str, saved: dict[str, Any]) -> dict[str, Any]:
        """What peft would hand to `load_state_dict`, of the model or of a part."""
        found: dict[str, Any] = {}

        def take(prefix: str, state: Mapping[str, Any], *_: Any, **__: Any) -> None:
            for key, tensor in state.items():
                for earlier in [n for n, t in found.items() if t is tensor and n not in self.state]:
                    del found[earlier]
                found[f"{prefix}.{key}".lstrip(".")] = tensor

        for prefix, module in self.model.named_modules():
            vars(module)["load_state_dict"] = partial(take, prefix)
        peft.set_peft_model_state_dict(self.model, saved, adapter)
        return found

    def _reset_lora(self, layer: Any, blanks: Blanks, read_weight: Callable[[], Any]) -> None:
        for adapter in {name.split(".")[1] for name in blanks}:
            config = self.model.peft_config[adapter]
            how = config.init_lora_weights
            for table in (layer.lora_A, layer.lora_B):
                if adapter in table:
                    table[adapter].reset_parameters()
            for table in (layer.lora_embedding_A, layer.lora_embedding_B):
                if adapter in table:
                    table[adapter].normal_()
            if how in ("orthogonal", "nora"):
                getattr(layer, f"{how}_init")(adapter)
            else:
                layer.reset_lora_parameters(adapter, how == "eva" or how)
            if adapter in layer.lora_magnitude_vector:  # DoRA's starts as the norm of the weight
                base = layer.get_base_layer()
                blank, base.weight = base.weight, nn.Parameter(read_weight(), False)
                layer.lora_variant[adapter].init(layer, adapter_name=adapter, config=config)
                base.weight = blank


def _is_a(module: object, *names: str) -> bool:
    """By name, so that this file can be imported beside a peft that `check` will turn down."""
    return any(
        b.__name__ in names and b.__module__.startswith("peft.") for b in type(module).__mro__
    )


def _in_peft_wrapper(module: Any) -> tuple[str, nn.Module] | None:
    if not _is_a(module, *_WRAPPERS):
        return None
    children = dict(module.named_children())
    return next(((name, children[name]) for name in _CHILDREN if name in children), None)
