"""Text from a config, a results file, an argument or an error, made to show as it is."""

import re

# A word with anything that GitHub's Markdown acts on, emoji, mentions, links and formulas included.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~$@#]|\b_|_\b|:.|www\.", re.IGNORECASE)
_LIST_OR_RULE = re.compile(r"[-+]+|\d+[.)]")


def printable(text: str) -> str:
    """One line that a terminal only shows: control characters are spelled out, as in Python."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def markdown_code(text: str) -> str:
    fence = "`" + max(re.findall("`+", text), key=len, default="")
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"


def markdown_cell(text: str) -> str:
    return " ".join(map(_inert, printable(text).split())).replace("|", r"\|")


def markdown_line(text: str) -> str:
    first, *rest = printable(text).split() or [""]
    start = markdown_code(first) if _LIST_OR_RULE.fullmatch(first) else _inert(first)
    return " ".join([start, *map(_inert, rest)])


def _inert(word: str) -> str:
    """As code, since GitHub finds emoji and mentions behind a backslash too."""
    return markdown_code(word) if _ACTIVE.search(word) else word
