"""Taxonomies, scores and rejection, from Python and from the command line."""

import csv
import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

import prefer_fast as pf
from prefer_fast.prompts.templates import CLASS_TEMPLATE

PATHS = [
    "Pets > Dogs > beagle",
    "Home > kettle",
    "Pets > Dogs > poodle",
    "Pets > cat",
    "Pets > Dogs",
    "rock",
    "Home > Other",
    "Pets > Other",
]


@pytest.fixture(scope="module")
def tree(encoder):
    return pf.Classifier.build(PATHS, encoder, weights="float32")


@pytest.fixture(scope="module")
def images():
    return 3 * torch.randn(60, 48, generator=torch.Generator().manual_seed(0))


def exact_nodes(classifier, images):
    """For every path and part of one: its classes' float64 logits [B, n]."""
    logits = (
        normalize(images.double()) @ classifier.matrix().cpu().double() * classifier.model.scale
    )
    steps = [path.split(" > ") for path in classifier.vocabulary.paths()]
    nodes = {tuple(path[:end]) for path in steps for end in range(1, len(path) + 1)}
    below = {node: [tuple(path[: len(node)]) == node for path in steps] for node in nodes}
    return logits, {" > ".join(node): logits[:, mask] for node, mask in below.items()}


def assert_sums(classifier, images, level):
    prediction = classifier.predict_embeddings(images, 99, level=level)
    logits, nodes = exact_nodes(classifier, images)
    paths = prediction.vocabulary.paths()
    own = classifier.vocabulary.paths()
    assert paths == list(dict.fromkeys(" > ".join(p.split(" > ")[:level]) for p in own))
    # A class that ends above the level stands for itself alone.
    members = [nodes[p] if p.count(">") + 1 == level else logits[:, [own.index(p)]] for p in paths]
    sums = torch.stack([one.logsumexp(1) for one in members], 1)
    best = torch.stack([one.amax(1) for one in members], 1) / classifier.model.scale
    bias = classifier.model.bias
    expected = sums.softmax(1) if bias is None else (sums + bias).sigmoid()
    for found, exact in ((prediction.probabilities, expected), (prediction.scores, best)):
        torch.testing.assert_close(
            found.double(), exact.gather(1, prediction.indices), atol=1e-5, rtol=0
        )
    assert (prediction.probabilities.diff(dim=1) <= 0).all()


def as_sigmoid(classifier):
    contents = classifier.contents
    return classifier.with_contents(replace(contents, model=replace(contents.model, bias=-1.0)))


@pytest.mark.parametrize("level", [1, 2, 3, 9])
def test_levels_sum_all_classes_below_them(tree, images, level):
    assert_sums(tree, images, level)
    assert_sums(as_sigmoid(tree), images, level)


def test_edits_and_files_keep_the_tree(tree, images, tmp_path):
    added = [{"name": "pug", "parent": "Pets > Dogs", "synonyms": ["mops"]}, {"name": "moon"}]
    edited = tree.remove(["Dogs", "Home > Other"]).add(added)
    edited.save(tmp_path / "c")
    loaded = pickle.loads(pickle.dumps(pf.Classifier.load(tmp_path / "c")))
    assert loaded.vocabulary == edited.vocabulary
    assert loaded.vocabulary.paths()[-3:] == ["Pets > Other", "Pets > Dogs > pug", "moon"]
    assert_sums(loaded, images, 2)
    assert_sums(loaded.subset(["pug", "kettle"]), images, 1)


@pytest.mark.parametrize(("confidence", "sigmoid"), [(0.2, False), (0.62, False), (0.6, True)])
def test_the_deepest_confident_node(tree, images, confidence, sigmoid):
    classifier = as_sigmoid(tree) if sigmoid else tree
    prediction = classifier.predict_embeddings(images, confidence=confidence)
    logits, nodes = exact_nodes(tree, images)
    for at, row in enumerate(prediction):
        sums = {path: below[at].logsumexp(0) for path, below in nodes.items()}
        shares = {
            path: float((one - 1).sigmoid() if sigmoid else (one - logits[at].logsumexp(0)).exp())
            for path, one in sums.items()
        }
        passing = [(path.count(">"), p, path) for path, p in shares.items() if p >= confidence]
        assert (row.error, bool(row.labels)) == (None, bool(passing))
        for _, share, path in sorted(passing)[-1:]:
            assert prediction.vocabulary.path(prediction.indices[at, 0]) == path
            assert row.probabilities == pytest.approx([share], abs=1e-5)
            assert row.scores[0] == pytest.approx(
                float(nodes[path][at].max()) / tree.model.scale, abs=1e-5
            )
    assert len({tuple(labels) for labels in prediction.labels}) > 1


@pytest.mark.parametrize("asked", [{}, {"level": 2}, {"confidence": 0.3}])
def test_every_interface_gives_the_same_answer(tree, pictures, asked):
    prediction = tree.predict(pictures, 2, **asked)
    batches = list(tree.predict_batches(pictures, 2, batch_size=64, **asked))
    assert [len(batch) for batch in batches] == [64, 36]
    assert batches[0].labels + batches[1].labels == prediction.labels
    assert prediction[40].labels == []
    assert "040.png" in prediction[40].error
    module, embeddings = tree.as_module(**asked), tree.encoder.embed_images(pictures).embeddings
    assert [module.labels[at] for at in module(embeddings, 2).indices[0]] == prediction.labels[0]


@pytest.mark.parametrize("level", [None, 1])
def test_a_floor_drops_each_label_below_it(tree, images, level):
    every = tree.predict_embeddings(images, 8, level=level)
    floor = float(every.scores.median())
    kept = tree.predict_embeddings(images, 8, level=level, min_score=floor)
    for before, after in zip(every, kept, strict=True):
        places = zip(before.labels, before.probabilities, before.scores, strict=True)
        found = list(zip(after.labels, after.probabilities, after.scores, strict=True))
        assert (found, after.error) == ([place for place in places if place[2] >= floor], None)
    assert {0, 3} <= set(map(len, kept.labels)) or {0, 8} <= set(map(len, kept.labels))
    assert kept.scores[kept.indices < 0].isnan().all()


def test_a_prediction_is_a_sequence_of_rows(classifier, pictures):
    prediction = classifier.predict([pictures / "000.png", pictures / "040.png"], k=2)
    assert prediction[-2] == next(iter(prediction))
    assert prediction[::-1].errors == prediction.errors[::-1]
    with pytest.raises(IndexError):
        prediction[2]
    table = pd.DataFrame(prediction.records())
    assert table.label.tolist()[:2] == prediction.labels[0]
    assert table.path.str[-7:].tolist() == ["000.png", "000.png", "040.png"]
    assert table.error.notna().tolist() == [False, False, True]
    assert f"000.png: {prediction.labels[0][0]!r} " in repr(prediction)


def test_prompts_synonyms_and_verbatim_texts(encoder):
    def matrix(labels, **options):
        return pf.Classifier.build(labels, encoder, weights="float32", **options).matrix().cpu().T

    shown = [{"name": "Hund", "prompt": "dog"}, {"name": "Katze", "prompt": "cat"}]
    assert torch.equal(matrix(shown), matrix(["dog", "cat"]))
    labels = [{"name": "dog", "synonyms": ["hound"], "parent": "pet"}, {"name": "cat"}]
    texts = encoder.embed_templates(["dog", "dog, hound (pet)", "cat"], CLASS_TEMPLATE)[:, 0]
    expected = torch.stack([normalize(texts[0] + texts[1], dim=0), texts[2]])
    torch.testing.assert_close(matrix(labels, method="zero-shot"), expected)
    sentences = ["it_is raining", "a dog asleep", "AnnualCrop"]
    verbatim = pf.Classifier.build(sentences[:2], encoder, verbatim=True, weights="float32")
    torch.testing.assert_close(
        verbatim.add(sentences[2:]).matrix().cpu().T, encoder.embed_texts(sentences)
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"level": 1}, "flat list"),
        ({"confidence": 0.5}, "flat list"),
        ({"level": 0}, "whole number from 1"),
        ({"level": 1, "confidence": 0.5}, "not both"),
        ({"confidence": 80}, "such as 0.8"),
        ({"min_score": 25}, "a cosine"),
        ({"min_score": float("nan")}, "a cosine"),
    ],
)
def test_mistaken_questions(classifier, pictures, asked, message):
    with pytest.raises(pf.PreferError, match=message):
        classifier.predict_batches(pictures, **asked)


def test_the_command_line(run, tree, images, tmp_path):
    tree.save(tmp_path / "c")
    np.save(tmp_path / "e.npy", images.numpy())
    classify = "classify", tmp_path / "e.npy", "--classifier", tmp_path / "c"
    expected = tree.predict_embeddings(images, 2, level=1, min_score=0.0)
    out = run(*classify, "-k2", "--level=1", "--min-score=0", "--scores", "--format=csv").out
    header, *rows = csv.reader(io.StringIO(out))
    assert header[1:5] == ["label_1", "probability_1", "score_1", "label_2"]
    assert [list(filter(None, row[1:-1:3])) for row in rows] == expected.labels
    assert "(no label)" in run(*classify, "--min-score=0.9").out
    first = json.loads(run(*classify, "-k9", "--level=2", "--format=json").out)[0]
    assert {"Home > Other", "Pets > Other"} < set(first["ids"])
    assert "scores" not in first


def test_evaluating_a_saved_classifier(run, tmp_path):
    labels = ["Pets > Dogs > beagle", "Pets > Dogs > poodle", "Pets > cat, true cat", "Home > pot"]
    axes = np.eye(6, dtype=np.float32)
    pf.Classifier.from_embeddings(labels, axes[:4]).save(tmp_path / "c")
    names = ["beagle", "True_Cat", "dogs", "moon"]
    taken_for = axes[[0, 1, 1, 2, 3, 1, 4, 5]] + 0.2 * axes[0]
    taken_for[1] = np.nan
    truth = [0, 0, 0, 1, 1, 2, 3, 3]
    np.savez(tmp_path / "e.npz", embeddings=taken_for, labels=truth, class_names=names)
    evaluate = "evaluate", tmp_path / "e.npz", "--classifier", tmp_path / "c"
    result = run(*evaluate, "--min-score=0.99", "--format=json")
    (report,) = json.loads(result.out)
    assert (result.status, report["images"], report["failed"], report["strangers"]) == (1, 5, 1, 2)
    assert report["top1"]["value"] == pytest.approx(60)
    assert [tuple(level.values()) for level in report["levels"]] == [
        (1, 5, 80),
        (2, 5, 80),
        (3, 4, 50),
    ]
    assert [(one["class"], one["top1"]) for one in report["classes"]] == [
        ("beagle", 50),
        ("True_Cat", 50),
        ("dogs", 100),
    ]
    assert report["confusions"][0] == {"class": "beagle", "taken_for": "poodle", "images": 1}
    suggested, given = report["floors"]
    assert 0.2 < suggested["min_score"] < 0.98
    assert (suggested["kept"], suggested["strangers_rejected"]) == (100, 100)
    assert (given["kept"], given["top1_of_kept"]) == (20, 100)
    assert "strangers, of no class that it has: 'moon'" in run(*evaluate).out
    assert "confusions" in run(*evaluate, "--format=csv").out
