"""Extracts shell commands from the docs, so that tests run the documented text."""

import re

from tests.utils import tiny_models


def read_shell_blocks(page, heading):
    """Return the `sh` code blocks in the level-2 section `heading` of docs/`page`."""
    section = (tiny_models.REPOSITORY_ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall("```sh\n(.*?)```", section, re.DOTALL)


def build_bash_command(*lines):
    """Return the argv that runs `lines` in bash, and stops at the first failure."""
    return ["bash", "-euo", "pipefail", "-c", "\n".join(map(str, lines))]
