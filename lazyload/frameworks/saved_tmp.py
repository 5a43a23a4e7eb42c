from __future__ import annotations

import copy
import inspect
import json
import re
from typing import Any, Mapping, NamedTuple

import torch


class Published(NamedTuple):
    """The weights that `save_pretrained` would write."""

    stem: str
    models: Mapping[str, Mapping[str, torch.Tensor]]  # by subfolder
    max_shard_size: int | str | None = None
    index_metadata: Mapping[str, Any] = {}


def default_of(function, name):
    return inspect.signature(function).parameters[name].default


def saved_state(self):
    quantizer = getattr(self.model, "hf_quantizer", None) if self.name != "peft" else None
    if quantizer is None:
        return None, {}
    if self.name == "diffusers":
        return quantizer.get_state_dict_and_metadata(
            self.model.state_dict(), safe_serialization=True
        )
    return quantizer.get_state_dict_and_metadata(self.model)


def kept_wide(self, dtype):
    model = self.model
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    plain = getattr(model, "_keep_in_fp32_modules", None) or ()
    return [*strict, *(plain if dtype == "float16" or self.name == "diffusers" else ())]


def publish(self, tensors, ties, folder):
    return globals()[f"_{self.name}"](self.model, tensors, ties, folder)


def _transformers(model, tensors, ties, folder):
    from transformers import modeling_utils
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.copy(model.config)
    config.dtype = str(model.dtype).rpartition(".")[2]
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if getattr(model, "_hf_peft_config_loaded", False):
        (active,) = model.active_adapters()
        model.peft_config[active].save_pretrained(folder)
        own = model.get_adapter_state_dict(state_dict=tensors)
        return Published(
            "adapter_model", {"": {f"base_model.model.{k}": t for k, t in own.items()}}
        )
    config.save_pretrained(folder)
    left_out = set(model._keys_to_ignore_on_save or ())
    patterns = modeling_utils._get_tied_weight_keys(model)
    for group in ties:
        names = sorted(set(group) - left_out)
        left_out.update(
            [n for n in names if any(re.search(p, n) for p in patterns)][: len(names) - 1]
        )
    kept = {name: tensor for name, tensor in tensors.items() if name not in left_out}
    saved = modeling_utils.revert_weight_conversion(model, kept)
    size = default_of(modeling_utils.PreTrainedModel.save_pretrained, "max_shard_size")
    return Published("model", {"": saved}, size, {"total_parameters": model.num_parameters()})


def _diffusers(model, tensors, ties, folder):
    from diffusers import ModelMixin

    model.save_config(folder)
    path = folder / model.config_name
    config = json.loads(path.read_text())
    config["_class_name"] = config["_class_name"].removeprefix("FSDP")
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    return Published(
        "diffusion_pytorch_model",
        {"": tensors},
        default_of(ModelMixin.save_pretrained, "max_shard_size"),
    )


def _peft(model, tensors, ties, folder):
    from unittest import mock

    from peft import peft_model

    models = {}
    original = peft_model.get_peft_model_state_dict

    def take(*args, adapter_name, **kwargs):
        models["" if adapter_name == "default" else adapter_name] = original(
            *args, adapter_name=adapter_name, **kwargs
        )
        return {}

    with mock.patch.object(peft_model, "get_peft_model_state_dict", take):
        model.save_pretrained(str(folder), state_dict=tensors)
    for name in models:
        (folder / name / "adapter_model.safetensors").unlink()
    return Published("adapter_model", models)
