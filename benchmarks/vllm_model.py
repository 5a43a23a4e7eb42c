"""vLLM's models and loaders with no GPU, and no engine. Its tests use this too."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator
from unittest import mock

import torch
import torch.distributed as dist

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


@contextmanager
def vllm_model(folder: Path, **arguments: Any) -> Iterator[tuple[Any, Callable[[], None]]]:
    """A model of zeros for this rank of the process group, and the call that fills it."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils.torch_utils import set_default_torch_dtype

    settings = {
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "dtype": "bfloat16",
        **arguments,
    }
    engine = EngineArgs(str(folder), compilation_config={"custom_ops": ["none"]}, **settings)
    with mock.patch.object(CpuPlatform, "check_and_update_config"):  # it asks for triton
        config = engine.create_engine_config()
    # With AMX, vLLM would pack weights with a kernel that only its CPU build has.
    no_amx = mock.patch.object(torch.cpu, "_is_amx_tile_supported", lambda: False)
    dtype = config.model_config.dtype
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), no_amx:
        rank, parallel = dist.get_rank(), config.parallel_config
        distributed.init_distributed_environment(
            dist.get_world_size(), rank, "env://", rank, "gloo"
        )
        distributed.initialize_model_parallel(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
        dist.barrier()  # new groups need the store, which ends with rank 0
        try:
            loader = get_model_loader(config.load_config)
            model = loader.create_model(config, config.model_config)
            for parameter in model.parameters():
                torch.Tensor.zero_(parameter.data)
            yield model, lambda: loader.load_weights(model, config.model_config)
        finally:
            distributed.destroy_model_parallel()
