"""Sphinx's settings for `make docs`. The pages are plain Markdown, and read as well without it."""

project = html_title = "ibpy"
extensions = ["myst_parser", "sphinxcontrib.mermaid"]
html_theme = "furo"
html_show_copyright = False
highlight_language = "text"
myst_heading_anchors = 4
myst_fence_as_directive = ["mermaid"]
