"""Streams, shards and tables give the answers of a folder. Other libraries write the files."""

import io
import json
import shutil
import sys
import tarfile
import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from PIL import Image, ImageSequence

import prefer_fast as pf
from prefer_fast import limits
from prefer_fast.jobs import running
from prefer_fast.jobs.classify import classify_files
from prefer_fast.jobs.embed import embed_files
from tests.engine.conftest import tiny_clip


@pytest.fixture(scope="module")
def files(pictures):
    return pf.find_images(pictures)


@pytest.fixture(scope="module")
def expected(classifier, pictures):
    return classifier.predict(pictures, 3)


@pytest.fixture(scope="module")
def stored(tmp_path_factory, files, encoder):
    """The pictures in every kind of container."""
    folder = tmp_path_factory.mktemp("stored")
    (folder / "shards").mkdir()
    with webdataset.ShardWriter(str(folder / "shards/%05d.tar"), maxcount=70, verbose=0) as shards:
        for file in files:
            shards.write({"__key__": file.stem, "png": file.read_bytes(), "json": {}, "txt": "hi"})
    pq.write_table(pa.table({"caption": ["hi"]}), folder / "shards/00000.parquet")
    shutil.make_archive(folder / "all", "gztar", files[0].parent)
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.writestr("__MACOSX/._000.png", "not a picture")
        for file in files:
            archive.write(file, f"a/{file.name}")
    with zipfile.ZipFile(folder / "texts.zip", "w") as archive:
        archive.writestr("notes.txt", "hi")
    records = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    table = datasets.Dataset.from_dict({"image": records, "id": range(1000, 1100)})
    table.cast_column("image", datasets.Image()).to_parquet(
        folder / "images.parquet", batch_size=45
    )
    rows = encoder.embed_images(files).embeddings.numpy()
    table = datasets.Dataset.from_dict({"path": list(map(str, files)), "vector": rows.tolist()})
    table.to_parquet(folder / "vectors.parquet", batch_size=45)
    table.remove_columns("vector").to_parquet(folder / "paths.parquet")
    np.save(folder / "first.npy", rows[:30])
    np.savez(folder / "second.npz", rows[30:])
    (folder / "list.txt").write_text("\ufeff" + "".join(f'"{file}" \r\n' for file in files))
    return folder


@pytest.fixture
def classify(run, saved, stored, monkeypatch):
    monkeypatch.chdir(stored)

    def classify(*arguments):
        result = run(
            "classify",
            *arguments,
            "--classifier",
            saved,
            "-k3",
            "--precision=float32",
            "--format=json",
        )
        assert result.status < 2, result.err
        return json.loads(result.out)

    return classify


def assert_same(rows, expected):
    assert [row.get("labels") or [] for row in rows] == expected.labels
    assert [bool(row.get("error")) for row in rows] == list(map(bool, expected.errors))
    for row, single in zip(rows, expected, strict=True):
        assert (row.get("probabilities") or []) == pytest.approx(single.probabilities, abs=2e-3)


@pytest.mark.parametrize(
    ("arguments", "last"),
    [
        ("shards", ["shards/00001.tar#099.png", "shards/00001.tar", "099"]),
        ("all.tar.gz", ["all.tar.gz#./099.png", "all.tar.gz", "./099"]),
        ("all.zip", ["all.zip#a/099.png", "all.zip", "a/099.png"]),
        ("images.parquet --key-column id", ["images.parquet#99", "images.parquet", 1099]),
        ("vectors.parquet", ["vectors.parquet#99", "vectors.parquet", 99]),
        ("vectors.parquet --column path", ["099.png", "vectors.parquet", 99]),
        ("paths.parquet", ["099.png", "paths.parquet", 99]),
        ("first.npy second.npz", ["second.npz#69", None, None]),
        ("--paths list.txt", ["099.png", None, None]),
        ("-", ["099.png", None, None]),
    ],
)
def test_every_route_gives_the_folders_answers(
    classify, expected, files, monkeypatch, arguments, last
):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n".join(map(bytes, files)))))
    rows = classify(*arguments.split())
    assert_same(rows, expected)
    assert rows[-1]["path"].endswith(last[0])
    assert [rows[-1].get("shard"), rows[-1].get("key")] == last[1:]


@pytest.mark.parametrize("suffix", [".parquet", ".npz"])
def test_embedding_a_shard_then_classifying_that(
    classify, classifier, stored, expected, tmp_path, suffix
):
    embeddings, results = tmp_path / f"e{suffix}", tmp_path / "out.parquet"
    report = embed_files(stored / "shards", embeddings, classifier.encoder)
    assert (report.images, report.failed) == (100, 1)
    classify_files(embeddings, classifier, results, k=3, scores=True)
    rows = pq.read_table(results).to_pylist()
    assert_same(rows, expected)
    assert rows[40]["error"].startswith(f"cannot read {stored}/shards/00000.tar#040.png")
    assert rows[0]["scores"] == pytest.approx(expected[0].scores, abs=1e-4)
    assert rows[99].get("key") == ("099" if suffix == ".parquet" else None)
    other = pf.Classifier.build(["cat", "dog"], tiny_clip(seed=1))
    with pytest.raises(pf.PreferError, match="was made by"):
        classify_files(embeddings, other, results)


@pytest.mark.parametrize("name", ["first.npy", "vectors.parquet"])
def test_embed_refuses_embeddings_among_its_pictures(encoder, stored, tmp_path, name):
    with pytest.raises(pf.PreferError, match="already holds embeddings"):
        embed_files([stored / "all.zip", stored / name], tmp_path / "e.npz", encoder)


def test_a_shard_cut_anywhere_says_so_and_the_run_goes_on(classify, stored, tmp_path):
    whole = (stored / "shards/00001.tar").read_bytes()
    with tarfile.open(stored / "shards/00001.tar") as archive:
        third = archive.getmember("072.png")
    cuts = [0, 100, third.offset, third.offset + 100, third.offset_data - 1, third.offset_data + 9]
    for cut in cuts:
        (tmp_path / f"{cut:09}.tar").write_bytes(whole[:cut])
    rows = classify(tmp_path, "shards/00001.tar")
    for cut in cuts:
        own = [row for row in rows if row["shard"].endswith(f"{cut:09}.tar")]
        assert [row["key"] for row in own if "labels" in row] == ["070", "071"] * (cut > 100)
        assert "cut short or damaged" in own[-1]["error"]
    assert all("labels" in row for row in rows[-30:])


def test_damage_inside_a_container_costs_only_what_it_touches(
    classify, stored, tmp_path, monkeypatch
):
    def damaged(name, at):
        data = bytearray((stored / name).read_bytes())
        data[at : at + 40] = b"\xff" * 40
        (copy := tmp_path / name.replace("/", "-")).write_bytes(data)
        return ["error" in row for row in classify(copy)]

    with tarfile.open(stored / "shards/00001.tar") as archive:
        header = archive.getmember("072.png").offset_data - 512
    assert damaged("shards/00001.tar", header) == [False] * 2 + [True] + [False] * 27
    with zipfile.ZipFile(stored / "all.zip") as archive:
        assert np.flatnonzero(
            damaged("all.zip", archive.getinfo("a/007.png").header_offset + 99)
        ).tolist() == [7, 40]
    group = pq.read_metadata(stored / "images.parquet").row_group(1).column(0)
    failed = damaged("images.parquet", group.dictionary_page_offset or group.data_page_offset)
    assert np.flatnonzero(failed).tolist() == [40, *range(45, 90)]
    for name in ("all.zip", "images.parquet"):
        (tmp_path / name).write_bytes((stored / name).read_bytes()[:-99])
        assert "cut short" in classify(tmp_path / name)[0]["error"]
    monkeypatch.setattr(limits, "MAX_MEMBER_BYTES", 10)
    for name in ("all.zip", "all.tar.gz", "images.parquet"):
        assert "over the limit of 10 bytes" in classify(name)[0]["error"]


def test_gaps_in_a_table_get_error_rows(classify, tmp_path):
    pq.write_table(pa.table({"e": [[1.0] * 48, None, [1.0], [None] * 48]}), tmp_path / "e.parquet")
    pq.write_table(pa.table({"jpg": [None, b"", b"text"]}), tmp_path / "i.parquet")
    rows = classify(tmp_path / "e.parquet", tmp_path / "i.parquet", "all.zip")
    assert ["error" in row for row in rows[:8]] == [False] + [True] * 6 + [False]
    assert rows[1]["key"] == "1"


def test_a_killed_shard_job_resumes(classifier, stored, tmp_path, monkeypatch):
    output, embed, seen = tmp_path / "out.csv", running.Job._embed, []

    def counted(job, steps):
        for embedded in embed(job, steps):
            seen.append(len(embedded[0].origins))
            if len(seen) == 3:
                raise KeyboardInterrupt
            yield embedded

    classify_files(stored / "shards", classifier, tmp_path / "whole.csv")
    monkeypatch.setattr(running.Job, "_embed", counted)
    with pytest.raises(KeyboardInterrupt):
        classify_files(stored / "shards", classifier, output)
    assert not output.exists()
    classify_files(stored / "shards", classifier, output)
    assert seen == [32, 32, 6, 6, 30]
    assert output.read_text() == (tmp_path / "whole.csv").read_text()
    assert output.read_text().startswith("path,shard,key,label_1,")
    assert not (tmp_path / "out.csv.resume").exists()


def test_a_page_shows_a_shards_pictures(classifier, stored, tmp_path):
    classify_files(stored / "shards/00001.tar", classifier, tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") == 30


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("images.parquet --column picture", "no column 'picture', only 'image', 'id'"),
        ("images.parquet --column id", "holds no images"),
        ("images.parquet --key-column uid", "no column 'uid'"),
        ("images.parquet --id-column id", "--key-column"),
        ("shards/00000.parquet", "give it as --column"),
        ("all.zip --column image", "Parquet input, which is missing"),
        ("list.txt", "--paths"),
        ("texts.zip", "no images in the archives"),
        ("--paths all.zip", "not UTF-8"),
        ("all.zip --format parquet", "give a file"),
        ("all.zip -o images.parquet", "another program's table"),
    ],
)
def test_mistakes(run, saved, stored, monkeypatch, arguments, cause):
    monkeypatch.chdir(stored)
    result = run("classify", *arguments.split(), "--classifier", saved)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_a_generator_is_read_two_batches_ahead(classifier, files):
    taken = []
    stream = (taken.append(file) or file for _ in range(99) for file in files)
    batches = classifier.predict_batches(stream, batch_size=3)
    assert taken == []
    for count in range(1, 4):
        assert len(next(batches)) == 3
        assert len(taken) <= 3 * count + 6


def test_bytes_files_and_records(classifier, files, expected, stored):
    def closing():
        for file in files:
            with file.open("rb") as stream:
                yield stream

    table = datasets.Dataset.from_dict(pq.read_table(stored / "images.parquet").to_pydict())
    by_path = [{"bytes": None, "path": str(file)} for file in files]
    for images in ((file.read_bytes() for file in files), closing(), table["image"], by_path):
        assert classifier.predict(images, 3).labels == expected.labels
    for one in (files[0].read_bytes(), io.BytesIO(files[0].read_bytes()), by_path[0]):
        assert classifier.predict(one, 3).labels == expected.labels[:1]
    with files[0].open() as text:
        errors = classifier.predict([text, {"image": 1}]).errors
    assert ["must be binary" in errors[0], "bytes or a path" in errors[1]] == [True, True]


def test_a_generator_may_reuse_its_buffer(classifier, files):
    frames = [Image.open(file) for file in files[:20]]
    frames[0].save(film := io.BytesIO(), "TIFF", save_all=True, append_images=frames[1:])

    def overwritten():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for stream in (overwritten(), ImageSequence.Iterator(Image.open(film))):
        assert torch.equal(classifier.predict(stream).logits, classifier.predict(frames).logits)
