import csv
import json
import os
import re
import subprocess
import sys
import tarfile
from unittest.mock import Mock

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file

import prefer_fast as pf
from prefer_fast.errors import is_out_of_memory
from prefer_fast.runtime import checkpoints
from prefer_fast.runtime.distributed import World
from tests.engine.conftest import ANIMALS, many_labels, save_model, tiny_clip


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def write_labels(path, labels):
    path.write_text("\n".join(labels))
    return path


def test_build_then_classify_equals_the_python_api(run, model_folder, pictures, tmp_path):
    labels, built = write_labels(tmp_path / "labels.txt", ANIMALS), tmp_path / "c.safetensors"
    options = "--model", model_folder, "--keep", "50%"
    assert run("build", labels, "-o", built, *options).status == 0
    assert sorted(tmp_path.iterdir()) == [built, labels]
    result = run("classify", pictures, "--classifier", built, "--format", "jsonl", "--top-k", 2)
    assert (result.status, result.err) == (1, "1 of 100 images failed\n")
    rows = records(result.out)
    expected = pf.Classifier.build(ANIMALS, model_folder, keep=24).predict(pictures, k=2)
    assert [row["path"] for row in rows] == sorted(map(str, pictures.iterdir()))
    assert [row.get("labels", []) for row in rows] == expected.labels
    assert rows[0]["probabilities"] == pytest.approx(expected.probabilities[0].tolist())
    assert sorted(rows[40]) == ["error", "path"]
    direct = run("classify", pictures, "--labels", labels, *options, "--format", "jsonl", "-k", 2)
    assert direct.out == result.out


def test_repeated_names_are_told_apart_in_the_output(run, model_folder, pictures, tmp_path):
    labels, output = write_labels(tmp_path / "l.txt", ["crane", "crane"]), tmp_path / "out.csv"
    run("classify", pictures / "000.png", "--labels", labels, "--model", model_folder, "-o", output)
    (row,) = csv.DictReader(output.read_text().splitlines())
    assert (row["id_1"], row["id_2"], row["probability_1"]) == ("0", "1", "0.5")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_stored_embeddings_classify_as_their_images(run, saved, model_folder, pictures, suffix):
    stored = saved.with_name(f"embeddings{suffix}")
    assert run("embed", pictures, "-o", stored, "--model", model_folder).status == 1
    expected, found = (
        records(run("classify", source, "--classifier", saved, "--format", "jsonl").out)
        for source in (pictures, stored)
    )
    assert [row.get("labels") for row in found] == [row.get("labels") for row in expected]
    paths = [f"{stored}#{n}" if suffix == ".npy" else row["path"] for n, row in enumerate(expected)]
    assert [row["path"] for row in found] == paths
    assert suffix == ".npy" or found[40] == expected[40]
    read = {".npy": np.load, ".npz": lambda p: np.load(p)["embeddings"]}
    assert read.get(suffix, lambda p: load_file(p)["embeddings"])(stored).shape == (100, 48)


def test_other_programs_embeddings_are_read(run, classifier, saved, tmp_path):
    values = torch.randn(5000, 48, generator=torch.Generator().manual_seed(0)).bfloat16()
    array = values.float().numpy()
    np.save(tmp_path / "a.npy", np.asfortranarray(array.astype(">f8")))
    np.savez_compressed(tmp_path / "b.npz", embeddings=array, notes="made on Monday")
    save_file({"features": values}, tmp_path / "c.safetensors")
    expected = classifier.predict_embeddings(array, k=1).labels
    for name in ("a.npy", "b.npz", "c.safetensors"):
        result = run(
            "classify", tmp_path / name, "--classifier", saved, "--format", "jsonl", "-k", 1
        )
        assert [row["labels"] for row in records(result.out)] == expected


def test_another_models_embeddings_are_refused(run, saved, pictures, tmp_path):
    other = save_model(tmp_path / "other", seed=0)
    weights = tiny_clip().state_dict()
    weights["visual.proj"][-1] *= 2
    save_file(weights, other / "open_clip_model.safetensors")
    run("embed", pictures / "000.png", "-o", tmp_path / "e.npz", "--model", other)
    result = run("classify", tmp_path / "e.npz", "--classifier", saved)
    assert (result.status, result.out) == (2, "")
    assert "was made by" in result.err


def test_edit_keeps_removes_and_adds(run, saved, tmp_path):
    changes = {"only": ["horse", "dog", "house"], "remove": ["house"], "add": ["cat"]}
    flags = [f"--{n}={write_labels(tmp_path / n, labels)}" for n, labels in changes.items()]
    assert run("edit", saved, "-o", saved, *flags).status == 0
    assert pf.Classifier.load(saved).labels == ["horse", "dog", "cat"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("classify --classifier SAVED", "give some images"),
        ("classify PICTURES", "either --classifier"),
        ("classify PICTURES --classifier SAVED --top-k 0", "--top-k"),
        ("classify PICTURES --classifier SAVED --keep 3", "go with --labels"),
        ("classify PICTURES --classifier SAVED -o SAVED", "also an input"),
        ("classify PICTURES --classifier labels.txt", "not a prefer-fast classifier"),
        ("classify PICTURES --classifier SAVED --device tpu", "unknown device"),
        ("classify nowhere --classifier SAVED", "cannot read nowhere"),
        ("classify wide.npy --classifier SAVED", "has 64 channels"),
        ("classify wide.npy PICTURES --classifier SAVED", "channels"),
        ("classify pickled.npy --classifier SAVED", "cannot read embeddings"),
        ("classify cut.npz --classifier SAVED", "cannot read embeddings"),
        ("classify torch.npz --classifier SAVED", "no array named embeddings"),
        ("classify whole_numbers.npz --classifier SAVED", "whole_numbers.npz: .* floating-point"),
        ("classify garbled.npz --classifier SAVED", "cannot read embeddings"),
        ("classify two.npz --classifier SAVED", "no array named embeddings"),
        ("classify . --classifier SAVED -o photo.png", "is a picture"),
        ("classify PICTURES --classifier SAVED -o photo.png", "is a picture"),
        ("classify PICTURES --classifier SAVED -o link", "is a picture"),
        (
            "classify PICTURES --classifier SAVED -o out.xlsx",
            "table, csv, json, jsonl, parquet, html",
        ),
        ("classify PICTURES --classifier SAVED -o shard.tgz", "is an archive"),
        ("build labels.txt -o shard.tar.xz", "is an archive"),
        ("build labels.txt -o model.safetensors", "part of a model"),
        ("embed PICTURES -o SAVED", "is a classifier"),
        ("build labels.txt -o two.npz", "is a file of embeddings"),
        ("build labels.txt -o model.pt", "part of a model"),
        ("embed PICTURES -o model.safetensors", "part of a model"),
        ("edit SAVED --only labels.txt -o model.safetensors", "part of a model"),
        ("build labels.txt -o labels.txt", "also an input"),
        ("build labels.txt -o nowhere/c", "no folder"),
        ("build labels.txt -o c --keep half", "--keep takes"),
        ("build labels.txt -o c --model nonsense", "unknown model"),
        ("build labels.txt -o c --method ensemble --keep 3", "does not apply"),
        ("embed PICTURES -o e.txt", "must end in"),
        ("edit SAVED -o c", "at least one"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(
    run, saved, pictures, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    write_labels(tmp_path / "labels.txt", ANIMALS)
    np.save("wide.npy", np.ones((2, 64)))
    np.save("pickled.npy", np.array([{}]))
    torch.save({}, "torch.npz")
    np.savez("whole_numbers.npz", np.ones((2, 48), int))
    np.savez_compressed("garbled.npz", np.arange(4800.0).reshape(-1, 48))
    with (tmp_path / "garbled.npz").open("r+b") as garbled:
        garbled.seek(70)
        garbled.write(bytes(50))
    np.savez("two.npz", a=np.ones(3), b=np.ones(3))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "two.npz").read_bytes()[:100])
    (tmp_path / "photo.png").write_bytes((pictures / "000.png").read_bytes())
    (tmp_path / "link").symlink_to("photo.png")
    save_file({"weight": torch.ones(1)}, "model.safetensors")
    torch.save({}, "model.pt")
    for name, mode in ("shard.tgz", "w:gz"), ("shard.tar.xz", "w:xz"):
        with tarfile.open(name, mode) as shard:
            shard.add("photo.png")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run(*({"SAVED": saved, "PICTURES": pictures}.get(a, a) for a in arguments.split()))
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert re.search(cause, result.err)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", ["build", "classify", "embed"])
def test_an_interrupted_job_resumes_to_the_same_bytes(
    run, saved, model_folder, pictures, tmp_path, monkeypatch, command
):
    labels = write_labels(tmp_path / "labels.txt", many_labels(600))
    arguments, output, steps = {
        "build": ([labels, "--model", model_folder], tmp_path / "out.safetensors", 3),
        "classify": ([pictures, "--classifier", saved], tmp_path / "out.jsonl", 4),
        "embed": ([pictures, "--model", model_folder], tmp_path / "out.npy", 4),
    }[command]
    arguments = command, *arguments, "-o", output, "--device", "cpu"
    run(*arguments)
    expected = output.read_bytes()
    output.write_bytes(b"an earlier result")
    written, write = [], checkpoints.write_record

    def write_then_stop(path, *rest):
        write(path, *rest)
        written.append(path)
        if len(written) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "write_record", write_then_stop)
    assert run(*arguments).status == 130
    assert output.read_bytes() == b"an earlier result"
    run(*arguments)
    assert output.read_bytes() == expected
    assert len(written) == steps
    assert not list(tmp_path.glob("*.resume"))


def test_a_damaged_step_is_computed_again(encoder, tmp_path):
    expected = pf.Classifier.build(many_labels(600), encoder, checkpoints=tmp_path).matrix()
    steps = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, size in zip(steps, (0, 500), strict=False):
        path.write_bytes(steps[path][:size])
    resumed = pf.Classifier.build(many_labels(600), encoder, checkpoints=tmp_path)
    assert torch.equal(resumed.matrix(), expected)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == steps


def test_a_passing_lack_of_memory_is_not_a_pictures_result(run, saved, pictures, monkeypatch):
    arguments = "classify", pictures / "000.png", "--classifier", saved, "-o", f"{saved}.csv"
    with monkeypatch.context() as exhausted:
        exhausted.setattr("prefer_fast.images.decode._decode", Mock(side_effect=MemoryError))
        assert "out of memory" in run(*arguments).err
    assert run(*arguments).status == 0


def test_a_second_run_on_one_output_is_refused_and_leaves_the_first_alone(run, saved, pictures):
    output = saved.with_name("out.csv")
    with checkpoints.resume_folder(output, World()) as folder:
        (folder / "first.step").touch()
        result = run("classify", pictures, "--classifier", saved, "-o", output)
        assert (result.status, result.err) == (2, f"error: another run is writing {output}\n")
        assert (folder / "first.step").exists()


def test_checkpoints_serve_only_the_job_that_made_them(encoder, tmp_path):
    labels = many_labels(300)
    pf.Classifier.build(labels, encoder, checkpoints=tmp_path)
    for changed, options in ((["cat", *labels[1:]], {}), (labels, {"method": "paper"})):
        resumed = pf.Classifier.build(changed, encoder, checkpoints=tmp_path, **options)
        assert torch.equal(resumed.matrix(), resumed.build(changed, encoder, **options).matrix())


def test_checkpoints_do_not_outlive_a_change_to_any_weight(tmp_path):
    labels, model = many_labels(300), tiny_clip()
    pf.Classifier.build(labels, model, checkpoints=tmp_path)
    model.ln_final.bias += 0.5
    resumed = pf.Classifier.build(labels, model, checkpoints=tmp_path)
    assert torch.equal(resumed.matrix(), pf.Classifier.build(labels, model).matrix())


def test_checkpoints_do_not_outlive_a_change_of_tokenizer(tmp_path):
    labels = [label.upper() for label in many_labels(300)]
    pf.Classifier.build(labels, tiny_clip(), templates=["a {}"] * 30, checkpoints=tmp_path)
    steps = len(list(tmp_path.iterdir()))
    tokenizer = open_clip.SimpleTokenizer(clean="whitespace")
    cased = pf.Encoder(tiny_clip(), tokenizer=tokenizer, device="cpu")
    pf.Classifier.build(labels, cased, templates=["a {}"] * 30, checkpoints=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2 * steps


def test_a_redirected_descriptor_is_written_to_and_not_replaced(run, saved, pictures, tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("a") as log:
        run(
            "classify", pictures / "000.png", "--classifier", saved, "-o", f"/dev/fd/{log.fileno()}"
        )
        log.write("later\n")
    earlier, row, later = (tmp_path / "log").read_text().splitlines()
    assert (earlier, later) == ("earlier", "later")
    assert "000.png" in row


def test_a_closed_pipe_ends_quietly_and_embeddings_need_no_open_clip(saved, tmp_path):
    np.save(tmp_path / "many.npy", np.ones((20_000, 48), np.float32))
    blocked = "import sys; sys.modules['open_clip'] = None; import prefer_fast.__main__"
    command = [sys.executable, "-c", blocked, "classify", tmp_path / "many.npy"]
    with subprocess.Popen(
        [*command, "--classifier", saved], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert b"many.npy#0" in process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", os.EX_OK)


@pytest.mark.parametrize(
    ("error", "is_memory"),
    [
        (MemoryError(), True),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("out of resource: shared memory, Required: 131072"), False),
        (RuntimeError("unsupported memory format Preserve"), False),
    ],
    ids=repr,
)
def test_only_a_failed_allocation_is_called_out_of_memory(
    run, saved, monkeypatch, error, is_memory
):
    monkeypatch.setattr(pf.Classifier, "load", Mock(side_effect=error))
    arguments = "edit", saved, "-o", saved, "--only", "labels.txt"
    if is_memory:
        result = run(*arguments)
        assert (result.status, result.err[:21]) == (2, "error: out of memory:")
    else:
        with pytest.raises(RuntimeError, match=str(error)):
            run(*arguments)


def test_the_hosts_own_allocator_is_understood():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 60, dtype=torch.uint8, device="cpu")
    assert is_out_of_memory(refusal.value)
