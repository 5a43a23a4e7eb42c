"""`config` and `adapter` on many of transformers' architectures, and on published models."""

import pytest
import torch
from support import assert_same, published_model, save
from test_adapter import assert_within_a_rounding, peft, randomize, transformers
from test_from_pretrained import OTHERS, QUICK
from tiny_models import save_tiny

import lazyload

pytestmark = pytest.mark.slow
ARCHITECTURES = {**QUICK, **OTHERS}
LAYERS = torch.nn.Linear, torch.nn.Embedding, transformers.pytorch_utils.Conv1D


def check_merge(cls, base, source, root, **options):
    model = cls.from_pretrained(base)
    # peft refuses Mamba's out_proj, and warns that tied layers merge differently.
    tied = {
        name.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for name in pair
    }
    names = [n for n, own in model.named_modules() if isinstance(own, LAYERS) and n not in tied]
    names = [name for name in names if not name.endswith("mixer.out_proj")]
    stacks = [n for n, own in model.named_parameters() if own.dim() == 3 and ".experts." in n]
    config = peft.LoraConfig(r=2, target_modules=names, target_parameters=stacks or None)
    tuned = peft.get_peft_model(model, config)
    randomize(parameter for parameter in tuned.parameters() if parameter.requires_grad)
    tuned.save_pretrained(root / "lora", save_embedding_layers=False)
    lazyload.convert(source, root / "merged", adapter=root / "lora", **options)
    merged = cls.from_pretrained(root / "merged")
    assert_within_a_rounding(merged.state_dict(), tuned.merge_and_unload().state_dict())


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "ResNetModel"])
def test_an_architecture_takes_an_adapter(tmp_path, name):
    cls = save_tiny(name, tmp_path / "base", torch.bfloat16, **ARCHITECTURES[name])
    check_merge(cls, tmp_path / "base", tmp_path / "base", tmp_path)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("has_weights", [True, False])
def test_an_architecture_takes_its_config(tmp_path, name, has_weights):
    cls = save_tiny(name, tmp_path / "base", **ARCHITECTURES[name])
    state = cls.from_pretrained(tmp_path / "base").state_dict()
    for path in () if has_weights else (tmp_path / "base").glob("model*"):
        path.unlink()
    source = save({"state_dict": {f"net.{k}": v for k, v in state.items()}}, tmp_path / "a.ckpt")
    lazyload.convert(source, tmp_path / "out", config=tmp_path / "base")
    assert_same(cls.from_pretrained(tmp_path / "out").state_dict(), state)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_takes_both(tmp_path, name):
    base = published_model(name)
    cls = transformers.AutoModelForCausalLM
    source = save(cls.from_pretrained(base).state_dict(), tmp_path / "a.pt")
    check_merge(cls, base, source, tmp_path, config=base)
