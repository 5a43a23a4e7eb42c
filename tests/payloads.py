"""Payloads of every kind that torch.save takes, and their comparison once loaded."""

import argparse
import collections
import inspect

import numpy
import torch
from support import raw_bytes

from lazyload import lazy

HAS_WEIGHTS_ONLY = "weights_only" in inspect.signature(torch.load).parameters
TRUSTING = {"weights_only": False} if HAS_WEIGHTS_ONLY else {}


def ballast(seed=0):
    """Enough for `patch` to stream the file."""
    return torch.rand(1100, 1000, generator=torch.Generator().manual_seed(seed))


class Tagged(torch.Tensor):
    pass


class Doubling:
    """Writes to its tensor as it is unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.tensor = state["tensor"]
        self.tensor.data.mul_(2)


def nested():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(5, 3)).sum().backward()
    optimizer.step()
    pair = (torch.arange(3), [torch.ones(2).bool(), None])
    cycle = [torch.rand(2)]
    cycle.append((cycle, torch.rand(3)))
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "values": [1, 2.5, "text", (), torch.Size([2]), torch.float16, torch.device("cpu")],
        7: pair,
        (1, "a"): pair,
        "cycle": cycle,
        "random": torch.get_rng_state(),
        "empty": torch.ones(0, 3),
        "kinds": [torch.rand(3).to(d) for d in (torch.half, torch.bfloat16, torch.cfloat)],
    }


def views():
    base = torch.arange(1200.0)
    cube = base.view(4, 50, 6)
    return {
        "base": base,
        "same": base,
        "turned": cube.permute(2, 0, 1),
        "slice": cube[1:, ::2, 3],
        "expanded": base[7:10].expand(4, 3),
        "only a part": torch.arange(50)[10:20],
        "last": torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    }


def parameters():
    tied, noted = torch.nn.Parameter(torch.rand(300, 2)), torch.rand(300)
    noted.note, noted.scale = "a note", torch.rand(1)
    marked = torch.nn.Parameter(torch.rand(300), requires_grad=False)
    marked.is_parallel = True
    trainable = torch.rand(300, requires_grad=True)
    return [tied, tied, tied.data, noted, marked, trainable, torch.empty(3, device="meta")]


def unusual_tensors():
    values, number = torch.rand(3), torch.rand(4, dtype=torch.cfloat)
    return {
        "sparse": torch.sparse_coo_tensor(torch.tensor([[0, 2, 3]]), values, (5,)),
        "its values": values,
        "quantized": torch.quantize_per_tensor(torch.rand(4), 0.1, 3, torch.qint8),
        "by channel": torch.quantize_per_channel(
            torch.rand(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.quint8
        ),
        "conjugate": number.conj(),
        "number": number,
    }


def objects():
    shared, key = torch.arange(400.0), torch.ones(300)
    return {
        "args": argparse.Namespace(rate=0.1, mask=torch.ones(2)),
        "array": numpy.arange(3),
        "module": torch.nn.Linear(2, 2),
        "subclass": torch.rand(3).as_subclass(Tagged),
        "defaults": collections.defaultdict(list, a=torch.rand(2)),
        "shared": shared,
        "doubling": Doubling(shared),
        "view of the doubled": shared[1:],
        "set": {key},
        "member": key,
    }


SAFE = [nested, views, parameters, unusual_tensors]


def is_lazy(tensor):
    return type(tensor).__name__ == "LazyTensor"


def is_unread(tensor):
    """Lazy, or on an old torch in a mapping of a file."""
    if lazy.is_supported():
        return is_lazy(tensor)
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *_ in map(str.split, maps):
            start, stop = (int(edge, 16) for edge in span.split("-"))
            if start <= tensor.data_ptr() < stop:
                return inode != "0"
    return False


def assert_alike(actual, expected):
    """In nesting, types, values and identity, and in what a write to each tensor changes."""
    pairs = []
    _compare(actual, expected, "payload", {}, pairs)
    for ours, theirs, _ in pairs:
        if theirs.is_floating_point() and theirs.numel() and 0 not in theirs.stride():
            ours.data.add_(1)
            theirs.data.add_(1)
    for ours, theirs, path in pairs:
        assert raw_bytes(ours) == raw_bytes(theirs), f"{path}, once the tensors were written"


def _compare(a, b, path, seen, pairs):
    if isinstance(b, (dict, list, torch.Tensor)) or (isinstance(b, tuple) and b):
        if id(b) in seen:
            assert seen[id(b)][0] is a, path
            return
        seen[id(b)] = a, b
    if isinstance(b, torch.Tensor):
        _compare_tensors(a, b, path, pairs)
        own = {name: value for name, value in vars(b).items() if name[0] != "_"}
        _compare({name: getattr(a, name) for name in own}, own, f"{path}.__dict__", seen, pairs)
        return
    assert type(a) is type(b), path
    if isinstance(b, dict):
        assert list(a) == list(b), path
        for key in b:
            _compare(a[key], b[key], f"{path}[{key!r}]", seen, pairs)
    elif isinstance(b, (list, tuple, set)):
        assert len(a) == len(b), path
        for index, (x, y) in enumerate(zip(a, b)):
            _compare(x, y, f"{path}[{index}]", seen, pairs)
    elif not hasattr(b, "__dict__"):
        assert numpy.all(a == b), path
    if hasattr(b, "__dict__"):
        _compare(vars(a), vars(b), f"{path}.__dict__", seen, pairs)


def _compare_tensors(a, b, path, pairs):
    assert type(a) is type(b) or (is_lazy(a) and type(b) is not Tagged), path
    assert isinstance(a, torch.nn.Parameter) == isinstance(b, torch.nn.Parameter), path
    for name in ("shape", "dtype", "device", "layout", "requires_grad", "is_leaf"):
        assert getattr(a, name) == getattr(b, name), (path, name)
    if b.is_sparse:
        assert torch.equal(a.to_dense(), b.to_dense()), path
    elif b.is_quantized:
        assert torch.equal(a.dequantize(), b.dequantize()), path
    else:
        assert (a.stride(), a.storage_offset()) == (b.stride(), b.storage_offset()), path
        if not b.is_meta:
            assert raw_bytes(a) == raw_bytes(b), path
            pairs.append((a, b, path))
