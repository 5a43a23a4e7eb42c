"""Names without the parts that torch's wrappers put in."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lazyload.frameworks import framework_of
from lazyload.frameworks.wrappers import plain_names, unwrap


def test_only_real_wrappers_leave_a_name():
    layers = nn.ModuleList(nn.Sequential(nn.Linear(1, 1)) for _ in range(3))
    model = nn.ModuleDict({"module": nn.BatchNorm1d(1), "layers": layers})
    keys, parameters = list(model.state_dict()), [name for name, _ in model.named_parameters()]
    compiled = getattr(torch, "compile", lambda module, backend: module)
    layers[0] = checkpoint_wrapper(layers[0])
    layers[1] = compiled(checkpoint_wrapper(layers[1]), backend="eager")
    layers[2] = checkpoint_wrapper(compiled(layers[2], backend="eager"))
    wrapped = compiled(nn.DataParallel(model), backend="eager")
    plain = plain_names(wrapped)
    assert [plain(key) for key in wrapped.state_dict()] == keys
    assert [plain(name) for name, _ in wrapped.named_parameters()] == parameters
    assert unwrap(wrapped) is model
    assert framework_of(model) is None
