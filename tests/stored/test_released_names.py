"""The names and keywords that the docs of cumoe 0.1 showed are still there.

The list leaves out only what CHANGELOG.md gives a step for. The keywords of the upstream names are
upstream's, and tests/dropin has those.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

NAMES = Path(__file__).with_name("released_names.txt").read_text().splitlines()


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line.partition("(")[0])
def test_a_released_name_takes_its_keywords(line):
    name, *keywords = re.findall(r"[\w.]+", line)
    for package in {"torch", "transformers", "jax"} & {*name.split(".")}:
        pytest.importorskip(package)
    found = pkgutil.resolve_name(name)
    if keywords:
        inspect.signature(found).bind_partial(**dict.fromkeys(keywords))
