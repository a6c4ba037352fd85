"""The manual: every example runs, the site builds, and the reference lacks no public name.

A page's blocks run from top to bottom, in an empty folder. The fence says what a block is:

    python              part of the page's one program
    python title="x.py" a file, which a later command must run
    sh                  commands that must succeed; a block that only installs or builds is left out
    console             commands after `$ `, each with its output, where `...` stands for any text
    py title="Shoji"    another library's code, on the pages about moving from it; never run
    text                not code
"""

import doctest
import os
import pkgutil
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import griffe
import pytest
import typer.main

from tensorwell._cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = sorted(filter(Path.is_file, (ROOT / "examples").iterdir()))
# These pages need a server, and run with the tests that start it.
RUN_ELSEWHERE = {
    "docs/guides/scale/s3.md": "tests/s3/test_examples.py",
    "docs/guides/scale/ray.md": "tests/ray_cluster/checks_examples.py",
}
PUBLIC_MODULES = ["torch", "transformers", "tensorflow", "jax", "catalog", "ray"]

_FENCED = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)
_ANY_FENCE = re.compile(r"^[ \t>]*(?:```|~~~)", re.MULTILINE)
_SET_UP = re.compile(r"(make|pip|git|cd) |#|$")
# The page's program calls these, so that Python and shell blocks take turns in one folder.
_PRELUDE = """
def _shell(commands):
    import subprocess

    subprocess.run(["bash", "-ec", commands], check=True)


def _console(command, expected):
    import doctest, subprocess

    output = subprocess.run(["bash", "-c", f"exec 2>&1; {command}"], stdout=subprocess.PIPE).stdout
    assert doctest.OutputChecker().check_output(expected, output.decode(), FLAGS), output.decode()


def _save(name, text):
    with open(name, "w") as file:
        file.write(text)
""".replace("FLAGS", str(doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE))


class Block(NamedTuple):
    language: str
    title: str
    text: str


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def blocks_of(page):
    return [Block(*found) for found in _FENCED.findall(page.read_text())]


def _as_python(block):
    if block.language == "python":
        return f"_save({block.title!r}, {block.text!r})" if block.title else block.text
    if block.language == "sh" and not all(map(_SET_UP.match, block.text.splitlines())):
        return f"_shell({block.text!r})"
    if block.language == "console":
        steps = re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]
        return "\n".join(f"_console(*{step.split(chr(10), 1)!r})" for step in steps)
    return ""


def program_of(page):
    parts = list(filter(None, map(_as_python, blocks_of(page))))
    return "\n".join([_PRELUDE, *parts]) if parts else ""


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if program_of(page) and name_of(page) not in RUN_ELSEWHERE],
    ids=name_of,
)
def test_the_examples_of_a_page_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(program_of(page))
    settings = {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "COLUMNS": "100",
        "KERAS_HOME": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes(page):
    blocks = blocks_of(page)
    assert len(_ANY_FENCE.findall(page.read_text())) == 2 * len(blocks), "a fence is not understood"
    commands = "".join(block.text for block in blocks if block.language in ("sh", "console"))
    for language, title, text in blocks:
        assert language in ("python", "sh", "console", "py", "text")
        if language == "py":
            assert name_of(page) == f"docs/moving/{title.lower()}.md"
            assert not re.search(r"\b(tw|tensorwell)\b", text)
            compile(text, name_of(page), "exec")
        elif language == "console":
            assert text.startswith("$ ")
        elif language == "python" and title:
            assert f"python {title}" in commands


@pytest.mark.parametrize(("page", "test"), RUN_ELSEWHERE.items())
def test_a_page_that_needs_a_server_runs_with_it(page, test):
    assert f'program_of(ROOT / "{page}")' in (ROOT / test).read_text()


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_an_example_is_tested_and_listed(example):
    tests = [*ROOT.glob("tests/*/test_*.py"), *ROOT.glob("tests/*/checks_*.py")]
    named = re.compile(rf'["/]{re.escape(example.name)}"')
    texts = (test.read_text() for test in tests)
    assert any("examples" in text.lower() and named.search(text) for text in texts)
    assert f"(../{name_of(example)})" in (ROOT / "docs/examples.md").read_text()


def test_the_links_of_the_readme_lead_somewhere():
    for link in re.findall(r"\]\(([^)#:]+)[)#]", (ROOT / "README.md").read_text()):
        assert (ROOT / link).exists(), link


def test_the_architecture_guide_matches_the_tree():
    named = set(re.findall(r"`([\w./]+)`", (ROOT / "docs/architecture.md").read_text()))
    package = ROOT / "src/tensorwell"
    assert {module.name for module in pkgutil.iter_modules([str(package)])} - named == {"__main__"}
    for path in (name for name in named if "/" in name and name != "build/site"):
        assert (package / path).exists() or (ROOT / path).exists(), path


class BuiltPage(HTMLParser):
    """A page's anchors, the links that it offers, and the files that it loads."""

    def __init__(self, path):
        super().__init__()
        self.anchors, self.links, self.loads = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name == "id":
                self.anchors.add(value)
            elif name in ("href", "src"):
                (self.links if tag == "a" else self.loads).append(urlsplit(value))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The pages of the site, which must build without a warning."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The page for a missing address has links from the server's root.
    return {path: BuiltPage(path) for path in folder.rglob("*.html") if path.name != "404.html"}


def test_the_site_loads_nothing_from_another_host(site):
    for path, page in site.items():
        assert page.loads and not [address for address in page.loads if address.netloc], path


def test_the_site_has_no_dead_link(site):
    """MkDocs checks those in the pages, but not those in docstrings and snippets."""
    for path, page in site.items():
        for link in (link for link in page.links + page.loads if not link.scheme):
            target = Path(os.path.normpath(path.parent / unquote(link.path))) if link.path else path
            assert target.exists(), (path, link.geturl())
            assert not link.fragment or link.fragment in site[target].anchors, (path, link.geturl())


def public_paths(module):
    for name in module.exports:
        member = module[name]
        yield member.path
        if member.is_class:
            yield from (f"{member.path}.{inner}" for inner in member.members if inner[0] != "_")


def test_the_reference_has_every_public_name(site):
    # Read, not imported, so that no framework has to load.
    package = griffe.load("tensorwell", search_paths=[ROOT / "src"])
    anchors = set().union(*(page.anchors for page in site.values()))
    for module in [package, *(package[name] for name in PUBLIC_MODULES)]:
        assert module.exports and set(public_paths(module)) - anchors == set()
    # A function that was taken for the module around it would be listed under itself.
    assert not [anchor for anchor in anchors if re.match(r"tensorwell\.(\w+)\.(?i:\1)$", anchor)]


def test_the_reference_has_every_command_and_flag(site):
    (text,) = (path.read_text() for path in site if path.name == "command.html")
    for name, command in typer.main.get_command(app).commands.items():
        assert f"<code>tensorwell {name}</code>" in text
        for flag in (flag for each in command.params for flag in each.opts if flag[0] == "-"):
            assert re.search(rf"<code>{flag}[ <]", text), flag
