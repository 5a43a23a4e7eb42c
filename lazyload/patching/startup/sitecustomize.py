"""Python imports this before it runs a script. Any Python may find it, so it asks little of one."""

import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]

# Another environment may have another Python, or no dependencies of lazyload.
if os.environ.get("LAZYLOAD_RUN", "").endswith(" " + sys.prefix):
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(_folder))))
    try:
        import lazyload  # noqa: F401
    finally:
        del sys.path[0]
    from lazyload.patching.run import start_patch

    start_patch()

# The one that this file hides. If there is none, `site` expects this ImportError.
if __name__ == "sitecustomize":  # and not a tool that imports all of lazyload
    del sys.modules[__name__]
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
