import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

import prefer_fast as pf
from prefer_fast.encoders.text import TreeTextTower
from tests.engine.conftest import ANIMALS, many_labels, tiny_clip

IMAGES = torch.randn(9, 48, generator=torch.Generator().manual_seed(0))
UNIT = torch.nn.functional.normalize(IMAGES.double())
TEMPLATES = [f"{style} {{}}" for style in ("a sketch of a", "a toy", "a wet", "an oil painted")]


def embed(texts):
    return tiny_clip().encode_text(open_clip.tokenize(texts), normalize=True).double()


def stable_matrix(plain, domains):
    """method.md's rule in float64, without a refit, for classes with any number of prompts."""
    ensemble = torch.nn.functional.normalize(plain + torch.stack([d.sum(0) for d in domains]))
    error = torch.stack([(d.var(0) / len(d)).sqrt() if len(d) > 1 else 0 * d[0] for d in domains])
    centre = ensemble.mean(0)
    signal = ensemble - centre
    noise = error.minimum(0.2 * signal.square().mean(1, keepdim=True).sqrt())
    return (centre + signal * (signal.abs() > noise)).T


@pytest.fixture
def no_projection(monkeypatch):
    monkeypatch.setattr(pf.Encoder, "image_projection", None)


@pytest.mark.usefixtures("no_projection")
def test_predictions_follow_the_stable_rule_in_float64(encoder):
    built = pf.Classifier.build(ANIMALS, encoder, templates=TEMPLATES, weights="float32")
    plain = embed([f"a photo of a {name}" for name in ANIMALS])
    domains = [embed([template.format(name) for template in TEMPLATES]) for name in ANIMALS]
    logits = np.exp(3.0) * UNIT @ stable_matrix(plain, domains)
    found, best = built.predict_embeddings(IMAGES * 7, k=3), logits.topk(3)
    assert torch.equal(found.indices, best.indices)
    assert found.labels == [[ANIMALS[index] for index in row] for row in best.indices]
    torch.testing.assert_close(found.logits, best.values.float(), atol=1e-4, rtol=0)
    expected = logits.softmax(1).gather(1, best.indices).float()
    torch.testing.assert_close(found.probabilities, expected, atol=1e-5, rtol=0)
    assert 0 < built.counts.min() <= built.counts.float().mean() < 48


@pytest.mark.usefixtures("no_projection")
def test_classes_may_have_different_numbers_of_sentences(encoder):
    counts = dict(zip(ANIMALS, [2, 4, 1, 4, 3, 2, 1], strict=True))
    prompts = {name: [t.format(name) for t in TEMPLATES[:n]] for name, n in counts.items()}
    built = pf.Classifier.build(ANIMALS, encoder, prompts=prompts, weights="float32")
    plain = embed([f"a photo of a {name}" for name in ANIMALS])
    expected = stable_matrix(plain, [embed(prompts[name]) for name in ANIMALS])
    torch.testing.assert_close(built.matrix(), expected.float())
    with pytest.raises(pf.PreferError, match="new labels need some too"):
        built.add(["cat"])
    assert len(built.add(["cat"], prompts={"cat": ["a cat"]})) == 8


def test_the_ensembles_matrix_is_open_clips():
    model = tiny_clip()
    built = pf.Classifier.build(ANIMALS, model, method="ensemble", templates=TEMPLATES)
    expected = open_clip.build_zero_shot_classifier(
        model, open_clip.SimpleTokenizer(), ANIMALS, ["a photo of a {}", *TEMPLATES]
    )
    torch.testing.assert_close(built.matrix(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"keep": 5}, {"method": "paper"}])
def test_building_in_chunks_equals_selecting_at_once(encoder, options):
    labels, templates = many_labels(90), [f"view {n} of a {{}}" for n in range(199)]
    built = pf.Classifier.build(labels, encoder, templates=templates, weights="float32", **options)
    embeddings = encoder.embed_templates(labels, ["a photo of a {}", *templates])
    projection = None if "method" in options else encoder.image_projection
    selection = pf.select_channels(
        embeddings[:, 0], embeddings[:, 1:], projection=projection, **options
    )
    assert torch.equal(built.counts, selection.counts)
    torch.testing.assert_close(built.contents.weights.dense(), selection.weights)


@pytest.mark.parametrize("names", [ANIMALS, ["dog"]])
def test_a_sigmoids_ensembles_get_the_plain_prompts_mean_and_spread(names, tmp_path):
    model = tiny_clip(init_logit_bias=-2.0)
    plain, built = (
        pf.Classifier.build(names, model, method=method, weights="float32", precision="float32")
        for method in ("zero-shot", "ensemble")
    )
    built.save(tmp_path / "c")
    loaded = pf.Classifier.load(tmp_path / "c", model=built.encoder)
    expected, found = plain.matrix().cpu(), loaded.matrix().cpu()
    torch.testing.assert_close(found.mean(1), expected.mean(1))
    torch.testing.assert_close(
        found.var(1, correction=0).sum(), expected.var(1, correction=0).sum()
    )
    probabilities = (np.exp(3.0) * UNIT.float() @ found - 2).sigmoid().amax(1)
    torch.testing.assert_close(loaded.predict_embeddings(IMAGES).probabilities[:, 0], probabilities)
    torch.testing.assert_close(loaded.add(names[:1]).matrix()[:, -1].cpu(), found[:, 0])


def test_one_label_is_always_the_answer(encoder):
    found = pf.Classifier.build(["dog"], encoder).predict_embeddings(IMAGES[0].numpy())
    assert (found.labels, found.probabilities.tolist()) == ([["dog"]], [[1.0]])


def test_labels_come_back_as_given_and_their_troubles_are_reported_once(encoder, caplog):
    names = ["hot_dog", "{x}", "<end_of_text>", "long " * 99, "crane", "crane"]
    built = pf.Classifier.build({f"n{n}": name for n, name in enumerate(names)}, encoder)
    found = built.predict_embeddings(IMAGES[:1], k=99)
    assert dict(zip(found.ids[0], found.labels[0], strict=True)) == {
        f"n{n}": name for n, name in enumerate(names)
    }
    assert len(caplog.messages) == 2
    assert "crane" in caplog.messages[0]
    assert caplog.messages[1].startswith("31 prompts are longer")


def test_a_build_shows_its_first_prompts_and_says_what_cannot_work(encoder, caplog):
    caplog.set_level("INFO")
    pf.Classifier.build(["dog, cat, horse"], encoder)
    pf.Classifier.build(["sea_lion", "café", "猫", "Собака", "42"], encoder).add(["owl"])
    assert [message[:52] for message in caplog.messages if "English" not in message] == [
        "labels: 1; the first prompts: 'a photo of a dog, cat",
        "there is only one label, so it is always the answer;",
        "labels: 5; the first prompts: 'a photo of a sea lion",
        "labels: 1; the first prompts: 'a photo of a owl'",
    ]
    assert "cannot read '猫', 'Собака';" in caplog.text


def test_every_form_of_image_gives_one_answer_and_a_bad_one_keeps_its_row(classifier, pictures):
    path = pictures / "007.png"
    pixels = np.array(Image.open(path))
    forms = [path, str(path), Image.open(path), pixels, torch.from_numpy(pixels).permute(2, 0, 1)]
    found = classifier.predict([pictures / "040.png", *forms, pictures / "008.png"])
    assert "040.png" in found.errors[0]
    assert (found.labels[0], found.indices[0, 0], found.errors[1:]) == ([], -1, [None] * 6)
    for row, form in enumerate(forms, 1):
        torch.testing.assert_close(found.logits[row], classifier.predict(form).logits[0])
    assert not torch.allclose(found.logits[6], found.logits[5])
    assert len(classifier.predict(pictures)) == 100
    assert classifier.predict([]).indices.shape == (0, 5)


def test_an_unusable_embedding_spoils_only_its_own_row(classifier):
    images = IMAGES.clone()
    images[1], images[2, 3], images[3, 0] = 0, torch.nan, torch.inf
    found = classifier.predict_embeddings(images)
    assert [bool(error) for error in found.errors] == [False, True, True, True] + [False] * 5
    assert found.labels[4:] == classifier.predict_embeddings(IMAGES).labels[4:]


@pytest.mark.parametrize(
    "options", [{}, {"weights": "int8"}, {"keep": 3}, {"method": "paper"}, {"method": "zero-shot"}]
)
def test_edits_leave_other_classes_alone_and_encode_only_new_ones(encoder, options, monkeypatch):
    built = pf.Classifier.build(ANIMALS, encoder, **options)
    encoded, encode = [], TreeTextTower.__call__
    monkeypatch.setattr(
        TreeTextTower, "__call__", lambda *call: encoded.append(len(call[1].ids)) or encode(*call)
    )
    chosen = built.subset(["horse", 0])
    assert chosen.labels == ["horse", "dog"]
    assert torch.equal(chosen.matrix(), built.matrix()[:, [4, 0]])
    again = built.remove(["person"]).add(["person"])
    assert again.labels == ANIMALS
    assert torch.equal(again.matrix()[:, :6], built.matrix()[:, :6])
    torch.testing.assert_close(again.matrix(), built.matrix(), atol=2e-3, rtol=0)
    assert encoded == [1 if options.get("method") == "zero-shot" else 31]


def test_a_repeated_name_means_all_its_classes_and_an_id_just_one(encoder):
    built = pf.Classifier.build({"a": "crane", "b": "crane", "c": "dog"}, encoder)
    assert built.remove(["crane"]).ids == ["c"]
    assert built.remove(["b"]).ids == ["a", "c"]
    assert built.subset(pf.Vocabulary(["crane"], ["b"])).ids == ["b"]
    with pytest.raises(pf.PreferError, match="both have ids"):
        built.add(["cat"])


@pytest.fixture(scope="module")
def numbered(encoder):
    return pf.Classifier.build({1: "dog", 2: "cat", 3: "Sea_Lion"}, encoder)


@pytest.mark.parametrize(
    ("classes", "left"),
    [
        (["1"], ["cat", "Sea_Lion"]),
        ([0], ["cat", "Sea_Lion"]),
        ([3], ["dog", "cat"]),
        (["sea lion"], ["dog", "cat"]),
        ([False, False, True], ["dog", "cat"]),
        (np.array([True, False, True]), ["cat"]),
        (torch.tensor([True, False, True]), ["cat"]),
        (pf.Vocabulary(["Cat"], ["2"]), ["dog", "Sea_Lion"]),
    ],
    ids=repr,
)
def test_each_way_to_name_a_class_removes_that_class(numbered, classes, left):
    assert numbered.remove(classes).labels == left


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ([1], "1 is the position of 'cat' but the id of 'dog'"),
        ([True, False], "each of the 3 classes"),
        (pf.Vocabulary(["cat"], ["1"]), "id '1' is 'dog', not 'cat'"),
        (pf.Vocabulary(["cat"], ["9"]), "no class with the id '9'"),
        (1, "flat list"),
    ],
    ids=repr,
)
def test_what_could_mean_another_class_is_refused(numbered, classes, cause):
    with pytest.raises(pf.PreferError, match=cause):
        numbered.remove(classes)


def test_labels_cannot_be_reordered_under_a_classifier(encoder):
    names = ["dog", "cat"]
    built = pf.Classifier.build(pf.Vocabulary(names), encoder)
    names.sort()
    with pytest.raises(pf.PreferError, match="cannot be changed"):
        built.labels.sort()
    assert (built.labels, sorted(built.labels)) == (["dog", "cat"], ["cat", "dog"])


@pytest.mark.parametrize("vision", [{}, {"pool_type": "avg"}])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_used_classifier_can_be_copied(pictures, vision, duplicate):
    built = pf.Classifier.build(ANIMALS, tiny_clip(vision=vision))
    expected = built.predict(pictures / "000.png")
    found = duplicate(built).predict(pictures / "000.png")
    assert (found.labels, duplicate(expected).labels) == (expected.labels, expected.labels)
    assert torch.equal(found.logits, expected.logits)


@pytest.mark.parametrize("vision", [{}, {"layers": (1, 1, 1, 1), "width": 8}])
def test_the_callers_autocast_changes_nothing(pictures, vision):
    def job():
        built = pf.Classifier.build(ANIMALS, tiny_clip(vision=vision))
        return built.matrix(), built.predict(pictures / "000.png").logits

    with torch.autocast("cpu"):
        found = job()
    torch.testing.assert_close(found, job(), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_traced_head_follows_its_input(classifier):
    head = classifier.as_module()
    traced = torch.jit.trace(head, IMAGES[:2])
    torch.testing.assert_close(tuple(traced(IMAGES[2:])), tuple(head(IMAGES[2:])))


def test_as_a_module_it_survives_half_and_serves_threads(classifier):
    served = torch.nn.Sequential(torch.nn.Identity(), classifier.as_module()).bfloat16()
    expected = classifier.predict_embeddings(IMAGES)
    with ThreadPoolExecutor(4) as pool:
        for top in pool.map(served, [IMAGES] * 16):
            assert torch.equal(top.logits, expected.logits)
    assert sorted(served.state_dict()) == ["1.centre", "1.values"]


def test_loading_a_state_dict_into_the_module_leaves_the_classifier_alone(classifier):
    before, module = classifier.matrix(), classifier.as_module()
    module.load_state_dict({name: 0 * tensor for name, tensor in module.state_dict().items()})
    assert torch.equal(classifier.matrix(), before)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda c: c.predict_embeddings(torch.ones(2, 64)), r"takes \[B, 48\]"),
        (lambda c: c.predict_embeddings(np.ones((2, 48), int)), "floating-point"),
        (lambda c: c.predict_embeddings(IMAGES, k=0), "k must be"),
        (lambda c: c.subset(["dog", "unicorn"]), "no class 'unicorn'"),
        (lambda c: c.remove(ANIMALS), "no labels"),
        (lambda c: c.remove("dog"), "not one string"),
        (lambda c: c.build([], c.encoder), "no labels"),
        (lambda c: c.build(["a"], c.encoder, method="zero-shot", templates=["{}"]), "uses only"),
        (lambda c: c.build(["a"], c.encoder, method="zero-shot", prompts={"a": "a"}), "uses only"),
        (lambda c: c.encoder.embed_templates(["a"], ["a photo"]), "has no {}"),
        (lambda c: c.encoder.embed_texts([]), "one or more strings"),
        (lambda c: c.encoder.embed_texts(["a", None]), "one or more strings"),
        (lambda c: c.build(["a"], c.encoder, keep=49), "only 48 channels"),
        (lambda c: c.build(["a"], c.encoder, weights="int4"), "weights must be"),
        (lambda c: c.build(["a"], c.encoder, precision="float16"), "its own device and precision"),
        (lambda c: c.build(["a"], device="cuda:99"), "CUDA devices"),
        (lambda c: c.build(["a"], templates=["{}"], prompts={"a": ["a"]}), "not both"),
    ],
)
def test_mistakes_are_named(classifier, mistake, cause):
    with pytest.raises(pf.PreferError, match=cause):
        mistake(classifier)
