"""`lazyload run` against `python`."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from payloads import ballast
from ranks import free_port
from support import ROOT, cli, environment, flip_byte_of, python, save

SUMMARY = r"lazyload: (.*) streamed, (.*) not streamed\n"
SURROUNDINGS = """
    import sys, traceback
    print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys.stdout.write_through)
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
    print(sorted(globals()), sys.modules["__main__"].__dict__ is globals())
    print(traceback.format_stack())
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::FutureWarning")  # torch 2.4's, at each load

    def write(text, name="script.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return name

    return write


def assert_as_python(*arguments, flags=(), **variables):
    theirs = python(*flags, *arguments, check=False, **variables)
    ours = python(*flags, "-m", "lazyload", "run", *arguments, check=False, **variables)
    shown = re.sub(SUMMARY, "", ours.stderr)
    assert (ours.returncode, ours.stdout, shown) == (
        theirs.returncode,
        theirs.stdout,
        theirs.stderr,
    )
    return ours


@pytest.mark.parametrize("start", [["inner/main.py"], ["-m", "inner.main"], ["inner"]])
def test_the_script_finds_what_python_gives_it(start, write):
    write(SURROUNDINGS, "inner/main.py")
    write(SURROUNDINGS, "inner/__main__.py")
    done = assert_as_python(*start, "--help", "--io", "-m", "--", "two words", "--version")
    assert re.fullmatch(SUMMARY, done.stderr)


def test_a_module_may_follow_the_options(write):
    write("import sys; print(sys.argv[1:])")
    printed = cli("run", "--no-verify", "-m", "script", "--io", "--", "-m", "a").stdout
    assert printed == "['--io', '--', '-m', 'a']\n"


def test_it_starts_where_python_ignores_the_environment(write):
    script = write("import sys; print(sys.flags.optimize)")
    done = python(
        "-E", "-m", "lazyload", "run", os.path.abspath(script), cwd=ROOT, PYTHONOPTIMIZE=1
    )
    assert done.stdout == "0\n"
    assert re.fullmatch(SUMMARY, done.stderr)


@pytest.mark.parametrize("flags", [["-u"], ["-O", "-Wignore"]])
def test_pythons_own_flags_hold(flags, write):
    assert_as_python(write(SURROUNDINGS), flags=flags, PYTHONUNBUFFERED="")


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(3)",
        "sys.exit('a message')",
        "def fail(): 1 / 0\nfail()",
        "raise KeyboardInterrupt",
        "not Python",
        "def (",
        "os._exit(5)",
        "os.kill(os.getpid(), 15)",
        "sys.stderr.close()",
        "import atexit; atexit.register(print, 'last')",
    ],
)
def test_it_ends_as_python_does(ending, write):
    assert_as_python(write(f"import os, sys\n{ending}\n"))


def test_what_cannot_be_started(write):
    assert_as_python("absent.py")
    assert_as_python("-m", "absent")
    for wrong in ([], ["--io", "fast", "script.py"], ["--buffer-size=1", "script.py"], ["--odd"]):
        assert cli("run", *wrong, check=False).returncode == 2


def test_a_signal_reaches_the_scripts_handler(write):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(int(input())))
        print(flush=True)
        time.sleep(60)
    """
    command = [sys.executable, "-m", "lazyload", "run", write(script)]
    with subprocess.Popen(command, env=environment(), stdin=-1, stdout=-1, stderr=-1) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        process.communicate(b"7\n")
    assert process.returncode == 7


def test_the_users_sitecustomize_still_runs(write, tmp_path):
    write("print('customized')", "site/sitecustomize.py")
    paths = f"{tmp_path / 'site'}{os.pathsep}{environment()['PYTHONPATH']}"
    script = write("import sitecustomize; print(sitecustomize.__file__)")
    printed = cli("run", script, PYTHONPATH=paths).stdout
    assert printed.endswith(f"customized\n{tmp_path}/site/sitecustomize.py\n")


def test_it_imports_little_until_a_file_streams(write):
    save(torch.ones(2), "small.pt")
    script = """
        import sys
        print("torch" in sys.modules, "numpy" in sys.modules)
        import torch
        torch.load("small.pt")
        print("lazyload.engine" in sys.modules)
    """
    done = cli("run", write(script))
    assert done.stdout == "False False\nFalse\n"
    assert re.fullmatch(SUMMARY, done.stderr)[1] == "0 bytes"


def test_the_flags_and_the_summary(write):
    flip_byte_of(save(ballast(), "large.pt"), ballast())
    save(torch.ones(256 * 1024), "small.pt")
    script = write("import torch\nfor name in ('large', 'small'): torch.load(f'{name}.pt').sum()")
    assert "CRC" in cli("run", script, check=False).stderr
    flags = ["--no-verify", "--io", "pread", "--buffer-size", "1 MiB"]
    assert cli("run", *flags, script).stderr == "lazyload: 4.2 MiB streamed, 1.0 MiB not streamed\n"


def test_it_needs_no_temporary_folder(write):
    assert re.fullmatch(SUMMARY, cli("run", write(""), TMPDIR="/absent").stderr)


CHILDREN = """
    import multiprocessing, subprocess, sys

    def work():
        import torch
        from payloads import ballast, is_unread
        weight = torch.load("large.pt")
        assert is_unread(weight) and torch.equal(weight, ballast())

    if __name__ == "__main__" and sys.argv[1] == "subprocess":
        subprocess.run([sys.executable, "-c", "import script; script.work()"], check=True)
    elif __name__ == "__main__":
        child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
        child.start()
        child.join()
        sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver", "subprocess"])
def test_child_processes_stream_and_are_counted(method, write):
    save(ballast(), "large.pt")
    done = cli("run", write(CHILDREN), method)
    assert done.stderr == "lazyload: 4.2 MiB streamed, 0 bytes not streamed\n"


def test_under_torchrun(write):
    save(ballast(), "large.pt")
    script = """
        import torch, torch.distributed as dist
        from payloads import ballast
        dist.init_process_group("gloo")
        weight = torch.load("large.pt")
        dist.all_reduce(weight)
        assert torch.equal(weight, 2 * ballast())
        dist.destroy_process_group()
    """
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    done = python(*launch, "-m", "lazyload", "run", write(script))
    assert re.findall(SUMMARY, done.stderr) == [("4.2 MiB", "0 bytes")] * 2
