"""The error that callers catch."""

from __future__ import annotations

from lazyload.core.text import printable_lines


class CheckpointError(RuntimeError):
    """A checkpoint can't be read, written or loaded as asked, or a peer rank failed."""

    def __init__(self, message: str) -> None:
        super().__init__(printable_lines(message))


class UsageError(CheckpointError, ValueError):
    """An argument is wrong, whatever the checkpoint holds."""


class NoWeights(CheckpointError):
    """A file or folder holds no weights, so that others beside it may count."""


class NeedsKey(CheckpointError):
    """What is stored is intact, but is not plainly a model's weights. key="" gives it as it is."""


class OnlyTrainingState(NoWeights, NeedsKey):
    """An optimizer's or a random generator's."""


class Overflow(CheckpointError):
    """A cast would turn a finite value into an infinite one."""


class RemoteError(CheckpointError):
    """A URL can't be read. It says nothing of the checkpoint's bytes."""


class Missing(RemoteError):
    """The server has no such file."""


class Denied(RemoteError):
    """The server refuses this user."""


def cut_off(name: str, detail: str) -> CheckpointError:
    return CheckpointError(f"{name} is cut off (truncated): {detail}. Download or copy it again.")


def damaged(name: str, detail: str) -> CheckpointError:
    return CheckpointError(f"{name} is damaged: {detail}. Download or copy it again.")


def past_limit(name: str, detail: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is refused: {detail}. Real checkpoints stay far below this limit, so the file is "
        "probably damaged or crafted. Get it again from a source that you trust."
    )


def overflow(name: str, dtype: str) -> CheckpointError:
    return Overflow(
        f"{name!r} would overflow {dtype}: it holds a finite value that is too large for it. Load "
        "it in a dtype with a wider range."
    )


def inaccessible(path: str, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return CheckpointError(
            f"{path} does not exist (no such file or folder, or a link to none). Check the path, "
            "and that its disk is mounted here."
        )
    hint = " Give this user read access to it." if isinstance(error, PermissionError) else ""
    return CheckpointError(f"{path} can't be read: {error.strerror}.{hint}")
