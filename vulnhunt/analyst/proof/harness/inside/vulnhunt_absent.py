# mypy: ignore-errors
"""Packages that the toolchain could not get. They can be imported, but any use ends the process.

So nothing that is proved can rest on what one of them would have done.
"""

import importlib.machinery
import os
import sys


def end(value, *values, **options):
    print(f"ImportError: {value.__module__} is not in the toolchain, and was used", file=sys.stderr, flush=True)
    os._exit(70)


class Absent(type):
    """Each name is a class of exception, so that it can stand in an `except`."""

    def __init__(cls, name, bases, namespace):
        if bases != (Exception,):
            end(next(each for each in bases if isinstance(each, Absent)))

    def __getattr__(cls, name):
        return type.__getattribute__(cls, name) if name.startswith("__") else end(cls)

    __call__ = __bool__ = __instancecheck__ = __iter__ = __contains__ = __getitem__ = __str__ = __format__ = end


class Finder:
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path=None, target=None):
        is_absent = name.partition(".")[0] in self.names
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return Absent(name, (Exception,), {"__module__": module.__name__})

        module.__getattr__ = attribute
