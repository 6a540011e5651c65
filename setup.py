"""Builds the native codec. Everything else is in setup.cfg."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "seqcodecs._native",
            sources=sorted(glob("codecs/native/**/*.cc", recursive=True)),
            depends=sorted(glob("codecs/native/**/*.h", recursive=True)),
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("PY_SSIZE_T_CLEAN", None)],
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ]
)
