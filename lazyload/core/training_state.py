"""The names under which trainers save their own state beside the weights."""

from __future__ import annotations

import re

_ENDING = r"(?:_states?|_state_dict)?(?:_\d+)?"
_NAME = (
    r"(?:optim(?:izer)?s?|(?:lr_)?sched(?:ulers?)?|(?:grad_?)?scalers?|samplers?|callbacks?|loops"
    rf"|(?:data_?)?loaders?|rngs?|random_states?|train(?:er|ing)?_states?){_ENDING}"
)
_OPTIMIZER = re.compile(rf"(?:optim(?:izer)?s?|lr_sched(?:ulers?)?){_ENDING}")
_RANDOM = re.compile(rf"(?:[a-z]+_)?(?:rngs?|random_states?){_ENDING}")
_KEY = re.compile(_NAME)
_WORD = re.compile(rf"(?<![a-z]){_NAME}(?![a-z])", re.IGNORECASE)
# DeepSpeed, Megatron and verl add words of their own.
_FILE = re.compile(
    rf"{_NAME}(?:[-_]rank[-_]?\d+)?\.(?:pt|pth|bin|pkl)|.*optim_states\.pt|distrib_optim\.pt"
    r"|(?:optim|extra_state)_world_size_.*"
)


def is_training_key(key: str) -> bool:
    return _KEY.fullmatch(key) is not None


def is_optimizer_key(key: str) -> bool:
    """Its schedule counts too. Unlike other training keys, no part of a model has such a name."""
    return _OPTIMIZER.fullmatch(key) is not None


def is_random_key(key: str) -> bool:
    return _RANDOM.fullmatch(key) is not None


def is_training_file(name: str) -> bool:
    return _FILE.fullmatch(name) is not None


def mentions_training_state(text: str) -> bool:
    """True for `state.cuda_rng_state` too. It may choose a message, but never the weights."""
    return _WORD.search(text) is not None
