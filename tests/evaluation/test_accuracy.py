"""Real CLIP weights on real image embeddings."""

import numpy as np
import pytest

import prefer_fast as pf
from prefer_fast.prompts.templates import DEFAULT_DOMAINS, as_templates, template_bank

# Top-1 on PACS with the 30 reference templates, from an independent implementation.
REFERENCE = {
    ("zero-shot", None): {"ViT-B-16": 96.15, "RN50": 91.04},
    ("paper", None): {"ViT-B-16": 18.95, "RN50": 17.29},
    ("paper", 0.75): {"ViT-B-16": 95.95, "RN50": 91.77},
    ("ensemble", None): {"ViT-B-16": 96.93, "RN50": 93.31},
}


@pytest.fixture(scope="module", params=["ViT-B-16", "RN50"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def build(shared_data, model):
    """Builds a classifier for a data set, and gives the data too."""
    encoder = pf.Encoder(model, precision="float32")

    def build(name, **options):
        data = dict(np.load(shared_data / "embeddings" / f"{name}.{model}.npz"))
        return pf.Classifier.build(data["class_names"], encoder, **options), data

    return build


def hits_of(classifier, data):
    best = classifier.predict_embeddings(data["embeddings"], k=1).indices[:, 0].cpu().numpy()
    return best == data["labels"]


@pytest.fixture(scope="module")
def top1(build):
    """The mean of a data set's domains' accuracies."""

    def top1(name, **options):
        classifier, data = build(name, **options)
        hits, domains = hits_of(classifier, data), data["domains"]
        return 100 * np.mean([hits[domains == domain].mean() for domain in np.unique(domains)])

    return top1


@pytest.mark.parametrize(("method", "keep"), REFERENCE)
def test_the_reference_figures_on_pacs(top1, shared_data, model, method, keep):
    templates = shared_data / "prompts" / "domain_templates_30.txt"
    measured = top1(
        "pacs", method=method, keep=keep, templates=None if method == "zero-shot" else templates
    )
    assert measured == pytest.approx(REFERENCE[method, keep][model], abs=0.2)


@pytest.mark.parametrize("name", ["pacs", "geirhos16"])
def test_the_default_beats_zero_shot(top1, name):
    assert top1(name) > top1(name, method="zero-shot") + 0.5


def test_refitted_masks_stay_near_the_ensemble(top1, shared_data, model):
    unmasked, path = (
        top1("pacs", method="ensemble"),
        shared_data / "embeddings" / f"pacs.{model}.npz",
    )
    assert top1("pacs") == pytest.approx(unmasked, abs=0.1)
    assert top1("pacs", keep=0.5) == pytest.approx(unmasked, abs=0.3)
    assert top1("pacs", keep=0.1, calibration=path) == pytest.approx(unmasked, abs=0.7)


@pytest.mark.parametrize("model", ["ViT-B-16"], indirect=True)
def test_adapting_to_sketches_helps_on_others_and_spares_absent_classes(build):
    classifier, data = build("pacs")
    sketches = np.random.default_rng(0).permutation(np.flatnonzero(data["domains"] == "sketch"))
    given, others = sketches[:600], sketches[600:]
    images, labels, before = (
        data["embeddings"][given],
        data["labels"][given],
        hits_of(classifier, data),
    )
    for told in (None, labels):
        after = hits_of(classifier.adapt(images, told), data)
        assert after[others].mean() > before[others].mean() + 0.005
    absent = others[data["labels"][others] >= 3]
    for told in (None, labels[labels < 3]):
        after = hits_of(classifier.adapt(images[labels < 3], told), data)
        assert after[absent].mean() > 0.75 * before[absent].mean()


def test_int8_costs_little(top1):
    assert top1("pacs", weights="int8") == pytest.approx(top1("pacs"), abs=0.2)


def test_evaluate_sets_the_papers_figures_beside_ours(run, top1, shared_data, model):
    path = shared_data / "embeddings" / f"pacs.{model}.npz"
    text = run("evaluate", path, "--analysis", "table2", "--precision", "float32").out
    rows = [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if "|" in line]
    column = {row[1]: row[2] for row in rows}
    assert column["Prefer (reported)"] == {"ViT-B-16": "98.0", "RN50": "93.6"}[model]
    assert float(column["stable"]) == pytest.approx(top1("pacs"), abs=0.02)


def test_the_bank_is_large_and_cheap_to_encode():
    bank = as_templates(template_bank())
    assert len(set(bank)) == len(bank) > 50 > DEFAULT_DOMAINS
    assert all(template.endswith(" {}") and template.count("{") == 1 for template in bank)
