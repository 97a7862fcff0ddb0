"""MkDocs hooks that let the same Markdown work both in the repository and on the site."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PACKAGES = ("agents", "configs", "memory", "training", "wrappers")
SOURCE_LINK = re.compile(r"\]\(\.\./([\w./-]+)\)")
_scratch = tempfile.TemporaryDirectory()


@event_priority(100)  # mkdocstrings reads sys.path in its own on_config.
def on_config(config):
    """mkdocstrings needs the five folders inside one called relive, as they are installed."""
    package = Path(_scratch.name, "relive")
    shutil.copytree(ROOT / "configs/root", package, dirs_exist_ok=True)
    for name in PACKAGES:
        shutil.copytree(ROOT / name, package / name, dirs_exist_ok=True)
    sys.path.insert(0, _scratch.name)


def on_files(files, config):
    """Add a page for each source file that the manual links to."""
    pages = "".join(page.content_string for page in files.documentation_pages())
    for name in sorted(set(SOURCE_LINK.findall(pages))):
        path = ROOT / name
        text = path.read_text("utf-8")
        if path.suffix != ".ipynb":
            head = f"---\nsearch: {{exclude: true}}\n---\n# {name}\n"
            text = f"{head}\n````{path.suffix[1:]}\n{text}````\n"
        files.append(File.generated(config, _place_of(name), content=text))


def on_page_markdown(markdown, **_):
    """Point the links to source files at those pages."""
    return SOURCE_LINK.sub(lambda link: f"]({_place_of(link[1])})", markdown)


def _place_of(name):
    """A notebook is offered as a download."""
    return f"source/{name}" if name.endswith(".ipynb") else f"source/{name}.md"
