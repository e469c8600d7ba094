import json

import numpy as np
import pytest
from PIL import Image

import prefer_fast as pf

LABELS = ["dog", "$\\cost$ [b]\x1b猫", "horse"]


@pytest.fixture
def build(encoder, tmp_path):
    def build(**options):
        classifier = pf.Classifier.build(LABELS, encoder, **options)
        classifier.save(tmp_path / "c.safetensors")
        return classifier

    return build


def test_facts(run, build, tmp_path):
    classifier = build(weights="int8")
    facts = json.loads(run("inspect", "c.safetensors", "--label", "horse", "--format", "json").out)
    counts = classifier.counts.tolist()
    assert (facts["model"], facts["method"]) == (classifier.model.name, "stable")
    assert (facts["classes"], facts["channels"], facts["weights"]) == (3, 48, "int8")
    assert [facts["kept"][key] for key in ("fewest", "median", "most")] == sorted(counts)
    assert facts["file_bytes"] == (tmp_path / "c.safetensors").stat().st_size
    (horse,) = facts["selected"]
    strongest = classifier.contents.weights.dense()[2].abs().argmax().item()
    assert (horse["kept"], horse["strongest_channels"][0]) == (counts[2], strongest)


def test_the_plot_shows_the_mask_and_labels_stay_text(run, build):
    ink = []
    for keep in (4, 40):
        build(keep=keep)
        result = run("inspect", "c.safetensors", "--label", LABELS[1], "--plot", "plot.png")
        assert f"$\\cost$ [b]\\x1b猫: keeps {keep} channels" in result.out
        rows = np.asarray(Image.open("plot.png").convert("RGB")) == (0x00, 0x72, 0xB2)
        ink.append(rows.all(2).sum(1).max())
    assert ink[1] / ink[0] == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize("name", ["dog.png", "dog.jpg"])
def test_a_plot_replaces_a_plot_but_never_a_picture(run, build, name):
    build(keep=4)
    assert [run("inspect", "c.safetensors", "--plot", name).status for _ in range(2)] == [0, 0]
    Image.new("RGB", (8, 8)).save(name)
    result = run("inspect", "c.safetensors", "--plot", name)
    assert (result.status, Image.open(name).size) == (2, (8, 8))
    assert "is a picture" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["c.safetensors", "--label", "cat"], "no class 'cat'"),
        (["c.safetensors", "--plot", "plot.txt"], "must end in"),
        (["c.safetensors", "--plot", "nowhere/plot.png"], "no folder"),
        (["missing.safetensors"], "no such file"),
    ],
)
def test_mistakes(run, build, arguments, message):
    build(method="zero-shot")
    result = run("inspect", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
