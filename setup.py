"""Builds the extension. Everything else about the package is in pyproject.toml."""

import shutil
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError


class BuildExtension(build_ext):
    def build_extensions(self) -> None:
        for command in (self.compiler.compiler_cxx, self.compiler.compiler_so):
            if not shutil.which(command[0]):
                raise PlatformError(
                    f"lazyload needs a C++17 compiler to build, and '{command[0]}' was not found. "
                    "Install one (`apt install g++`, `dnf install gcc-c++`) or set CC and CXX. "
                    "No CUDA toolkit is needed."
                )
        super().build_extensions()


setup(
    ext_modules=[
        Extension(
            "lazyload._native",
            sources=sorted(glob("csrc/**/*.cpp", recursive=True)),
            depends=sorted(glob("csrc/**/*.hpp", recursive=True)),
            include_dirs=["csrc"],
            define_macros=[("Py_LIMITED_API", "0x03080000")],
            extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["dl"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp38"}},
)
