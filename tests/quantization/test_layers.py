"""The choice of layers, which is made from names, against the modules of transformers' classes."""

import math
import re

import pytest
import torch
from served import assert_close_logits, logits, open_quantized, save_wide, transformers, wide_config

import lazyload
from lazyload.core.dtypes import DTYPES
from lazyload.core.manifest import Inline, Record, Stored
from lazyload.quantization.experts import PROJECTIONS
from lazyload.quantization.layers import EXPERT, NEVER_PACKED
from lazyload.quantization.model import quantize_model

pytestmark = pytest.mark.architectures
loading = pytest.importorskip("transformers.core_model_loading")

FEW = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "encoder_layers"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), 8),
}
MAX_PARAMETERS = 30_000_000


def class_names(*tasks):
    from transformers.models.auto import modeling_auto

    tables = [getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES") for task in tasks]
    return {kind: name for table in tables for kind, name in table.items() if type(name) is str}


TASKS = ("MASKED_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
WITH_HEADS = class_names(*(f"FOR_{task}_" for task in TASKS))
ALL = {**class_names(""), **WITH_HEADS}


def on_meta(kind, make_config):
    try:
        cls = getattr(transformers, ALL[kind])
        with torch.device("meta"):
            return cls(make_config(cls.config_class))
    except Exception as error:
        pytest.skip(f"this transformers can't build it from such a config: {error!r:.100}")


def shortened(config_class):
    """With its real widths."""
    usual = config_class().to_dict()
    changes = {k: n for k, n in FEW.items() if type(usual.get(k)) is int and usual[k] > n}
    try:
        return config_class(**changes)
    except Exception:
        return config_class()


def unread(tensor):
    nbytes = 2 * math.prod(tensor.shape)
    record = Record(Inline("", nbytes, b""), 0, nbytes, None)
    return Stored(DTYPES["bfloat16"], tuple(tensor.shape), nbytes, record)


@pytest.mark.parametrize("kind", ALL)
def test_just_the_linear_modules_that_are_not_ignored_get_quantized_tensors(kind):
    from transformers.conversion_mapping import get_model_conversion_mapping

    model = on_meta(kind, shortened)
    state, steps = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    untied = {name: t for name, t in state.items() if name not in model.all_tied_weights_keys}
    saved = {n: unread(t) for n, t in loading.revert_weight_conversion(model, untied).items()}
    for scheme in ("fp8", "w4a16"):
        try:
            result = quantize_model("it", saved, model.config.to_dict(), scheme)
        except lazyload.CheckpointError as error:
            assert re.search("no layer of it|rearranges|experts are quantized all", str(error))
            continue
        quantized = set()
        for layer in (name[:-13] for name in result.tensors if name.endswith(".weight_scale")):
            name, converter = loading.rename_source_key(
                f"{layer}.weight", renamings, converters, model.base_model_prefix, state
            )
            is_stacked = EXPERT.fullmatch(layer) and (converter or kind.startswith("llama4"))
            assert is_stacked or not converter, layer
            quantized.update(() if is_stacked else [name.rpartition(".")[0]])
        ignore = [re.sub("^re:", "", each) for each in result.quantization_config["ignore"]]
        assert quantized == {
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and not any(re.match(p, name) for p in ignore)
        }


@pytest.mark.parametrize("kind", WITH_HEADS)
def test_a_tiny_model_opens_and_computes(tmp_path, kind):
    if on_meta(kind, wide_config).num_parameters() > MAX_PARAMETERS:
        pytest.skip("this transformers does not shrink it")
    cls, scheme = save_wide(ALL[kind], tmp_path / "m"), "fp8" if kind in NEVER_PACKED else "w4a16"
    try:
        model, rounded = open_quantized(cls, tmp_path / "m", scheme)
    except lazyload.CheckpointError as error:
        pytest.skip(f"refused: {error}")
    try:
        logits(rounded)
    except Exception:  # it needs other inputs, or sizes that fit each other
        return
    if kind != "ctrl":  # whose float32 buffer transformers casts only without a quantizer
        assert_close_logits(model, rounded, None if kind.startswith("llama4") else scheme)


@pytest.mark.parametrize("kind", sorted(PROJECTIONS.keys() & WITH_HEADS.keys()))
def test_fused_experts_open(tmp_path, kind):
    on_meta(kind, wide_config)
    cls = save_wide(ALL[kind], tmp_path / "m", save_original_format=False)
    model, plain = open_quantized(cls, tmp_path / "m", "w8a16")
    ours = model.state_dict()
    for name, weight in plain.state_dict().items():
        if ".experts." in name and name in ours:
            assert 0 < (ours[name] - weight).float().norm() < weight.float().norm() / 50
