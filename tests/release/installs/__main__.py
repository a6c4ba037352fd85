"""`python -m tests.release.installs [CHECK ...]` runs the named checks, or all of them.

Those on another Python need micromamba. `lowest`, `newest` and a version such as `3.13` run every
suite, and take many minutes.
"""

import argparse
import re
import shlex
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.release.installs.environment import PROJECT, CheckError, Environment, Release, run

EXTRAS = PROJECT["project"]["optional-dependencies"]
TEST_TOOLS = PROJECT["dependency-groups"]["test"]
# The benchmarks and the manual need tools that users do not.
ALL_SUITES = ["--ignore=tests/benchmarks", "--ignore=tests/test_docs.py"]
FRAME_SUITES = [
    *(f"tests/transactions/test_{name}.py" for name in ("enclosing", "late_counts", "races")),
    "tests/loader/test_resume.py",
]
WHEELS_ONLY = ["--only-binary", ":all:"]


def expect(condition, problem):
    if not condition:
        raise CheckError(problem)


def main_job(environment, kernel="native"):
    shown = environment.run_program("main_job.py", kernel)
    expect(kernel == "numpy" or not shown, f"The main job was not silent:\n{shown}")
    return shown


def wheel(release, environment, _):
    """The wheel holds only what is needed, and works with no extra."""
    expect("-cp311-abi3-" in release.wheel.name, f"{release.wheel.name} suits one Python only.")
    with zipfile.ZipFile(release.wheel) as archive:
        held = {
            name for name in archive.namelist() if ".dist-info/" not in name and name[-1] != "/"
        }
    source = release.source / "src"
    needed = {str(path.relative_to(source)) for path in source.rglob("*.py")}
    needed |= {"tensorwell/py.typed", "tensorwell/_kernel/_native.abi3.so"}
    expect(held == needed, f"The wheel has {held - needed} and lacks {needed - held}.")
    environment.venv("--without-pip").install(release.wheel)
    main_job(environment)
    environment.run_program("missing_extras.py")


def sdist(release, environment, _):
    environment.venv("--without-pip").install(release.sdist)
    main_job(environment)


def no_compiler(release, environment, _):
    environment.venv("--without-pip")
    environment.install(release.sdist, PATH=str(environment.python.parent), CC="cc")
    shown = main_job(environment, "numpy")
    once = shown.count("Warning: ") == 1 and "Install a C compiler" in shown
    expect(once, f"There should be one warning, which names the remedy:\n{shown}")


def git(release, environment, _):
    """With the pip that `venv` gives, and an extra that refers to other extras."""
    environment.venv()
    run(environment.python, "-m", "pip", "install", f"tensorwell[anndata] @ {release.git_url}")
    run(environment.python, "-c", "import h5py, scipy")
    main_job(environment)


def requirements():
    """Of the package and its extras. PyPI's torch is left out, as it brings gigabytes of CUDA."""
    declared = [*PROJECT["project"]["dependencies"], *(r for rs in EXTRAS.values() for r in rs)]
    return [each for each in declared if not each.startswith(("tensorwell", "torch"))]


def suites(release, environment, tests):
    environment.install("--force-reinstall", "--no-deps", release.wheel)
    main_job(environment)
    return environment.run_tests(release, tests or ALL_SUITES)


def lowest(release, environment, tests):
    """Every declared floor at once. torch is conda-forge's."""
    python = PROJECT["project"]["requires-python"].replace(">=", "python=")
    environment.conda(python, EXTRAS["torch"][0].replace("torch>=", "pytorch-cpu="))
    floors = [each.replace(">=", "==") for each in requirements()]
    environment.install(*floors, *TEST_TOOLS, *WHEELS_ONLY)
    return suites(release, environment, tests)


def other_python(version, release, environment, tests):
    """With the newest release of each library that has a wheel for it, except torch."""
    environment.conda(f"python={version}" if version else "python")
    absent = ["torch"]
    for each in [*requirements(), *TEST_TOOLS]:
        try:
            environment.install(each, *WHEELS_ONLY)
        except CheckError:
            absent.append(each)
    found = run(environment.python, "--version").strip()
    return f"{found}, without {', '.join(absent)}\n{suites(release, environment, tests)}"


def bare_python(packages, release, environment, _):
    """From source, with no extra. Transactions look at frames, which differ between Pythons."""
    environment.conda(*packages).install(release.sdist)
    main_job(environment)
    environment.install("pytest", "pytest-timeout", "hypothesis", "psutil", "scipy", *WHEELS_ONLY)
    has_gil = (
        "import sys, tensorwell._kernel._native; print(getattr(sys, '_is_gil_enabled', int)())"
    )
    is_free = "python-freethreading" in packages
    expect(not is_free or run(environment.python, "-c", has_gil) == "False\n", "It needs the GIL.")
    return environment.run_tests(release, FRAME_SUITES)


CHECKS = {
    "wheel": wheel,
    "sdist": sdist,
    "no-compiler": no_compiler,
    "git": git,
    **{f"bare-3.{n}": partial(bare_python, [f"python=3.{n}"]) for n in (12, 13, 14)},
    "free-threaded": partial(bare_python, ["python=3.14", "python-freethreading"]),
    "lowest": lowest,
    "newest": partial(other_python, None),
}


def check_named(name):
    if re.fullmatch(r"3\.\d+", name):
        return name, partial(other_python, name)
    if name not in CHECKS:
        raise argparse.ArgumentTypeError(f"give a Python version, or one of {', '.join(CHECKS)}")
    return name, CHECKS[name]


def passes(release, folder, tests, name, check):
    try:
        summary = check(release, Environment(folder / name), tests)
    except CheckError as error:
        print(f"{name}: {error}")
        return False
    print(f"{name}: passed. {summary or ''}")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", type=check_named, metavar="CHECK")
    parser.add_argument("--folder", type=Path, help="keep the environments here, for another run")
    parser.add_argument("--tests", type=shlex.split, help="pytest's arguments, in one string")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        folder = (arguments.folder or Path(scratch)).resolve()
        attempt = partial(passes, Release(folder), folder, arguments.tests)
        chosen = arguments.checks or CHECKS.items()
        started = {name: pool.submit(attempt, name, check) for name, check in chosen}
        failed = [name for name, outcome in started.items() if not outcome.result()]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


main()
