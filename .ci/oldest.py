"""Print pip constraints that hold each dependency at the lower bound in pyproject.toml."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
pins = set()
for group in [project["dependencies"], *project["optional-dependencies"].values()]:
    for requirement in group:
        bound = re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement)
        if not bound:
            sys.exit(f"pyproject.toml: give {requirement!r} a lower bound, with >=.")
        pins.add(f"{bound[1]}=={bound[2]}")
print(*sorted(pins), sep="\n")
