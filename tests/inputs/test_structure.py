"""Prompts, synonyms and parents, however they are written, and the tree that they form."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefer_fast import PreferError, Vocabulary, read_labels
from prefer_fast.labels import as_vocabulary
from prefer_fast.labels.taxonomy import Taxonomy
from prefer_fast.labels.wording import wordings

LEAVES = ["Pets > Dogs > beagle", "Pets > Dogs > poodle", "Pets > cat", "kettle"]
EVERY_NODE = ["Pets > Dogs > beagle", "Pets > Dogs", "Pets", "kettle"]
DOGS = {"name": "Dogs", "children": [{"name": "beagle"}, "poodle"]}
NESTED = [{"name": "Pets", "children": [DOGS, {"name": "cat"}]}, {"name": "kettle"}]
OF_NAMES = {"Pets": [{"Dogs": ["beagle", "poodle"]}, "cat"], "kettle": []}


@pytest.fixture
def read(tmp_path):
    def write_and_read(suffix, content):
        (tmp_path / f"labels.{suffix}").write_text(content)
        return read_labels(tmp_path / f"labels.{suffix}")

    return write_and_read


@pytest.mark.parametrize(
    ("suffix", "content", "paths"),
    [
        ("txt", "\n".join(LEAVES), LEAVES),
        ("txt", "\n".join(LEAVES).replace(" > ", ">"), LEAVES),
        ("txt", "\n".join(LEAVES).replace(" > c", " >c"), LEAVES),
        ("csv", "name,parent\nbeagle,Pets > Dogs\npoodle,Pets>Dogs\ncat,Pets\nkettle,", LEAVES),
        ("csv", "name,parent\nbeagle,Dogs\nDogs,Pets\nPets,\nkettle,", EVERY_NODE),
        ("csv", "id,name,parent\n3,beagle,2\n2,Dogs,1\n1,Pets,\n4,kettle,", EVERY_NODE),
        ("csv", "id,name,parent\n3,beagle,2.0\n2,Dogs,1.0\n1,Pets,\n4,kettle,", EVERY_NODE),
        ("csv", "ID;Name;Parent ID\n3;beagle;2\n2;Dogs;1\n1;Pets;0\n4;kettle;NULL", EVERY_NODE),
        ("csv", "animal,parent\nbeagle,Dogs\ncat,Pets", ["Dogs > beagle", "Pets > cat"]),
        ("json", json.dumps(NESTED), LEAVES),
        ("json", json.dumps(OF_NAMES), LEAVES),
        ("json", json.dumps({"taxonomy": OF_NAMES}), LEAVES),
        ("json", '{"Pets": {"Dogs": ["beagle"]}}', ["Pets > Dogs > beagle"]),
        ("json", '[{"name": "beagle", "parent": ["Pets", "Dogs"]}]', ["Pets > Dogs > beagle"]),
        ("json", '[{"id": 1, "name": "person", "supercategory": "person"}]', ["person > person"]),
        ("yaml", "Pets:\n  Dogs: [beagle, poodle]\n  cat:\nkettle:\n", LEAVES),
    ],
)
def test_every_way_to_write_a_tree(read, suffix, content, paths):
    vocabulary = read(suffix, content)
    assert vocabulary.paths() == paths
    assert vocabulary.names == [path.split(" > ")[-1] for path in paths]
    assert Vocabulary(**json.loads(json.dumps(vocabulary.to_json()))) == vocabulary


def test_a_comparison_is_not_a_path():
    assert as_vocabulary(["age > 65", "price > $5", "a>b"]).parents is None


def test_the_same_keys_in_tables_json_and_python(read):
    rows = [
        {"id": 1, "name": "Stiefel", "prompt": "boots", "synonyms": ["wellies", "waders"]},
        {"id": 2, "name": "Schuhe"},
        {"id": 3, "name": "sandal", "parent": 2},
    ]
    expected = Vocabulary(
        ["Stiefel", "Schuhe", "sandal"],
        ["1", "2", "3"],
        ["boots", None, None],
        [["wellies", "waders"], [], []],
        ["", "", [("Schuhe", "2")]],
    )
    for cell in ('"wellies, waders"', "wellies|waders", "wellies; waders;"):
        table = f"id,name,prompt,synonyms,parent\n1,Stiefel,boots,{cell}\n2,Schuhe\n3,sandal,,,2"
        assert read("csv", table) == expected
    assert read("json", json.dumps(rows)) == expected
    with_an_array = [rows[0] | {"synonyms": np.array(rows[0]["synonyms"])}, *rows[1:]]
    frame = pd.DataFrame(rows)
    for labels in (rows, frame, frame.to_dict("records"), with_an_array):
        assert as_vocabulary(labels) == expected


def test_wordings():
    vocabulary = Vocabulary(
        ["sea_lion", "Stiefel", "crane", "cat"],
        prompts=[None, "boots", None, None],
        synonyms=[[], ["wellies"], ["Grus", "crane"], [f"cat{n}" for n in range(9)]],
        parents=["", "Schuhe", "animal > wading_bird", ""],
    )
    assert [wordings(vocabulary, at) for at in range(3)] == [
        ["sea lion"],
        ["boots", "boots, wellies"],
        ["crane", "crane, Grus (wading bird)"],
    ]
    assert wordings(vocabulary, 3)[2] == "cat, cat8"
    assert wordings(vocabulary, 0, verbatim=True) == ["sea_lion"]


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("csv", "id,name,parent\n1,a,2\n2,b,1\n3,c,1", "cycle: b > a > b"),
        ("csv", "id,name,parent_id\n1,a,1", "cycle: a > a"),
        ("csv", "name,parent\nant,bee\nbee,ant", "cycle"),
        ("csv", "id,name,parent\n1,a,\n2,b,1\n3,c,9", "'c' has the unknown parent '9'"),
        ("csv", "id,name,parent\n1,a,\n2,b,7", "unknown parent '7'"),
        ("csv", "name,parent\nhat,men\nhat,women\ncap,hat", "several classes are called 'hat'"),
        ("csv", "name,parent\nboot,Shoes > > Red", "ancestor number 2 .* empty"),
        ("txt", " > ".join(["a"] * 33), "limit of 32 levels"),
        (
            "csv",
            "id,name,parent\n0,a,\n" + "".join(f"{n + 1},a,{n}\n" for n in range(32)),
            "32 lev",
        ),
        ("csv", "name,synonyms\ndog," + "a|" * 101, "101 synonyms .* limit is 100"),
        ("json", '[{"name": "dog", "synonyms": 7}]', "must be a list"),
        ("json", '[{"name": "dog", "prompt": ["a", "b"]}]', "must be text"),
        ("json", '{"dog": ["dog", "hound"], "cat": ["cat", "kitten"]}', "look like synonyms"),
    ],
)
def test_refusals(read, suffix, content, cause):
    with pytest.raises(PreferError, match=rf"labels\.{suffix}.*{cause}"):
        read(suffix, content)


def test_namesakes_with_different_ids_stay_apart(read):
    table = "id,name,parent\n1,bird,\n2,crane,1\n3,crane,1\n4,sarus,2\n5,sandhill,3"
    vocabulary = read("csv", table)
    assert Taxonomy(vocabulary).level(2).group_of_class.tolist() == [0, 1, 2, 1, 2]
    taxonomy = Taxonomy(vocabulary.take([3, 4]))
    assert taxonomy.nodes.take(taxonomy.level(2).nodes).ids == ["2", "3"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sets(st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(tuple), min_size=1))
def test_levels_and_families_agree_with_the_paths(paths):
    paths = sorted(paths, key=lambda path: path[::-1])
    taxonomy = Taxonomy(as_vocabulary([" > ".join(path) for path in paths]))
    for level in range(1, 6):
        nodes, groups = taxonomy.level(level)
        found = taxonomy.nodes.take(nodes[groups]).paths()
        assert found == [" > ".join(path[:level]) for path in paths]
        assert len(nodes) == len(set(found))
    (_, groups), ancestors, runs = taxonomy.families
    assert len(ancestors) == len({path[:end] for path in paths for end in range(1, len(path))})
    for node, (first, end) in zip(ancestors, runs, strict=True):
        prefix = tuple(taxonomy.nodes.path(node).split(" > "))
        below = [path[: len(prefix)] == prefix for path in paths]
        assert np.array_equal((first <= groups) & (groups < end), below)
