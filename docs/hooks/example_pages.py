"""Shows the programs of examples/ in the site, so that one link works there and in a checkout."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

EXAMPLES = Path(__file__).parents[2] / "examples"
_LINK = re.compile(r"\]\(((?:\.\./)+examples/[\w.]+)\)")


def _place(example: Path) -> str:
    return f"examples/{example.stem}.md" if example.suffix == ".py" else f"examples/{example.name}"


def on_files(files, config):
    for example in sorted(filter(Path.is_file, EXAMPLES.iterdir())):
        content = example.read_text()
        if example.suffix == ".py":
            content = f"# `{example.name}`\n\n```python\n{content}```\n"
        files.append(File.generated(config, _place(example), content=content))
    return files


def on_page_markdown(markdown, page, config, files):
    def into_site(link: re.Match[str]) -> str:
        example = (Path(page.file.abs_src_path).parent / link[1]).resolve()
        if example.parent != EXAMPLES.resolve():
            return link[0]  # MkDocs reports it as dead.
        return f"]({os.path.relpath(_place(example), os.path.dirname(page.file.src_uri) or '.')})"

    return _LINK.sub(into_site, markdown)
