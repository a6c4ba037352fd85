"""Lists every command's arguments and flags from the command itself, in place of a marker."""

from enum import Enum

import typer.main

from tensorwell._cli.app import app

MARKER = "<!-- flags -->"
_HEADER = "| Argument | Default | Meaning |\n|---|---|---|"


def _spelling(parameter) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
        if parameter.nargs == -1:
            return f"`{name}...`"
        return f"`{name}`" if parameter.required else f"`[{name}]`"
    value = "" if parameter.is_flag else f" {parameter.metavar or 'VALUE'}"
    return ", ".join(f"`{flag}{value}`" for flag in parameter.opts)


def _row(parameter) -> str:
    default, meaning = parameter.default, parameter.help
    if isinstance(default, Enum):
        meaning += f" One of {', '.join(f'`{choice.value}`' for choice in type(default))}."
        default = default.value
    shown = "" if default is None or default is False else f"`{default}`"
    return f"| {_spelling(parameter)} | {shown} | {meaning} |"


def _sections() -> list[str]:
    """A table for each command, and then one for each group of flags that several share."""
    sections, groups = [], {}
    for name, command in typer.main.get_command(app).commands.items():
        own = []
        for parameter in command.params:
            if panel := parameter.rich_help_panel:
                users, rows = groups.setdefault(panel, ({}, {}))
                users[f"`{name}`"], rows[parameter.name] = None, _row(parameter)
            else:
                own.append(_row(parameter))
        sections.append("\n".join([f"### `tensorwell {name}`\n", _HEADER, *own]))
    for panel, (users, rows) in groups.items():
        heading = f"### {panel}\n\nFor {', '.join(users)}.\n"
        sections.append("\n".join([heading, _HEADER, *rows.values()]))
    return sections


def on_page_markdown(markdown, page, config, files):
    return markdown.replace(MARKER, "\n\n".join(_sections())) if MARKER in markdown else markdown
