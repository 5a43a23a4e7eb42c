"""Small training runs, and the comparison of two states."""

import pytest
import torch
from support import save
from torch import nn

needs_dcp = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch is too old")


def save_distributed(state, path):
    from torch.distributed import checkpoint

    checkpoint.save(state, checkpoint_id=path)
    return path


each_writer = pytest.mark.parametrize(
    "write", [save, pytest.param(save_distributed, marks=needs_dcp)]
)


def network(seed=0, device="cpu", bias=True):
    torch.manual_seed(seed)
    layers = [nn.Linear(*size, bias, device=device) for size in [(6, 7), (7, 7), (7, 2)]]
    return nn.Sequential(layers[0], nn.Tanh(), *layers[1:])


def train(model, optimizer, steps=3, scheduler=None):
    """The losses. Every call sees the same batches."""
    batches, losses = torch.Generator().manual_seed(1), []
    dtype = next(model.parameters()).dtype
    for _ in range(steps):
        batch = torch.randn(4, 6, generator=batches).to(dtype)

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = model(batch).abs().mean()
            loss.backward()
            return loss

        losses.append(optimizer.step(closure).item())
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(1.0)
        elif scheduler:
            scheduler.step()
    return losses


def state_dicts(state):
    return {key: getattr(value, "state_dict", lambda v=value: v)() for key, value in state.items()}


def described(value):
    """Equal for two states only if their types, dtypes, devices and values all are."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), {key: described(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [described(item) for item in value]
    return value.__name__ if hasattr(value, "__name__") else (type(value), value)
