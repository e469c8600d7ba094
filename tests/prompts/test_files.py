import json

import numpy as np
import pytest

from prefer_fast import PreferError, Vocabulary
from prefer_fast.labels import as_vocabulary
from prefer_fast.prompts.files import read_prompts, sentences_for

HEADER = '{"format": "prefer-fast-prompts", "version": 1, "domains": ["ink"]}\n'
DOG = '{"label": "dog", "prompts": ["a dog", "a {dog}"]}\n'
CAT = '{"prompts": ["a cat"], "label": "cat"}\n'
EXPECTED = {"dog": ["a dog", "a {dog}"], "cat": ["a cat"]}


@pytest.fixture
def read(tmp_path):
    def write_and_read(text):
        (tmp_path / "prompts").write_bytes(text.encode())
        return read_prompts(tmp_path / "prompts")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        HEADER + DOG + CAT,
        CAT + DOG.strip(),
        "\ufeff" + "\n".join([HEADER, DOG, CAT]).replace("\n", "\r\n"),
        json.dumps(EXPECTED),
        json.dumps(EXPECTED, indent=4),
        '{"dog": ["\\n\\na dog", ""], "cat": "a cat", "dog": ["a {dog}"]}',
    ],
)
def test_formats(read, text):
    assert read(text) == EXPECTED


def test_classes_may_have_the_names_of_our_keys(read):
    prompts = {"label": ["a label"], "format": ["a format"], "prompts": ["prompts"]}
    assert read(json.dumps(prompts)) == prompts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no prompts"),
        (HEADER, "no prompts"),
        (HEADER + DOG[:20], "not valid JSON at line 2"),
        (HEADER + '{"label": "dog"}', "line 2 needs"),
        (HEADER.replace("1", "2") + DOG, "newer prefer-fast"),
        ('["a dog"]', "maps each label"),
        ('{"dog": [1]}', "'dog' must be a list of sentences"),
        ('{"dog": {"ink": "a dog"}}', "'dog' must be a list of sentences"),
        pytest.param(json.dumps({"dog": ["a"] * 1001}), "the limit is 1,000", id="many"),
        pytest.param(json.dumps({"dog": ["a" * 10_001]}), "10,000 characters", id="long"),
    ],
)
def test_refusals(read, text, cause):
    with pytest.raises(PreferError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("vocabulary", "keys"),
    [
        (Vocabulary(["cat", "dog", "cat"]), ["cat", "dog", "cat"]),
        (Vocabulary(["Sea_Lion", "AnnualCrop"]), ["sea lion", "annual_crop"]),
        (Vocabulary(["Cardigan", "cardigan"]), ["Cardigan", "cardigan"]),
        (Vocabulary(["crane", "crane"], ["n1", "n2"]), ["crane", "n2"]),
        (Vocabulary(["1", "2"], ["0", "1"]), ["1", "2"]),
        (Vocabulary(["1", "0"]), ["1", "0"]),
        (Vocabulary(["cat", "dog"]), ["0", "1"]),
    ],
)
def test_matching(vocabulary, keys):
    prompts = {key: [f"of {key}"] for key in reversed(keys)}
    assert sentences_for(vocabulary, prompts) == [[f"of {key}"] for key in keys]


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ({"dog": ["a dog"], "Cat": [" "]}, "no sentences .* for 'Cat', 'owl'$"),
        ({str(at): ["another list's"] for at in range(9)}, "for 'dog', 'Cat', 'owl'$"),
        ({"cat": ["a"], "CAT": ["b"]}, "'Cat' matches each of 'cat', 'CAT'"),
        ([["a dog"]], "must map each label"),
    ],
)
def test_unmatched_labels_are_named(prompts, cause):
    with pytest.raises(PreferError, match=cause):
        sentences_for(Vocabulary(["dog", "Cat", "owl"]), prompts)


def test_a_key_that_could_mean_two_classes_is_refused():
    with pytest.raises(PreferError, match="'0' is the id of '1' and also another class's name"):
        sentences_for(Vocabulary(["1", "0"], ["0", "1"]), {"0": ["a"], "1": ["b"]})


def test_cupl_covers_imagenet_with_its_repeated_names(shared_data):
    names = np.load(shared_data / "embeddings" / "imagenet1k_sample.RN50.npz")["class_names"]
    found = sentences_for(as_vocabulary(names), shared_data / "prompts" / "cupl_imagenet_base.json")
    assert [len(sentences) for sentences in found] == [30] * 1000
    assert "tench" in found[0][0]
