"""The benchmark's own logic. Nothing here depends on how long anything takes."""

import json
from collections import defaultdict
from itertools import count
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import cases, contenders, inputs, results, targets, throughput, timing, tune
from benchmarks.cases import Case
from benchmarks.timing import Timing
from tests.ops.support import DEVICE, REAL_GPU, unit

SMALL = [
    "--classes=40",
    "--batches=3",
    "--channels=64",
    "--rounds=1",
    "--baselines",
    "eager",
    "product",
]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "ROUND_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "SPIN_SECONDS", 0)
    monkeypatch.setattr(timing, "MOST_COPIES", 2)
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(timing, "matrix_rate", lambda device, dtype: 1e9)
    monkeypatch.setitem(contenders.PIECE_ELEMENTS, DEVICE, 100)


def test_every_kind_of_case_is_checked_timed_and_written(tmp_path, capsys):
    axes = ["--operations", *cases.OPERATIONS, "--storages", *cases.STORAGES]
    axes += ["--routes", *cases.ROUTES]
    assert throughput.main([*SMALL, *axes, "--output", str(tmp_path)]) == 0
    assert ("No GPU" in capsys.readouterr().out) == (DEVICE == "cpu")
    written = json.loads((tmp_path / "throughput.json").read_text())
    assert written["machine"]["versions"]["torch"].startswith("2.")
    assert len(written["results"]) == 20
    for record in written["results"]:
        assert {"prefer", "eager"} <= set(record["wall_seconds"])
        assert bool(record["graph_seconds"]) == (DEVICE == "cuda")
    assert len(ElementTree.parse(tmp_path / "throughput.svg").findall("{*}rect")) == 20


@pytest.mark.parametrize(
    ("operation", "function", "spoil"),
    [
        ("topk", "masked_topk", lambda top: top._replace(indices=top.indices.flip(1))),
        ("topk", "masked_topk", lambda top: top._replace(probabilities=top.probabilities * 0.99)),
        ("logits", "masked_logits", lambda logits: logits.roll(1, 1)),
        ("paper", "select_channels", lambda chosen: chosen._replace(mask=chosen.mask.roll(1, 1))),
        ("stable", "select_channels", lambda chosen: chosen._replace(mask=chosen.mask | True)),
    ],
)
def test_a_wrong_answer_is_never_timed(monkeypatch, tmp_path, operation, function, spoil):
    honest = getattr(contenders.ops, function)
    monkeypatch.setattr(contenders.ops, function, lambda *a, **k: spoil(honest(*a, **k)))
    assert throughput.main([*SMALL, "--operations", operation, "--output", str(tmp_path)]) == 1
    assert not (tmp_path / "throughput.json").exists()


def test_a_baseline_that_fails_is_named_and_left_out(monkeypatch):
    monkeypatch.setattr(contenders, "linear", lambda images, weights: images @ weights)
    result = results.measure(Case("logits", 40, 3, 64), torch.device(DEVICE), 1, ["eager"])
    assert (list(result.wall), list(result.left_out)) == (["prefer"], ["eager"])


def test_a_baseline_that_fails_while_being_timed_spoils_only_its_own_cell(monkeypatch):
    calls = count(1)

    def product(images, weights):
        if next(calls) > 2:
            raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(contenders, "_product", product)
    result = results.measure(Case("topk", 40, 3, 64), torch.device(DEVICE), 1, ["eager", "product"])
    assert list(result.wall) == ["prefer", "eager"]
    assert result.left_out["product by wall clock"] == "no room"


@pytest.mark.skipif(not REAL_GPU, reason="needs a CUDA GPU")
def test_a_baseline_that_cannot_be_captured_keeps_its_wall_clock(monkeypatch):
    monkeypatch.setattr(contenders, "_product", lambda images, weights: images.sum().item())
    for _ in range(2):
        result = results.measure(Case("topk", 40, 3, 64), torch.device(DEVICE), 1, ["product"])
        assert (list(result.wall), list(result.graph)) == (["prefer", "product"], ["prefer"])
        assert list(result.left_out) == ["product as a graph"]


def test_the_time_limit_drops_no_target(monkeypatch, tmp_path):
    everything, measured = cases.default_slice(True), []

    def measure(case, *_):
        measured.append(case)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(throughput, "DEFAULT_SLICE_SECONDS", -1)
    monkeypatch.setattr(throughput, "measure", measure)
    monkeypatch.setattr(cases, "default_slice", lambda on_gpu: everything)
    monkeypatch.setattr(throughput.report, "describe_machine", lambda device: defaultdict(int))
    throughput.run_cases(throughput.parse(["--output", str(tmp_path)]), torch.device("cuda"))

    def judged_in(chosen):
        timings = dict.fromkeys(["prefer", *contenders.BASELINES], Timing(1, 0))
        judged = (
            results.Result(case, timings, timings, {"prefer": 1}, {}, 1, 1) for case in chosen
        )
        return {(v.target, v.least) for result in judged for v in targets.verdicts(result)}

    assert measured == everything[: len(measured)] != everything
    assert judged_in(measured) == judged_in(everything)


@pytest.mark.parametrize(
    ("case", "met"),
    [
        (Case("topk", 100_000, 256), [False, True, True]),
        (Case("topk", 1_000_000, 1), [False, False]),
        (Case("topk", 1_000_000, 16, storage="int8"), [True, True]),
        (Case("topk", 345, 16), [True]),
        (Case("paper", 21_841), [True, False, True]),
        (Case("stable", 21_841), [False]),
    ],
    ids=str,
)
def test_targets_are_judged_on_the_right_figures(case, met):
    seconds = {"prefer": 1.0, "eager": 4.0, "compiled": 2.5, "product": 0.8}
    timings = {name: Timing(median, 0) for name, median in seconds.items()}
    result = results.Result(case, timings, timings, {"prefer": 10**6}, {}, 0.75, 0.1)
    assert [verdict.met for verdict in targets.verdicts(result)] == met


@pytest.mark.parametrize(
    ("case", "met"),
    [
        (Case("topk", 100_000, 1, storage="mixed"), [True]),
        (Case("topk", 100_000, 16, storage="mixed"), [True, False]),
        (Case("topk", 100_000, 16, storage="int8"), [True]),
        (Case("topk", 345, 16), [True]),
        (Case("groups", 100_000, 16), [True]),
        (Case("stable", 1_000), [True]),
    ],
    ids=str,
)
def test_a_cpus_targets_are_judged_against_faiss(case, met):
    seconds = {"prefer": 1, "eager": 5, "compiled": 4, "faiss_flat": 2.9, "faiss_fp16": 2.2}
    timings = {name: Timing(median, 0) for name, median in (seconds | {"faiss_sq8": 0.9}).items()}
    result = results.Result(case, timings, {}, {}, {}, 1, 1)
    assert [verdict.met for verdict in targets.verdicts(result)] == met


@pytest.mark.skipif(DEVICE != "cpu", reason="faiss is a baseline on a CPU")
def test_faiss_gives_the_right_classes_for_real_inputs():
    pytest.importorskip("faiss")
    real = inputs.RealInputs(unit(30, 64), unit(9, 64, seed=1))
    case, names = (
        Case("topk", 70, 1, 64, storage="mixed"),
        ["faiss_flat", "faiss_fp16", "one_thread"],
    )
    result = results.measure(case, torch.device("cpu"), 1, names, real)
    assert (list(result.wall), result.left_out) == (["prefer", *names], {})


def test_odd_shapes_follow_their_seed():
    assert cases.odd_shapes(5, 1, True) == cases.odd_shapes(5, 1, True)
    assert cases.odd_shapes(5, 1, True) != cases.odd_shapes(5, 2, True)


def test_the_crossover_has_a_ratio_for_each_share_and_batch(monkeypatch):
    monkeypatch.setitem(tune.CROSSOVER_BATCHES, DEVICE, (1, 3))
    _, columns, *rows = tune.crossover(torch.device(DEVICE), 40, 1)
    assert len(rows) == 6
    assert {len(row.split()) for row in rows} == {len(columns.split())}
