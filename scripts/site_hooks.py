"""What MkDocs needs so that the pages, which are written to be read in a clone, make a site.

The README becomes the front page, and its table of pages becomes the navigation.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
_PAGE_LINK = re.compile(r"\[([^]]+)\]\(docs/([\w-]+\.md)\)")
_LINK_OUT_OF_DOCS = re.compile(r"\[([^]]+)\]\((?:\.\./|cbm_jax/|CHANGELOG)[^)]*\)")


def _readme():
    return (ROOT / "README.md").read_text(encoding="utf-8")


def on_config(config):
    config.nav = [{"Home": "index.md"}]
    for row in _readme().split("## Documentation")[1].splitlines():
        if pages := [{title: page} for title, page in _PAGE_LINK.findall(row)]:
            config.nav.append({row.split("|")[1].strip(): pages})


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=_readme().replace("](docs/", "](")))


def on_page_markdown(markdown, **_):
    """The site holds no source files, so a link to one keeps only its words."""
    return _LINK_OUT_OF_DOCS.sub(r"\1", markdown)
