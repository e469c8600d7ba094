"""Adapting, on made-up clusters. tests/evaluation/test_accuracy.py has real images."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

import prefer_fast as pf
from prefer_fast import ops
from prefer_fast.classifier import few_shot, self_training
from prefer_fast.classifier.state import Contents
from prefer_fast.encoders import ModelIdentity
from prefer_fast.ops import chunks

CHANNELS = 64


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / CHANNELS**0.5


TEXT, COMMON = 0.4 * randn(600, CHANNELS, seed=0), randn(CHANNELS, seed=1)
COMMON -= torch.linalg.pinv(TEXT[:6]) @ TEXT[:6] @ COMMON  # so that it favours no class


def made_up(classes=6, keep=None, dtype=torch.float16, bias=None, names=None):
    weights = TEXT[:classes] - TEXT[:classes].mean(0)
    summary, rule = (
        ops.Summary(weights, weights.abs().mean() / 8 + 0 * weights),
        ops.Rule(keep=keep),
    )
    chosen = ops.select(summary, rule, backend="torch")
    contents = Contents(
        names or pf.Vocabulary([f"class {n}" for n in range(classes)]),
        ModelIdentity(None, CHANNELS, 100.0, bias, []),
        rule,
        None,
        ops.pack_weights(chosen.weights, dtype=dtype),
        chosen.counts.short(),
        0.3 * COMMON,
        None if bias is None else 0.25 * COMMON,
    )
    return pf.Classifier(contents, device="cpu")


def pictures_of(labels, seed=2):
    """Clusters that the text describes badly, in a domain that favours some classes."""
    means = 0.25 * TEXT + 0.2 * randn(600, CHANNELS, seed=3)
    return normalize(
        COMMON + 0.15 * TEXT[0] + means[labels] + 0.35 * randn(len(labels), CHANNELS, seed=seed)
    )


LABELS = torch.arange(300) % 6
IMAGES, OTHERS = pictures_of(LABELS), pictures_of(LABELS, seed=4)


def top1(classifier, images=OTHERS, labels=LABELS):
    return (classifier.predict_embeddings(images, 1).indices[:, 0] == labels).numpy().mean()


@pytest.mark.parametrize(
    "options", [{}, {"keep": 24}, {"keep": 8}, {"dtype": torch.int8}, {"bias": -30.0}], ids=str
)
@pytest.mark.parametrize("labels", [None, LABELS, [*LABELS[:12].tolist(), *[None] * 288]])
def test_an_adapted_classifier_is_better_and_ordinary(options, labels, tmp_path):
    before = made_up(**options)
    matrix = before.matrix()
    after = before.adapt(3 * IMAGES.numpy(), labels)
    assert top1(after) > top1(before) + 0.03
    assert torch.equal(before.matrix(), matrix)
    assert repr(after.contents.weights) == repr(before.contents.weights)
    assert ((after.contents.weights.dense() != 0).sum(1) <= before.counts).all()
    after.save(tmp_path / "c")
    edited = pf.Classifier.load(tmp_path / "c", device="cpu").subset([4, 1])
    assert torch.equal(edited.matrix(), after.matrix()[:, [4, 1]])


@pytest.mark.parametrize(("count", "labels"), [(300, None), (30, LABELS[:30])])
def test_the_best_logit_keeps_its_level_on_other_pictures(count, labels):
    before = made_up(bias=-30.0)
    after = before.adapt(IMAGES[:count], labels)
    old, new = (c.predict_embeddings(OTHERS, 1).logits.mean().item() for c in (before, after))
    assert new == pytest.approx(old, abs=0.6)


def test_examples_give_shrunk_linear_discriminants_in_float64():
    images, labels, text = IMAGES[:60].double(), LABELS[:60], TEXT[:6].double()
    mean = images.mean(0)
    centred = images - mean
    sums = torch.stack([centred[labels == label].sum(0) for label in range(6)])
    total = centred.T.cov(correction=0)
    ridge = total.diag().mean() * torch.eye(CHANNELS)
    directions = sums / 17 @ torch.linalg.inv(total - sums.T @ sums / 17 / 60 + ridge)
    lifts = -0.5 * (directions * sums / 17).sum(1)
    leanings = torch.stack([100 * (images[labels != c] @ text[c]).sum() / 65 for c in range(6)])
    biases = 2 * (lifts + lifts.mean() - directions @ mean) - leanings / 2
    ones = torch.linalg.solve(images.T @ images / 60 + ridge, mean)
    expected = text + (2 * directions + biases[:, None] * ones) / 100
    found = few_shot.learn(TEXT[:6], IMAGES[:60], labels, 2.0)
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0)


def test_neither_the_pictures_order_nor_their_grouping_decides(monkeypatch):
    expected = made_up().adapt(IMAGES)
    torch.testing.assert_close(
        made_up().adapt(IMAGES.flip(0)).matrix(), expected.matrix(), atol=2e-2, rtol=0
    )
    monkeypatch.setattr(self_training, "_NEIGHBOURHOOD", 110)
    assert top1(made_up().adapt(IMAGES)) == pytest.approx(top1(expected), abs=0.05)


def test_no_tensor_has_a_number_for_each_picture_and_class(monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(chunks, "CPU_ELEMENTS", 1 << 12)
    classifier, images = made_up(600), pictures_of(torch.arange(600))
    with Watch():
        classifier.adapt(images)
    assert 600 * CHANNELS <= max(sizes) < 600 * 600


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 12), st.integers(1, 20), st.sampled_from([0, 1e-4, 1, 1e3]), st.booleans())
def test_degenerate_pictures_give_finite_weights(classes, distinct, noise, labelled):
    images = (COMMON + noise * randn(distinct, CHANNELS, seed=5))[torch.arange(20) % distinct]
    labels = torch.arange(20) % classes if labelled else None
    assert made_up(classes).adapt(images, labels).matrix().abs().max() < 100


def test_cross_validation_holds_examples_out(caplog):
    caplog.set_level("INFO")
    shuffled = LABELS[torch.randperm(60, generator=torch.Generator().manual_seed(0))]
    for labels in (LABELS[:60], shuffled, LABELS[:6]):
        adapted = made_up().adapt(IMAGES[: len(labels)], labels)
    true, noise = ([float(n) for n in re.findall(r"([\d.]+)%", m)] for m in caplog.messages[:2])
    assert true[0] == pytest.approx(100 * top1(made_up(), IMAGES[:60], LABELS[:60]), abs=0.06)
    assert true[1] > true[0] + 10
    assert noise[1] < 30
    assert "needs two labelled examples" in caplog.messages[2]
    assert top1(adapted) > top1(made_up())


def test_every_way_to_give_embeddings_and_labels_agrees(tmp_path, caplog):
    names = pf.Vocabulary(["Sea_Lion", "b", "c", "d", "e", "b"], list("uvwxyz"))
    classifier, labels = made_up(names=names), LABELS[:24]
    expected = classifier.adapt(IMAGES[:24], labels).matrix()
    keys = [["sea lion", "b", "w", torch.tensor(3), np.int64(4), "z"][label] for label in labels]
    np.save(tmp_path / "e.npy", IMAGES[:24].numpy())
    for images in (
        list(IMAGES[:24]),
        IMAGES[:24].split(5),
        IMAGES[:24].tolist(),
        tmp_path / "e.npy",
    ):
        assert torch.equal(classifier.adapt(images, iter(keys)).matrix(), expected)
    spoiled = torch.cat([IMAGES[:1] / 0, IMAGES[:24]])
    assert torch.equal(classifier.adapt(spoiled, ["c", *keys]).matrix(), expected)
    assert "1 of 25 pictures are left out" in caplog.text


def test_embeddings_of_another_model_are_noticed(tmp_path, caplog):
    named = pf.Classifier(replace(made_up().contents, model=replace(made_up().model, name="A/b")))
    np.savez(tmp_path / "e.npz", embeddings=IMAGES.numpy(), model="B")
    with pytest.raises(pf.PreferError, match="names the model B, not A/b"):
        named.adapt(tmp_path / "e.npz")
    made_up().adapt(IMAGES)
    assert not caplog.messages
    made_up().adapt(IMAGES.flip(1))
    assert "unlike every label" in caplog.text
    contents = made_up().contents
    known = replace(contents, model=replace(contents.model, fingerprint=[1.0]))
    with pytest.raises(pf.PreferError, match="unlike every label"):
        pf.Classifier(known).adapt(IMAGES.flip(1))


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (IMAGES[:15], None, "at least 16 unlabelled pictures"),
        (IMAGES[:0], None, "got 0 unlabelled"),
        (IMAGES[:20], [0] * 20, "examples of two classes"),
        (IMAGES[:, 1:], None, "another model"),
        (0 * IMAGES, None, "zero or not finite"),
        (IMAGES[:2], ["class 0", "unicorn"], "no class 'unicorn'"),
        (IMAGES[:2], [0, -1], "no class '-1'"),
        (IMAGES[:2], [0, 1.0], "a name, an id, a position or None"),
        (IMAGES[:2], [0], "1 labels for 2 pictures"),
        (IMAGES[:2], "ab", "one for each picture"),
    ],
)
def test_mistakes(images, labels, cause):
    with pytest.raises(pf.PreferError, match=cause):
        made_up().adapt(images, labels)


def test_the_command_reads_folders_or_embeddings(run, saved, pictures, tmp_path, caplog):
    caplog.set_level("INFO")
    paths, names = sorted(pictures.iterdir())[17:42], ["dog", "horse"] * 3
    for path, name in zip(paths, [*names, *["others"] * 19], strict=True):
        folder = tmp_path / "all" / ("" if name == "others" else "known") / name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    known, out = tmp_path / "all" / "known", tmp_path / "adapted"
    options = "-o", out, "--precision", "float32", "--device", "cpu"
    result = run("adapt", saved, tmp_path / "all", "--labelled", known, *options)
    assert (result.status, result.err.splitlines()[-1]) == (1, "1 of 25 images failed")
    assert "cross-validated accuracy on 6 examples" in caplog.text
    source = pf.Classifier.load(saved, precision="float32", device="cpu")
    expected, found = (
        source.adapt(paths, names + [None] * 19),
        pf.Classifier.load(out, device="cpu"),
    )
    torch.testing.assert_close(found.matrix(), expected.matrix(), atol=5e-2, rtol=0)
    assert torch.equal(found.add(["cat"]).matrix()[:, :7], found.matrix())
    assert "stable, adapted" in run("inspect", out).out
    run("embed", known, "-o", tmp_path / "known.npz", "--model", source.model.name)
    assert run("adapt", saved, "--labelled", tmp_path / "known.npz", *options).status == 0
    for arguments, cause in [
        (["-o", out], "give unlabelled pictures"),
        ([known, "-o", saved], "also an input"),
        ([known, "-o", out], "at least 16"),
        ([known, tmp_path / "known.npz", "-o", out], "the only unlabelled input"),
    ]:
        result = run("adapt", saved, *arguments)
        assert (result.status, result.err.count("\n")) == (2, 1)
        assert cause in result.err
