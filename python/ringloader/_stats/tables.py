"""Sizes as text, and tables for notebooks."""

import html
from collections.abc import Iterable, Sequence


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def _escape(text: str) -> str:
    """A notebook would also take the text between two dollar signs for mathematics."""
    return html.escape(text).replace("$", "<span>$</span>")


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str]) -> str:
    """A table, and a paragraph for each note below it."""

    def row(tag: str, cells: Sequence[str]) -> str:
        inner = (f'<{tag} style="text-align: left">{_escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    head = f"<thead>{row('th', header)}</thead>" if header else ""
    body = "".join(row("td", cells) for cells in rows)
    paragraphs = "".join(f"<p>{_escape(note)}</p>" for note in notes)
    return f"<table>{head}<tbody>{body}</tbody></table>{paragraphs}"
