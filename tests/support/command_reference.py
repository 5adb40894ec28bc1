"""Prints docs/commands.md from the commands' own help."""

from typer.main import get_command

from evalsweep.orchestrator.cli import app

HEAD = """# Commands

`make docs` generates this page from `--help`. [Sweeps](sweeps.md) explains the settings, and [Results](results.md) the
output and the exit statuses.
"""


def render():
    sections = [HEAD]
    for name, command in get_command(app).commands.items():
        context = command.context_class(command, info_name=f"evalsweep {name}", terminal_width=116)
        sections.append(f"## `{name}`\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(render(), end="")
