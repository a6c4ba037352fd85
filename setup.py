"""Builds the C kernel. Without a compiler the install goes on, and the NumPy twin serves."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "tensorwell._kernel._native",
            sources=sorted(glob("src/tensorwell/_kernel/*.c")),
            depends=sorted(glob("src/tensorwell/_kernel/*.h")),
            extra_compile_args=["-O3", "-std=c11", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
