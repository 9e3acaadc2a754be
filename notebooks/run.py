"""Runs notebooks, and saves them with their outputs. It stops at the first cell that raises."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbclient
import nbformat
from traitlets.config import Config

WIDGET = "application/vnd.jupyter.widget-view+json"


def run(path: Path, folder: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as sockets:
        nbclient.execute(
            notebook,
            cwd=path.parent,
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"}),
            coalesce_streams=True,
            record_timing=False,
            store_widget_state=False,
        )
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_kept, cell.outputs))
    nbformat.write(notebook, folder / path.name)


def is_kept(output: nbformat.NotebookNode) -> bool:
    """Progress bars are not. Nor are warnings, which name local files: those are printed."""
    if output.get("name") == "stderr":
        sys.stderr.write(output.text)
        return False
    return WIDGET not in output.get("data", {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all")
    parser.add_argument("--into", type=Path, default="build/notebooks", help="default: %(default)s")
    options = parser.parse_args()
    options.into.mkdir(parents=True, exist_ok=True)
    for path in options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        print(options.into / path.name, flush=True)
        run(path, options.into)
