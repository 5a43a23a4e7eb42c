"""What the engine asks of a server."""

import gc
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import (
    ROOT,
    assert_same,
    cut,
    environment,
    glm_quantized,
    glm_rank,
    load,
    python,
    random,
    rezip,
    save,
    save_glm,
    whole_glm,
)
from test_cuda import build_package

import lazyload
from lazyload import Split

MIB = 1 << 20


def matrices(count=4):
    return {f"w{n}": random(2048, 1024, seed=n) for n in range(count)}


@pytest.fixture(params=["a.safetensors", "a.pt", "legacy.pt"])
def url(request, server, tmp_path):
    path = tmp_path / request.param
    if path.suffix == ".pt":
        save(matrices(), path, _use_new_zipfile_serialization=path.stem == "a")
    else:
        save_file(matrices(), path)
    return f"{server.url}/{path.name}"


def test_describing_fetches_only_the_index(server, url):
    assert len(lazyload.open_checkpoint(url).tensors()) == 4
    assert sum(server.sent) < MIB / 8


def test_a_rank_fetches_only_its_rows(server, url):
    loaded = load(url, 1, world_size=4, rules={"*": Split(0)})
    assert_same(loaded, {name: cut(tensor, 1, 4) for name, tensor in matrices().items()})
    assert sum(server.sent) <= 1.1 * 4 * MIB


def test_what_is_left_out_is_not_fetched(server, url):
    assert_same(load(url, include="w[12]", exclude="w1"), {"w2": matrices()["w2"]})
    assert sum(server.sent) <= 1.1 * 4 * MIB


def test_columns_are_not_fetched_a_row_at_a_time(server, url):
    loaded = load(url, 1, world_size=4, rules={"*": Split(1)})
    assert_same(loaded, {name: cut(tensor, 1, 4, axis=1) for name, tensor in matrices().items()})
    assert len(server.seen) < 40


def test_rows_that_lie_far_apart_are_fetched_alone(server, tmp_path):
    weight = random(4, 4 * MIB)
    save_file({"w": weight}, tmp_path / "a.safetensors")
    loaded = load(f"{server.url}/a.safetensors", 5, world_size=16, rules={"*": Split(1)})
    assert torch.equal(loaded["w"], cut(weight, 5, 16, axis=1))
    assert sum(server.sent) <= 1.1 * 2 * MIB


@pytest.mark.parametrize("buffer_size", ["64KiB", "2MiB", "32MiB"])
@pytest.mark.parametrize("degree", [1, 8])
def test_quantizing_shares_requests_too(server, tmp_path, degree, buffer_size):
    whole = whole_glm(layers=1, hidden=1024, inner=2048)
    save_glm(tmp_path / "glm", whole, 4)
    subprocess.run(["tar", "cf", "glm.tar", "glm"], cwd=tmp_path, check=True)
    options = {"world_size": degree, "quantize": "int4", "buffer_size": buffer_size}
    loaded = load(f"{server.url}/glm.tar", 0, **options)
    assert_same(loaded, glm_quantized(glm_rank(whole, 0, degree), 4))
    assert sum(server.sent) <= 1.1 * (tmp_path / "glm.tar").stat().st_size
    if buffer_size == "32MiB":
        assert sum(seen.range[1] - seen.range[0] > 40_000 for seen in server.seen) < 50


def test_a_transposed_weight_is_not_fetched_again_for_each_band(server, tmp_path):
    weights = {"layer.attention.dense.weight": random(2048, 4096).t()}
    save(weights, tmp_path / "a.pt")
    assert_same(
        load(f"{server.url}/a.pt", quantize="int8"), load(tmp_path / "a.pt", quantize="int8")
    )
    assert sum(server.sent) <= 5 * 16 * MIB


def test_deflated_and_strided_tensors_arrive(server, tmp_path):
    weights = {"t": random(700, 900).t(), "every other": random(999, 500)[::2, 1::3]}
    rezip(save(weights, tmp_path / "a.pt"), tmp_path / "b.pt", compression=zipfile.ZIP_DEFLATED)
    for name in ("a.pt", "b.pt"):
        assert_same(load(f"{server.url}/{name}"), weights)


@pytest.mark.parametrize("is_zip", [True, False])
def test_the_headers_of_many_records_are_fetched_together(server, tmp_path, is_zip):
    weights = {f"w{n}": random(2000 if n % 5 else 40_000, seed=n) for n in range(500)}
    save(weights, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    in_flight, most = [], []

    def slowly(request):
        in_flight.append(None)
        time.sleep(0.02)
        most.append(len(in_flight))
        in_flight.pop()
        request.serve()

    server.answer = slowly
    assert len(lazyload.open_checkpoint(f"{server.url}/a.pt").tensors()) == 500
    assert len(most) < 125
    assert 4 < max(most) <= 32
    assert_same(load(f"{server.url}/a.pt"), weights)


@pytest.mark.parametrize(("buffer_size", "expected"), [("32MiB", range(8, 33)), ("2MiB", [2])])
def test_the_queue_deepens_as_far_as_the_buffer_allows(server, tmp_path, buffer_size, expected):
    save_file(matrices(12), tmp_path / "a.safetensors")
    server.fail(lambda request: (time.sleep(0.1), request.serve()))
    assert_same(load(f"{server.url}/a.safetensors", buffer_size=buffer_size), matrices(12))
    assert len(server.connections) in expected
    assert len(server.seen) < 50  # a request spans many slots


@pytest.mark.skipif(torch.__version__ < "2.4", reason="lazy tensors need a newer torch")
def test_lazy_tensors_keep_their_connections_and_survive_a_fork(server, tmp_path):
    weights = {f"w{n}": random(300, 300, seed=n) for n in range(30)}
    save_file(weights, tmp_path / "a.safetensors")
    with lazyload.lazy_state_dict(f"{server.url}/a.safetensors") as lazies:

        def is_read_rightly():
            read = {n: torch.empty_like(t).copy_(lazies[n]) for n, t in weights.items()}
            return all(read[n].numpy().tobytes() == t.numpy().tobytes() for n, t in weights.items())

        assert is_read_rightly()
        before = len(server.connections)
        assert before <= 2
        if not (child := os.fork()):
            try:
                os._exit(0 if is_read_rightly() else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        after = len(server.connections)
        assert after > before
        assert is_read_rightly()
        assert len(server.connections) == after


def open_sockets(server):
    """The bytes that wait in each connection to it."""
    rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines())
    ours = [row for row in rows if row[2].endswith(f":{server.server_port:04X}") and row[3] == "01"]
    return [int(row[4].partition(":")[2], 16) for row in ours]


def test_the_sockets_of_a_slow_reader_hold_little(server, tmp_path):
    save_file({"w": torch.zeros(64, MIB)}, tmp_path / "a.safetensors")
    command = [sys.executable, "-m", "lazyload", "verify", f"{server.url}/a.safetensors"]
    fullest = []
    with subprocess.Popen(command, env=environment()) as process:

        def pause_the_reader(request):
            process.send_signal(signal.SIGSTOP)
            threading.Timer(0.3, resume).start()
            request.serve()

        def resume():
            fullest.append(max(open_sockets(server)))
            process.send_signal(signal.SIGCONT)

        server.fail(pause_the_reader, 1, lambda _: sum(server.sent) > 128 * MIB)
    assert process.returncode == 0
    assert 0 < fullest[0] <= 1.1 * MIB


def test_no_socket_outlives_a_call(server, url):
    gc.disable()
    try:
        load(url)
        assert not open_sockets(server)
    finally:
        gc.enable()
    checkpoint = lazyload.open_checkpoint(url)
    assert open_sockets(server)  # it may have more indexes to read
    del checkpoint
    gc.collect()
    assert not open_sockets(server)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "runtime"), [("address,undefined", "asan"), ("thread", "tsan")]
)
def test_requests_and_their_faults_under_sanitizers(tmp_path, sanitizer, runtime):
    build_package(tmp_path, f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all")
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (f"lib{runtime}.so", "libstdc++.so")
    ]
    chosen = "ridden_out or lasting or replaced or runs_out or certificate or shares_requests"
    done = python(
        *("-m", "pytest", "-xqs", "-pno:cacheprovider", "-opythonpath=", "-k", chosen),
        *(ROOT / "tests/storage/test_web.py", __file__),
        cwd=tmp_path,
        prefix=["setarch", platform.machine(), "-R", "env", f"LD_PRELOAD={' '.join(preloaded)}"],
        PYTHONPATH=os.pathsep.join(map(str, [tmp_path, ROOT / "tests", ROOT])),
        ASAN_OPTIONS="detect_leaks=0",
        # The atomics of libraries that were built without it are invisible to it.
        TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1",
    )
    assert re.search(r"^\d\d+ passed", done.stdout, re.M)
    assert "Sanitizer" not in done.stderr


def test_the_declarations_match_curl_h():
    def compiled(source):
        command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{ROOT / 'csrc'}", "-xc++", "-"]
        return subprocess.run(command, input=source, capture_output=True, text=True)

    if compiled("#include <curl/curl.h>\nauto option = CURLOPT_QUICK_EXIT;").returncode:
        pytest.skip("the headers of libcurl 7.87 or later are not installed")
    source = (ROOT / "tests/engine/against_curl_h.cpp").read_text()
    done = compiled(source)
    assert done.returncode == 0, done.stderr
    declared = re.findall(r"\b(k[A-Z]\w+) =", (ROOT / "csrc/remote/curl_api.hpp").read_text())
    assert set(declared) <= set(re.findall(r"\w+", source))
