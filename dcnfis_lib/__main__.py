"""Train on your images, and write one HTML file about the result. This runs notebook 10, and leaves out its code."""

import argparse
import sys
from pathlib import Path
from typing import Any

from . import files

NOTEBOOK = "10_your_images.ipynb"  # a wheel has a copy in the package
PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>Report on an image classifier</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
img { max-width: 100%; margin: 0.5em 0 } pre { font: inherit; white-space: pre-wrap } .anchor-link { display: none }
table { border-collapse: collapse; border: 0; margin: 1em 0 }
th, td { border: 0; border-bottom: 1px solid #ccc; padding: 0.2em 0.8em; text-align: left }
</style>
<h1>Report on an image classifier</h1>
"""


def report(target: Path, **parameters: Any) -> None:
    """`parameters` are the notebook's. Cells tagged "not-in-report" print to the terminal alone."""
    try:
        import nbformat
        from ipykernel.kernelspec import KERNEL_NAME
        from jupyter_client.kernelspec import KernelSpecManager
        from jupyter_client.manager import AsyncKernelManager
        from nbclient import NotebookClient
        from nbclient.exceptions import CellExecutionError
        from nbconvert import HTMLExporter
    except ImportError as error:
        raise ValueError('A report needs nbconvert and ipykernel: pip install "dcnfis-lib[report]".') from error

    class Client(NotebookClient):
        def output(self, outs: list, msg: dict, display_id: str | None, cell_index: int) -> Any:
            content, tags = msg["content"], self.nb.cells[cell_index].metadata.get("tags", [])
            if content.get("name") == "stderr":  # a warning names this machine's folders
                return print(content["text"], end="", file=sys.stderr)
            if content.get("name") == "stdout" and "not-in-report" in tags:
                print(content["text"], end="", flush=True)
            return super().output(outs, msg, display_id, cell_index)

    if target.exists() or target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Name a new .html file for the report, not {target}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    root = files.checkout()
    notebook = nbformat.read(root / "notebooks" / NOTEBOOK if root else files.PACKAGE / NOTEBOOK, as_version=4)
    cell = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items() if value is not None)
    this_python = AsyncKernelManager(kernel_name=KERNEL_NAME, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    this_python.transport_encryption = "required"  # or this machine's other users could listen to its pictures
    try:
        Client(notebook, this_python, extra_arguments=["--log-level=ERROR"]).execute(cleanup_kc=True)
    except CellExecutionError as error:
        raise ValueError(error.evalue or error.traceback) from error
    notebook.cells = [cell for cell in notebook.cells if "not-in-report" not in cell.metadata.get("tags", [])]
    bare = dict.fromkeys(["exclude_input", "exclude_input_prompt", "exclude_output_prompt"], True)
    with files.atomically(target) as scratch:
        scratch.write_text(PAGE + HTMLExporter(template_name="basic", **bare).from_notebook_node(notebook)[0], "utf-8")
    print(f"The report is {target}. It shows some of your images and their file names.")


def main() -> None:
    parser = argparse.ArgumentParser("dcnfis-report", description=__doc__)
    parser.add_argument("data", help="a folder of class folders, a .zip, a .csv, an .npz, or the name of a data set")
    parser.add_argument("target", nargs="?", type=Path, default=Path("report.html"), help="by default, report.html")
    parser.add_argument("--new-images", help="a folder or a .zip of images to label as well")
    parser.add_argument("--output", help="where a folder is made for the model and the predictions")
    for name, kind in {"backbone": str, "head": str, "epochs": int, "seed": int, "device": str}.items():
        parser.add_argument(f"--{name}", type=kind, help="as for dc.fit")
    try:
        report(**vars(parser.parse_args()))
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
