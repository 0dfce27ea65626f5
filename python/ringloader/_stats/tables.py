"""Tables, as text and for notebooks."""

import html
import re
from collections.abc import Iterable, Sequence


def _table(style: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    from tabulate import tabulate  # Only a program that prints a table pays for this import.

    return str(tabulate(rows, header, style, disable_numparse=True))


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str]) -> str:
    return "\n".join([_table("plain", header, rows), *notes])


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str]) -> str:
    page = _table("html", header, rows) + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    # A notebook would align cells to the right, and take text between dollar signs for mathematics.
    page = re.sub("<(t[dh])>", r'<\1 style="text-align: left">', page)
    return page.replace("$", "<span>$</span>")
