"""The files that pages are made of. The profiler's page shares the head and the style sheet."""

from html import escape
from pathlib import Path
from string import Template


def read_asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def page_head(title: str, more_style: str = "", has_scripts: bool = False) -> str:
    """Return a page's HTML up to and including `<body>`."""
    style, scripts = read_asset("page.css") + more_style, "; script-src 'unsafe-inline'" if has_scripts else ""
    return Template(read_asset("head.html")).substitute(title=escape(title), style=style, scripts=scripts)
