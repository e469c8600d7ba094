import csv
import io
import itertools
import json
from itertools import filterfalse

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefer_fast import PreferError, Vocabulary, limits, read_labels
from prefer_fast.labels import as_vocabulary, prompt_name, report_repeats
from prefer_fast.labels.cleaning import is_comment


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")

    def write_and_read(suffix, content, **columns):
        path = folder / f"labels.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(path, **columns)

    return write_and_read


PETS, INDICES, SYNSETS = ["dog", "cat"], ["0", "1"], ["n00000007", "n00000003"]

FILES = [
    ("txt", "\ufeff dog \r\n\r\ncat\xa0\r\n", PETS, None),
    ("txt", "NA\nnull\n007\ntench, Tinca\na;b", ["NA", "null", "007", "tench, Tinca", "a;b"], None),
    ("txt", '{dog}\n[red]\n6" nail\na\u2028b', ["{dog}", "[red]", '6" nail', "a\u2028b"], None),
    ("txt", "n00000007 dog\nn00000003 cat", PETS, SYNSETS),
    ("txt", "n00000007\tdog\nn00000003\tcat", PETS, SYNSETS),
    ("txt", '["dog", "cat"]', PETS, None),
    *(
        ("txt", f"0{mark}dog\n1{mark}cat", PETS, INDICES)
        for mark in (" ", ": ", ":", ". ", ",", " - ")
    ),
    *(("txt", f"dog{mark}0\ncat{mark}1", PETS, INDICES) for mark in (" ", ": ", ",", " = ")),
    ("txt", "1 dog\n2 cat\n13 stop sign", [*PETS, "stop sign"], ["1", "2", "13"]),
    ("txt", "n00000007-dog\nn00000003-cat", PETS, SYNSETS),
    ("txt", "# v1\n4 - Pets\n917 - Pets > Dogs", ["Pets", "Dogs"], ["4", "917"]),
    ("txt", "/d/dog_park 0\n/z/zoo 1", ["/d/dog_park", "/z/zoo"], INDICES),
    ("txt", "# my pets, version 2\n#\ndog\n## more\ncat", PETS, None),
    ("txt", "```text\ndog\ncat\n```", PETS, None),
    ("txt", "- dog\n- cat", PETS, None),
    ("txt", "id,name\n0,dog\n1,cat", PETS, INDICES),
    *(
        ("txt", "\n".join(names), names, None)
        for names in (
            ["7 wonders", "route 66", "#sunset", "AC/DC", "#"],
            ["grade 1", "grade 2"],
            ["1 euro", "2 euro", "1 cent"],
            ["1:43 model", "2:1 mix"],
            ["1,000 yen", "5,000 yen"],
            ["0", "1"],
        )
    ),
    ("yaml", "# set\npath: ../pets\nnames:\n  1: cat\n  0: dog", PETS, INDICES),
    ("yml", "nc: 3\nnames: [no, 007, null]", ["no", "007", "null"], None),
    ("txt", "path: ../pets\nnames:\n- dog\n- cat", PETS, None),
    ("csv", "# My pets\nlabel\ndog\n# and\ncat", PETS, None),
    ("csv", "tag_id,name,category,count\n71,dog,0,9\n15,cat,4,8", PETS, ["71", "15"]),
    ("csv", "name,category,parent_id\ndog,0,1\ncat,1,2", PETS, None),
    ("csv", "label,description\nA320,short haul\nB747,long haul", ["A320", "B747"], None),
    ("json", '[["dog", "hound"], ["cat"]]', ["dog, hound", "cat"], None),
    (
        "json",
        '{"name": "a", "children": [{"children": [{"name": "dog"}]}, {"name": "cat"}]}',
        PETS,
        None,
    ),
    ("csv", "0,dog\n1,cat", PETS, INDICES),
    ("csv", "dog,0\ncat,1", PETS, INDICES),
    ("csv", "1,dog\n0,cat", PETS, ["1", "0"]),
    ("csv", "0,007\n1,B52", ["007", "B52"], INDICES),
    ("csv", "n1,label\nn2,name\nn3,key", ["label", "name", "key"], ["n1", "n2", "n3"]),
    ("csv", "0,dog; hound\n1,cat; puss", ["dog; hound", "cat; puss"], INDICES),
    ("csv", "0;dog, hound\n1;cat, puss", ["dog, hound", "cat, puss"], INDICES),
    ("CSV", '\ufeffID ; Class Name;\r\n;;\r\n0; "dog" \r\n1;cat;\r\n', PETS, INDICES),
    ("csv", "sep=|\nid|name\n0|dog\n1|cat", PETS, INDICES),
    ("csv", "Labels,,\n,,\n,name,id\n,dog,0\n,cat,1", PETS, INDICES),
    ("csv", "id,name\n0,dog\nid,name\n1,cat", PETS, INDICES),
    ("csv", "id,name,category,notes\n0,dog,pet,old\n1,cat", PETS, INDICES),
    ("csv", "id,animal\n0,dog\n1,cat", PETS, INDICES),
    ("csv", "label,name\n0,dog\n1,cat", PETS, INDICES),
    ("csv", "class,description\nn00000007,dog\nn00000003,cat", PETS, SYNSETS),
    ("csv", "name,description\nB52,bomber\nF16,fighter", ["B52", "F16"], None),
    ("csv", "id,label,notes\n0,B52,old\n1,F16,new", ["B52", "F16"], INDICES),
    ("csv", "LabelName,DisplayName\n/m/0bt9lr,dog\n/m/0k,cat", PETS, ["/m/0bt9lr", "/m/0k"]),
    ("csv", "/m/0bt9lr,dog\n/m/0k,cat", PETS, ["/m/0bt9lr", "/m/0k"]),
    ("csv", "Klasse;Bezeichnung\n0;dog\n1;cat", PETS, INDICES),
    ("csv", ",0\n0,dog\n1,cat", PETS, INDICES),
    ("csv", ",name\n0,dog\n1,cat", PETS, None),
    ("csv", "label\ndog\ntench, Tinca", ["dog", "tench, Tinca"], None),
    ("csv", "key\nlabel\ndog", ["key", "label", "dog"], None),
    ("csv", "dog;\ncat;", PETS, None),
    ("tsv", 'id\tname\n0\t6" nail\n1\tcat, puss', ['6" nail', "cat, puss"], INDICES),
    ("tsv", "dog, hound\ncat, puss", ["dog, hound", "cat, puss"], None),
    ("json", '[" dog", 7, 1.50]', ["dog", "7", "1.50"], None),
    ("json", '{"1": "cat", "0": "dog"}', PETS, INDICES),
    ("json", '{"cat": 1, "dog": 0}', PETS, INDICES),
    ("json", '{"cat": "1", "dog": "0"}', PETS, INDICES),
    ("json", '{"0": "7", "1": "8"}', ["7", "8"], INDICES),
    ("json", '{"crane": 0, "crane": 1}', ["crane", "crane"], INDICES),
    ("json", '{"dog": "n00000007", "cat": "n00000003"}', PETS, SYNSETS),
    ("json", '{"1": ["n00000003", "cat"], "0": ["n00000007", "dog"]}', PETS, SYNSETS),
    ("json", '{"architectures": ["ViT"], "id2label": {"0": "dog", "1": "cat"}}', PETS, INDICES),
    ("json", '{"pets": ["dog", "cat"]}', PETS, None),
    ("json", '{"0": {"name": "dog"}, "1": {"name": "cat"}}', PETS, INDICES),
    ("json", '[[0, "dog"], [1, "cat"]]', PETS, INDICES),
    ("json", '{"categories": [{"supercategory": "pet", "id": 0, "name": "dog"}]}', ["dog"], ["0"]),
    ("jsonl", '{"id": 0, "label": "dog"}\n\n{"label": "cat", "id": 1}\n', PETS, INDICES),
]


@pytest.mark.parametrize(("suffix", "text", "names", "ids"), FILES)
def test_files(read, suffix, text, names, ids):
    vocabulary = read(suffix, text)
    assert (vocabulary.names, vocabulary.ids) == (names, ids)


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("txt", " \n\n", "no labels"),
        ("txt", "café".encode("cp1252"), "not UTF-8"),
        ("txt", "dog".encode("utf-16-le"), "not plain text"),
        pytest.param("txt", "dog\n" + "x" * 1001, "label number 2 .* limit is 1,000", id="long"),
        ("txt", "{0: 'dog',\n 1: 'cat'}", "program code"),
        ("txt", "CLASSES = [\n'dog',\n'cat']", "program code"),
        ("txt", "'dog',\n'cat',", "program code"),
        ("py", "dog\ncat", "program code"),
        ("txt", 'item {\n  id: 1\n  name: "dog"\n}', "markup"),
        ("txt", "<labels>\n<l>dog</l>\n</labels>", "markup"),
        ("csv", "<!DOCTYPE html>\n<p>Not found", "markup"),
        ("txt", "n00000007\nn00000003", "these are ids"),
        ("md", "| id | name |\n|---|---|\n| 0 | dog |", "Markdown table"),
        ("txt", "a photo of a {}\na toy {}", "templates, not labels"),
        ("txt", "label\ndog", "a heading or a label"),
        ("txt", "1 dog\n2 dogs\n3 dogs", "an id or part of the name"),
        ("txt", "\n".join(f"{50 - n} pet{n}" for n in range(10)), "an id or part of the name"),
        ("yaml", "path: ../pets\ntrain: images", "no list of labels"),
        ("json", '{"0": "dog", "1": "cat", "note": "checked"}', "'note' is not a number"),
        ("yaml", "names: [dog", "not valid YAML"),
        ("yaml", "a: &a [dog]\nnames: [*a, *a]", "alias"),
        ("csv", "id,category,kind\n1,Shoes,boots\n2,Shoes,sandals", "'kind' .*--name-column"),
        pytest.param("csv", "a," * 1001, "1,001 cells; the limit", id="wide"),
        ("csv", "id,name\n", "no labels"),
        ("csv", "dog,cat,horse", "cannot tell which of 'dog', 'cat', 'horse'"),
        ("csv", "dog,pet\ncat,pet\nlabel,paper", "cannot tell which"),
        ("csv", "id,english,german\n0,dog,Hund", "cannot tell which"),
        ("csv", "My pets\n\nname\ndog", "line 3 .* a header or a label"),
        ("csv", "id,name\n0,tench, Tinca", "line 2 has 3 cells"),
        ("csv", 'id,name\n0,"dog\n1,cat\n', "line 2 is not valid CSV"),
        ("csv", "id,name\n0,dog\n1,", "line 3 .* has no name"),
        ("csv", "id,name\n0,dog\n,cat", "line 3 .* has no id"),
        ("csv", "0,dog\n0,cat", "own id; repeated: '0'"),
        ("json", '["dog",\n]', "not valid JSON at line"),
        ("json", '["dog", null]', "entry 2 .* null"),
        ("json", '["\\ud800"]', "not valid Unicode"),
        ("json", '{"dog": ["a dog", "a pup"], "cat": ["a cat", "a kitten"]}', "sentences"),
        ("json", '{"0": "dog", "0": "cat"}', "own id"),
        pytest.param("json", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, suffix, content, cause):
    with pytest.raises(PreferError, match=rf"labels\.{suffix}.*{cause}"):
        read(suffix, content)


@pytest.mark.parametrize(
    ("suffix", "text", "warning"),
    [
        ("txt", "7 wonders\n12 monkeys", "keeps its number"),
        ("csv", "My pets\nlabel\ndog", "line 2, 'label', is read as a label"),
    ],
)
def test_doubtful_lines_are_kept_with_a_warning(read, caplog, suffix, text, warning):
    assert read(suffix, text).names == text.split("\n")
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("suffix", "text", "name", "id_", "ids"),
    [
        ("csv", "Nr.;Tier;name\n0;dog;Rex\n1;cat;Tom", "tier", None, INDICES),
        ("csv", "Title\nref,english,german\na,dog,Hund\nb,cat,Katze", "english", "ref", ["a", "b"]),
        ("csv", "Hund,dog,a\nKatze,cat,b", 2, "3", ["a", "b"]),
        ("csv", "a,dog\nb,cat", None, 1, ["a", "b"]),
        ("txt", "animal\ndog\ncat", "animal", None, None),
        ("json", '[{"de": "Hund", "en": "dog"}, {"de": "Katze", "en": "cat"}]', "en", None, None),
    ],
)
def test_the_user_may_choose_the_columns(read, suffix, text, name, id_, ids):
    assert read(suffix, text, name_column=name, id_column=id_) == Vocabulary(PETS, ids)


@pytest.mark.parametrize(
    ("suffix", "text", "name", "cause"),
    [
        ("csv", "id,name\n0,dog", "nmae", "no single column 'nmae'; the columns are 'id', 'name'"),
        ("csv", "0,dog\n1,cat", "name", "no row has the heading 'name'"),
        ("csv", "0,dog\n1,cat", 0, "numbered 1 to 2"),
        ("json", '["dog"]', "name", "no columns"),
    ],
)
def test_a_choice_of_columns_is_never_ignored(read, suffix, text, name, cause):
    with pytest.raises(PreferError, match=cause):
        read(suffix, text, name_column=name)


def test_a_series_keeps_its_index_as_ids():
    class Series(list):
        index = ("a", "b")

    assert as_vocabulary(Series(PETS)) == Vocabulary(PETS, ["a", "b"])
    Series.index = range(2)
    assert as_vocabulary(Series(PETS)) == Vocabulary(PETS)


def test_limits_on_count_and_size(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABELS", 3)
    monkeypatch.setattr(limits, "MAX_LABEL_FILE_BYTES", 20)
    assert len(read("csv", "name\na\nb\nc\n")) == 3
    with pytest.raises(PreferError, match="too many lines"):
        read("txt", "a\n" * 5)
    with pytest.raises(PreferError, match="too many labels"):
        read("json", '["a","b","c","d",')
    with pytest.raises(PreferError, match="21 bytes; the limit is 20"):
        read("txt", "a" * 21)
    with pytest.raises(PreferError, match="too many labels"):
        as_vocabulary(itertools.repeat("dog"))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (iter(PETS), Vocabulary(PETS)),
        (np.array(PETS), Vocabulary(PETS)),
        (set(PETS), Vocabulary(["cat", "dog"])),
        ([" dog "], Vocabulary([" dog "])),
        ({"b": "dog", "a": "cat"}, Vocabulary(PETS, ["b", "a"])),
        ({1: "cat", 0: "dog"}, Vocabulary(PETS, INDICES)),
        ({"cat": 1, "dog": 0}, Vocabulary(PETS, INDICES)),
    ],
)
def test_python_objects(labels, expected):
    vocabulary = as_vocabulary(labels)
    assert vocabulary == expected
    assert {type(name) for name in vocabulary.names} == {str}


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ("labels.txt", r"read_labels\('labels.txt'\)"),
        ([], "no labels"),
        (["dog", " "], "number 2 .* is empty"),
        (["dog", float("nan")], "must be text, not float"),
        (np.array([PETS]), "flat list"),
        (None, "flat list"),
    ],
)
def test_bad_python_objects(labels, cause):
    with pytest.raises(PreferError, match=cause):
        as_vocabulary(labels)


def test_repeats_are_reported_once(caplog):
    report_repeats(Vocabulary(PETS))
    report_repeats(Vocabulary(PETS * 3))
    assert [record.getMessage()[-12:] for record in caplog.records] == ["'dog', 'cat'"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("aircraft_carrier", "aircraft carrier"),
        ("AnnualCrop", "Annual Crop"),
        ("annualCrop", "annual Crop"),
        ("WalkingWithDog", "Walking With Dog"),
        ("USBCable_long", "USB Cable long"),
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("n00000007-Great_Dane", "Great Dane"),
        ("/h/horse_stable/indoor", "horse stable indoor"),
        ("/z/zoo", "zoo"),
        (" two\n words ", "two words"),
    ],
)
def test_cleaning(name, words):
    assert prompt_name(name) == words


@pytest.mark.parametrize(
    "name",
    [
        *("iPod", "eBay", "McDonald's", "McIntosh", "MacBook", "YouTube", "WiFi", "LEDs", "DVD"),
        *(
            "T-shirt",
            "crane (bird), Grus",
            "007",
            "100.5",
            "AC/DC",
            "{x}",
            "_",
            "the SeaWorld park",
        ),
    ],
)
def test_ordinary_names_pass_unchanged(name):
    assert prompt_name(name) == name


def test_real_label_files(shared_data):
    for path in (shared_data / "labels").iterdir():
        assert read_labels(path) == Vocabulary(path.read_text().splitlines())


quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
AWKWARD = " ,;|\"'{}[]#=\\/_.-07aZé猫"
names = st.text(AWKWARD, min_size=1, max_size=8).map(str.strip).filter(bool)
name_lists = st.lists(names | st.sampled_from(["NA", "label", "id"]), min_size=1, max_size=6)
newlines = st.sampled_from(["\n", "\r\n", "\r", "\n\n"])


@quick
@given(name_lists, newlines, st.sampled_from(["", " ", "\ufeff"]))
def test_any_lines_come_back(read, names, newline, margin):
    names = ["dog", *filterfalse(is_comment, names)]
    assert read("txt", newline.join(margin + name for name in names)) == Vocabulary(names)


@quick
@given(name_lists, st.sampled_from(",;\t|"), newlines, st.booleans(), st.booleans())
def test_any_table_comes_back(read, names, delimiter, newline, quote_all, has_header):
    ids = [str(10 + at) for at in range(len(names))]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([("id", "name")] * has_header + list(zip(ids, names, strict=True)))
    assert read("csv", text.getvalue()) == Vocabulary(names, ids)


@quick
@given(name_lists, st.data())
def test_json_comes_back_whole_and_is_refused_when_cut(read, names, data):
    text = json.dumps(dict(enumerate(names)))
    assert read("json", text).names == names
    with pytest.raises(PreferError):
        read("json", text[: data.draw(st.integers(0, len(text) - 1))])


json_values = st.recursive(
    st.none() | st.integers(0, 3) | st.sampled_from(["", "dog", "0", "n1"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["0", "1", "id", "name", "labels"]), inner, max_size=3)
    ),
    max_leaves=8,
)
scraps = st.lists(st.sampled_from([*AWKWARD, "\n", "\n", "\t", "id", "name", "label", "12"]))


@settings(quick, max_examples=400)
@given(
    st.tuples(st.sampled_from(["txt", "csv", "tsv", "jsonl", "yaml"]), scraps.map("".join))
    | st.tuples(st.just("json"), json_values.map(json.dumps))
)
def test_any_file_gives_labels_or_a_one_line_error(read, file):
    try:
        names, message = read(*file).names, ""
    except PreferError as error:
        names, message = [], str(error)
    assert all(name == name.strip() for name in names)
    assert message.isprintable()
