"""The job that the product exists for, with real weights: the kernels against PyTorch."""

import json
from importlib.resources import files

import open_clip
import pytest

from prefer_fast.ops import resolve_backend
from tests.conftest import SHARED_DATA
from tests.ops.support import COMPILED, DEVICE, NUMBA

PHOTOGRAPHS = {"chelsea.png": "tabby cat", "coffee.png": "espresso"}


def inputs(folder, whole):
    """DomainNet's labels and PACS's pictures, or stand-ins that every checkout has."""
    if SHARED_DATA.is_dir():
        labels = (SHARED_DATA / "labels/domainnet_345.txt").read_text().splitlines()
        paths = sorted(SHARED_DATA.glob("images/PACS/*/*/*"))
        truths = {path: path.parent.name for path in paths if path.parent.name in labels}
    else:
        labels = list(dict.fromkeys([*PHOTOGRAPHS.values(), *open_clip.IMAGENET_CLASSNAMES[600:]]))
        truths = {files("skimage") / "data" / name: truth for name, truth in PHOTOGRAPHS.items()}
    labels, paths = labels[:345], list(truths)
    if not whole:  # the interpreter gets a quicker part
        labels, paths = sorted({*truths.values(), *labels[:10]}), paths[-20:]
    (folder / "labels.txt").write_text("\n".join(labels))
    return folder / "labels.txt", {path: truths[path] for path in paths}


@pytest.mark.parametrize("kernels", ["triton", *["numba"] * NUMBA])
def test_the_kernels_give_pytorchs_labels_on_real_pictures(run, tmp_path, kernels):
    by_default = resolve_backend("auto", DEVICE) == kernels
    assert by_default or kernels == "triton"
    (labels, truths), answers = inputs(tmp_path, COMPILED or by_default), []
    for options in ([] if by_default else ["--backend", kernels], ["--backend", "torch"]):
        built = tmp_path / f"{len(answers)}.safetensors"
        assert run("build", labels, "-o", built, *options).status == 0
        result = run("classify", *truths, "--classifier", built, "--format=jsonl", *options)
        assert (result.status, result.err) == (0, "")
        answers.append([json.loads(line)["labels"][0] for line in result.out.splitlines()])
    assert answers[0] == answers[1]
    right = sum(map(str.__eq__, answers[0], truths.values()))
    assert right >= 0.75 * len(truths)
