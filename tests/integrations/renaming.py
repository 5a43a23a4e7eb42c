"""Renames a private API of a framework, as a later release might."""

import importlib
import inspect
from contextlib import contextmanager
from functools import reduce

import pytest


@contextmanager
def renamed(module, name):
    """`name` is a path in the module, such as `Class.method`, or `Class.method(parameter)`."""
    path, _, parameter = name.rstrip(")").partition("(")
    *outer, last = path.split(".")
    owner = reduce(getattr, outer, importlib.import_module(module))
    with pytest.MonkeyPatch.context() as patch:
        if parameter:
            found = inspect.getattr_static(owner, last)
            function = getattr(found, "__func__", found)
            signature = inspect.signature(function)
            parameters = [
                each.replace(name="renamed") if each.name == parameter else each
                for each in signature.parameters.values()
            ]
            assert parameter in signature.parameters
            signature = signature.replace(parameters=parameters)
            patch.setattr(function, "__signature__", signature, raising=False)
        else:
            for each in getattr(owner, "__mro__", [owner]):
                if last in vars(each):
                    patch.delattr(each, last)
            assert not hasattr(owner, last)
        yield f"needs {parameter + ' in ' if parameter else ''}\\S+{last}, which"
