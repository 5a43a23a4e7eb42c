"""`config` makes a folder that transformers opens out of weights that have none."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support import assert_same, load, python, refused, save
from test_adapter import MODELS, edit, open_model, randomize, transformers

import lazyload

TOKENS = torch.tensor([[1, 5, 9, 2]])


def trained(root, kind="llama", listed="weights"):
    """Saves the base in bfloat16, and gives the model with other weights, in float32."""
    torch.manual_seed(0)
    cls = getattr(transformers, MODELS[kind][0])
    model = cls(cls.config_class(**json.loads(json.dumps(MODELS[kind][1])))).eval()
    shard_size = "5KB" if listed == "index" else "1GB"
    model.bfloat16().save_pretrained(root / "base", max_shard_size=shard_size)
    (root / "base" / "tokenizer_config.json").write_text("{}")
    for path in (root / "base").glob("*.safetensors") if listed != "weights" else ():
        path.unlink()
    model = cls(model.config).float().eval()
    randomize(model.parameters())
    return model


def convert(root, state, **options):
    source = state if isinstance(state, str) else save(state, root / "last.ckpt").name
    lazyload.convert(root / source, root / "out", config=root / "base", **options)
    return root / "out"


def assert_opens_as(folder, model):
    opened = open_model(folder)
    assert_same(opened.state_dict(), model.state_dict())
    assert torch.equal(opened(TOKENS).logits, model(TOKENS).logits)


def wrapped(model, prefix):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("listed", ["weights", "index", "nothing"])
@pytest.mark.parametrize("kind", ["llama", "tied", "gpt2", "mixtral", "llava"])
def test_a_lightning_checkpoint_opens_in_transformers(tmp_path, kind, listed):
    model = trained(tmp_path, kind, listed)
    out = convert(tmp_path, {"epoch": 1, "state_dict": wrapped(model, "model._orig_mod.")})
    assert_opens_as(out, model)
    configs = {"config.json", "generation_config.json", "tokenizer_config.json"}
    assert {path.name for path in out.iterdir()} == {"model.safetensors", *configs}


@pytest.mark.parametrize("kind", ["tied", "gpt2", "llava", "mixtral"])
def test_the_names_are_those_that_the_model_is_saved_under(tmp_path, kind):
    model = trained(tmp_path, kind)
    out = convert(tmp_path, wrapped(model, "module."))
    assert load(out).keys() == load(tmp_path / "base").keys()


@pytest.mark.parametrize("listed", ["weights", "nothing"])
def test_a_tied_head_need_not_be_stored(tmp_path, listed):
    model = trained(tmp_path, "tied", listed)
    out = convert(tmp_path, {f"net.{name}": own.data for name, own in model.named_parameters()})
    assert "model.norm.weight" in load(out)
    assert_opens_as(out, model)


def test_embeddings_that_are_stored_only_as_their_tied_head_get_their_name(tmp_path):
    model = trained(tmp_path, "tied")
    out = convert(tmp_path, without(model.state_dict(), "embed_tokens"))
    assert load(out).keys() == load(tmp_path / "base").keys()
    assert_opens_as(out, model)


def test_a_model_may_have_pefts_layers_of_its_own(tmp_path):
    state = renamed(trained(tmp_path).state_dict(), "q_proj", "q_proj.base_layer")
    save_file(state, tmp_path / "base" / "model.safetensors")
    assert_same(load(convert(tmp_path, state)), state)


def test_a_distributed_checkpoint_with_checkpointed_layers_opens(tmp_path):
    import torch.distributed.checkpoint as dcp

    model = trained(tmp_path)
    inner = "._checkpoint_wrapped_module.mlp"
    state = {name.replace(".mlp", inner): own for name, own in model.state_dict().items()}
    dcp.save({"model": state, "step": 5}, checkpoint_id=tmp_path / "step", no_dist=True)
    assert_opens_as(convert(tmp_path, "step", max_shard_size="5KB"), model)


@pytest.mark.parametrize(
    ("case", "config"), [("fsdp-per-rank-files", "huggingface"), ("trainer-zero3-pruned", "")]
)
def test_the_folders_of_verl_and_of_the_trainer_open(tmp_path, samples, case, config):
    folder = samples / "reported" / case
    lazyload.convert(folder / "ckpt", tmp_path, config=folder / "ckpt" / config)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(opened.state_dict(), load(folder / "expected.safetensors"))


def test_experts_that_stay_stacked_are_checked_by_their_size(tmp_path):
    state = trained(tmp_path, "mixtral").state_dict()
    edit(tmp_path / "base" / "config.json", model_type="unheard_of")
    with refused("it lacks .*experts"):
        convert(tmp_path, {k: v[1:] if v.dim() == 3 else v for k, v in state.items()})
    assert "model.layers.0.mlp.experts.down_proj" in load(convert(tmp_path, state))


def test_transformers_is_asked_about_layers_that_it_renames(tmp_path):
    model = trained(tmp_path, "neox")
    assert_opens_as(convert(tmp_path, wrapped(model, "model.")), model)


def test_ranks_are_merged_unless_a_degree_is_given(tmp_path):
    model = trained(tmp_path)
    convert(tmp_path, model.state_dict(), world_size=2).rename(tmp_path / "split")
    assert load(tmp_path / "split", 1)["model.layers.0.mlp.up_proj.weight"].shape == (12, 16)
    assert_opens_as(convert(tmp_path, "split"), model)


def test_the_config_gets_the_new_dtype_and_loses_the_bases_quantization(tmp_path):
    model = trained(tmp_path)
    edit(tmp_path / "base" / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    opened = open_model(convert(tmp_path, model.state_dict(), dtype="float16"))
    assert_same(opened.state_dict(), model.half().state_dict())


def without(state, part):
    return {name: tensor for name, tensor in state.items() if part not in name}


def renamed(state, old, new):
    return {name.replace(old, new): tensor for name, tensor in state.items()}


MISFITS = {
    "it lacks lm_head.weight": ("weights", lambda s: without(s, "lm_head")),
    "it lacks model.layers.1": ("index", lambda s: without(s, "layers.1.")),
    "has no v_head.weight": ("weights", lambda s: {**s, "v_head.weight": torch.ones(1, 16)}),
    "has no .*attn.wq.weight": ("weights", lambda s: renamed(s, "q_proj", "wq")),
    r"norm.weight' is \[3\]": ("weights", lambda s: {**s, "model.norm.weight": torch.ones(3)}),
    "twice": ("weights", lambda s: {**s, "_orig_mod.lm_head.weight": torch.ones(40, 16)}),
    "1 layers, and the config has 2": ("nothing", lambda s: without(s, "layers.1.")),
    "40 tokens": ("nothing", lambda s: {k: v[:39] for k, v in s.items()}),
    "lacks the head": ("nothing", lambda s: without(s, "lm_head")),
    "also holds loss.weight": (
        "nothing",
        lambda s: {**{f"net.{k}": v for k, v in s.items()}, "loss.weight": torch.ones(1)},
    ),
    "peft's layers": ("nothing", lambda s: renamed(s, "q_proj", "q_proj.lora_A")),
    "has no .*cross_attn": ("weights", lambda s: renamed(s, "self_attn", "cross_attn")),
    "has no .*blocks": ("index", lambda s: renamed(s, "layers", "blocks")),
}


@pytest.mark.parametrize("phrase", MISFITS)
def test_weights_of_another_model_are_refused(tmp_path, phrase):
    listed, change = MISFITS[phrase]
    state = change(trained(tmp_path, listed=listed).state_dict())
    with refused("does not fit the model in", phrase):
        convert(tmp_path, state)


def test_too_few_experts_are_refused(tmp_path):
    state = trained(tmp_path, "mixtral").state_dict()
    with refused("it lacks .*experts"):
        convert(tmp_path, {k: v[1:] if v.dim() == 3 else v for k, v in state.items()})


@pytest.mark.parametrize("listed", ["weights", "index"])
def test_single_experts_under_other_names_are_refused(tmp_path, listed):
    trained(tmp_path / "whole", "mixtral")
    trained(tmp_path, "mixtral", listed)
    with refused("it lacks .*w1"):
        convert(tmp_path, renamed(load(tmp_path / "whole" / "base"), ".w1.", ".first."))


def test_no_trace_of_the_bases_quantization_stays(tmp_path):
    state = trained(tmp_path, "llava").state_dict()
    path, entry = tmp_path / "base" / "config.json", {"quant_method": "modelopt"}
    text = json.loads(path.read_text())["text_config"]
    edit(path, text_config={**text, "quantization_config": entry}, compression_config=entry)
    (tmp_path / "base" / "hf_quant_config.json").write_text(json.dumps(entry))
    assert not any("modelopt" in own.read_text() for own in convert(tmp_path, state).glob("*.json"))


def test_a_tokenizer_of_the_source_that_is_replaced_is_pointed_out(tmp_path, caplog):
    trained(tmp_path).save_pretrained(tmp_path / "step")
    (tmp_path / "step" / "chat_template.jinja").write_text("new")
    convert(tmp_path, "base")
    assert "If training changed" not in caplog.text
    convert(tmp_path, "step", force=True)
    assert "step/chat_template.jinja" in caplog.text


def test_a_check_by_the_config_alone_is_pointed_out(tmp_path, caplog):
    convert(tmp_path, trained(tmp_path, listed="nothing").state_dict())
    assert "the names were not compared" in caplog.text


@pytest.mark.parametrize("destination", ["base", "base/model.safetensors"])
def test_the_configs_folder_is_never_written(tmp_path, destination):
    source = save(trained(tmp_path).state_dict(), tmp_path / "last.ckpt")
    with refused("the source, which is never written"):
        lazyload.convert(source, tmp_path / destination, config=tmp_path / "base", force=True)


def test_files_that_were_made_for_another_config_are_told_apart(tmp_path):
    def stamp():
        from safetensors import safe_open

        with safe_open(convert(tmp_path, "last.ckpt") / "model.safetensors", "pt") as file:
            found = json.loads(file.metadata()["lazyload"])["conversion"]
        shutil.rmtree(tmp_path / "out")
        return found

    save(trained(tmp_path).state_dict(), tmp_path / "last.ckpt")
    first, again = stamp(), stamp()
    edit(tmp_path / "base" / "config.json", rms_norm_eps=0.1)
    assert first == again != stamp()


def test_it_imports_no_torch(tmp_path):
    save(wrapped(trained(tmp_path, "wide mixtral"), "model."), tmp_path / "last.ckpt")
    call = "lazyload.convert('last.ckpt', 'out', config='base', dtype='bfloat16', quantize='w4a16')"
    code = f"import sys, lazyload; {call}; print('torch' in sys.modules)"
    assert python("-c", code, cwd=tmp_path).stdout == "False\n"
