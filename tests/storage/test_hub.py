"""Against an imitation of the hub with a second host for its files, and one published model."""

import json
import re

import pytest
from faulty import serving
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file
from support import assert_same, load, random, refused

import lazyload

OLD, NEW = "a" * 40, "b" * 40
TOKEN = "hf_dummysecret"
PUBLISHED = "sentence-transformers/all-MiniLM-L6-v2"


def weights(commit):
    return {"w": random(5, 1 << 18, seed=ord(commit[0]))}


class Hub:
    def __init__(self, server, files):
        self.server, self.files, self.signature = server, files, 0
        self.refs, self.extra_names = {"main": OLD, "refs/pr/7": NEW, "v2": NEW}, []
        server.answer, files.answer = self.answer, self.answer_for_file

    def answer(self, request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return request.reply(401, X_Error_Code="RepoNotFound")
        if asked := re.fullmatch("api/models/org/name/revision/(.*)", request.name):
            commit = self.refs.get(asked[1], asked[1])
            folder = self.server.folder / commit
            if not folder.is_dir():
                return request.reply(404, X_Error_Code="RevisionNotFound")
            names = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
            siblings = [{"rfilename": name} for name in names + self.extra_names]
            body = {"id": "org/name", "sha": commit, "siblings": siblings}
            return request.reply(200, json.dumps(body).encode())
        if asked := re.fullmatch("org/name/resolve/(.*)", request.name):
            signed = f"{self.files.url}/{asked[1]}?{self.signature}"
            is_large = asked[1].endswith(".safetensors")
            return request.reply(302, Location=signed if is_large else f"/{asked[1]}")
        request.serve()

    def answer_for_file(self, request):
        request.serve() if request.query == str(self.signature) else request.reply(403)

    def resolutions(self):
        return [(s.command, s.range) for s in self.server.seen if "/resolve/" in s.name]


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    for commit in (OLD, NEW):
        (tmp_path / commit / "text encoder").mkdir(parents=True)
        (tmp_path / commit / "config.json").write_text("{}")
        save_file(weights(commit), tmp_path / commit / "model.safetensors")
        save_file(weights("c"), tmp_path / commit / "text encoder/model.safetensors")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with serving(tmp_path) as files:
        yield Hub(server, files)


@pytest.mark.parametrize(
    ("ending", "commit"),
    [
        ("", OLD),
        ("/model.safetensors", OLD),
        ("@v2/", NEW),
        (f"@{NEW}", NEW),
        ("@refs/pr/7/model.safetensors", NEW),
        ("@refs%2Fpr%2F7", NEW),
        ("@v2/text encoder", "c"),
    ],
)
def test_a_url_names_a_revision_and_a_path(hub, ending, commit):
    assert_same(load(f"hf://org/name{ending}"), weights(commit))


def test_a_file_is_resolved_once_and_the_token_stays_with_the_hub(hub, tmp_path):
    assert_same(load("hf://org/name/model.safetensors"), weights(OLD))
    assert hub.resolutions() == [("HEAD", None)]
    assert {seen.headers["Authorization"] for seen in hub.files.seen} == {None}
    assert not (tmp_path / "cache").exists()


def test_side_files_are_converted_too(hub, tmp_path):
    lazyload.convert("hf://org/name", tmp_path / "out")
    assert_same(load(tmp_path / "out"), weights(OLD))
    assert (tmp_path / "out/config.json").read_text() == "{}"


def test_an_expired_signature_is_renewed_for_the_same_commit(hub):
    def expire(request):
        hub.signature, hub.refs["main"] = 1, NEW
        request.reply(403)

    hub.files.fail(expire, times=1)
    assert_same(load("hf://org/name/model.safetensors"), weights(OLD))
    assert hub.resolutions() == [("HEAD", None)] * 2


@pytest.mark.parametrize("part", ["api/", "/resolve/"])
def test_the_hubs_rate_limit_is_waited_out(hub, part):
    struck = hub.server.fail(lambda r: r.reply(429), 2, lambda request: part in request.name)
    assert_same(load("hf://org/name"), weights(OLD))
    assert len(struck) == 2
    limit = '"api";r=0;t=4000'
    hub.server.fail(lambda r: r.reply(429, RateLimit=limit), when=lambda r: part in r.name)
    with refused("asks for a wait of 4,000 s", "429"):
        load("hf://org/name")


def test_an_address_that_is_signed_for_get_alone_is_not_asked_with_head(hub):
    hub.server.fail(
        lambda r: r.reply(302, Location=f"/{OLD}/model.safetensors?get", X_Linked_ETag='"1"'),
        when=lambda request: "/resolve/" in request.name,
    )
    hub.server.fail(lambda r: r.reply(403), when=lambda r: (r.command, r.query) == ("HEAD", "get"))
    assert_same(load("hf://org/name/model.safetensors"), weights(OLD))


@pytest.fixture
def snapshot(hub, tmp_path):
    """The local cache's folder of the old commit, with its weights."""
    repository = tmp_path / "cache/models--org--name"
    for folder in ("refs", "blobs", f"snapshots/{OLD}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(OLD)
    save_file(weights(OLD), repository / "blobs/1")
    (repository / "snapshots" / OLD / "model.safetensors").symlink_to("../../blobs/1")
    return repository / "snapshots" / OLD


@pytest.mark.parametrize("status", [None, 429, 503])
def test_the_cache_serves_while_the_hub_is_down(hub, snapshot, monkeypatch, caplog, status):
    hub.server.answer = lambda request: request.reply(status)
    if status is None:
        monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    for ending in ("", "/model.safetensors", f"@{OLD}"):
        caplog.clear()
        assert_same(load(f"hf://org/name{ending}"), weights(OLD))
        assert f"the local cache has of commit {OLD}" in caplog.text


def test_an_incomplete_cache_does_not_stand_in_for_the_hub(hub, snapshot):
    hub.server.answer = lambda request: request.reply(503)
    for ending in ("@v2", "/text encoder", "/other.safetensors"):
        with refused("failed 8 times in a row", "503"):
            load(f"hf://org/name{ending}")
    (snapshot / "model.safetensors").rename(snapshot / "model-00001-of-00002.safetensors")
    with refused("missing model-00002-of-00002.safetensors"):
        load("hf://org/name")
    (snapshot / "model-00001-of-00002.safetensors").unlink()
    (snapshot / "config.json").write_text("{}")
    with refused("failed 8 times in a row", "503"):
        load("hf://org/name")


def test_the_cache_does_not_hide_a_refusal(snapshot, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with refused("does not exist, or is private"):
        load("hf://org/name")


def test_the_local_cache_is_read_in_place_of_the_hub(hub, snapshot, monkeypatch):
    assert_same(load("hf://org/name"), weights(OLD))
    assert not hub.files.seen
    hub.refs["main"] = NEW
    assert_same(load("hf://org/name"), weights(NEW))

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    del hub.server.seen[:]
    assert_same(load("hf://org/name"), weights(OLD))
    for url in ("hf://org/name@v2", "hf://org/name/config.json"):
        with refused("cache, and HF_HUB_OFFLINE is set"):
            load(url)
    assert not hub.server.seen


def test_a_listing_never_leads_outside(hub):
    hub.extra_names = ["../x/model.safetensors", "/model.safetensors"]
    for url in ("hf://org/name/../x", "hf://org/name/../x/model.safetensors"):
        with refused("outside hf://org/name"):
            load(url)
    assert_same(load("hf://org/name"), weights(OLD))


def test_lasting_faults_are_named(hub, monkeypatch):
    with refused("has no revision 'v9'", "404"):
        load("hf://org/name@v9")
    with refused("absent.pt does not exist"):
        load("hf://org/name/absent.pt")
    with refused("hf://org/name\\[@revision\\]") as caught:
        load(f"hf://me:{TOKEN}@org/name")
    assert TOKEN not in str(caught.value)
    hub.server.fail(
        lambda request: request.reply(403, X_Error_Code="GatedRepo"),
        when=lambda request: "/resolve/" in request.name,
    )
    with refused("is gated", "403", "Accept the terms", "HF_TOKEN"):
        load("hf://org/name")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with refused("does not exist, or is private", "401", "HF_TOKEN"):
        load("hf://org/name")


@pytest.mark.slow
def test_a_published_model_loads_exactly(tmp_path, monkeypatch):
    try:
        expected = load_file(hf_hub_download(PUBLISHED, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{PUBLISHED} can't be downloaded here: {error}")
    assert_same(load(f"hf://{PUBLISHED}"), expected)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert_same(load(f"hf://{PUBLISHED}"), expected)
    assert not list(tmp_path.iterdir())
