"""Checks that every install line in the docs and the Makefile resolves on PyPI. It needs uv.

uv reads none of pip's settings, so a local wheel or a constraint cannot hide a conflict.
"""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHONS = "3.11", "3.13"
EXTRAS = r'"(\.\[[\w,]+\])"'

Install = tuple[str, ...]
"""The arguments of one `pip install`."""


def in_docs() -> Iterator[Install]:
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"):
        text = page.read_text("utf-8")
        for line in re.findall(r"pip install ([^`#\n]+)", text):
            if ".whl" not in line:  # files that the reader has downloaded
                yield tuple(shlex.split(re.sub(r"--target \S+", "", line)))
        yield from ((extras,) for extras in re.findall(EXTRAS, text))  # such as: or ".[cu13]"


def in_makefile() -> Iterator[Install]:
    """For each environment, all that the targets install into it on a machine with a GPU."""
    (targets,) = re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text("utf-8"), re.M)
    environments: dict[str, set[str]] = {}
    for cuda in "cu12", "cu13":
        for target in targets.split():
            settings = f"CUDA={cuda}", "HAS_DRIVER=yes", "VENV=$(CUDA)"
            command = "make", "--dry-run", "--always-make", target, *settings
            recipe = subprocess.check_output(command, cwd=ROOT, text=True)
            for environment, extras in re.findall(
                rf"^(\S+) -m pip install .*{EXTRAS}", recipe, re.M
            ):
                environments.setdefault(environment, set()).add(extras)
    if not environments:
        sys.exit("found no install line in the Makefile")
    return (tuple(sorted(extras)) for extras in environments.values())


def resolves(install: Install, python: str) -> bool:
    options = [word for word in install if word.startswith("-")]
    requirements = "\n".join(word for word in install if word not in options)
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "--quiet",
        "--no-config",
        "-",
        *options,
    ]
    command += ["--python-version", python, "--python-platform", "x86_64-manylinux_2_34"]
    done = subprocess.run(command, cwd=ROOT, input=requirements, text=True, stdout=subprocess.PIPE)
    print("FAILS" if done.returncode else "ok   ", python, shlex.join(install), flush=True)
    return not done.returncode


if __name__ == "__main__":
    installs = sorted({*in_docs(), *in_makefile()})
    results = [resolves(install, python) for install in installs for python in PYTHONS]
    sys.exit(not all(results))
