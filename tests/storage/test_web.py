"""Against a server that misbehaves."""

import gzip
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tarfile
import time
from base64 import b64encode
from email.utils import formatdate
from pathlib import Path

import pytest
import torch
from faulty import Request, serving
from ranks import run_ranks
from safetensors.torch import save_file
from support import (
    assert_same,
    cli,
    environment,
    glm_rank,
    load,
    python,
    random,
    refused,
    save,
    save_glm,
    whole_glm,
)

import lazyload
from lazyload.api.arguments import parse_path
from lazyload.storage import http

WEIGHTS = {
    "a": random(3, 1 << 19, seed=0),
    "small": random(7, seed=1),
    "b": random(999, 999, seed=2),
}
LOGIN = f"Basic {b64encode(b'me:pass/secret').decode()}"


def always(_):
    return True


@pytest.fixture
def url(server, tmp_path):
    """Of a file without checksums, so that wrong bytes would pass."""
    save_file(WEIGHTS, tmp_path / "a.safetensors")
    return f"{server.url}/a.safetensors"


def with_secrets(url):
    return url.replace("://", "://me:pass%2Fsecret@") + "?token=secret#secret"


def cut_in_headers(request):
    request.wfile.write(b"HTTP/1.1 206 Partial Content\r\nContent-Ty")
    request.close_connection = True


def shifted(request):
    request.range = (request.range[0] + 2, request.range[1] + 2)
    request.serve()


def shortened(request):
    request.range = (request.range[0], min(request.range[1], request.range[0] + 20_001))
    request.serve()


def whole(request):
    request.range = None
    request.serve()


def compressed(request):
    """As a proxy does that compresses each range by itself, and keeps the other headers."""
    path = request.server.folder / request.name
    data = path.read_bytes()
    begin, end = request.range[0], min(request.range[1], len(data))
    request.reply(
        206,
        gzip.compress(data[begin:end], 0),
        sent=10**9,
        Content_Length=None,
        Content_Range=f"bytes {begin}-{end - 1}/{len(data)}",
        Content_Encoding="gzip",
        ETag=f'"{path.stat().st_ino}"',
    )


RETRYABLE = {
    **{str(n): lambda request, n=n: request.reply(n, b"busy") for n in (408, 429, 500, 502, 503)},
    "no answer": lambda request: setattr(request, "close_connection", True),
    "cut in the headers": cut_in_headers,
    "cut before the body": lambda request: request.serve(sent=0),
    "cut in the body": lambda request: request.serve(sent=1001),
    "cut, with no length": lambda request: request.serve(sent=1001, Content_Length=None),
    "stalled": Request.stall,
    "silent": lambda request: request.server.closing.wait(),
    "another range": shifted,
    "a shorter range": shortened,
}


@pytest.mark.parametrize("stage", ["index", "data"])
@pytest.mark.parametrize("fault", RETRYABLE)
def test_retryable_faults_are_ridden_out(server, url, monkeypatch, fault, stage):
    if fault in ("stalled", "silent"):
        monkeypatch.setattr(http, "STALL_SECONDS", 0.3)
    struck = server.fail(RETRYABLE[fault], 2, lambda request: request.is_data == (stage == "data"))
    assert_same(load(url), WEIGHTS)
    assert len(struck) >= 2 or (stage == "index" and struck)


def test_a_cut_body_is_resumed_where_it_stopped(server, url, tmp_path):
    server.fail(lambda request: request.serve(sent=33_333), when=always)
    assert_same(load(url, dtype="float32"), {n: t.float() for n, t in WEIGHTS.items()})
    assert sum(server.sent) < 1.02 * (tmp_path / "a.safetensors").stat().st_size


@pytest.mark.parametrize("form", [lambda: 1, lambda: formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_honoured(server, url, form):
    server.fail(lambda request: request.reply(429, Retry_After=form()), times=1)
    started = time.monotonic()
    assert_same(load(url), WEIGHTS)
    assert time.monotonic() - started >= 1


LASTING = {
    "absent": (lambda r: r.reply(404), ["does not exist", "404", "Check the URL"]),
    "denied": (lambda r: r.reply(403, r.path.encode()), ["access is denied", "403", "expired"]),
    "down": (lambda r: r.reply(503), ["failed 8 times in a row", "503", "Try again later"]),
    "away": (lambda r: r.reply(429, Retry_After=86400), ["wait of 86,400 s", "429"]),
    "no bytes": (lambda r: r.serve(sent=0), ["failed 8 times in a row"]),
    "wrong bytes": (shifted, ["not with the bytes that were asked for"]),
    "no ranges": (whole, ["ignores Range requests", "200", "download it first"]),
    "gzip": (compressed, ["compressed", "Content-Encoding", "download it first"]),
    "brotli": (lambda r: r.serve(Content_Encoding="br"), ["compressed"]),
    "a loop": (lambda r: r.reply(302, Location=r.path), ["redirected, but never to a file", "302"]),
    "to a file": (lambda r: r.reply(302, Location="file:///a.pt"), ["not valid", "302"]),
    "escapes": (lambda r: r.reply(418, b"<Code>\x1b[2J</Code>"), [r"\(HTTP 418[\w' ]*\)"]),
}


@pytest.mark.parametrize("when", [always, lambda request: request.is_data], ids=["index", "data"])
@pytest.mark.parametrize("fault", LASTING)
def test_lasting_faults_are_named_without_secrets(server, url, caplog, fault, when):
    caplog.set_level(logging.DEBUG, "lazyload")
    server.fail(LASTING[fault][0], when=when)
    with refused(url, *LASTING[fault][1]) as caught:
        load(with_secrets(url))
    assert "secret" not in f"{caught.value} {caught.value.__context__} {caplog.text}"
    assert len(server.seen) < 150


@pytest.mark.parametrize("label", ["", "Identity", "aws-chunked", "UTF-8"])
def test_an_encoding_that_changes_no_byte_is_accepted(server, url, label):
    server.answer = lambda request: request.serve(Content_Encoding=label)
    assert_same(load(url), WEIGHTS)


@pytest.mark.parametrize("pin", ["ETag", "Last-Modified", "size"])
def test_a_file_that_is_replaced_is_never_mixed(server, url, tmp_path, pin):
    def answer(request):
        if request.is_data and sum(seen.is_data for seen in server.seen) > 1:
            request.name = "new"
        date = formatdate(len(request.name), usegmt=True)
        request.serve(**{"Last-Modified": {"Last_Modified": date}}.get(pin, {}), **tag)

    tag = {} if pin == "ETag" else {"ETag": None}
    more = {"z": random(1)} if pin == "size" else {}
    save_file({**{name: -tensor for name, tensor in WEIGHTS.items()}, **more}, tmp_path / "new")
    server.answer = answer
    with refused("a.safetensors was replaced while it was being read"):
        load(url)


def test_a_reply_that_does_not_name_its_version_is_not_used(server, url):
    server.fail(lambda request: request.serve(ETag=None))
    with refused("not with the bytes that were asked for"):
        load(url)


def test_secrets_stay_with_their_server(server, url, tmp_path):
    with serving(tmp_path) as other:
        server.answer = lambda request: request.reply(
            302, Location=f"{other.url}/a.safetensors?own" if request.name == "moved" else "/moved"
        )
        assert_same(load(with_secrets(url)), WEIGHTS)
    asked = [(seen.name, seen.query, seen.headers["Authorization"]) for seen in server.seen]
    assert asked == [("a.safetensors", "token=secret", LOGIN), ("moved", "", LOGIN)]
    assert {(s.query, s.headers["Authorization"]) for s in other.seen} == {("own", None)}


@pytest.mark.parametrize("uses", [1, 3])
def test_a_signed_address_that_runs_out_is_asked_for_again(server, url, uses):
    left = {}

    def answer(request):
        if not request.query:
            signature = os.urandom(8).hex()
            left[signature] = [None] * uses
            return request.reply(307, Location=f"?{signature}")
        try:
            left[request.query].pop()
        except IndexError:
            return request.reply(403)
        request.serve()

    server.answer = answer
    assert_same(load(url), WEIGHTS)
    assert len(left) > 1


def test_no_login_or_query_reaches_an_output(server, url, tmp_path):
    secret = with_secrets(url)
    commands = [("inspect", secret), ("verify", secret), ("convert", secret, tmp_path / "out")]
    outputs = [done.stdout + done.stderr for done in (cli(*words) for words in commands)]
    assert url in outputs[0]
    checkpoint = lazyload.open_checkpoint(secret)
    files = [path.read_bytes() for path in (tmp_path / "out").iterdir()]
    assert "secret" not in repr((outputs, checkpoint, pickle.dumps(parse_path(secret))))
    assert files and not any(b"secret" in data for data in files)


@pytest.mark.parametrize(
    ("path", "phrase"),
    [
        ("http://me:a/secret@127.0.0.1/a.pt", "not valid"),
        ("http://127.0.0.1:1/folder/?secret", "can't list a folder"),
        ("http://127.0.0.1:1/a.pt?secret", "can't be reached"),
        ("ftp://me:secret@127.0.0.1/a.pt", "one of s3://, hf://"),
        (Path("http://127.0.0.1:1/a.pt?secret"), "as a str"),
        ("some-org/some-model", "pass hf://some-org/some-model"),
    ],
)
def test_a_path_that_leads_nowhere_is_explained(loopback, path, phrase):
    with refused(phrase) as caught:
        load(path)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("variable", ["CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_certificate_must_be_trusted(url, tmp_path, certificate, monkeypatch, variable):
    with serving(tmp_path, certificate) as secure:
        address = f"{secure.url}/a.safetensors"
        with refused("certificate is not trusted", "CURL_CA_BUNDLE"):
            load(address)
        monkeypatch.setenv(variable, str(tmp_path / "absent.pem"))
        with refused("certificate is not trusted"):
            load(address)
        monkeypatch.setenv(variable, str(certificate[0]))
        with refused("certificate is not trusted", "localhost"):
            load(address.replace("127.0.0.1", "localhost"))
        assert not secure.seen
        assert_same(load(address), WEIGHTS)
        secure.answer = lambda request: request.reply(302, Location=url)
        with refused("not encrypted"):
            load(address)


def test_a_proxy_is_used(server, url, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.delenv("no_proxy")
    assert_same(load("http://127.0.0.1:1/a.safetensors"), WEIGHTS)


def save_sharded(folder, names):
    folder.mkdir()
    weight_map = dict(zip(WEIGHTS, names))
    for key, name in weight_map.items():
        save_file({key: WEIGHTS[key]}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_an_index_brings_its_shards(server, tmp_path):
    names = ["model-00001-of-00003.safetensors", "a b+é?.safetensors", "100%25#.safetensors"]
    save_sharded(tmp_path / "my model", names)
    (tmp_path / "my model/config.json").write_text("{}")
    url = f"{server.url}/my%20model/model.safetensors.index.json?token=secret"
    assert_same(load(url), WEIGHTS)
    lazyload.convert(url, tmp_path / "out")
    assert (tmp_path / "out/config.json").exists()
    assert {(s.name.partition("/")[0], s.query) for s in server.seen} == {
        ("my model", "token=secret")
    }
    server.fail(lambda request: request.reply(403), when=lambda request: "00001" in request.name)
    with refused(f"{names[0]} can't be read: access is denied"):
        load(url)


def test_a_page_that_is_served_for_any_name_is_no_side_file(server, tmp_path):
    server.fail(
        lambda request: request.reply(200, b"\n<html></html>", Content_Type="text/html"),
        when=lambda request: (
            request.name.startswith("model/") and not (tmp_path / request.name).exists()
        ),
    )
    save_sharded(tmp_path / "model", ["a.safetensors", "b.safetensors", "c.safetensors"])
    lazyload.convert(f"{server.url}/model/model.safetensors.index.json", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


def test_a_lasting_fault_does_not_wait_for_a_stalled_neighbour(server, tmp_path):
    save_sharded(tmp_path / "model", [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)])
    server.fail(lambda _: server.closing.wait(), when=lambda request: "-of-" in request.name)
    server.fail(lambda request: request.reply(404), when=lambda request: "00001" in request.name)
    with refused("00001-of-00003.safetensors does not exist"):
        load(f"{server.url}/model/model.safetensors.index.json")
    assert sum("00002" in seen.name for seen in server.seen) <= 1


def test_an_index_never_leads_outside_its_folder(server, tmp_path):
    save_sharded(tmp_path / "model", ["a.safetensors", "../b.safetensors", "c.safetensors"])
    with refused("outside its folder"):
        load(f"{server.url}/model/model.safetensors.index.json")
    assert not [seen for seen in server.seen if "b.safetensors" in seen.name]


@pytest.mark.parametrize("suffixes", [["aa", "ab", "ac", "ad"], ["01", "02", "03", "04"]])
def test_the_first_part_of_a_tar_brings_the_others(server, tmp_path, suffixes):
    with tarfile.open(tmp_path / "whole.tar", "w") as tar:
        tar.add(save_glm(tmp_path / "glm", whole_glm(), 4), "glm")
    data = (tmp_path / "whole.tar").read_bytes()
    step = len(data) // 4 + 1
    for n, suffix in enumerate(suffixes):
        (tmp_path / f"glm.tar.part_{suffix}").write_bytes(data[n * step : (n + 1) * step])
    url = f"{server.url}/glm.tar.part_{suffixes[0]}"
    assert_same(load(url, 1, world_size=2), glm_rank(whole_glm(), 1, 2))
    (tmp_path / f"glm.tar.part_{suffixes[2]}").unlink()
    with refused(f"missing glm.tar.part_{suffixes[2]}"):
        load(url, 0)


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html><html>Sign in</html>"])
def test_a_file_that_is_no_checkpoint_is_named_as_it_is_on_disk(server, tmp_path, content):
    (tmp_path / "a.pt").write_bytes(content)
    with refused("a.pt") as local:
        load(tmp_path / "a.pt")
    with refused("a.pt") as remote:
        load(f"{server.url}/a.pt")
    assert str(remote.value) == str(local.value).replace(str(tmp_path), server.url)


def test_verify_does_not_call_a_servers_fault_damage(server, url):
    server.fail(lambda request: request.reply(403))
    done = cli("verify", url, check=False)
    assert (done.returncode, "access is denied" in done.stderr) == (1, True)
    assert "DAMAGED" not in done.stdout


def interrupt(process, thread):
    """The kernel may give a signal to any thread. It prefers the one that `kill` names."""
    others = set(map(int, os.listdir(f"/proc/{process.pid}/task"))) - {process.pid}
    os.kill(process.pid if thread == "main" else max(others, default=process.pid), signal.SIGINT)


@pytest.mark.parametrize("thread", ["main", "other"])
@pytest.mark.parametrize("stage", ["index", "data", "waiting"])
def test_ctrl_c_stops_a_stalled_load(server, tmp_path, stage, thread):
    def stall(request):
        if stage == "waiting":
            request.reply(503, Retry_After=100)
        server.stalled.set()
        server.closing.wait()

    names = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    save_sharded(tmp_path / "model", names)
    server.fail(stall, when=lambda r: r.name.endswith(names[2]) if stage == "index" else r.is_data)
    command = [sys.executable, "-m", "lazyload", "verify"]
    with subprocess.Popen(
        [*command, f"{server.url}/model/model.safetensors.index.json"], env=environment()
    ) as process:
        assert server.stalled.wait(60)
        time.sleep(0.2)
        interrupt(process, thread)
        assert process.wait(http.STALL_SECONDS / 2) == 130


@pytest.mark.parametrize("thread", ["main", "other"])
def test_ctrl_c_stops_a_stalled_read_of_a_staged_block(server, tmp_path, thread):
    def stall(_):
        server.stalled.set()
        server.closing.wait()

    save({"turned": random(2048, 2048).t()}, tmp_path / "a.pt")
    server.fail(stall, when=lambda request: request.is_data)
    arguments = ["convert", f"{server.url}/a.pt", str(tmp_path / "out")]
    process = subprocess.Popen([sys.executable, "-m", "lazyload", *arguments], env=environment())
    try:
        assert server.stalled.wait(60)
        interrupt(process, thread)
        assert process.wait(http.STALL_SECONDS / 2) == 130
    finally:
        process.kill()
        process.wait()


def load_in_turn(rank, url):
    return len(load(f"{url}?{rank}"))


def test_waiting_ranks_hear_of_a_failure(server, url):
    server.fail(lambda request: request.reply(403))
    first, second = run_ranks(load_in_turn, url, size=2)
    assert "access is denied" in first.error
    assert "rank 0" in second.error.lower() and "access is denied" in second.error
    assert {seen.query for seen in server.seen if seen.is_data} == {"0"}


@pytest.mark.parametrize(
    ("url", "module"), [("s3://a/b.pt", "botocore"), ("hf://a/b", "huggingface_hub")]
)
def test_a_missing_extra_is_named(loopback, tmp_path, monkeypatch, url, module):
    monkeypatch.setitem(sys.modules, module, None)
    with refused(f"pip install {module}"):
        load(url)
    (tmp_path / f"{module}.py").write_text("raise ImportError")
    (tmp_path / "torch.py").write_text("raise ImportError")  # which would take seconds
    assert f"pip install {module}" in cli("doctor", cwd=tmp_path).stdout


def test_a_missing_libcurl_is_named(loopback, tmp_path):
    (tmp_path / "libcurl.so.4").write_text("not a library")
    (tmp_path / "torch.py").write_text("raise ImportError")
    options = {"LD_LIBRARY_PATH": tmp_path, "check": False, "cwd": tmp_path}
    assert "apt install libcurl4" in cli("inspect", "http://127.0.0.1:1/a.pt", **options).stderr
    assert "apt install libcurl4" in cli("doctor", **options).stdout
    report = json.loads(cli("doctor", "--json", cwd=tmp_path).stdout)["remote"]
    assert [report[key]["error"] for key in ("libcurl", "s3", "hub")] == [None] * 3


def test_a_local_load_needs_neither(tmp_path):
    script = """import sys, lazyload
lazyload.convert(*sys.argv[1:])
maps = open("/proc/self/maps").read()
print({"botocore", "huggingface_hub"} & set(sys.modules), "libcurl" in maps)"""
    source = save({"w": torch.ones(3)}, tmp_path / "a.pt")
    assert python("-c", script, source, tmp_path / "out").stdout == "set() False\n"
