"""The pages of the manual, and the examples in them."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *languages):
    """An indented block has the language ""."""
    tokens = MarkdownIt().parse(page.read_text())
    return [t.content for t in tokens if t.type in ("fence", "code_block") and t.info in languages]


def commands(page):
    """Each command of its shell blocks, without the comment. An indented line continues one."""
    text = "".join(blocks(page, "", "sh"))
    return [re.sub(r" +# .*", "", command) for command in re.findall(r"\S.*(?:\n +.*)*", text)]
