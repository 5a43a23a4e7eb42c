"""Models with loading code of their own. The answer is what load_state_dict gives."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from runs import counted_runs
from support import assert_same, flip_byte_of, module_of, needs_lazy_tensors, random, refused, save
from torch import nn

import lazyload

pytestmark = needs_lazy_tensors


def add_pre_hook(module, hook):
    """torch 2.4 has no public name for it."""
    module._register_load_state_dict_pre_hook(hook, with_module=True)


class Fused(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.both = nn.Parameter(torch.zeros(8, 3, device=device))

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}gate" in state:
            state[f"{prefix}both"] = torch.cat([state.pop(prefix + n) for n in ("gate", "up")])
        super()._load_from_state_dict(state, prefix, *rest)


def with_fused(device="cpu"):
    return nn.ModuleDict({"mlp": Fused(device), "head": nn.Linear(3, 2, device=device)})


@pytest.fixture
def unfused():
    shapes = {"mlp.gate": (4, 3), "mlp.up": (4, 3), "head.weight": (2, 3), "head.bias": (2,)}
    return {name: random(*shape) for name, shape in shapes.items()}


def loaded(model, state):
    model.load_state_dict(state)
    return model.state_dict()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_module_fuses_two_saved_tensors(tmp_path, unfused, device, dtype):
    model, path = with_fused(device), save(unfused, tmp_path / "a.pt")
    assert lazyload.load_into(model, path, dtype=dtype, device="cpu") == ([], [])
    assert_same(model.state_dict(), loaded(with_fused().to(dtype), unfused))
    assert {type(tensor) for tensor in model.parameters()} == {nn.Parameter}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_names_of_weight_norm(tmp_path):
    def new():
        return nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3), dim=2)

    old, model = nn.utils.weight_norm(nn.Conv1d(4, 4, 3), dim=2).state_dict(), new()
    lazyload.load_into(model, save(old, tmp_path / "a.pt"))
    assert_same(model.state_dict(), loaded(new(), old))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_lazy_module_gets_its_shape(tmp_path, dtype, device):
    expected = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model = nn.Sequential(nn.LazyLinear(4, device=device), nn.LazyBatchNorm1d(device=device))
    path = save(expected.state_dict(), tmp_path / "a.pt")
    lazyload.load_into(model, path, dtype=dtype, device="cpu")
    assert_same(model.state_dict(), expected.to(dtype).state_dict())


def test_hooks_may_assign_keep_and_look(tmp_path):
    def assign(module, state, prefix, *_):
        module.bias.data = state["bias"][:]
        module.kept = state["weight"][0]

    expected, model, seen = nn.Linear(3, 4), nn.Linear(3, 4), []
    add_pre_hook(model, assign)
    model.register_load_state_dict_post_hook(lambda m, _: seen.append(m.weight.clone()))
    lazyload.load_into(model, save(expected.state_dict(), tmp_path / "a.pt"))
    assert_same(model.state_dict(), expected.state_dict())
    assert torch.equal(seen[0], expected.weight)
    assert torch.equal(model.kept, expected.weight[0])


def test_a_hook_that_keeps_values_back_is_obeyed_when_the_model_moves(tmp_path):
    model = nn.Linear(3, 4)
    add_pre_hook(model, lambda _, state, *__: state.pop("bias") is None or None)
    bias, path = model.bias.clone(), save(nn.Linear(3, 4).state_dict(), tmp_path / "a.pt")
    assert lazyload.load_into(model, path, dtype="fp16", strict=False).missing_keys == ["bias"]
    assert torch.equal(model.bias, bias.half())


def test_what_no_hook_could_mend_is_refused_before_any_change(tmp_path, unfused):
    model = with_fused()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with refused("unchanged", "head.bias: shape"):
        lazyload.load_into(model, save({**unfused, "head.bias": random(5)}, tmp_path / "a.pt"))
    assert_same(model.state_dict(), before)


def test_what_the_hooks_leave_unmatched_is_named(tmp_path, unfused):
    path = save({n: t for n, t in unfused.items() if n.startswith("head")}, tmp_path / "a.pt")
    with refused("Missing from the checkpoint: .*mlp.both", "partly overwritten"):
        lazyload.load_into(with_fused(), path)
    model = with_fused("meta")
    assert lazyload.load_into(model, path, strict=False, device="cpu") == (["mlp.both"], [])
    assert model["mlp"].both.is_meta


def test_damage_and_overflow_are_errors_under_hooks_too(tmp_path, unfused):
    path = save(unfused, tmp_path / "a.pt")
    flip_byte_of(path, unfused["mlp.up"])
    with refused("CRC", "partly overwritten"):
        lazyload.load_into(with_fused(), path)
    save({**unfused, "mlp.up": torch.full((4, 3), 1e6)}, path)
    with refused("overflow float16"):
        lazyload.load_into(with_fused().half(), path)


@pytest.mark.parametrize("has_hook", [False, True])
def test_extra_state_of_plain_data(tmp_path, has_hook):
    class Counted(nn.Linear):
        state = None

        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    saved, model = nn.Sequential(Counted(2, 2)), nn.Sequential(Counted(2, 2))
    plain = {"steps": 3, "betas": (0.9, 0.99), "tags": ["a", None], "dtype": torch.half, 1: b"\xff"}
    saved[0].state = {**plain, "amax": torch.arange(3)}
    if has_hook:
        model.register_load_state_dict_post_hook(lambda *_: None)
    lazyload.load_into(model, save(saved.state_dict(), tmp_path / "a.pt"))
    amax = model[0].state.pop("amax")
    assert (type(amax), amax.tolist(), model[0].state) == (torch.Tensor, [0, 1, 2], plain)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].t()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("version", [1, 2, None])
def test_a_module_is_told_the_version_that_was_saved(tmp_path, version):
    state, model = nn.Sequential(Versioned(3, 3)).state_dict(), nn.Sequential(Versioned(3, 3))
    state._metadata["0"]["version"] = version
    path = save(state if version else dict(state), tmp_path / "a.pt")
    lazyload.load_into(model, path)
    expected = state["0.weight"].t() if version == 1 else state["0.weight"]
    assert torch.equal(model[0].weight, expected)
    if version:
        model = nn.Sequential(Versioned(3, 3))
        model.load_state_dict(lazyload.lazy_state_dict(path))
        assert torch.equal(model[0].weight, expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_a_hook_excuses_stays_on_the_meta_device(tmp_path, caplog, mode):
    model = nn.Linear(3, 4, device="meta")
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    with mode():
        lazyload.load_into(model, save({"weight": random(4, 3)}, tmp_path / "a.pt"), device="cpu")
    assert (model.weight.is_meta, model.bias.is_meta) == (False, True)
    assert "Still on the meta device" in caplog.text


def test_a_record_that_is_read_nearly_whole_is_checked_under_hooks(tmp_path):
    base, model = random(1024, 64), nn.Linear(64, 1000, bias=False)
    model.register_load_state_dict_post_hook(lambda *_: None)
    path = save({"weight": base[:1000]}, tmp_path / "a.pt")
    flip_byte_of(path, base[3])
    with refused("CRC"):
        lazyload.load_into(model, path)


def test_an_override_without_strict_on_a_model_built_for_inference(tmp_path):
    class Own(nn.Linear):
        def load_state_dict(self, state):
            self.turned = state["weight"].t().contiguous()
            return super().load_state_dict(state)

    expected = nn.Linear(3, 4).state_dict()
    with torch.inference_mode():
        model = Own(3, 4)
    lazyload.load_into(model, save(expected, tmp_path / "a.pt"))
    assert_same(model.state_dict(), expected)
    assert type(model.turned) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["pre", "post"])
def test_meta_tensors_of_any_value_arrive_under_a_hook(tmp_path, kind, mode):
    saved = {"nan": torch.full((3,), float("nan")), "count": torch.arange(3), "none": random(0)}
    with mode():
        model = module_of(saved, "meta")
    add_hook = add_pre_hook if kind == "pre" else nn.Module.register_load_state_dict_post_hook
    add_hook(model, lambda *_: None)
    lazyload.load_into(model, save(saved, tmp_path / "a.pt"), device="cpu")
    assert model.nan.isnan().all()
    assert_same(model.state_dict(), saved, ignore=["nan"])


def in_a_thread(weight, values):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(weight.detach().copy_, torch.cat([0 * values[:1], values, 0 * values[:1]]))


WRITES = {
    "copy": lambda weight, values: weight[1:3].copy_(values),
    "data": lambda weight, values: weight.data[1:3].copy_(values + 0),
    "index": lambda weight, values: weight.data.__setitem__(slice(1, 3), values),
    "out": lambda weight, values: torch.mul(values, 1, out=weight.data[1:3]),
    "numpy": lambda weight, values: (
        weight.detach().numpy().__setitem__(slice(1, 3), values.numpy())
    ),
    "thread": in_a_thread,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_meta_parameter_that_a_hook_fills_in_part_has_zeros_elsewhere(tmp_path, write, mode):
    class Padded(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            WRITES[write](self.weight, state["rows"])
            self.bias.sum()  # only read

    rows = random(2, 3, dtype=torch.float32)
    with torch.no_grad() if write == "thread" else mode():  # a mode is its thread's own
        model = Padded(3, 4, device="meta")
        lazyload.load_into(model, save({"rows": rows}, tmp_path / "a.pt"), device="cpu")
    assert torch.equal(model.weight, nn.functional.pad(rows, (0, 0, 1, 1)))
    assert model.bias.is_meta


def test_an_integer_tensor_that_a_hook_excuses_stays_on_the_meta_device(tmp_path):
    model = module_of({"a": random(2), "count": torch.arange(3)}, "meta")
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    lazyload.load_into(model, save({"a": random(2)}, tmp_path / "a.pt"), device="cpu")
    assert model.count.is_meta


def layers_with(kind, count=12):
    model = nn.Sequential(
        *(Fused() if kind == "override" else nn.Linear(3, 8) for _ in range(count))
    )
    for module in [model] if kind == "root" else model:
        if kind == "post":
            module.register_load_state_dict_post_hook(lambda *_: None)
        elif kind != "override":
            add_pre_hook(module, lambda *_: None)
    return model


@pytest.mark.parametrize("kind", ["root", "pre", "post", "override"])
def test_a_hooked_load_makes_few_runs(tmp_path, kind):
    saved = layers_with(kind).state_dict()
    if kind == "override":
        saved = {f"{n}.{half}": random(4, 3) for n in range(12) for half in ("gate", "up")}
    model, path = layers_with(kind), save(saved, tmp_path / "a.pt")
    with counted_runs() as runs:
        lazyload.load_into(model, path)
    assert_same(model.state_dict(), loaded(layers_with(kind), saved))
    assert 1 <= len(runs) <= 3


def test_reads_under_a_hook_are_paced_and_counted(tmp_path):
    model, progress = layers_with("root"), mock.MagicMock()
    turn = progress.__enter__.return_value
    turn.is_ahead.return_value = False
    with mock.patch("lazyload.distributed.turns.show_progress", return_value=progress) as show:
        lazyload.load_into(model, save(model.state_dict(), tmp_path / "a.pt"))
    nbytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert show.call_args.args[1] == nbytes
    assert sum(call.args[0] for call in turn.advance.call_args_list) == nbytes
    assert turn.is_ahead.call_count >= turn.advance.call_count


def spying_model(seen):
    """Its code looks at the weights at every chance, also through memory that torch can't watch."""

    def look(*_):
        seen.append([layer.weight.tolist() for layer in model])

    def peek(*_):
        seen.append([array.tolist() for array in arrays])

    class Spy(nn.Linear):
        def _load_from_state_dict(self, *args):
            super()._load_from_state_dict(*args)
            peek()

    class Nesting(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            inner = nn.Linear(2, 2)
            inner.weight, inner.bias = self.weight, self.bias
            inner.load_state_dict({name[len(prefix) :]: t for name, t in state.items()})
            peek()

    class Root(nn.Sequential):
        def load_state_dict(self, state, strict=True):
            outcome = super().load_state_dict(state, strict)
            peek()
            return outcome

    torch.manual_seed(0)
    model = Root(*(kind(2, 2) for kind in [nn.Linear, nn.Linear, Spy, Nesting] + [nn.Linear] * 2))
    arrays = [layer.weight.detach().numpy() for layer in model]
    add_pre_hook(model[1], look)
    model[4].register_load_state_dict_post_hook(peek)
    return model


def test_loading_code_sees_what_it_would_under_load_state_dict(tmp_path):
    saved = {name: tensor + 1 for name, tensor in spying_model([]).state_dict().items()}
    seen, expected = [], []
    model = spying_model(seen)
    lazyload.load_into(model, save(saved, tmp_path / "a.pt"))
    spying_model(expected).load_state_dict(saved)
    assert seen == expected
    assert len(seen) == 5
    assert [len(m._load_state_dict_post_hooks) for m in (model, model[4])] == [0, 1]


@pytest.mark.parametrize("change", [nn.init.zeros_, lambda p: setattr(p, "data", p.data * 0)])
def test_a_later_layer_that_a_hook_changes_is_loaded_after_it(tmp_path, change):
    model, saved = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    model[0]._register_load_state_dict_pre_hook(lambda *_: change(model[1].weight))
    lazyload.load_into(model, save(saved.state_dict(), tmp_path / "a.pt"))
    assert_same(model.state_dict(), saved.state_dict())


def test_copies_to_one_memory_keep_their_order(tmp_path):
    def overlapping():
        model, memory = layers_with("root", 2), torch.zeros(12, 3)
        model[0].weight.data, model[1].weight.data = memory[4:], memory[:8]
        return model

    saved, model = layers_with("root", 2).state_dict(), overlapping()
    lazyload.load_into(model, save(dict(reversed(saved.items())), tmp_path / "a.pt"))
    assert_same(model.state_dict(), loaded(overlapping(), saved))


def test_damage_is_an_error_though_a_hook_catches_it(tmp_path):
    def look(*_):
        with contextlib.suppress(RuntimeError):
            model[0].weight.sum()

    model, saved = layers_with("root", 2), layers_with("root", 2).state_dict()
    add_pre_hook(model[1], look)
    path = save({**saved, "0.weight": torch.full((8, 3), 1e6)}, tmp_path / "a.pt")
    with refused("overflow float16"):
        lazyload.load_into(model.half(), path)


@pytest.mark.parametrize("where", ["hook", "copy"])
def test_running_out_of_memory_under_a_hook_keeps_its_type(tmp_path, where):
    def fail(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    class Full(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_:
                fail()
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})

    model = nn.Linear(3, 4)
    model.weight = Full(model.weight.data)
    add_pre_hook(model, fail if where == "hook" else lambda *_: None)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="partly overwritten"):
        lazyload.load_into(model, save(nn.Linear(3, 4).state_dict(), tmp_path / "a.pt"))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_view_follows_a_parameter_that_a_hook_fills(tmp_path, unfused, device):
    model = with_fused(device)
    model.mlp.register_buffer("up", model.mlp.both.data[4:], persistent=False)
    lazyload.load_into(model, save(unfused, tmp_path / "a.pt"), dtype=torch.float64, device="cpu")
    assert torch.equal(model.mlp.up, unfused["mlp.up"].double())


def test_meta_parameters_that_a_hook_fills_in_one_call_arrive(tmp_path):
    class Layer(nn.Linear):
        def _load_from_state_dict(self, state, *_):
            torch._foreach_copy_([self.weight.data, self.bias.data], list(state.values()))

    model, state = Layer(3, 2, device="meta"), nn.Linear(3, 2).state_dict()
    lazyload.load_into(model, save(state, tmp_path / "a.pt"), device="cpu")
    assert_same(model.state_dict(), state)
