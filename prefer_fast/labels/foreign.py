"""Files that hold labels in a form that is not read, and whose lines must not become classes."""

import re

from prefer_fast.errors import PreferError

_CODE, _MARKUP = "program code", "markup"
_BY_SUFFIX = dict.fromkeys((".py", ".js", ".ts", ".java", ".c", ".cpp", ".h", ".ipynb"), _CODE)
_BY_SUFFIX |= dict.fromkeys((".xml", ".html", ".htm", ".rtf", ".tex", ".pbtxt", ".toml"), _MARKUP)
_BY_FIRST_LINE = {
    r"""[\w.: \[\]]+=\s*[\[({]|[\[({]\s*(\d+\s*:\s*)?'|\{\s*\d+\s*:|\(\s*"|[\[({]$""": _CODE,
    r"""(['"]).*\1\s*,$|import \w+( as \w+)?$|from [\w.]+ import |#!/|#include\b""": _CODE,
    r"<(\?xml|!doctype|!--|html\b)|<(\w+)\b[^>]*>.*</\2>|\{\\rtf|\w+:?\s*\{($|\s*\w+\s*:)": _MARKUP,
    r"version https://git-lfs": "a Git LFS pointer, and not the file itself",
}
_TABLE_RULE = re.compile(r"\|? *:?-{2,}:? *\|")


def refuse_foreign(lines: list[str], suffix: str) -> None:
    """`lines` are stripped, with no blank ones or comments among them."""
    first = lines[0][:200]
    kinds = [kind for start, kind in _BY_FIRST_LINE.items() if re.match(start, first, re.I)]
    if first.startswith("<") and lines[-1].startswith("</"):
        kinds.append(_MARKUP)
    if any(map(_TABLE_RULE.match, lines[:20])):
        kinds.append("a Markdown table")
    if kind := _BY_SUFFIX.get(suffix) or next(iter(kinds), None):
        raise PreferError(f"this is {kind}; give the labels one a line, or as CSV, JSON or YAML")
