import shutil
from itertools import pairwise
from pathlib import Path

import open_clip
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from skimage.data import chelsea

import prefer_fast as pf
from prefer_fast.classifier import file_blocks, file_format
from prefer_fast.classifier.shares import read_share
from prefer_fast.runtime import tensor_file
from prefer_fast.runtime.distributed import World
from tests.engine.conftest import ANIMALS, many_labels, save_model, tiny_clip

quick = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def assert_same(found, expected):
    for part in ("vocabulary", "model", "rule", "templates"):
        assert getattr(found.contents, part) == getattr(expected.contents, part)
    assert torch.equal(found.matrix(), expected.matrix().to(found.device))
    assert torch.equal(found.counts, expected.counts)


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "float32", "int8"])
@pytest.mark.parametrize("options", [{}, {"keep": 0.5}, {"keep": 2}, {"method": "zero-shot"}])
def test_a_saved_classifier_loads_the_same(encoder, tmp_path, weights, options):
    labels = {"1": "NA", "n2": 'a "b",\nc', "007": "猫"}
    built = pf.Classifier.build(labels, encoder, weights=weights, **options)
    built.save(tmp_path / "c")
    assert_same(pf.Classifier.load(tmp_path / "c"), built)


def test_the_file_shrinks_with_the_mask(encoder, tmp_path):
    sizes = []
    for keep in (1.0, 0.5, 0.25, 2):
        pf.Classifier.build(many_labels(60), encoder, keep=keep).save(tmp_path / "c")
        sizes.append((tmp_path / "c").stat().st_size)
    assert all(larger - smaller > 500 for larger, smaller in pairwise(sizes))


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("dense", [[0.5, -0.25] * 8, [-0.5, 0.25] * 8]),
        ("bitmap", [[0.5, 0] * 8, [0, -0.25] * 8]),
        ("sparse-int8", [[0] * 15 + [127 / 256], [-127 / 512] + [0] * 15]),
    ],
)
def test_files_of_format_version_1_still_open(name, weights):
    """These files are never written again: they stand for what users have stored."""
    loaded = pf.Classifier.load(Path(__file__).parent / "version1" / f"{name}.safetensors")
    assert (loaded.labels, loaded.ids, loaded.method) == (["dog", "café"], ["a", "b"], "stable")
    assert (loaded.model.name, loaded.model.scale) == ("ViT-B-16-quickgelu/openai", 100.0)
    assert loaded.contents.templates == ["a sketch of a {}"]
    assert torch.equal(loaded.matrix().cpu(), torch.tensor(weights).T + 0.125)


def test_a_file_of_format_version_2_still_knows_its_model():
    """So the hashes of a tower may never change their recipe."""
    loaded = pf.Classifier.load(Path(__file__).parent / "version2" / "rn50.safetensors")
    assert (loaded.labels, loaded.ids) == (["cat", "café"], ["a", "b"])
    assert loaded.encoder.full_identity.image == loaded.model.image
    assert loaded.encoder.full_identity.text == loaded.model.text
    assert loaded.predict(chelsea(), k=1).labels == [["cat"]]


def test_a_file_with_every_part_of_version_2_opens_whole():
    path = Path(__file__).parent / "version2" / "every-part.safetensors"
    loaded = pf.Classifier.load(path)
    vocabulary = loaded.vocabulary
    assert vocabulary.paths() == ["pet > Hund", "pet", "cup"]
    assert (vocabulary.prompts[0], vocabulary.synonyms[2]) == ("dog", ("mug",))
    assert loaded.contents.spread.shape == (8, 16)
    prediction = loaded.predict_embeddings(torch.ones(16), level=1)
    assert prediction.labels == [["pet", "cup"]]
    assert prediction.logits[0].tolist() == pytest.approx([8.9417, 8.2252], abs=1e-3)
    assert read_share(path, World(1, 2))[0].vocabulary.ids == ["p", "c"]


@quick
@given(st.data())
def test_a_cut_or_damaged_file_is_refused_or_unchanged(classifier, saved, data):
    content = bytearray(saved.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    damage = data.draw(st.sampled_from(["cut", "flip", "insert", "append"]))
    if damage == "flip":
        content[at] ^= 1 << data.draw(st.integers(0, 7))
    else:
        spoiled = {"cut": b"", "insert": b"7" + content[at:], "append": content[at:] + b"7"}
        content[at:] = spoiled[damage]
    damaged = saved.with_name("damaged")
    damaged.write_bytes(content)
    try:
        loaded = pf.Classifier.load(damaged)
    except pf.PreferError:
        return
    assert damage == "flip"
    assert_same(loaded, classifier)


def test_a_newer_file_says_so(classifier, saved):
    newer = file_format.FORMAT._replace(version=3)
    tensor_file.write_record(saved, newer, file_format.to_record(classifier.contents))
    with pytest.raises(pf.PreferError, match=r"newer format version 3.*upgrade"):
        pf.Classifier.load(saved)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda r: r.notes["model"].update(channels=10**9), "the limit is 8,192"),
        (lambda r: r.notes["rule"].update(method="magic"), "method must be"),
        (lambda r: r.tensors.update(counts=torch.zeros(3)), "differ in size"),
        (lambda r: r.tensors.update(bitmap=torch.zeros(1), kept=torch.zeros(1)), "bitmap"),
        (lambda r: r.tensors.pop("centre"), "centre"),
    ],
)
def test_a_file_at_odds_with_itself_is_refused(classifier, saved, spoil, cause):
    record = file_format.to_record(classifier.contents)
    spoil(record)
    tensor_file.write_record(saved, file_format.FORMAT, record)
    with pytest.raises(pf.PreferError, match=cause):
        pf.Classifier.load(saved)


def test_another_programs_file_is_refused(saved):
    save_file({"weight": torch.ones(2)}, saved)
    with pytest.raises(pf.PreferError, match="not a prefer-fast classifier"):
        pf.Classifier.load(saved)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(classifier, saved, monkeypatch):
    def fill_disk(_tensors, path, _metadata):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    before = saved.read_bytes()
    monkeypatch.setattr(tensor_file, "save_file", fill_disk)
    with pytest.raises(OSError, match="no space"):
        classifier.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_a_loaded_classifier_outlives_its_file(classifier, saved):
    loaded = pf.Classifier.load(saved)
    saved.write_bytes(bytes(saved.stat().st_size))
    assert_same(loaded, classifier)


def test_only_the_model_it_was_built_with_is_accepted(saved, model_folder, pictures, tmp_path):
    picture, moved = pictures / "000.png", shutil.copytree(model_folder, tmp_path / "moved")
    expected = pf.Classifier.load(saved).predict(picture).labels
    assert pf.Classifier.load(saved, model=moved).predict(picture).labels == expected
    assert pf.Classifier.load(saved, model=tiny_clip().half()).predict(picture).errors == [None]
    with pytest.raises(pf.PreferError, match="does not have the weights"):
        pf.Classifier.load(saved, model=save_model(moved, seed=1)).predict(picture)
    pf.Classifier.build(ANIMALS, tiny_clip()).save(saved)
    with pytest.raises(pf.PreferError, match="has no name"):
        pf.Classifier.load(saved).predict(picture)


def changed(name):
    model = tiny_clip()
    model.get_parameter(name).view(-1)[-1] += 0.01
    return model


def preprocessed_otherwise():
    model = tiny_clip()
    model.visual.preprocess_cfg = {"resize_mode": "squash"}
    return model


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: changed("visual.proj"), "image tower's weights"),
        (lambda: changed("visual.transformer.resblocks.1.ln_2.bias"), "image tower's weights"),
        (lambda: tiny_clip(quick_gelu=False), "image tower's activation"),
        (preprocessed_otherwise, "image tower's preprocessing"),
    ],
)
def test_any_change_to_the_image_tower_is_refused(saved, pictures, other, difference):
    with pytest.raises(pf.PreferError, match=difference):
        pf.Classifier.load(saved, model=other()).predict(pictures / "000.png")


def shouting_tokenizer():
    return open_clip.SimpleTokenizer(clean="whitespace")


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: changed("text_projection"), "text tower's weights"),
        (lambda: pf.Encoder(tiny_clip(), tokenizer=shouting_tokenizer()), "tower's tokenizer"),
    ],
)
def test_another_text_tower_may_classify_but_not_add(saved, pictures, other, difference):
    loaded = pf.Classifier.load(saved, model=other())
    assert loaded.predict(pictures / "000.png").errors == [None]
    with pytest.raises(pf.PreferError, match=difference):
        loaded.add(["cat"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_copy_is_the_same_model_either_way_round(saved, dtype):
    half = tiny_clip().to(dtype)
    assert len(pf.Classifier.load(saved, model=half).add(["cat"])) == 8
    pf.Classifier.build(ANIMALS, half).save(saved)
    assert len(pf.Classifier.load(saved, model=tiny_clip()).add(["cat"])) == 8


def test_a_version_1_identity_is_checked_as_far_as_it_goes(classifier, saved, pictures):
    record = file_format.to_record(classifier.contents)
    del record.notes["model"]["image"], record.notes["model"]["text"]
    tensor_file.write_record(saved, file_format.FORMAT._replace(version=1), record)
    pf.Classifier.load(saved).add(["cat"]).save(saved)
    assert pf.Classifier.load(saved).predict(pictures / "000.png").errors == [None]
    with pytest.raises(pf.PreferError, match="does not have the weights"):
        pf.Classifier.load(saved, model=tiny_clip(seed=1)).predict(pictures / "000.png")


@pytest.mark.parametrize("options", [{}, {"keep": 0.5, "weights": "int8"}, {"keep": 2}])
def test_a_rank_reads_and_checks_only_its_own_blocks(tmp_path, monkeypatch, options):
    monkeypatch.setattr(file_blocks, "BLOCK_CLASSES", 7)
    texts = torch.randn(50, 32, generator=torch.Generator().manual_seed(0))
    whole = pf.Classifier.from_embeddings(many_labels(50), texts, **options)
    whole.save(path := tmp_path / "c")
    for rank, own in enumerate([slice(0, 16), slice(16, 33), slice(33, 50)]):
        contents, share = read_share(path, World(rank, 3))
        assert (share.first, share.vocabulary) == (own.start, whole.vocabulary)
        assert contents.vocabulary.names == whole.labels[own]
        assert torch.equal(contents.weights.dense(), whole.contents.weights.dense()[own])

    with safe_open(path, "pt", backend="pread") as file:
        tensors, metadata = file.get_tensors(), file.metadata()
    tensors["kept" if "kept" in tensors else "weights.values"].view(-1)[-1] += 1
    save_file(tensors, path, metadata)
    assert read_share(path, World(0, 3))[0].vocabulary.names == whole.labels[:16]
    with pytest.raises(pf.PreferError, match="checksum"):
        read_share(path, World(2, 3))
