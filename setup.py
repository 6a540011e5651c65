"""Builds the native codec. Everything else is in setup.cfg."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class FreshBuildPy(build_py):
    """Removes the modules of earlier builds. setuptools would put them into the wheel, even if their source is gone."""

    def run(self) -> None:
        for path in glob("build/lib*/**/*.py", recursive=True):
            os.remove(path)
        super().run()


setup(
    cmdclass={"build_py": FreshBuildPy},
    ext_modules=[
        Extension(
            "seqcodecs._native",
            sources=sorted(glob("codecs/native/**/*.cc", recursive=True)),
            depends=sorted(glob("codecs/native/**/*.h", recursive=True)),
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("PY_SSIZE_T_CLEAN", None)],
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
)
