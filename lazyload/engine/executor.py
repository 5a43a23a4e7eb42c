"""Carries out requests. A load, a lazy tensor's copy and a conversion all come through here."""

from __future__ import annotations

from contextlib import closing
from typing import Sequence

from lazyload.core.expression import Quantized
from lazyload.core.limits import MIB
from lazyload.core.slicing import crop
from lazyload.core.strides import boxes
from lazyload.engine.engine import Engine, Named, ReadOptions
from lazyload.engine.progress import Progress
from lazyload.engine.sink import Sink
from lazyload.engine.staging import Calculate, Stager
from lazyload.planning.requests import Request
from lazyload.planning.route import dense_strides, is_direct, scratch_order, staging_order

SCRATCH_BYTES = 32 * MIB  # of a GPU's memory


class Executor:
    """Serves any requests that are made from `tensors`, through one engine, until it is closed."""

    def __init__(
        self, tensors: Named, options: ReadOptions, progress: Progress, calculate: Calculate
    ) -> None:
        self.engine = Engine(tensors, options, progress)
        self._stager = Stager(self.engine, calculate)

    def __enter__(self) -> Executor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rest(self) -> None:
        """Lets go of files, connections and memory, until the next run."""
        self._stager.release()
        self.engine.rest()

    def close(self) -> None:
        self._stager.release()
        self.engine.close()

    def run(self, requests: Sequence[Request], sink: Sink, finish: bool = True) -> None:
        """With `finish`, also reads whatever the checksums still lack."""
        engine = self.engine
        if len(requests) == 1:  # a lazy tensor's usual copy, to which batching would add a fifth
            _, tensor, place = requests[0]
            if type(tensor) is not Quantized and is_direct(tensor, place):
                sink.wait(place.device, engine.idle)
                engine.copy(requests, [sink.address(0)], sink.for_engine(place.device), finish)
                return
        staged = dict.fromkeys(staging_order(requests))
        # Requests and their addresses, by whether they are quantized and by their device.
        batches: dict[tuple[bool, str], tuple[list[Request], list[int]]] = {}
        for index, request in enumerate(requests):
            if index not in staged:
                _, tensor, place = request
                key = type(tensor) is Quantized, place.device
                batch, addresses = batches.get(key) or batches.setdefault(key, ([], []))
                batch.append(request)
                addresses.append(sink.address(index))
        for index in staged:
            sink.wait(requests[index].place.device, engine.idle)
            self._stage(index, requests[index], sink)
        # Plain copies come last, so that what a checksum lacks is read with them, in file order.
        keys = sorted(batches, reverse=True)
        for key in keys:
            is_quantized, device = key
            sink.wait(device, engine.idle)
            if is_quantized:
                engine.quantize(*batches[key], sink.for_engine(device))
            else:
                engine.copy(*batches[key], sink.for_engine(device), finish and key is keys[-1])
        if finish and (not keys or keys[-1][0]):
            engine.finish()

    def _stage(self, index: int, request: Request, sink: Sink) -> None:
        """In blocks: on the GPU if only the strides are in the way, and otherwise on the host."""
        name, tensor, place = request
        order = scratch_order(tensor, place)
        if order is None:
            with closing(self._stager.blocks(request)) as blocks:
                sink.put(index, blocks)
            return
        for box in boxes(tensor.shape, SCRATCH_BYTES // tensor.dtype.itemsize, order):
            block = crop(tensor, box)
            strides = dense_strides(block, order)
            part = Request(name, block, place._replace(byte_strides=strides))
            with sink.scratch(index, box, strides) as address:
                self.engine.copy([part], [address], sink.for_engine(place.device))
