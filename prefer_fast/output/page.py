"""One self-contained HTML page of thumbnails and their top labels."""

import base64
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TextIO

from prefer_fast.errors import PreferError
from prefer_fast.output.escaping import html_text
from prefer_fast.output.row import Row

_THUMBNAIL_SIDE = 240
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
<main>
"""


def write_html(rows: Iterator[Row], stream: TextIO) -> None:
    stream.write(_HEAD)
    total = errors = 0
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            pending = [pool.submit(_thumbnail, r.path) if _has_file(r) else None for r in chunk]
            for row, thumbnail in zip(chunk, pending, strict=True):
                stream.write(_card(row, thumbnail.result() if thumbnail else ""))
                errors += row.error is not None
            total += len(chunk)
    # The counts are known only now; the style sheet shows them at the top.
    failed = f", {errors:,} unreadable" if errors else ""
    stream.write(f"</main>\n<p>{total - errors:,} classified{failed}</p>\n</html>\n")


def _has_file(row: Row) -> bool:
    return row.error is None and os.path.isfile(row.path)  # noqa: PTH113


def _thumbnail(path: str) -> str:
    from prefer_fast.images import load_image  # the text formats need no Pillow

    try:
        picture = load_image(path, _shrunk, least_side=_THUMBNAIL_SIDE)
    except PreferError:
        return ""  # the row came from an embedding
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    data = base64.b64encode(encoded.getvalue()).decode()
    return f'<img alt="" src="data:image/jpeg;base64,{data}">'


def _shrunk(picture: Any) -> Any:
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return picture


def _card(row: Row, thumbnail: str) -> str:
    caption = f"<figcaption>{html_text(row.path)}</figcaption>"
    if row.error is not None:
        return f'<figure class="error"><p>{html_text(row.error)}</p>{caption}</figure>\n'
    items = "".join(
        f'<li style="--p:{p:.0%}"><bdi>{html_text(text)}</bdi><span>{p:.1%}</span></li>'
        for text, p in zip(row.captions(), row.probabilities, strict=True)
    )
    return f"<figure>{thumbnail}<ol>{items}</ol>{caption}</figure>\n"
