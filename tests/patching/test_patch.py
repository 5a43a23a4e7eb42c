"""The block itself, safetensors inside it, and what scripts do with the tensors."""

import copy
import gc
import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import safetensors.torch
import torch
from payloads import assert_alike, ballast, is_lazy, is_unread
from safetensors.torch import load_file, save_file
from support import assert_same, flip_byte_of, needs_lazy_tensors, python, refused, save

import lazyload


@pytest.fixture
def path(tmp_path):
    return save({"weight": ballast(), "bias": torch.rand(1100)}, tmp_path / "model.pt")


@pytest.fixture
def safe_path(tmp_path):
    tensors = {
        "z": ballast(),
        "a": torch.rand(3).half(),
        "one": torch.tensor(1),
        "no": torch.ones(0),
    }
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def replaceable():
    owners = [torch.Tensor, torch.nn.Module, torch.optim.Optimizer]
    functions = [torch.load, torch.serialization.load, torch.save, save_file]
    openers = [safetensors.safe_open, safetensors.torch.safe_open]
    return [*(dict(vars(owner)) for owner in owners), functions, openers, list(sys.meta_path)]


def test_it_nests_and_is_undone_after_an_error(path):
    gc.collect()  # the tensors of earlier tests
    before = replaceable()
    with pytest.raises(KeyError), lazyload.patch():
        with lazyload.patch():
            taken = torch.load
            assert is_unread(torch.load(path)["weight"])
        assert is_unread(torch.load(path)["weight"])
        raise KeyError
    assert replaceable() == before
    assert not is_unread(taken(path)["weight"])


def test_the_inner_blocks_options_hold(path):
    flip_byte_of(path, ballast())
    with lazyload.patch():
        with lazyload.patch(verify=False):
            torch.load(path)["weight"].sum()
        with refused("CRC"):
            torch.load(path)["weight"].sum()


def test_a_wrapper_that_the_program_adds_stays(path, monkeypatch):
    monkeypatch.setattr(torch, "load", torch.load)
    with lazyload.patch():
        inner = torch.load
        torch.load = wrapper = lambda *args: inner(*args, map_location="cpu")
        assert is_unread(torch.load(path)["weight"])
    assert torch.load is wrapper
    with lazyload.patch():
        assert torch.equal(torch.load(path)["weight"], ballast())


def test_the_stand_ins_pass_for_the_originals(safe_path):
    signature = inspect.signature(torch.load)
    with lazyload.patch():
        assert inspect.signature(torch.load) == signature
        assert pickle.loads(pickle.dumps(torch.load)) is torch.load
        assert inspect.isclass(safetensors.safe_open)
        for framework in ("pt", "np"):
            assert isinstance(safetensors.safe_open(safe_path, framework), safetensors.safe_open)


def test_threads_stream_their_own_files_at_once(tmp_path):
    paths = [save(ballast(seed), tmp_path / f"{seed}.pt") for seed in range(6)]
    together = threading.Barrier(6, timeout=60)

    def load(path):
        return torch.load(path, lambda storage, _: (together.wait(), storage)[1])

    with lazyload.patch(), ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(load, paths))
        assert all(map(is_unread, loaded))
        assert all(pool.map(torch.equal, loaded, map(ballast, range(6))))


def test_it_imports_no_library_and_serves_those_imported_later(safe_path):
    script = """if True:
        import sys, lazyload
        with lazyload.patch():
            print([name for name in ("torch", "transformers", "diffusers") if name in sys.modules])
            import safetensors.torch, torch
            from payloads import is_unread
            print(is_unread(safetensors.torch.load_file(sys.argv[1])["z"]))
            print([name for name in ("transformers", "diffusers") if name in sys.modules])
        print(safetensors.torch.safe_open is safetensors.safe_open, type(torch.__loader__).__name__)
    """
    assert python("-c", script, safe_path).stdout == "[]\nTrue\n[]\nTrue SourceFileLoader\n"


def test_load_file_streams_though_it_was_imported_before(safe_path):
    with lazyload.patch():
        loaded = load_file(safe_path)
    assert is_unread(loaded["z"])
    assert_alike(loaded, load_file(safe_path))


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error)


def use_of(file):
    with file as entered:
        part = entered.get_slice("z")
        indices = [(slice(None), slice(2, 900, 3)), 5, -1, ..., [0, 2], slice(9, 5000), 2000]
        results = [file.keys(), file.metadata(), part.get_shape(), part.get_dtype()]
        results += [outcome(lambda index=index: part[index].clone()) for index in indices]
        results += [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118
        results += [outcome(file.get_tensor, "absent"), outcome(file.get_slice, "absent")]
    return [*results, outcome(file.get_tensor, "z")]


def test_safe_open_answers_as_safetensors_does(safe_path):
    with lazyload.patch():
        ours = use_of(safetensors.safe_open(filename=str(safe_path), framework="pt", device="cpu"))
    assert_alike(ours, use_of(safetensors.safe_open(safe_path, "pt")))


@pytest.mark.parametrize(
    "call",
    [
        lambda path: safetensors.safe_open(path, "pt", "disk"),
        lambda path: safetensors.safe_open(path, "pt", unknown=1),
        lambda path: safetensors.safe_open(path),
        lambda path: safetensors.safe_open(path, "np").get_tensor("z").sum(),
        lambda path: load_file(f"{path}.absent"),
        lambda path: (path.write_bytes(path.read_bytes()[:-1]), load_file(path)),
    ],
)
def test_what_is_not_served_is_safetensors_own(call, safe_path):
    with lazyload.patch():
        ours = outcome(call, safe_path)
    assert ours == outcome(call, safe_path)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.rand(4, 1000)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def build():
    model = torch.nn.Sequential(torch.nn.Linear(1000, 600), torch.nn.BatchNorm1d(600))
    return model, torch.optim.AdamW(model.parameters())


def by_copy(model, weights):
    model.load_state_dict(weights)


def by_data(model, weights):
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = weights[name].to("cpu")


def by_new_parameters(model, weights):
    model.load_state_dict(weights)
    model[0].weight = torch.nn.Parameter(weights["0.weight"])
    model[1].running_mean = weights["1.running_mean"]


def by_assignment(model, weights):
    model.load_state_dict(weights, assign=True)


@pytest.mark.parametrize(
    "fill",
    [by_copy, by_data, by_new_parameters, pytest.param(by_assignment, marks=needs_lazy_tensors)],
)
def test_a_resumed_run_has_the_losses_of_an_uninterrupted_one(fill, tmp_path):
    model, optimizer = build()
    train(model, optimizer, 2)
    state = [model.state_dict(), optimizer.state_dict(), torch.get_rng_state()]
    path = save(state, tmp_path / "last.pt")
    expected = train(model, optimizer, 3), copy.deepcopy(model.state_dict())
    with lazyload.patch():
        model, _ = build()
        weights, optimizer_state, random_state = torch.load(path)
        assert is_unread(weights["0.weight"])
        fill(model, weights)
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.load_state_dict(optimizer_state)
        kept = [value for state in optimizer.state.values() for value in state.values()]
        kept += model.state_dict(keep_vars=True).values()
        assert not any(map(is_lazy, kept))
        torch.set_rng_state(random_state)
        assert train(model, optimizer, 3) == expected[0]
    assert_same(model.state_dict(), expected[1])


def test_a_script_prints_and_collects_what_it_would(tmp_path):
    losses = [torch.tensor(0.5), torch.tensor(0.25)]
    path = save([torch.nn.Parameter(ballast()), ballast(1).half().t(), losses], tmp_path / "a.pt")
    with lazyload.patch():
        loaded = torch.load(path)
    assert str(loaded) == str(torch.load(path))
    assert is_unread(loaded[1])
    assert torch.tensor(loaded[2]).tolist() == [0.5, 0.25]


def test_data_can_be_assigned_outside_the_block(path):
    with lazyload.patch():
        patched = torch.load(path)
    for weights in (patched, lazyload.load(path)):
        model = torch.nn.Linear(1000, 1100)
        model.weight.data = weights["weight"]
        assert torch.equal(model.weight, ballast())


@needs_lazy_tensors
def test_a_copy_into_a_model_leaves_the_checkpoint_lazy(path):
    with lazyload.patch():
        weights = torch.load(path)
        for _ in range(2):
            torch.nn.Linear(1000, 1100).load_state_dict(weights)
    assert all(map(is_lazy, weights.values()))


@needs_lazy_tensors
def test_what_an_operation_reads_twice_stays_in_memory(path):
    with lazyload.patch():
        once, twice = (torch.load(path)["weight"] for _ in range(2))
        for rows in once.split(100):
            rows.sum()
        assert twice.max() == twice.max() == ballast().max()
    python("-c", "import sys; open(sys.argv[1], 'w')", path)
    assert torch.equal(twice, ballast())
    with refused("truncated"):
        once.sum()


@needs_lazy_tensors
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_may_use_a_loaded_tensor(path):
    layer = torch.nn.Linear(3, 4)
    with lazyload.patch():
        table = torch.load(path)["weight"]
        compiled = torch.compile(lambda x: layer(x) + table[0, :4], backend="eager")
        assert torch.equal(compiled(torch.ones(3)), layer(torch.ones(3)) + ballast()[0, :4])


class Rows(torch.utils.data.Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.table[torch.tensor([index, -1])]
        return self.table[index], rows, self.table.data_ptr() in mapped_range()


def mapped_range():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0] for line in maps if line.endswith("model.pt\n") and "rw" in line]
    return range(*(int(edge, 16) for edge in spans[0].split("-"))) if spans else ()


def test_workers_that_only_collate_rows_share_the_files_memory(path):
    def collate(rows):
        return torch.utils.data.default_collate(rows), rows[0].data_ptr() in mapped_range()

    with lazyload.patch():
        table = torch.load(path)["weight"]
        loader = torch.utils.data.DataLoader(
            table, 2, sampler=[0, 1], num_workers=1, collate_fn=collate
        )
        [(batch, is_mapped)] = loader
    assert torch.equal(batch, ballast()[:2])
    assert is_mapped


def test_a_data_loaders_workers_share_the_files_memory(path):
    with lazyload.patch():
        dataset = Rows(torch.load(path)["weight"])
        batches = list(torch.utils.data.DataLoader(dataset, 2, num_workers=2))
    first, gathered, is_mapped = map(torch.cat, zip(*batches))
    assert torch.equal(first, ballast()[:4])
    assert torch.equal(gathered[:, 0], ballast()[:4])
    assert is_mapped.all()
