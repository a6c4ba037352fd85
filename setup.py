"""Builds the C kernel. Without a compiler the install goes on, and the NumPy twin serves."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# One wheel serves every later Python, except the free-threaded builds.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "tensorwell._kernel._native",
            sources=sorted(glob("src/tensorwell/_kernel/*.c")),
            depends=sorted(glob("src/tensorwell/_kernel/*.h")),
            extra_compile_args=["-O3", "-std=c11", "-fvisibility=hidden"],
            py_limited_api=STABLE_ABI,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
