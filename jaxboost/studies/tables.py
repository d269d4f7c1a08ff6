"""Tables of text as Markdown and LaTeX. Whatever a cell holds is shown as it is."""

import re
from collections.abc import Sequence

Cells = Sequence[Sequence[str]]  # the first row is the header

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # or it would be an argument of the line break before it
    "*": "{*}",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def as_markdown(cells: Cells) -> str:
    """Write a Markdown table."""

    def line(row: Sequence[str]) -> str:
        # An underscore inside a word means nothing in Markdown.
        special = r"[\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])"
        return (
            "| " + " | ".join(re.sub(special, r"\\\g<0>", _one_line(cell)) for cell in row) + " |"
        )

    return "\n".join([line(cells[0]), "|" + "---|" * len(cells[0]), *map(line, cells[1:])])


def as_latex(cells: Cells) -> str:
    """Write a `tabular` for the booktabs package."""

    def line(row: Sequence[str]) -> str:
        table = str.maketrans(_LATEX)
        return " & ".join(_one_line(cell).translate(table) for cell in row) + r" \\"

    opening = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 2) + "l}"
    body = [r"\toprule", line(cells[0]), r"\midrule", *map(line, cells[1:]), r"\bottomrule"]
    return "\n".join([opening, *body, r"\end{tabular}"])
