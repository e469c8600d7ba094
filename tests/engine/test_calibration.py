import shutil

import numpy as np
import pytest
import torch

import prefer_fast as pf
from tests.engine.conftest import ANIMALS, many_labels

_RANDOM = torch.Generator().manual_seed(0)
_MIXING = torch.randn(8, 48, generator=_RANDOM)
IMAGES = torch.nn.functional.normalize(torch.randn(400, 8, generator=_RANDOM) @ _MIXING + 1)


def test_calibration_outlasts_saving_and_serves_added_labels(encoder, tmp_path):
    labels = many_labels(12)
    exact = pf.Classifier.build(labels, encoder, method="ensemble").matrix()
    plain = pf.Classifier.build(labels, encoder, keep=12)
    built = pf.Classifier.build(labels, encoder, keep=12, calibration=IMAGES[:200])
    built.save(tmp_path / "c")
    again = pf.Classifier.load(tmp_path / "c", model=encoder).remove([11]).add(labels[11:])
    torch.testing.assert_close(again.matrix(), built.matrix().to(again.device), atol=1e-3, rtol=0)
    before, after = ((IMAGES[200:] @ (c.matrix() - exact)).norm() for c in (plain, built))
    assert after < before / 3


def test_chunks_of_classes_are_calibrated_as_one(encoder):
    labels, templates = many_labels(45), [f"view {n} of a {{}}" for n in range(199)]
    built = pf.Classifier.build(labels, encoder, templates=templates, calibration=IMAGES)
    ensembles = encoder.embed_templates(labels, ["a photo of a {}", *templates]).sum(1)
    classes = torch.nn.functional.normalize(ensembles).T.cov()
    expected = pf.ops.image_spread(IMAGES, classes, encoder.image_projection)
    found = built.contents.spread.dense()
    torch.testing.assert_close(found.T @ found, expected.T @ expected, atol=1e-3, rtol=0)


def test_the_command_takes_pictures_or_their_embeddings(run, pictures, model_folder, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(ANIMALS))
    (tmp_path / "few").mkdir()
    for path in sorted(pictures.iterdir())[25:45]:  # one of them is damaged
        shutil.copy(path, tmp_path / "few")
    model = "--model", model_folder, "--precision", "float32"
    run("embed", tmp_path / "few", "-o", tmp_path / "few.npz", *model)
    for name in ("few", "few.npz"):
        options = "--keep", 12, "--calibration", tmp_path / name, "-o", tmp_path / f"{name}.c"
        assert run("build", tmp_path / "labels.txt", *model, *options).status == 0
    first, second = (pf.Classifier.load(tmp_path / name) for name in ("few.c", "few.npz.c"))
    assert torch.equal(first.matrix(), second.matrix())
    assert "keep 12, calibrated" in run("inspect", tmp_path / "few.c").out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"calibration": IMAGES, "method": "ensemble"}, "stable method only"),
        ({"calibration": IMAGES[:15]}, "at least 16 pictures; got 15"),
        ({"calibration": []}, "no pictures"),
        ({"calibration": np.ones((20, 64))}, "another model"),
        ({"calibration": "nowhere"}, "none of the pictures can be used"),
    ],
)
def test_mistakes(encoder, options, cause):
    with pytest.raises(pf.PreferError, match=cause):
        pf.Classifier.build(ANIMALS, encoder, **options)
