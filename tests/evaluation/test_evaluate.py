import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

import prefer_fast as pf
from prefer_fast.evaluation.adaptation import logistic_probe
from prefer_fast.evaluation.benchmarks import DOMAIN_NET, PACS, reported
from prefer_fast.evaluation.findings import group_by
from tests.engine.conftest import ANIMALS


def accuracies(classifier, arrays):
    """Top-1 and top-5 for ink, for oil, and their mean."""
    best = classifier.predict_embeddings(arrays["embeddings"]).indices.numpy()
    hits = best == arrays["labels"][:, None]
    parts = [[100 * part[:, 0].mean(), 100 * part.any(1).mean()] for part in np.split(hits, [50])]
    return np.array([*parts, np.mean(parts, 0)])


def figures(records):
    return np.array([[record["top1"], record["top5"]] for record in records])


def test_every_row_is_what_the_built_classifier_scores(results, stored, arrays, model_folder):
    encoder = pf.Encoder(model_folder)  # on the device, and in the precision, that evaluate takes
    rows = group_by(results(stored, "--keep", "25%", "--weights", "int8"), "method")
    assert len(rows) == 6
    for name, records in rows.items():
        keep = 0.25 if "keep" in name else None
        method = name.split(",")[0]
        built = pf.Classifier.build(ANIMALS, encoder, method=method, keep=keep, weights="int8")
        assert [record["domain"] for record in records] == ["ink", "oil", None]
        assert figures(records) == pytest.approx(accuracies(built, arrays))
        assert records[0]["kept"] == pytest.approx(100 * built.counts.double().mean().item() / 48)
    stable, zero_shot = rows["stable, int8"][2], rows["zero-shot, int8"][2]
    assert 100 / 7 < stable["top1_low"] < stable["top1"] < stable["top1_high"] < 100
    assert stable["gain"] == pytest.approx(stable["top1"] - zero_shot["top1"], abs=1)


def test_sentences_whose_counts_differ(results, stored, arrays, model_folder, tmp_path):
    prompts = {
        name: [f"view {n} of the {name}" for n in range(8 - at % 3)]
        for at, name in enumerate(ANIMALS)
    }
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    options = "--prompts", "prompts.json", "--analysis", "methods", "--analysis", "figure3"
    records = group_by(results(stored, *options, "--draws", 2, method="stable"), "analysis")
    built = pf.Classifier.build(ANIMALS, model_folder, prompts=prompts)
    assert figures(records["methods"]) == pytest.approx(accuracies(built, arrays))
    assert [record["prompts"] for record in records["figure3"]] == [5]


def test_other_labels_leave_images_out_and_say_so(run, results, stored, arrays, encoder, tmp_path):
    names = ["owl", "tea pot", *ANIMALS[:0:-1]]
    (tmp_path / "labels.txt").write_text("\n".join(names))
    dogs = int(np.sum(arrays["labels"] == 0))
    text = run("evaluate", stored, "--labels", "labels.txt").out
    assert f"Left out {dogs} of 300 images whose class is not among the labels: 'dog'" in text
    records = results(stored, f"{stored}@labels.txt", method="stable", domain="oil")
    assert [record["data"] for record in records] == ["zoo", "zoo-8"]
    rows = (arrays["labels"] != 0) & (arrays["domains"] == "oil")
    best = pf.Classifier.build(names, encoder).predict_embeddings(arrays["embeddings"][rows], k=1)
    right = np.ravel(best.labels) == arrays["class_names"][arrays["labels"][rows]]
    assert records[1]["top1"] == pytest.approx(100 * right.mean())


def test_every_analysis_in_one_command(run, results, stored, tmp_path):
    result = run("evaluate", stored, "--analysis", "all", "--draws", 2, "--plots", "a/b")
    for title in ("zoo: top-5", "Table 2", "Table 3", "Figure 3", "Figure 4", "share of channels"):
        assert title in result.out
    assert "4 a class: logistic probe" in result.out
    assert "reported" not in result.out
    for name in ("figure3", "figure4", "channels", "masks"):
        assert len(Image.open(tmp_path / "a" / "b" / f"{name}.png").getcolors(1 << 24)) > 100
    # The longer bank that figure 3 draws from must not leak into the default.
    assert run("evaluate", stored).out in result.out


def test_figure3_is_seeded(results, stored):
    options = stored, "--analysis", "figure3", "--method", "stable", "--draws", 3
    first, second = (results(*options, "--seed", seed, method="stable") for seed in (0, 1))
    assert [record["prompts"] for record in first] == list(range(5, 51, 5))
    assert [record["draws"][1:] for record in first] == [record["draws"][:2] for record in second]
    draws = first[0]["draws"]
    assert first[0]["top1"] == pytest.approx(np.mean(draws))
    assert 0 < first[0]["standard_error"] == pytest.approx(np.std(draws, ddof=1) / 3**0.5)


@pytest.mark.parametrize("method", ["zero-shot", "stable", "paper"])
def test_figure4_takes_cosines_in_the_channels_kept(results, stored, arrays, encoder, method):
    options = "--analysis", "figure4", "--method", method
    (record,) = results(stored, *options, method=method, pairs="matched")
    built = pf.Classifier.build(ANIMALS, encoder, method=method, weights="float32")
    masks = (built.contents.weights.dense() != 0)[arrays["labels"]]
    texts, images = built.matrix().T[arrays["labels"]], torch.tensor(arrays["embeddings"])
    expected = torch.cosine_similarity(images * masks, texts * masks).mean().item()
    assert (record["mean"], sum(record["histogram"])) == (pytest.approx(expected, abs=1e-4), 300)


def test_the_channel_curve_ends_at_the_baselines(results, stored):
    records = results(stored, "--analysis", "channels")
    top1 = {(record["method"], record["budget"]): record["top1"] for record in records}
    assert top1["stable", 100] == pytest.approx(top1["ensemble", None])
    assert top1["stable", 1] < top1["stable", 25]
    assert top1["paper", 100] == pytest.approx(top1["zero-shot", None], abs=0.5)


def test_masks_and_adapt_score_what_the_classifier_would(results, stored, arrays, model_folder):
    options = "--analysis", "masks", "--analysis", "adapt", "--keep", 12, "--draws", 2
    records = group_by(results(stored, *options), "analysis")
    encoder, images = pf.Encoder(model_folder), arrays["embeddings"]
    masks = {(record["method"], record["calibration"]): record for record in records["masks"]}
    calibrated = pf.Classifier.build(ANIMALS, encoder, keep=12, calibration=images)
    assert masks["stable, keep 12", "scored"]["top1"] == pytest.approx(
        accuracies(calibrated, arrays)[2, 0]
    )
    sizes = [masks["stable, keep 12, int8", None][f"{place}_bytes"] for place in ("file", "memory")]
    assert sizes == [12 + 48 / 8 + 4, 48 + 4]
    built = pf.Classifier.build(ANIMALS, encoder)
    adapted = [accuracies(built.adapt(part), arrays) for part in np.split(images, [50])]
    found = group_by(records["adapt"], "setting")["the same images"]
    expected = accuracies(built, arrays)[2, 0], (adapted[0][0, 0] + adapted[1][1, 0]) / 2
    assert [record["top1"] for record in found] == pytest.approx(expected, abs=0.2)


def test_the_logistic_probe_is_scikit_learns(arrays):
    linear = pytest.importorskip("sklearn.linear_model")
    images, labels = torch.tensor(arrays["embeddings"]).float(), torch.tensor(arrays["labels"])
    expected = linear.LogisticRegression(C=10).fit(images[:50], labels[:50]).predict(images[50:])
    assert (
        np.mean(logistic_probe(images[:50], labels[:50], images[50:], 0.1).numpy() == expected)
        > 0.98
    )


def test_reported_figures_belong_to_a_model_and_a_benchmark():
    assert reported("table2", "ViT-B-16-quickgelu/openai", PACS)["Prefer"] == 98.0
    assert reported("table3", "RN50-quickgelu/openai", DOMAIN_NET)["CLIP-ZS"] == 47.5
    assert reported("table2", "ViT-B-16/laion2b_s34b_b88k", PACS) == {}


def test_folders_equal_their_embeddings_file(run, results, folders, model_folder, tmp_path):
    model = "--model", model_folder
    direct = results(folders, *model, "--precision", "float32", "--no-cache")
    assert not (tmp_path / "home").exists()
    assert results(folders, *model, "--precision", "float32") == direct
    assert len(list((tmp_path / "home").rglob("*.step"))) == 6
    run("embed", folders, "-o", "zoo.safetensors", *model, "--precision", "float32")
    assert results("zoo.safetensors") == direct


def test_a_damaged_image_is_left_out_and_reported(run, folders, model_folder):
    (folders / "ink" / "dog" / "0.png").write_text("not a picture")
    for _ in ("encoded", "cached"):
        result = run("evaluate", folders, "--model", model_folder)
        assert (result.status, result.err) == (1, "1 of 12 images failed\n")
        assert "11 images of 3 classes" in result.out
        assert "0.png: it is not an image" in result.out


def test_names_stay_text(run, arrays, tmp_path):
    domains = np.where(arrays["domains"] == "ink", "=1+1", "[red]a|\x1b[2J")
    np.savez(tmp_path / "$\\x$ 猫.npz", **arrays | {"domains": domains})
    options = "$\\x$ 猫.npz", "--method", "stable", "--analysis", "methods"
    table = run("evaluate", *options, "--analysis", "channels")
    assert table.status == 0
    assert "[red]a\\|\\x1b[2J" in table.out
    assert run("evaluate", *options, "-o", "out.csv").out == ""
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["domain"] for row in rows] == ["'=1+1", "[red]a|\\x1b[2J", ""]
    assert float(rows[2]["top1"]) == pytest.approx(np.mean([float(r["top1"]) for r in rows[:2]]))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"labels": None}, [], "neither labels"),
        ({"labels": np.full(300, 7)}, [], "integers from 0 to 6"),
        ({"labels": np.zeros(300)}, [], "integers from 0 to 6"),
        ({"domains": np.array(["ink"])}, [], "for each of 300 rows"),
        ({"class_names": np.array(ANIMALS, object)}, [], "cannot read labels"),
        ({"embeddings": np.ones((300, 5))}, [], "has 5 channels"),
        ({"embeddings": np.full((300, 48), np.nan)}, [], "zero or not finite"),
        ({}, ["missing"], "no such file"),
        ({}, [__file__], "is not a folder"),
        ({}, ["--analysis", "figure9"], "analysis"),
        ({}, ["--method", "best"], "method must be one of"),
        ({}, ["--method", "ensemble", "--keep", "3"], "keep applies"),
        ({}, ["--keep", "49"], "only 48 channels"),
        ({}, ["--split", "test"], "no test split"),
        ({}, ["-o", "bad.npz"], "also an input"),
        ({}, ["-o", "nowhere/out.csv"], "no folder"),
        ({}, ["--analysis", "figure4", "--plots", "bad.npz"], "cannot save plots"),
        ({}, ["--analysis", "figure3", "--templates", "one.txt"], "needs 5 prompts"),
        ({}, ["--analysis", "figure4", "--plots", "."], "figure4.png is a picture"),
        ({}, ["--classifier", "c", "--seed", "3"], "go with --analysis"),
    ],
)
def test_mistakes(run, arrays, tmp_path, change, options, message):
    (tmp_path / "one.txt").write_text("art of a {}")
    Image.new("RGB", (8, 8)).save("figure4.png")
    np.savez("bad.npz", **{k: v for k, v in (arrays | change).items() if v is not None})
    result = run("evaluate", "bad.npz", *options)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
