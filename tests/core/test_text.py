"""Text from a file is shown short, and with nothing that a terminal would act on."""

import pickle

import pytest
import torch
from support import flip_byte_of, load, module_of, random, save

import lazyload
from lazyload.cli import main

ESCAPE = "\x1b[2J\x9b1m\r\u202e"
NAMES = {
    "one word": f"head{'x' * 10**6}tail",
    "many words": f"head{'x ' * 500_000}tail",
    "many lines": "head" + "x\n" * 500_000 + "tail",
    "escapes": f"head{ESCAPE * 100_000}tail",
}


@pytest.fixture(params=NAMES)
def name(request):
    return NAMES[request.param]


def check_shown(text):
    assert len(text) < 20_000
    assert text.replace("\n", "").isprintable()
    assert "head" in text and "tail" in text


def error_of(call, *arguments, **options):
    with pytest.raises(lazyload.CheckpointError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def test_errors(tmp_path, name):
    path = save({name: torch.full((3,), 1e9), "w": random(3)}, tmp_path / "a.pt")
    message = error_of(load, path, dtype="float16")
    check_shown(message)
    assert "would overflow float16" in message
    check_shown(error_of(load, path, 0, world_size=2))
    check_shown(error_of(lazyload.load_into, module_of({"w": random(3)}), path))


def test_an_error_is_the_same_when_it_is_raised_again_elsewhere(name):
    error = lazyload.CheckpointError(f"a.pt holds {name}. Download it again.")
    check_shown(str(error))
    assert str(error).endswith("Download it again.")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_an_ordinary_long_path_is_shown_whole(tmp_path):
    path = tmp_path / ("a" * 150) / ("b" * 150)
    assert str(path) in error_of(load, path)


def test_the_log_and_a_checkpoints_repr(tmp_path, name, caplog):
    path = save({"model": {"w": random(3)}, name: {"w": random(3)}}, tmp_path / "a.pt")
    check_shown(repr(lazyload.open_checkpoint(path)))
    check_shown(caplog.text)
    assert len(caplog.text.splitlines()) == 1


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_commands(tmp_path, name, command, capsys):
    weight = random(99)
    path = save({name: weight}, tmp_path / "a.pt")
    flip_byte_of(path, weight)
    main([command, str(path)])
    check_shown("".join(capsys.readouterr()))
