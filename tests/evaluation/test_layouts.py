from collections import Counter
from itertools import product

import pytest

from prefer_fast import PreferError, Vocabulary
from prefer_fast.evaluation.datasets import Dataset
from tests.engine.conftest import ANIMALS

PACS = ["art_painting", "cartoon", "photo", "sketch"]
VLCS_CLASSES = ["bird", "car", "chair", "dog", "person"]
DOMAIN_NET = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]


def touch(root, *levels):
    """One empty image for each combination of the levels' folder names."""
    paths = ["/".join(parts) for parts in product(*levels)]
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return paths


def write_list(path, images, classes, first=0):
    path.parent.mkdir(exist_ok=True)
    numbers = {name: number for number, name in enumerate(classes, first)}
    path.write_text("".join(f"{image} {numbers[image.split('/')[1]]}\n" for image in images))


def census(dataset):
    """How many images each (domain, class name) has."""
    labelling = dataset.labelling
    names = [labelling.vocabulary.names[label] for label in labelling.labels]
    return Counter(zip(labelling.domains.tolist(), names, strict=True))


def each(count, domains, classes):
    return dict.fromkeys(product(domains, classes), count)


def test_plain_class_folders_are_one_domain(tmp_path):
    touch(tmp_path / "pets", ["cat", "train"], ["1.jpg", "2.PNG", "notes.txt", ".hidden.jpg"])
    assert census(Dataset.open(tmp_path / "pets")) == each(2, ["pets"], ["cat", "train"])


@pytest.mark.parametrize("wrapper", [".", "kfold", "images", "PACS/kfold"])
def test_pacs_folders(tmp_path, wrapper):
    touch(tmp_path / wrapper, PACS, ANIMALS, ["1.jpg"])
    dataset = Dataset.open(tmp_path)
    assert (dataset.name, census(dataset)) == ("PACS", each(1, PACS, ANIMALS))
    assert "part of PACS" in dataset.labelling.notes[0]


def test_pacs_lists_name_each_image_once(tmp_path):
    for domain in PACS:
        train = touch(tmp_path / "images", [domain], ANIMALS, ["1.jpg", "2.jpg"])
        crossval = touch(tmp_path / "images", [domain], ANIMALS, ["3.jpg"])
        for split, images in {
            "train": train,
            "crossval": crossval,
            "test": train + crossval,
        }.items():
            write_list(tmp_path / "splits" / f"{domain}_{split}_kfold.txt", images, ANIMALS, 1)
    for split, count in {"all": 3, "train": 2, "val": 1, "test": 3}.items():
        assert census(Dataset.open(tmp_path, split=split)) == each(count, PACS, ANIMALS)


def test_vlcs_with_numbered_classes_and_splits(tmp_path):
    domains = ["CALTECH", "LABELME", "PASCAL", "SUN"]
    touch(tmp_path, domains, ["train", "crossval", "test", "full"], "01234", ["1.jpg"])
    dataset = Dataset.open(tmp_path)
    assert (dataset.name, census(dataset)) == ("VLCS", each(3, domains, VLCS_CLASSES))
    assert census(Dataset.open(tmp_path, split="test")) == each(1, domains, VLCS_CLASSES)
    assert census(Dataset.open(tmp_path / "SUN" / "full")) == each(1, ["SUN"], VLCS_CLASSES)
    labelling = dataset.labelling
    folders = [int(dataset.images[row].split("/")[-2]) for row in labelling.rows]
    assert labelling.labels.tolist() == folders
    assert labelling.vocabulary.names == VLCS_CLASSES


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("VLCS", [["Caltech101", "LabelMe", "SUN09", "VOC2007"], VLCS_CLASSES]),
        ("OfficeHome", [["Art", "Clipart", "Product", "Real World"], range(65)]),
        ("OfficeHome", [["art", "clipart", "product", "real_world"], ["train", "val"], range(65)]),
        ("DomainNet", [DOMAIN_NET, range(345)]),
        ("data", [["art", "clipart", "product"], range(65)]),
    ],
)
def test_benchmarks_are_recognised(tmp_path, name, levels):
    *above, classes = levels
    images = touch(tmp_path / "data", *above, [f"Class_{c}" for c in classes], ["1.jpg"])
    dataset = Dataset.open(tmp_path / "data")
    assert (dataset.name, len(dataset.labelling.rows)) == (name, len(images))
    assert set(dataset.labelling.domains) == set(above[0])


@pytest.mark.parametrize("lists", [".", "splits"])
def test_domain_net_lists(tmp_path, lists):
    classes, domains = ["The_Eiffel_Tower", "t-shirt", "train"], ["clipart", "real"]
    for domain in domains:
        touch(tmp_path, [domain], classes, ["unlisted.jpg"])
        for split, files in {"train": ["1.jpg", "a b.jpg"], "test": ["3.jpg"]}.items():
            images = touch(tmp_path, [domain], classes, files)
            write_list(tmp_path / lists / f"{domain}_{split}.txt", images, classes)
    write_list(tmp_path / lists / "sketch_test.txt", ["sketch/train/1.jpg"], classes)
    dataset = Dataset.open(tmp_path)
    assert census(dataset) == each(3, domains, classes)
    assert "No images were found for 'sketch_test.txt'." in dataset.labelling.notes
    assert census(Dataset.open(tmp_path, split="test")) == each(1, domains, classes)
    assert census(Dataset.open(tmp_path / lists / "real_train.txt")) == each(2, ["real"], classes)


def test_spellings_of_one_class_are_joined(tmp_path):
    touch(tmp_path, ["a"], ["Alarm_Clock", "Bed"], ["1.jpg"])
    touch(tmp_path, ["b"], ["alarm clock", "bed"], ["1.jpg"])
    assert census(Dataset.open(tmp_path)) == each(1, "ab", ["Alarm_Clock", "Bed"])


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        (["Hot_Dog", "owl"], ["owl", "cat", "hot dog"], [2, 0]),
        (["n01", "n02"], Vocabulary(["crane", "crane"], ["n02", "n01"]), [1, 0]),
        (["0", "1", "2"], ["cat", "dog", "owl"], [0, 1, 2]),
        (["1", "2", "3"], ["cat", "dog", "owl"], [0, 1, 2]),
        (["0", "1"], ["1", "0"], [1, 0]),
        (["owl"], ["cat", "owl", "owl"], [1]),
    ],
)
def test_folders_find_their_labels(tmp_path, folders, labels, expected):
    touch(tmp_path, folders, ["1.jpg"])
    assert Dataset.open(tmp_path, labels).labelling.labels.tolist() == expected


def test_numbers_that_could_start_at_0_or_1_are_not_guessed(tmp_path):
    touch(tmp_path, "12", ["1.jpg"])
    assert "--labels" in Dataset.open(tmp_path).labelling.notes[0]
    with pytest.raises(PreferError, match="not among the labels: '1', '2'"):
        Dataset.open(tmp_path, ["cat", "dog", "owl"])


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        ({}, "all", "no images"),
        ({"1.jpg": ""}, "all", "one class"),
        ({"cat/1.jpg": "", "ink/dog/1.jpg": ""}, "all", "different depths"),
        ({"cat/1.jpg": "", "dog/1.jpg": ""}, "test", "no test split"),
        ({"real_test.txt": "real/cat/1.jpg"}, "all", "line 1: expected"),
        ({"real_test.txt": "real/1.jpg 0\nreal/2.jpg 1"}, "all", "line 2: real holds several"),
        ({"real_test.txt": "real/cat/1.jpg 0"}, "all", "cannot find the images"),
    ],
)
def test_mistakes(tmp_path, files, split, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(PreferError, match=message):
        Dataset.open(tmp_path, split=split)
