"""Sphinx's settings. The pages are plain Markdown, so the menu and the reference's entries are added here.

The source folder is the repository's root, so that a link means the same on the site as in the repository.
"""

import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx

from acl_cupy import __version__, acl

project = "acl_cupy"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/**.md"]

myst_heading_anchors = 4
smartquotes_action = "D"  # dashes only
default_role = "literal"
autodoc_typehints = "none"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_inherit_docstrings = False
napoleon_use_param = False  # parameters that are described together stay together
napoleon_custom_sections = ["Returns", "Statuses"]  # as plain text, in which a colon does not end a type

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False


def menu() -> str:
    """A hidden toctree for each section of index.md. A page that it does not list fails the strict build."""
    trees = ["docs/index"]
    index = (Path(__file__).parent / "index.md").read_text(encoding="utf-8")
    for section in index.split("\n## ")[1:]:
        pages = [f"docs/{page}" for page in re.findall(r"\]\((\S+)\.md\)", section)]
        trees.append("\n".join([f":caption: {section.splitlines()[0]}", *pages]))
    return "".join(f"\n```{{toctree}}\n:hidden:\n{tree}\n```\n" for tree in trees)


def with_entries(section: str) -> str:
    """A section of reference.md, followed by the docstrings of the module that its heading names."""
    module = re.match(r"## `(\S+)`", section)
    if not module:
        return section
    options = [":members:"]
    if module[1] == "acl_cupy":
        options += [":special-members: __call__", ":inherited-members: tuple"]
    lines = [section, "```{eval-rst}", f".. automodule:: {module[1]}", *(f"   {option}" for option in options), "```"]
    if module[1] == "acl_cupy.acl":  # autodoc leaves out constants, which have no docstrings
        lines += ["### Constants", "| Name | Value |", "|---|---|"]
        lines += [f"| `{name}` | {int(getattr(acl, name))} |" for name in acl.__all__ if name.isupper()]
    return "\n".join(lines) + "\n\n"


def complete_page(app: Sphinx, name: str, source: list[str]) -> None:
    if name == root_doc:
        source[0] += menu()
    elif name == "docs/reference":
        source[0] = "".join(map(with_entries, re.split(r"(?m)^(?=## )", source[0])))


def skip_tuple_field(app: Sphinx, what: str, name: str, member: object, skip: bool, options: object) -> bool:
    return skip or str(member.__doc__).startswith("Alias for field")


def write_front_page(app: Sphinx, error: Exception | None) -> None:
    if not error and app.builder.name == "html":
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete_page)
    app.connect("autodoc-skip-member", skip_tuple_field)
    app.connect("build-finished", write_front_page)
