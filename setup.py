"""Builds the extension with CMake and ninja. A failed build fails the install."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        # An environment that is not activated still has its cmake and ninja beside its Python.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", str(Path(__file__).resolve().parent)),
            *("-B", self.build_temp),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={module.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        for command in (configure, ["cmake", "--build", self.build_temp]):
            subprocess.run(command, check=True, env=os.environ | {"PATH": path})


setup(ext_modules=[Extension("tchebisr._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
