"""Builds the CPU kernel. The rest is in pyproject.toml, which cannot ask whether Python is free-threaded."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# No PyTorch header and no OpenMP flag: one build serves every PyTorch and borrows its threads. With the stable ABI it
# serves every Python too, but free-threaded ones have none.
stable = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernel = Extension(
    "wholebatch._kernels._cpu",
    sorted(glob("src/wholebatch/_kernels/csrc/*.cpp")),
    depends=sorted(glob("src/wholebatch/_kernels/csrc/*.h")),
    language="c++",
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")] * stable,
    py_limited_api=stable,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}} if stable else {})
