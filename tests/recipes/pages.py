"""The code blocks of the guides, as a reader would copy them."""

import re

from tests.support.projects import ROOT


def blocks(page, heading):
    text = (ROOT / "docs/guides" / page).read_text()
    section = text.split(f"# {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.S)


def recipe(page, heading):
    [source] = blocks(page, heading)
    return source
