"""A torch that has renamed a private API gives an error that names it."""

import torch
from support import needs_lazy_tensors, python, save


@needs_lazy_tensors
def test_a_missing_function_is_named(tmp_path):
    script = f"""
import torch, lazyload
del torch._C._swap_tensor_impl
try:
    lazyload.lazy_state_dict({str(save({"w": torch.ones(2)}, tmp_path / "a.pt"))!r})["w"].add_(1)
except lazyload.CheckpointError as error:
    print(error)"""
    assert "needs torch._C._swap_tensor_impl, which torch" in python("-c", script).stdout
