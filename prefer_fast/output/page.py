"""One self-contained HTML page of thumbnails and their top labels."""

import base64
import io
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TextIO

from prefer_fast.errors import PreferError
from prefer_fast.output.escaping import html_text
from prefer_fast.output.row import NO_LABEL, Columns, Row

_THUMBNAIL_SIDE = 240
_UNREADABLE = "(unreadable)"
_ROWS_AT_ONCE = 64
_THREADS = 4  # each holds a whole photo

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>prefer-fast results</title>
<style>
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif }
body { display: flex; flex-direction: column; gap: 1rem; margin: 1.5rem }
h1 { order: -2; margin: 0; font-size: 1.3rem }
body > p { order: -1; margin: 0 }
nav label { margin-right: 1rem; cursor: pointer }
h2 { display: none; grid-column: 1 / -1; margin: .5rem 0 0; font-size: 1.1rem }
body:has(#confidence:checked) figure { order: var(--doubt) }
body:has(#label:checked) main > * { order: calc(var(--group) * 1003 + var(--doubt, -1)) }
body:has(#label:checked) h2 { display: block }
main { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)) }
figure { margin: 0; border: 1px solid #8886; border-radius: 6px; overflow: hidden;
  overflow-wrap: anywhere; content-visibility: auto; contain-intrinsic-height: auto 340px }
img { display: block; width: 100%; height: 180px; object-fit: contain; background: #8882 }
figcaption, figure p, ol { margin: .5rem; padding: 0 }
figcaption { font-size: .85rem; opacity: .75 }
li { display: flex; justify-content: space-between; gap: .5rem; margin-top: 2px;
  padding: 1px .3rem; background: linear-gradient(90deg, #3b82f655 var(--p), #8881 0) }
li:first-child { font-weight: 600 }
li span { flex: none; font-variant-numeric: tabular-nums }
.error { border-color: #d33; background: #d332 }
</style>
<h1>prefer-fast results</h1>
<nav>
<label><input type="radio" name="order" id="input" checked> In input order</label>
<label><input type="radio" name="order" id="confidence"> By confidence</label>
<label><input type="radio" name="order" id="label"> Grouped by label</label>
</nav>
<main>
"""


def write_html(rows: Iterator[Row], stream: TextIO, columns: Columns) -> None:
    """Cards are written in input order. The style sheet alone groups and sorts them."""
    stream.write(_HEAD)
    groups: dict[str, int] = {}
    sizes: Counter[str] = Counter()
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            for row, image in zip(chunk, pool.map(_thumbnail_of, chunk), strict=True):
                title = (
                    _UNREADABLE if row.error is not None else [*row.captions(False), NO_LABEL][0]
                )
                sizes[title] += 1
                stream.write(_card(row, image, groups.setdefault(title, len(groups)), columns))
    # Counts are known only now. The largest group comes first, and those of no label last.
    titles = sorted(groups, key=lambda title: (title in (NO_LABEL, _UNREADABLE), -sizes[title]))
    for title in titles:
        heading = f"<bdi>{html_text(title)}</bdi> ({sizes[title]:,})"
        stream.write(f'<h2 class="g{groups[title]}">{heading}</h2>\n')
    order = "".join(f".g{groups[title]}{{--group:{at}}}" for at, title in enumerate(titles))
    failed = f", {sizes[_UNREADABLE]:,} unreadable" if sizes[_UNREADABLE] else ""
    counts = f"{sizes.total() - sizes[_UNREADABLE]:,} classified{failed}"
    stream.write(f"</main>\n<style>{order}</style>\n<p>{counts}</p>\n</html>\n")


def _thumbnail_of(row: Row) -> str:
    is_file = row.error is None and row.path and os.path.isfile(row.path)  # noqa: PTH113
    return row.thumbnail or (thumbnail(row.path) if is_file else "")


def thumbnail(source: Any) -> str:
    """A small JPEG in base64, or nothing if this is no picture."""
    from prefer_fast.images import load_image  # the text formats need no Pillow

    try:
        picture = load_image(source, _shrunk, least_side=_THUMBNAIL_SIDE)
    except PreferError:
        return ""
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()


def _shrunk(picture: Any) -> Any:
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return picture


def _card(row: Row, image: str, group: int, columns: Columns) -> str:
    doubt = round(1000 * (1 - row.probabilities[0])) if row.labels else 1001
    error = " error" if row.error is not None else ""
    items = "".join(
        f'<li style="--p:{p:.0%}"><bdi>{html_text(text)}</bdi><span>{p:.1%}</span></li>'
        for text, p in zip(row.captions(columns.scores), row.probabilities, strict=True)
    )
    return (
        f'<figure class="g{group}{error}" style="--doubt:{doubt}">'
        + (f'<img alt="" src="data:image/jpeg;base64,{image}">' if image else "")
        + (f"<ol>{items}</ol>" if items else f"<p>{html_text(row.error or NO_LABEL)}</p>")
        + f"<figcaption>{html_text(row.place())}</figcaption></figure>\n"
    )
