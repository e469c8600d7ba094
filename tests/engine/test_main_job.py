"""The job that the product exists for, with real weights: the kernels against PyTorch."""

import json
from importlib.resources import files

import open_clip

from tests.conftest import SHARED_DATA
from tests.ops.support import COMPILED

PHOTOGRAPHS = {"chelsea.png": "tabby cat", "coffee.png": "espresso"}


def inputs(folder):
    """DomainNet's labels and PACS's pictures, or stand-ins that every checkout has."""
    if SHARED_DATA.is_dir():
        labels = (SHARED_DATA / "labels/domainnet_345.txt").read_text().splitlines()
        paths = sorted(SHARED_DATA.glob("images/PACS/*/*/*"))
        truths = {path: path.parent.name for path in paths if path.parent.name in labels}
    else:
        labels = list(dict.fromkeys([*PHOTOGRAPHS.values(), *open_clip.IMAGENET_CLASSNAMES[600:]]))
        truths = {files("skimage") / "data" / name: truth for name, truth in PHOTOGRAPHS.items()}
    labels, paths = labels[:345], list(truths)
    if not COMPILED:  # the interpreter gets a quicker part
        labels, paths = sorted({*truths.values(), *labels[:10]}), paths[-20:]
    (folder / "labels.txt").write_text("\n".join(labels))
    return folder / "labels.txt", {path: truths[path] for path in paths}


def test_the_kernels_give_pytorchs_labels_on_real_pictures(run, tmp_path):
    (labels, truths), answers = inputs(tmp_path), {}
    for backend in ("triton", "torch"):
        built = tmp_path / f"{backend}.safetensors"
        assert run("build", labels, "-o", built, "--backend", backend).status == 0
        result = run(
            "classify", *truths, "--classifier", built, "--format=jsonl", "--backend", backend
        )
        assert (result.status, result.err) == (0, "")
        answers[backend] = [json.loads(line)["labels"][0] for line in result.out.splitlines()]
    assert answers["triton"] == answers["torch"]
    right = sum(map(str.__eq__, answers["triton"], truths.values()))
    assert right >= 0.75 * len(truths)
