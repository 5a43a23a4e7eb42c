"""The call that saves. torch is imported only once it runs."""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lazyload.api.arguments import (
    check_local,
    parse_path,
    parse_reading,
    parse_size,
    parse_target,
    parse_turns,
)
from lazyload.api.options import OPTIONS, AnyPath
from lazyload.errors import CheckpointError

if TYPE_CHECKING:
    import torch

SAVE_ALONE = "a state without DTensors can be saved by one rank, without group."


def save(
    state: Any,
    path: AnyPath,
    *,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    group: Any = None,
    timeout: float = OPTIONS["timeout"].default,
    buffer_size: int | str = OPTIONS["buffer_size"].default,
    progress: bool | None = None,
) -> list[Path]:
    """Streams a model or a training state into standard files, and returns the weights files.

    Args:
        state: A module, an optimizer, or a dict of those, of anything with `state_dict`, of
            tensors and of plain values. Tensors may be on GPUs, sharded, or lazy.
        path: One torch file if it ends in ".pt", ".pth", ".bin" or ".ckpt". One safetensors file
            if it ends in ".safetensors". Otherwise a folder, which for a transformers, diffusers
            or peft model is what its `save_pretrained` writes.
        dtype: Cast the floats, except an optimizer's and a scheduler's.
        quantize: A scheme of `convert`.
        max_shard_size: Bytes, or text such as "5GB", for each file of a folder.
        force: Replace the checkpoint in a folder that is not empty. A file is always replaced.
        group: The ranks that save together; by default the whole job, if the state has DTensors.
        timeout: Seconds to wait for a rank that is absent or makes no progress.
        buffer_size: The most memory that the bytes in flight may hold.
        progress: Show progress on stderr; by default if that is a terminal.

    With DTensors or a `group`, every rank must make this call, and each writes its own part of the
    files. The state must not change meanwhile. After any failure, what was at `path` is whole.
    """
    from lazyload.distributed.exchange import Exchange
    from lazyload.distributed.group import membership
    from lazyload.distributed.rendezvous import join_rendezvous
    from lazyload.saving.save import SaveOptions, save_state
    from lazyload.saving.snapshot import take_snapshot

    _, timeout = parse_turns({"timeout": timeout})
    snapshot = take_snapshot(state)
    member = membership(group) if snapshot.has_dtensors or group is not None else None
    with ExitStack() as cleanup, join_rendezvous(member, 1, timeout, SAVE_ALONE) as rendezvous:
        check_local("The path", path)
        shard_bytes = partial(parse_size, "max_shard_size")
        options = SaveOptions(
            Path(parse_path(path)),
            parse_target({"dtype": dtype, "quantize": quantize}),
            None if max_shard_size is None else shard_bytes(max_shard_size),
            force,
            parse_reading({"buffer_size": buffer_size}).buffer_bytes,
            progress,
            shard_bytes,
        )
        try:
            return save_state(state, snapshot, options, Exchange(rendezvous), cleanup)
        except OSError as error:
            raise CheckpointError(
                f"{os.fsdecode(path)} can't be written: {error.strerror or error}. What was there "
                "is unchanged."
            ) from None
