import base64
import csv
import io
import json
import os
from html.parser import HTMLParser

import pytest
from PIL import Image

from prefer_fast.output import TEXT_WRITERS, Columns, Row, spreadsheet_text, terminal_text

GOOD = Row("a.jpg", ["dog", "tench, Tinca"], None, [0.75, 0.125])
WITH_IDS = Row("b.jpg", ["crane", "crane"], ["n1", "n2"], [0.5, 0.25])
BAD = Row("bad.jpg", [], None, [], "the file is empty")
FORMATS = list(TEXT_WRITERS)


def written(rows, format, top_k=2):
    stream = io.StringIO()
    TEXT_WRITERS[format](iter(rows), stream, Columns(top_k, any(row.ids for row in rows)))
    return stream.getvalue()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_table():
    wide = Row("猫.jpg", ["[red]x", "y"], None, [1.0, 0.0])
    assert written([GOOD, BAD, WITH_IDS, wide], "table").splitlines() == [
        "a.jpg     75.0% dog          12.5% tench, Tinca",
        "bad.jpg  error: the file is empty",
        "b.jpg     50.0% crane [n1]   25.0% crane [n2]",
        "猫.jpg   100.0% [red]x        0.0% y",
    ]


def test_csv():
    assert written([GOOD, BAD], "csv").splitlines() == [
        "path,label_1,probability_1,label_2,probability_2,error",
        'a.jpg,dog,0.75,"tench, Tinca",0.125,',
        "bad.jpg,,,,,the file is empty",
    ]


def test_csv_has_its_id_columns_though_errors_come_first():
    rows = list(csv.DictReader(io.StringIO(written([BAD, BAD, WITH_IDS], "csv"))))
    assert [(row["path"], row["id_2"], row["error"]) for row in rows] == [
        *[("bad.jpg", "", "the file is empty")] * 2,
        ("b.jpg", "n2", ""),
    ]


def test_jsonl():
    assert list(
        map(json.loads, (written([GOOD, BAD], "jsonl") + written([WITH_IDS], "jsonl")).splitlines())
    ) == [
        {"path": "a.jpg", "labels": GOOD.labels, "probabilities": [0.75, 0.125]},
        {"path": "bad.jpg", "error": "the file is empty"},
        {
            "path": "b.jpg",
            "labels": ["crane"] * 2,
            "ids": ["n1", "n2"],
            "probabilities": [0.5, 0.25],
        },
    ]


def test_html_has_a_thumbnail_only_for_an_image_file(tmp_path):
    Image.new("RGB", (960, 480)).save(tmp_path / "real.jpg", comment="private")
    (tmp_path / "vectors.npy").write_bytes(b"not an image")
    rows = [Row(str(path), ["dog"], None, [1.0]) for path in tmp_path.iterdir()]
    page = Page(written([*rows, GOOD, BAD], "html"))
    (source,) = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    thumbnail = base64.b64decode(source.removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(thumbnail)).size == (240, 120)
    assert b"private" not in thumbnail
    assert {"75.0%", "the file is empty", "3 classified, 1 unreadable"} <= set(page.texts)


def test_markup_stays_text_in_html():
    markup = '"><script>alert(1)</script>&amp;é'
    page = Page(written([Row(markup, [markup], None, [1]), Row("x", [], None, [], markup)], "html"))
    assert page.texts.count(markup) == 4
    assert "script" not in [tag for tag, _ in page.tags]


@pytest.mark.parametrize("format", FORMATS)
def test_control_characters_and_undecodable_names_never_reach_the_stream(format):
    text = os.fsdecode(b"caf\xe9\x1b[2J\r\n") + "\x9b\u202e"
    output = written([Row(text, [], None, [], text), Row(text, [text], [text], [1.0])], format)
    assert output.replace("\n", "").isprintable()
    assert ("caf\\udce9" if "json" in format else "caf\\xe9\\x1b[2J\\r\\n") in output


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "＝1"])
def test_formulas_are_defused_in_every_cell(text):
    rows = [Row(text, [text], [text], [1.0]), Row("x", [], None, [], text)]
    _, good, bad = csv.reader(io.StringIO(written(rows, "csv")))
    assert [*good[:3], bad[-1]] == [f"'{text}"] * 4


@pytest.mark.parametrize("text", ["007", "T-shirt", "café\xa0noir", "👩\u200d🔧", "a\\b"])
def test_ordinary_text_is_not_escaped(text):
    assert spreadsheet_text(text) == terminal_text(text) == text


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_written_as_they_come(format):
    stream = io.StringIO()

    def rows():
        yield from [GOOD] * 200
        assert stream.getvalue().count("a.jpg") >= 190

    TEXT_WRITERS[format](rows(), stream, Columns(2))
    assert stream.getvalue().count("a.jpg") == 200


@pytest.mark.parametrize("format", FORMATS)
def test_only_errors_or_no_rows(format):
    assert "the file is empty" in written([BAD], format)
    assert ".jpg" not in written([], format)
