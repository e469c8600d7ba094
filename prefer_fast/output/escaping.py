"""Keeping labels and file names as text wherever they are shown."""

import html
import re

# Control characters, those that reorder or break a line, and a file name's undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def terminal_text(text: str) -> str:
    """One line that a terminal shows rather than obeys. For rich, wrap it in `rich.text.Text`."""
    return text if text.isprintable() else _UNSAFE.sub(_spell_out, text)


def spreadsheet_text(text: str) -> str:
    """A cell that no spreadsheet runs as a formula. CSV also goes to terminals."""
    text = terminal_text(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def html_text(text: str) -> str:
    """Safe in an element or a quoted attribute, and ASCII, so right in any stream's encoding."""
    return html.escape(terminal_text(text)).encode("ascii", "xmlcharrefreplace").decode()


def _spell_out(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:  # how Python carries a byte that is not UTF-8
        return f"\\x{code - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()
