"""Against a real MinIO, which checks signatures."""

import os
import re
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import SAMPLES
from safetensors.torch import load_file, save_file
from support import (
    ROTARY,
    assert_same,
    cli,
    flip_byte_of,
    glm_rank,
    load,
    module_of,
    random,
    refused,
    save,
    save_glm,
    shard_path,
    torch_load,
    whole_glm,
)

import lazyload
from benchmarks import servers
from lazyload.api.arguments import parse_path
from lazyload.storage import s3, storage_for
from lazyload.storage.base import Folder

FAMILIES = sorted(path.name for path in SAMPLES.glob("layouts/*")) or [None]


def two_large(seed=0):
    return {"a": random(3, 1 << 20, seed=seed), "b": random(3, 1 << 20, seed=seed + 1)}


def test_glm_goes_from_eight_ranks_to_four_in_int4(samples, publish, tmp_path):
    url = publish(samples / "glm/source_tp8")
    paths = lazyload.convert(url, tmp_path, world_size=4, quantize="int4")
    for rank in range(4):
        expected = torch_load(shard_path(samples / "glm/ref_tp4_int4", rank))["module"]
        assert_same(load(url, rank, world_size=4, quantize="int4"), expected, ignore=[ROTARY])
        assert_same(load_file(paths[rank]), expected, ignore=[ROTARY])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_its_local_result(samples, publish, family):
    folder = samples / "layouts" / family
    url, options = publish(folder / "ckpt"), {"dtype": "float32", "quantize": "int8"}
    assert_same(load(url, world_size=1), load_file(folder / "whole.safetensors"))
    for rank in range(lazyload.open_checkpoint(folder / "ckpt").world_size):
        assert_same(load(url, rank, **options), load(folder / "ckpt", rank, **options))
    answers = sorted(folder.glob("resharded/*"))
    for rank, answer in enumerate(answers):
        assert_same(load(url, rank, world_size=len(answers)), load_file(answer))


def test_tar_parts_are_read_in_place(publish, tmp_path):
    with tarfile.open(tmp_path / "whole.tar", "w") as tar:
        tar.add(save_glm(tmp_path / "glm", whole_glm(), 4), "glm")
    data, step = (tmp_path / "whole.tar").read_bytes(), 25_001
    (tmp_path / "parts").mkdir()
    for letter, start in zip("abcdefghijklmnop", range(0, len(data), step)):
        (tmp_path / f"parts/glm.tar.part_a{letter}").write_bytes(data[start : start + step])
    url = publish(tmp_path / "parts")
    for path in (url, f"{url}/", f"{url}/glm.tar.part_aa"):
        assert_same(load(path, 1, world_size=2), glm_rank(whole_glm(), 1, 2))


def test_every_call_takes_a_url(publish, tmp_path, monkeypatch):
    weights = two_large()
    url, model = publish(save(weights, tmp_path / "a.pt")), module_of(weights)
    (tmp_path / "a.pt").unlink()
    monkeypatch.chdir(tmp_path)
    lazyload.load_into(model, url)
    assert_same(model.state_dict(), weights)
    assert_same(dict(lazyload.iter_tensors(url, device="cpu")), weights)
    assert lazyload.open_checkpoint(url).tensors()["b"].shape == (3, 1 << 20)
    assert os.listdir(tmp_path) == []


def test_the_commands_take_a_url(publish, tmp_path):
    url = publish(save_glm(tmp_path / "glm", whole_glm(), 2, config={"num_layers": 2}))
    assert "2 ranks" in cli("inspect", url).stdout
    assert "in 2 files match their checksums" in cli("verify", url).stdout
    cli("convert", url, tmp_path / "out", "--world-size", 1)
    assert_same(load(tmp_path / "out"), whole_glm())
    assert (tmp_path / "out/model_config.json").exists()
    done = cli("convert", tmp_path / "glm", url, check=False, cwd=tmp_path)
    assert (done.returncode, "must be a local path" in done.stderr) == (2, True)


def test_checksums_are_checked(publish, tmp_path):
    flip_byte_of(save(two_large(), tmp_path / "a.pt"), two_large()["b"])
    with refused("s3://.*a.pt is damaged: the data of b fails its CRC"):
        load(publish(tmp_path / "a.pt"))


@pytest.mark.parametrize("name", ["a b+c", "模型 é🙂", "50%25 ?x=1&y#z", "~'(a)*;="])
def test_a_key_may_hold_any_character(publish, tmp_path, name):
    weights = {"w": random(300, 300)}
    url = publish(save(weights, tmp_path / name / f"{name}.pt").parent)
    assert_same(load(url), weights)
    assert_same(load(f"{url}/{name}.pt"), weights)


def test_a_listing_runs_past_a_thousand_keys(publish, minio, tmp_path):
    weights = {"w": random(9)}
    url = publish(save(weights, tmp_path / "z.pt"), "crowded/z.pt").rpartition("/")[0]
    names = [f"log-{n:04d}" for n in range(1005)]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: minio[1].put_object(Bucket=servers.BUCKET, Key=f"crowded/{n}"), names
            )
        )
    path = parse_path(url)
    assert list(Folder(storage_for(path), path).names) == [*names, "z.pt"]
    assert_same(load(url), weights)


@pytest.mark.parametrize("ending", ["", "/a.pt"])
def test_a_bucket_in_another_region_is_found(publish, tmp_path, monkeypatch, ending):
    url = publish(save(two_large(), tmp_path / "a.pt").parent)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "ap-south-1")
    assert_same(load(url + ending), two_large())


def test_a_signature_that_runs_out_is_renewed(publish, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "SIGNATURE_SECONDS", 2)
    tensors = lazyload.iter_tensors(publish(save(two_large(), tmp_path / "a.pt")), device="cpu")
    first = next(tensors)
    time.sleep(3)
    assert_same(dict([first, *tensors]), two_large())


def test_an_object_that_is_replaced_is_never_mixed(publish, tmp_path):
    save_file(two_large(), tmp_path / "a.safetensors")
    tensors = lazyload.iter_tensors(publish(tmp_path / "a.safetensors", "mixed"), device="cpu")
    next(tensors)
    save_file(two_large(seed=5), tmp_path / "a.safetensors")
    publish(tmp_path / "a.safetensors", "mixed")
    with refused("s3://models/mixed was replaced while it was being read", "Load it again"):
        next(tensors)


@pytest.mark.parametrize(
    ("url", "variables", "phrases"),
    [
        ("s3://models/absent.pt", {}, ["absent.pt does not exist", "404", "NoSuchKey"]),
        ("s3://absent/a.pt", {}, ["no such bucket", "404", "AWS_ENDPOINT_URL"]),
        ("s3://absent", {}, ["no such bucket", "404"]),
        (None, {"AWS_SECRET_ACCESS_KEY": "wrong"}, ["denied", "403", "SignatureDoesNotMatch"]),
        ("s3://models", {"AWS_ACCESS_KEY_ID": "wrong"}, ["denied", "403", "s3:ListBucket"]),
        (None, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, ["No AWS credentials"]),
        (None, {"AWS_PROFILE": "absent"}, ["ProfileNotFound", "aws configure"]),
        (None, {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, ["can't be reached"]),
        ("s3://models", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, ["can't be reached"]),
        ("s3://dummy-key:dummy-secret@models/a.pt", {}, ["s3://bucket/key"]),
    ],
)
def test_lasting_faults_are_named(publish, tmp_path, monkeypatch, url, variables, phrases):
    url = url or publish(save({"w": random(9)}, tmp_path / "a.pt"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with refused(*phrases) as caught:
        load(url)
    assert not any(word in str(caught.value) for word in ("dummy", "X-Amz"))


def test_a_public_object_needs_no_credentials_or_listing(publish, minio, tmp_path, monkeypatch):
    url = publish(save(two_large(), tmp_path / "a.pt"), "public/a.pt")
    policy = """{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*",
        "Action": "s3:GetObject", "Resource": "arn:aws:s3:::models/public/*"}]}"""
    minio[1].put_bucket_policy(Bucket=servers.BUCKET, Policy=policy)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_same(load(url), two_large())


def test_tls_needs_a_certificate_that_is_trusted(publish, minio, tmp_path, monkeypatch):
    url = publish(save(two_large(), tmp_path / "model/a.pt").parent)
    try:
        with servers.tls_front(tmp_path, minio[0], 1) as front:
            monkeypatch.setenv("AWS_ENDPOINT_URL", front.endpoint)
            for path in (url, "s3://models"):
                with refused("certificate is not trusted", "self.signed", "AWS_CA_BUNDLE"):
                    load(path)
            monkeypatch.setenv("AWS_CA_BUNDLE", str(front.certificate))
            assert_same(
                load(url, dtype=torch.float32), {n: t.float() for n, t in two_large().items()}
            )
    except servers.NoServer as reason:
        pytest.skip(str(reason))


@pytest.fixture
def imitation(server, tmp_path, monkeypatch):
    """For what MinIO can't be made to do. It has s3://bucket/a.pt."""
    save(two_large(), tmp_path / "bucket/a.pt")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server


def test_credentials_that_expire_are_looked_up_again(imitation, tmp_path, monkeypatch):
    def issue(token):
        keys = f"aws_access_key_id=dummy\naws_secret_access_key=dummy\naws_session_token={token}"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    issue("first-token")
    tensors = lazyload.iter_tensors("s3://bucket/a.pt", device="cpu")
    first = next(tensors)
    struck = imitation.fail(
        lambda r: r.reply(400, f"<Error><Code>ExpiredToken</Code>{r.query}</Error>".encode()),
        when=lambda request: "first-token" in request.query,
    )
    with refused("400", "ExpiredToken", "credentials are current") as caught:
        load("s3://bucket/a.pt")
    assert "first-token" not in str(caught.value)
    issue("second-token")
    del struck[:]
    assert_same(dict([first, *tensors]), two_large())
    assert struck


def test_awss_answer_for_another_region_is_followed(imitation):
    struck = imitation.fail(
        lambda request: request.reply(301, x_amz_bucket_region="sa-east-1"),
        when=lambda request: "%2Fsa-east-1%2Fs3" not in request.query,
    )
    assert_same(load("s3://bucket/a.pt"), two_large())
    assert len(struck) == 1


def test_a_region_that_the_refusal_does_not_name_is_asked_for(imitation):
    def refuse(request):
        if request.command == "HEAD":
            return request.reply(403, x_amz_bucket_region="af-south-1")
        request.reply(400, b"<Error><Code>IllegalLocationConstraintException</Code></Error>")

    imitation.fail(refuse, when=lambda request: "%2Faf-south-1%2Fs3" not in request.query)
    assert_same(load("s3://bucket/a.pt"), two_large())


def test_a_doubled_slash_is_part_of_a_key(imitation, tmp_path):
    def answer(request):
        request.name = request.name.replace("//", "/doubled/")
        request.serve()

    imitation.answer = answer
    save(two_large(seed=3), tmp_path / "bucket/x/a.pt")
    save(two_large(seed=5), tmp_path / "bucket/x/doubled/a.pt")
    for url in ("s3://bucket/x//a.pt", f"{imitation.url}/bucket/x//a.pt"):
        assert_same(load(url), two_large(seed=5))


def test_a_listing_is_retried_and_never_leads_outside(imitation):
    keys = "".join(f"<Contents><Key>{k}</Key></Contents>" for k in ("a.pt", "../b.pt", "..", ""))
    folders = "<CommonPrefixes><Prefix>../</Prefix></CommonPrefixes>"
    body = f"<ListBucketResult>{keys}{folders}</ListBucketResult>".encode()
    imitation.fail(lambda request: request.reply(200, body), when=lambda r: "list-type" in r.query)
    struck = imitation.fail(lambda r: r.reply(503), times=2, when=lambda r: "list-type" in r.query)
    assert_same(load("s3://bucket"), two_large())
    assert len(struck) == 2
    path = parse_path("s3://bucket")
    folder = Folder(storage_for(path), path)
    assert list(folder.names) == ["a.pt"]
    with refused("lies outside s3://bucket"):
        folder.file("../other/b.pt")


def s3_error(status, code):
    return lambda request: request.reply(status, f"<Error><Code>{code}</Code></Error>".encode())


STAGES = {
    "listing": lambda request: "list-type" in request.query,
    "index": lambda request: bool(request.range) and not request.is_data,
    "data": lambda request: request.is_data,
}


@pytest.fixture
def listed(imitation):
    body = b"<ListBucketResult><Contents><Key>a.pt</Key></Contents></ListBucketResult>"
    imitation.fail(lambda request: request.reply(200, body), when=STAGES["listing"])
    return imitation


@pytest.mark.parametrize(
    ("stage", "status", "code"),
    [
        *((stage, 400, "ThrottlingException") for stage in STAGES),
        ("index", 400, "KMS.ThrottlingException"),
        ("index", 400, "RequestTimeout"),
        ("index", 400, "TooManyRequestsException"),
        ("index", 403, "RequestLimitExceeded"),
        ("index", 403, "SlowDown"),
    ],
)
def test_throttling_is_retried_but_not_for_ever(listed, stage, status, code):
    struck = listed.fail(s3_error(status, code), times=6, when=STAGES[stage])
    assert_same(load("s3://bucket"), two_large())
    assert len(struck) >= 6
    listed.fail(s3_error(status, code), when=STAGES[stage])
    with refused("failed 8 times in a row", code, "Try again later"):
        load("s3://bucket")


@pytest.mark.parametrize(
    ("bucket", "phrase"),
    [
        ("weights--usw2-az1--x-s3", "directory bucket"),
        ("point--usw2-az1--xa-s3", "directory bucket"),
        ("arn:aws:s3:us-west-2:123456789012:accesspoint/weights", "access point .* alias"),
        ("arn:aws:s3::123456789012:accesspoint/abc123.mrap", "Multi-Region Access Point"),
        ("abc123.mrap", "Multi-Region Access Point"),
    ],
)
def test_kinds_of_bucket_that_cannot_be_read_are_named(imitation, bucket, phrase):
    with refused(phrase):
        load(f"s3://{bucket}/a.pt")
    assert not imitation.seen


def test_an_access_point_is_read_by_its_alias(imitation, tmp_path):
    (tmp_path / "bucket").rename(tmp_path / "weights-abc123-s3alias")
    assert_same(load("s3://weights-abc123-s3alias/a.pt"), two_large())


@pytest.mark.parametrize("url", ["s3://bucket", "s3://bucket/a.pt"])
def test_a_requester_pays_bucket_is_named_and_costs_nothing(imitation, url):
    imitation.answer = s3_error(403, "AccessDenied")
    with refused("access is denied", "requester-pays"):
        load(url)
    assert not [seen for seen in imitation.seen if "payer" in f"{seen.query}{seen.headers}".lower()]


def test_an_archived_object_is_not_called_denied(listed):
    listed.fail(s3_error(403, "InvalidObjectState"), when=STAGES["index"])
    with refused("a.pt is archived", "restore-object"):
        load("s3://bucket/a.pt")


@pytest.mark.parametrize("outage", ["exit 1", "echo {}"])
def test_credentials_that_are_gone_for_a_moment_are_waited_for(
    imitation, tmp_path, monkeypatch, outage
):
    """The credential program fails on its second and third run."""
    keys = '{"Version": 1, "AccessKeyId": "key-%s", "SecretAccessKey": "dummy"}'
    (tmp_path / "issue").write_text(
        f"echo >> {tmp_path}/runs; run=$(wc -l < {tmp_path}/runs)\n"
        f"case $run in 2|3) {outage};; *) printf '{keys}' $run;; esac"
    )
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/issue")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    imitation.fail(s3_error(400, "ExpiredToken"), when=lambda r: r.is_data and "key-1" in r.query)
    assert_same(load("s3://bucket/a.pt"), two_large())
    # Requests that fail together may each renew them, so it need not be the first key after.
    assert int(re.search(r"key-(\d+)", imitation.seen[-1].query)[1]) >= 4


@pytest.mark.parametrize(
    ("is_aws", "style", "address"),
    [
        (True, "auto", "bucket.localhost:1/a.pt"),
        (True, "path", "localhost:1/bucket/a.pt"),
        (False, "auto", "localhost:1/bucket/a.pt"),
    ],
)
def test_on_aws_the_bucket_is_in_the_host_name_by_default(
    loopback, tmp_path, monkeypatch, is_aws, style, address
):
    """Only signs, and sends nothing. A loopback address stands for AWS's."""
    (tmp_path / "config").write_text(f"[default]\ns3 =\n  addressing_style = {style}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:1")
    if is_aws:
        monkeypatch.setattr(s3, "AWS_ENDPOINT", "http://localhost:1")
    path = parse_path("s3://bucket/a.pt")
    assert storage_for(path).route(path).url.startswith(f"http://{address}?")
