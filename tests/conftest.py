import os
import re
import signal
import sys
import uuid
from pathlib import Path

import pytest
from faulty import serving
from hypothesis import HealthCheck, settings

from benchmarks import servers

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"

# A job that a script starts in the background ignores Ctrl-C, and so would the tests' children.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def is_skip_allowed_in_ci(reason):
    """Only for what CI can't install: a GPU, or a feature that this stack's versions lack."""
    module = re.match(r"could not import '(\w+)", reason)
    if module:  # the new stack runs the same tests, so a library that is forgotten shows there
        return module[1] == "torch" or sys.version_info < (3, 10)
    # What follows a colon is quoted from elsewhere. The suites of other make targets skip too.
    own_words = reason.partition(":")[0]
    return bool(re.search(r"\b(torch|GPUs?|this transformers)\b|`make test-", own_words))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = re.sub("^Skipped: ", "", report.longrepr[2])
        if not is_skip_allowed_in_ci(reason):
            report.outcome = "failed"
            report.longrepr = f"CI allows no such skip (see docs/testing.md): {reason}"
    return report


pytest_make_collect_report = pytest_runtest_makereport  # for a module that skips as a whole


@pytest.fixture
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("the sample checkpoints in ../shared/samples are not here")
    return SAMPLES


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "GROUP_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def loopback(monkeypatch):
    """Dummy keys, and nothing that leads a client off this machine. Retries wait for less."""
    for name in list(os.environ):
        if re.match(r"AWS_|HF_(TOKEN|ENDPOINT)|.*_CA_BUNDLE|SSL_CERT_|.*_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    for name, value in servers.aws_variables("http://127.0.0.1:1").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lazyload.storage.http.FIRST_DELAY_SECONDS", 0.001)


@pytest.fixture
def server(tmp_path, loopback):
    """Serves `tmp_path`."""
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    try:
        return servers.make_certificate(tmp_path_factory.mktemp("certificate"))
    except servers.NoServer as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    try:
        with servers.minio(tmp_path_factory.mktemp("minio")) as endpoint:
            yield endpoint, servers.client_of(endpoint)
    except servers.NoServer as reason:
        pytest.skip(str(reason))


@pytest.fixture
def publish(minio, loopback, monkeypatch):
    """Uploads a file or a folder to MinIO, by default under a new key, and gives its URL."""
    endpoint, client = minio
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)

    def publish(path, key=None):
        return servers.upload(client, Path(path), key or f"{uuid.uuid4().hex}/{Path(path).name}")

    return publish
