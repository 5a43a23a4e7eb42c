"""How a part of a model shows that it is not the whole."""

from __future__ import annotations

import json
import re
from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.core.manifest import Shape
from lazyload.core.text import name_tensors
from lazyload.errors import CheckpointError, NeedsKey, damaged
from lazyload.formats.opaque import attributes
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.unpickler import is_shape

SHARDING_INFO = "DCP_SHARDING_INFO"
AS_STORED = 'key="" gives it as it is stored'
FEW_EMPTY = 7  # so many prove nothing, unless they are called weights
_TOWER = re.compile(r"vision|visual|audio")  # the settings describe the language model
# How a tensor's name ends, an axis, and the setting that gives the length of that axis.
_SIZES = (
    (("embed_tokens.weight", "lm_head.weight", "wte.weight"), 0, "vocab_size"),
    ((".mlp.down_proj.weight", ".self_attn.o_proj.weight"), 0, "hidden_size"),
    ((".mlp.down_proj.weight",), 1, "intermediate_size"),
    ((".self_attn.o_proj.weight",), 1, "num_attention_heads * head_dim"),
)


def refuse_placeholders(name: str, tensors: Mapping[str, Expression]) -> None:
    """A model may hold an empty buffer or bias, and a pruned one a layer of no width."""
    empty = {key: t for key, t in tensors.items() if not t.nbytes}
    if not empty or any(len(tensor.shape) > 1 for tensor in empty.values()):
        return
    floats = [key for key, tensor in empty.items() if tensor.dtype.kind == "float"]
    # A quantized layer may keep an empty `weight` beside its codes.
    filled = {key.rpartition(".")[0] for key, t in tensors.items() if len(t.shape) > 1}
    weights = [k for k in floats if k.endswith("weight") and k.rpartition(".")[0] not in filled]
    if weights or len(floats) > max(len(tensors) // 2, FEW_EMPTY):
        raise NeedsKey(
            f"{name} holds only empty placeholders for {name_tensors(weights or floats)}, as "
            "ZeRO-3 leaves them when a model is saved without being gathered. Pass DeepSpeed's "
            "step folder, whose *_optim_states.pt files hold the values, or save the model again "
            f"with stage3_gather_16bit_weights_on_model_save. {AS_STORED}."
        )


def saved_offsets(file: TensorFile) -> dict[str, Shape]:
    """Where each tensor of a distributed checkpoint's safetensors file begins in the whole."""
    try:
        entries = json.loads((file.annotations or {}).get(SHARDING_INFO, "{}"))
        offsets = {name: tuple(entry["saved_offsets"]) for name, entry in entries.items()}
        if all(map(is_shape, offsets.values())):
            return offsets
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        pass
    raise damaged(file.source.name, f"its {SHARDING_INFO} is invalid")


def refuse_slices(file: TensorFile) -> None:
    if file.annotations and any(map(any, saved_offsets(file).values())):
        raise one_ranks_slices(file.source.name)


def one_ranks_slices(name: str) -> NeedsKey:
    return NeedsKey(
        f"{name} holds one rank's slices of a distributed checkpoint ({SHARDING_INFO}). Pass its "
        f"folder, with every rank's shard-* files. {AS_STORED}."
    )


def not_the_whole(name: str) -> NeedsKey:
    return NeedsKey(
        f"{name} holds one rank's slices, and the other ranks' files hold the rest. Pass its "
        f"folder. {AS_STORED}."
    )


def check_last_rank(
    name: str, tensors: Mapping[str, Expression], config: Mapping[str, Any], ranks: int = 1
) -> bool:
    """Where no file records the number of ranks, a lost last one shows only against the config.

    `tensors` are one of `ranks` equal shares. False if the config says nothing of their sizes.
    """
    sizes = {**config, **attributes(config.get("text_config"))}
    heads, head_size = sizes.get("num_attention_heads"), sizes.get("head_dim")
    if type(heads) is int and type(head_size) is int and "v_head_dim" not in sizes:
        sizes["num_attention_heads * head_dim"] = heads * head_size
    tensors = {key: tensor for key, tensor in tensors.items() if not _TOWER.search(key)}
    is_checked = False
    for endings, axis, setting in _SIZES:
        for ending in endings if type(sizes.get(setting)) is int else ():
            found = (t for key, t in tensors.items() if key.endswith(ending))
            # The largest, since layers may differ. Integers may be packed.
            lengths = [
                t.shape[axis] for t in found if len(t.shape) == 2 and t.dtype.kind == "float"
            ]
            if lengths and max(lengths) * ranks < sizes[setting]:
                raise CheckpointError(
                    f"{name} is missing the files of its last ranks: the slices of *{ending} make "
                    f"up {max(lengths) * ranks} along axis {axis}, and config.json gives {setting} "
                    f"as {sizes[setting]}. Download or copy what is missing."
                )
            is_checked = is_checked or bool(lengths)
    return is_checked
