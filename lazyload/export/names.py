"""Whether a source's tensors are those of a config's model, and what that model calls them.

It is told from the config's folder alone, since building the model would take torch.
"""

from __future__ import annotations

import re
from collections import Counter
from math import prod
from typing import Any, Collection, Dict, Mapping, Optional

from lazyload.core.manifest import Shape
from lazyload.core.text import name_tensors
from lazyload.errors import CheckpointError
from lazyload.export.skeleton import HEAD
from lazyload.layouts.base import positive
from lazyload.layouts.huggingface.attention import text_settings
from lazyload.quantization.scheme import Tensors

Reference = Dict[str, Optional[Shape]]  # the model's own weights. An index tells no shapes.

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(checkpoint|fsdp)_wrapped_module|_forward_module)\.")
# Files hold these, and the model makes them anew or has no use for them.
_DISPENSABLE = re.compile(r"(.*\.)?(inv_freq|position_ids|masked_bias|attn\.bias|mtp\..*)")
_EMBEDDINGS = re.compile(r"(?<![^.])(embed_tokens|wte|word_embeddings)\.weight$")
_LAYER = re.compile(r"(?<![^.])(?:layers?|h|blocks?)\.([0-9]{1,9})\.")


class Misfit(CheckpointError):
    """Holds only the fault. The caller knows the source and the config."""


class OtherNames(Misfit):
    """The tensors may yet be the model's, under names that only its framework knows."""

    names: dict[str, str]  # the source's, by what is left of them without wrappers


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def fit_names(tensors: Tensors, config: Mapping[str, Any], reference: Reference) -> dict[str, str]:
    """The source's names, by the model's."""
    plain = {without_wrappers(name): name for name in tensors}
    if len(plain) < len(tensors):
        raise Misfit("it holds some tensors twice, inside a wrapper and outside it")
    shapes, text = {new: tensors[old].shape for new, old in plain.items()}, text_settings(config)
    if reference:
        try:
            names = _fit_reference(shapes, text, reference)
        except OtherNames as fault:
            fault.names = {new: plain[old] for new, old in fault.names.items()}
            raise
    else:
        names = _fit_sizes(shapes, text, str(config.get("architectures")))
    return {new: plain[old] for new, old in names.items()}


def _fit_reference(
    shapes: Mapping[str, Shape], config: Mapping[str, Any], reference: Reference
) -> dict[str, str]:
    prefixes = Counter(
        name[:start] for name in shapes for start in _starts(name) if name[start:] in reference
    )
    prefix = max(prefixes, key=prefixes.__getitem__, default="")
    if not all(name.startswith(prefix) for name in shapes) or 2 * prefixes[prefix] < len(shapes):
        prefix = _wrapper_prefix(shapes, keeps_last=False)
    names = {name[len(prefix) :]: name for name in shapes}
    layers = positive(config.get("num_hidden_layers"))
    extra = {name: shapes[old] for name, old in names.items() if name not in reference}
    lost = {name: shape for name, shape in reference.items() if name not in names}
    pairs, embeddings = _pair(extra, lost), [name for name in lost if _EMBEDDINGS.search(name)]
    if HEAD in extra.keys() - pairs.values() and config.get("tie_word_embeddings", True):
        for name in embeddings if len(embeddings) == 1 else ():
            pairs.setdefault(name, HEAD)  # of tied names, safetensors' save_model keeps the first
    for new, old in pairs.items():
        names[new] = names.pop(old)
        del extra[old], lost[new]
    for name, old in names.items():
        if reference.get(name) not in (None, shapes[old]):
            theirs = list(reference[name] or ())
            raise Misfit(f"{old!r} is {list(shapes[old])}, and the model's is {theirs}")
    if config.get("tie_word_embeddings", True):  # a file holds one of the tied tensors
        tables = {shape for name, shape in shapes.items() if "lm_head" not in name}
        vocabulary = (config.get("vocab_size"),)
        extra = {n: s for n, s in extra.items() if not (s in tables and s[:1] == vocabulary)}
    if config.get("tie_word_embeddings"):
        lost.pop(HEAD, None)
    if config.get("num_nextn_predict_layers"):  # they follow the model's own, which ignores them
        lost = {n: s for n, s in lost.items() if (_layer_of(n) or 0) < (layers or 1)}
    held, saved = _experts(extra), _experts(lost)
    stacked = {n for n in held if n in saved and (held[n] == saved[n] or None in lost.values())}
    # If both sides have them one by one, or both have stacks, they differ in more than that.
    stacked &= _with_single_experts(extra) ^ _with_single_experts(lost)
    faults = [
        f"{what} {name_tensors(needed)}"
        for what, own in (("it lacks", lost), ("the model has no", map(names.__getitem__, extra)))
        if (
            needed := [
                n for n in own if not (_DISPENSABLE.fullmatch(n) or _expert_layer(n) in stacked)
            ]
        )
    ]
    if len(faults) == 2:
        fault = OtherNames("; ".join(faults))
        fault.names = {name[len(prefix) :]: name for name in shapes}
        raise fault
    if faults:
        raise Misfit(*faults)
    return names


def _pair(extra: Mapping[str, Shape], lost: Reference) -> dict[str, str]:
    """A model holds some tensors under other paths than it saves them under.

    Two names pair if their shapes agree, each is most like the other, and they differ only in
    parts that one of them has more, before its layer's number. An encoder is no decoder.
    """
    groups: dict[object, tuple[list[str], list[str]]] = {}
    for side, names in enumerate((extra, lost)):
        for name in names:
            words = _words(name)
            start = next((n for n, word in enumerate(words) if word.isdigit()), -2)
            groups.setdefault(tuple(words[start:]), ([], []))[side].append(name)
    pairs = {}
    for ours, theirs in groups.values():
        for name in ours:
            match = _most_like(name, [each for each in theirs if lost[each] in (None, extra[name])])
            rivals = [each for each in ours if extra[each] == extra[name]]
            if match and match not in pairs and _most_like(match, rivals) == name:
                pairs[match] = name
    return pairs


def _most_like(name: str, others: Collection[str]) -> str | None:
    words, parts = set(_words(name)), {other: set(_words(other)) for other in others}
    distances = {
        other: len(words ^ own)
        for other, own in parts.items()
        if words - own <= {"model"} or own - words <= {"model"}
    }
    nearest = [other for other, n in distances.items() if n == min(distances.values())]
    return nearest[0] if len(nearest) == 1 else None


def _words(name: str) -> list[str]:
    """transformers 5 calls any block of experts `mlp`."""
    return name.replace(".block_sparse_moe.", ".mlp.").split(".")


def _experts(shapes: Mapping[str, Shape | None]) -> Counter[int | None]:
    """The values in each layer's experts, which a model stacks and a file holds one by one."""
    counts: Counter[int | None] = Counter()
    for name, shape in shapes.items():
        if _expert_layer(name) is not None:
            counts[_expert_layer(name)] += prod(shape or ())
    return counts


def _with_single_experts(names: Collection[str]) -> set[int | None]:
    return {_layer_of(name) for name in names if re.search(r"\.experts\.(expert_)?[0-9]", name)}


def _expert_layer(name: str) -> int | None:
    return _layer_of(name) if ".experts." in name else None


def _layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def _fit_sizes(
    shapes: Mapping[str, Shape], config: Mapping[str, Any], architectures: str
) -> dict[str, str]:
    vocabulary, width, layers = (
        positive(config.get(key)) for key in ("vocab_size", "hidden_size", "num_hidden_layers")
    )
    tables = [name for name, shape in shapes.items() if shape[:1] == (vocabulary,) and shape[1:]]
    # Without its head, all that is left of a language model lies under one name of its own.
    is_headless = len(tables) == 1 and bool(re.search("CausalLM|LMHead", architectures))
    prefix = _wrapper_prefix(shapes, keeps_last=is_headless)
    numbers = set(map(_layer_of, shapes))
    foreign = [name for name in shapes if re.search(r"\.lora_\w+\.", name)]
    if foreign:
        raise Misfit(f"it holds peft's layers, such as {foreign[0]!r}")
    heads = [name for name in shapes if name.endswith(f".{HEAD}") and name != prefix + HEAD]
    if heads and "CausalLM" in architectures and not any(key.endswith("_config") for key in config):
        outside = [name for name in shapes if not name.startswith(heads[0][: -len(HEAD)])]
        raise Misfit(f"it also holds {name_tensors(outside)}")
    if vocabulary and not tables and re.search("LM|Generation|None", architectures):
        raise Misfit(f"no matrix has a row for each of the {vocabulary:,} tokens of vocab_size")
    if width and not any(width in shape for shape in shapes.values()):
        raise Misfit(f"no tensor has the hidden_size, {width:,}")
    if is_headless and config.get("tie_word_embeddings") is False:
        raise Misfit("it lacks the head, which the config does not tie to the embeddings")
    found = len(numbers - {None})
    has_towers = any(re.search("vision|audio|decoder|nextn", key) for key in config)
    if layers and found and (found < layers or (found > layers and not has_towers)):
        raise Misfit(f"it has {found:,} layers, and the config has {layers:,}")
    return {name[len(prefix) :]: name for name in shapes}


def _wrapper_prefix(names: Collection[str], keeps_last: bool) -> str:
    """What all names start with, as `model.` in a LightningModule, or `module.`."""
    first = next(iter(names))
    shared = [first[:n] for n in _starts(first) if all(o.startswith(first[:n]) for o in names)]
    return shared[-2] if keeps_last and len(shared) > 1 else shared[-1]


def _starts(name: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", name))]
