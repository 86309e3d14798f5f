"""The files that pages are made of. The profiler's page shares the style sheet, `page.css`."""

from pathlib import Path


def read_asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
