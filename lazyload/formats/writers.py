"""Where each tensor goes in an output file, and the bytes around them.

A file's head is written last, so one that is unfinished starts with zeros and never loads.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Mapping

from lazyload.core.dtypes import PACKED_FLOAT4
from lazyload.core.expression import Expression
from lazyload.core.limits import MAX_HEADER_BYTES
from lazyload.errors import CheckpointError
from lazyload.formats.stamp import METADATA_KEY, Stamp, encode_stamp

HEADER_ALIGNMENT = 4096


class Writer:
    """`offsets` has the tensors whose bytes are to be written, and `nbytes` is the file's size."""

    offsets: dict[str, int]
    nbytes: int

    def __init__(
        self, tensors: Mapping[str, Expression], stamp: Stamp, metadata: Mapping[str, str]
    ) -> None:
        """`metadata` is for a format that has a place for it."""
        self.tensors, self.stamp, self.metadata = tensors, stamp, metadata

    def frame(self, crcs: Mapping[str, int]) -> list[tuple[int, bytes]]:
        """Everything but the tensors, by offset. The first item is the file's head."""
        raise NotImplementedError

    def _stamp_text(self, crcs: Mapping[str, int]) -> str:
        ties = self.stamp.ties
        complete = {name: crcs.get(name, crcs.get(ties.get(name, ""), 0)) for name in self.tensors}
        return encode_stamp(replace(self.stamp, crcs=complete))


class SafetensorsWriter(Writer):
    def __init__(
        self, tensors: Mapping[str, Expression], stamp: Stamp, metadata: Mapping[str, str]
    ) -> None:
        super().__init__(tensors, stamp, metadata)
        self._header, starts, end = {}, {}, 0
        # Wide dtypes first: the format has no padding, and this keeps each tensor aligned.
        for name, (dtype, shape, nbytes, *_) in sorted(
            tensors.items(), key=lambda e: -e[1][0].itemsize
        ):
            if (
                not dtype.safetensors
                or name == "__metadata__"
                or (dtype is PACKED_FLOAT4 and not shape)
            ):
                raise CheckpointError(
                    f"{name!r} ({dtype}) can't be stored in safetensors. Write a .pt file "
                    "(--format pt)."
                )
            if dtype is PACKED_FLOAT4:
                shape = (*shape[:-1], 2 * shape[-1])
            offsets = [end, end + nbytes]
            self._header[name] = {
                "dtype": dtype.safetensors,
                "shape": shape,
                "data_offsets": offsets,
            }
            starts[name], end = offsets
        head_bytes = len(self.frame({})[0][1])
        if head_bytes > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{len(tensors):,} tensors are too many for one safetensors header. Pass "
                "--max-shard-size (max_shard_size), or write a .pt file (--format pt)."
            )
        self.offsets = {name: head_bytes + start for name, start in starts.items()}
        self.nbytes = head_bytes + end

    def frame(self, crcs: Mapping[str, int]) -> list[tuple[int, bytes]]:
        metadata = {"format": "pt", **self.metadata, METADATA_KEY: self._stamp_text(crcs)}
        text = json.dumps(
            {"__metadata__": metadata, **self._header}, separators=(",", ":")
        ).encode()
        text += b" " * (-(len(text) + 8) % HEADER_ALIGNMENT)
        return [(0, len(text).to_bytes(8, "little") + text)]
