"""`patch`: a block in which other people's loads stream."""

from __future__ import annotations

from typing import TYPE_CHECKING, ContextManager

from lazyload.api.arguments import parse_reading
from lazyload.api.options import ReadingOptions, takes
from lazyload.patching.libraries import patched

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes(ReadingOptions)
def patch(**options: Unpack[ReadingOptions]) -> ContextManager[None]:
    """A block in which other people's loads stream, in every thread.

    It covers `torch.load`, safetensors' `load_file` and `safe_open`, and `from_pretrained` of
    transformers and diffusers. What can't be served exactly goes to the original function, and the
    log says why.
    """
    parse_reading(options)  # raises now, and not in somebody else's call
    return patched(options)
