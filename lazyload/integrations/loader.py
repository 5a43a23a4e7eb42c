"""How a framework's own from_pretrained is made to stream."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, ContextManager, Mapping, Sequence

from lazyload.core import totals
from lazyload.core.patches import Patch, Replacement, by_name, unpatched
from lazyload.core.text import log
from lazyload.errors import UsageError
from lazyload.frameworks.private_api import PrivateApi, require
from lazyload.integrations.weights import Weights


@dataclass(frozen=True)
class Loader:
    """Only the public `from_pretrained` is replaced for long. During each call of it, the private
    functions are replaced for the calling thread, so their other callers notice nothing."""

    name: str
    apis: Sequence[PrivateApi]
    from_pretrained: Patch
    # For a version, what replaces each private function. It takes the weights, then as `by_name`.
    private_patches: Callable[[PrivateApi], Mapping[Patch, Replacement]]

    def streaming(self, weights: Weights) -> ContextManager[None]:
        """Strict weights serve the calling thread, and others serve the whole process."""
        replacement = partial(self._from_pretrained, weights)
        if not weights.is_strict:
            return self.from_pretrained.applied_everywhere(replacement)
        require(self.name, *self.apis)  # before anything is downloaded
        return self.from_pretrained.applied(replacement)

    def _from_pretrained(self, weights: Weights, load: Any, /, *args: Any, **kwargs: Any) -> Any:
        weights = replace(weights)  # `was_asked` is this call's own
        try:
            patches = self.private_patches(require(self.name, *self.apis))
        except UsageError as error:
            log.warning("%s Until then, from_pretrained takes the usual memory.", error)
            patches = {}
        if not patches:  # outside the handler, so that the framework's errors stand alone
            return _load_unpatched(partial(load, *args, **kwargs))
        with ExitStack() as stack:
            for patch, replacement in patches.items():
                stack.enter_context(patch.applied(by_name(replacement, weights)))
            result = load(*args, **kwargs)
        if not weights.was_asked:
            weights.warn_of(f"the way in which {self.name} loads this checkpoint")
        return result


def _load_unpatched(load: Callable[[], Any]) -> Any:
    with unpatched():
        result = load()
    model = result[0] if isinstance(result, tuple) else result
    totals.add(other_bytes=sum(parameter.nbytes for parameter in model.parameters()))
    return result
