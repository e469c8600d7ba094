"""Two real processes, joined by gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
import tarfile
from itertools import product

import numpy as np
import pytest
import torch

import prefer_fast as pf
from prefer_fast.runtime.checkpoints import resume_folder
from prefer_fast.runtime.devices import own_cores
from prefer_fast.runtime.distributed import World
from tests.engine.conftest import many_labels

# Importing takes longer than the work, so each rank runs several commands.
COMMANDS = """
import json, sys
from prefer_fast.cli import main
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as stop:
        assert stop.code in (None, 1), stop.code
"""
KILLED_AFTER_A_STEP = """
import atexit, os, signal, sys, weakref
import torch.distributed as dist
new_group, alive = dist.new_group, weakref.WeakSet()
dist.new_group = lambda **options: alive.add(group := new_group(**options)) or group
atexit.register(lambda: print(f"groups left: {len(alive)}", file=sys.stderr))
from prefer_fast.runtime import checkpoints
write, seen = checkpoints.write_record, []
def write_or_die(*arguments):
    if seen and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    seen.append(write(*arguments))
checkpoints.write_record = write_or_die
import prefer_fast.__main__
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_two_ranks_give_one_processs_results(run, model_folder, pictures, tmp_path):
    labels = [f"{name.split()[0]} > {name}" for name in many_labels(599) + many_labels(1)]
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    files, shards = pf.find_images(pictures), [tmp_path / f"{n}.tar" for n in range(4)]
    for shard, some in zip(shards, (files[:5], files[5:80], [], files[80:]), strict=True):
        with tarfile.open(shard, "w") as archive:
            for file in some:
                archive.add(file, file.name)
    questions = {"top": [], "level": ["--level=1", "--scores"], "sure": ["--confidence=0.1"]}

    def commands(folder):
        folder.mkdir()
        classify = "classify", pictures, *shards, "--classifier", folder / "c", "-k400", "-o"
        return [
            [*map(str, arguments), "--device=cpu", "--precision=float32"]
            for arguments in (
                ("build", tmp_path / "labels.txt", "-o", folder / "c", "--model", model_folder),
                *(
                    (*classify, folder / f"{name}-{split}.jsonl", "--split", split, *options)
                    for name, options in questions.items()
                    for split in ("images", "classes")
                ),
                ("embed", *shards, "-o", folder / "e.npy", "--model", model_folder),
            )
        ]

    one, two = tmp_path / "one", tmp_path / "two"
    for arguments in commands(one):
        run(*arguments)
    (tmp_path / "commands.py").write_text(COMMANDS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [tmp_path / "commands.py", json.dumps(commands(two))]
    subprocess.run(torchrun + address + script, env=os.environ | LOOPBACK, check=True, timeout=300)

    assert sorted(path.name for path in two.iterdir()) == sorted(p.name for p in one.iterdir())
    matrices = (pf.Classifier.load(folder / "c").matrix() for folder in (one, two))
    torch.testing.assert_close(*matrices, atol=1e-4, rtol=0)
    np.testing.assert_allclose(np.load(two / "e.npy"), np.load(one / "e.npy"), atol=1e-5)
    for name, split in product(questions, ("images", "classes")):
        expected, found = (
            map(json.loads, path.read_text().splitlines())
            for path in (one / f"{name}-images.jsonl", two / f"{name}-{split}.jsonl")
        )
        for row, single in zip(found, expected, strict=True):
            assert (row["path"], row.get("error")) == (single["path"], single.get("error"))
            assert row.get("ids", [])[:3] == single.get("ids", [])[:3]
            probabilities = pytest.approx(single.get("probabilities", []), rel=1e-3)
            assert row.get("probabilities", []) == probabilities
            assert row.get("scores", []) == pytest.approx(single.get("scores", []), abs=1e-3)


def test_a_dead_rank_stops_the_job_and_the_next_run_resumes_it(run, model_folder, tmp_path):
    labels, output = many_labels(1100), tmp_path / "c"
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    build = [
        "build",
        tmp_path / "labels.txt",
        "-o",
        output,
        "--model",
        model_folder,
        "--device=cpu",
    ]
    # Started by hand, as on two machines, where no torchrun sees both ranks and stops them.
    world = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", **LOOPBACK}
    world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    leader, victim = (
        subprocess.Popen(
            [sys.executable, "-c", KILLED_AFTER_A_STEP, *build],
            env=os.environ | world | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    victim.communicate(timeout=200)
    message = leader.communicate(timeout=100)[1]
    assert (victim.returncode, leader.returncode) == (-9, 2), message
    assert "error: rank 0 lost another rank" in message
    assert "groups left: 0" in message  # a live group's threads abort an exit now and then
    assert not output.exists()
    assert len(list(tmp_path.glob("c.resume/*.step"))) == 3

    assert run(*build).status == 0
    expected = pf.Classifier.build(labels, model_folder, device="cpu").matrix()
    found = pf.Classifier.load(output, device="cpu").matrix()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        (None, "cuda:3"),
        ("cuda", "cuda:3"),
        (torch.device("cuda"), "cuda:3"),
        (torch.device("cuda", 0), "cuda:0"),
        ("cpu", "cpu"),
    ],
    ids=repr,
)
def test_each_rank_takes_its_own_gpu_unless_told_which(monkeypatch, asked, given):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert str(World(rank=11, size=16).device(asked)) == given


@pytest.mark.parametrize(
    ("allowed", "ranks", "share"), [(64, None, 64), (12, None, 12), (64, 8, 8), (2, 8, 1)]
)
def test_local_ranks_share_the_cores_that_they_may_use(monkeypatch, allowed, ranks, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)), raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert own_cores() == share


def test_ranks_that_were_given_different_labels_stop(encoder, monkeypatch):
    monkeypatch.setattr("prefer_fast.classifier.api.join_world", lambda _: World(rank=0, size=2))
    monkeypatch.setattr(World, "gather", lambda world, own: [own, "another rank's"])
    with pytest.raises(pf.PreferError, match="the ranks differ in their labels"):
        pf.Classifier.build(["dog", "cat"], encoder, distributed=True)


def test_only_rank_0_clears_the_steps(tmp_path, monkeypatch):
    """A rank that removed the folder would pull it from under one that is still listing it."""
    monkeypatch.setattr(World, "gather", lambda world, own: [own, own])
    for rank in (1, 0):
        with resume_folder(tmp_path / "out", World(rank, size=2)) as folder:
            (folder / "a.step").touch()
        assert folder.exists() == (rank == 1)
