"""For atheris: any bytes give a description or a CheckpointError. The first byte picks a form."""

from __future__ import annotations

import logging
import pkgutil
import sys
import tarfile
import tempfile
import zipfile
from argparse import Namespace
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import atheris
import torch
from safetensors.torch import save_file

with atheris.instrument_imports(include=["lazyload"]):
    import lazyload

    # The package would import them only at their first use, which is too late.
    for package in ("core", "formats", "layouts", "planning", "storage"):
        folder = import_module(f"lazyload.{package}").__path__
        for module in pkgutil.walk_packages(folder, f"lazyload.{package}."):
            import_module(module.name)

WHOLE_FILE, INSIDE_ZIP = b"\0", b"\1"  # in a zip, a pickle gets past its CRC


def write_seeds(folder: Path, corpus: Path) -> None:
    flat = torch.arange(12.0)
    weights = {"a": flat.view(3, 4).t(), "b": torch.nn.Parameter(flat[2:5]), "c": flat[0]}
    payloads = [
        {"module": weights, "args": Namespace(size=torch.Size([1]), rng=flat.numpy(), s={1})},
        torch.nn.Sequential(torch.nn.Linear(3, 4)),
        {"model": {"w": flat.view(torch.complex64).conj(), "q": [flat.to(torch.float8_e5m2)]}},
    ]
    for n, payload in enumerate(payloads):
        torch.save(payload, folder / f"{n}.pt", pickle_protocol=2 + n)
        with zipfile.ZipFile(folder / f"{n}.pt") as archive:
            (corpus / f"{n}.pkl").write_bytes(INSIDE_ZIP + archive.read(f"{n}/data.pkl"))
    torch.save(payloads[0], folder / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file({"w": flat}, folder / "plain.safetensors", {"format": "pt"})
    lazyload.convert(folder / "0.pt", folder / "ours.safetensors", rules={"*": lazyload.Split(0)})
    with tarfile.open(folder / "one.tar", "w") as tar:
        tar.add(folder / "plain.safetensors", "root/model.safetensors")
    for path in folder.iterdir():
        (corpus / path.name).write_bytes(WHOLE_FILE + path.read_bytes())


def try_input(path: Path, data: bytes) -> None:
    if data.startswith(INSIDE_ZIP):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a/data.pkl", data[1:])
            for key in range(2):
                archive.writestr(f"a/data/{key}", bytes(48))
    else:
        path.write_bytes(data[1:])
    with suppress(lazyload.CheckpointError):
        checkpoint = lazyload.open_checkpoint(path)
        repr((checkpoint, checkpoint.metadata, checkpoint.tensors()))


def main() -> None:
    logging.disable()
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        write_seeds(Path(folder), corpus)
    atheris.Setup(sys.argv, lambda data: try_input(corpus.with_name("input"), data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
