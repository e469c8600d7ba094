"""The simulator notices what it claims to. These run only with SIMULATE set."""

import re

import pytest
import torch

from prefer_fast.ops import masked_topk
from tests import simulator
from tests.conftest import DRIVER
from tests.ops.support import assert_topk, exact_logits, unit

pytestmark = pytest.mark.skipif(not DRIVER, reason="runs inside the simulator")
pretending = pytest.mark.skipif(not simulator.PRETEND, reason="needs pretend CUDA")


def without(pattern):
    def plant(launch):
        text, removed = re.subn(pattern, "", launch.ptx)
        assert removed
        return launch._replace(ptx=text)

    return plant


def short_weights(launch):
    images, (start, size), *others = launch.regions
    return launch._replace(regions=[images, (start, size - 16), *others])


def shifted_images(launch):
    address = int.from_bytes(launch.parameters[0], "little") + 2
    return launch._replace(parameters=[address.to_bytes(8, "little"), *launch.parameters[1:]])


FAULTS = {
    "no barrier": without(r"bar\.sync\s+0;"),
    "not waited for": without(r"cp\.async\.wait_group\s+\d+;"),
    "running wgmma": without(r"wgmma\.wait_group\S+\s+\d+;"),
    "global access out of bounds": short_weights,
    "misaligned global": shifted_images,
    "shared access out of bounds": lambda launch: launch._replace(shared_bytes=1024),
    "unknown instruction": lambda launch: launch._replace(ptx=launch.ptx.replace("ex2.", "ex3.")),
}


@pytest.fixture
def operands():
    return unit(17, 512, dtype=torch.float16), unit(520, 512, dtype=torch.float16, seed=1)


def test_the_scan_is_right_until_a_fault_is_planted(operands):
    assert_topk(masked_topk(*operands, backend="triton"), exact_logits(*operands), 5)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, operands, fault):
    if "wgmma" in fault and DRIVER.capability < (9, 0):
        pytest.skip("only Hopper has wgmma")
    execute = DRIVER.execute
    monkeypatch.setattr(DRIVER, "execute", lambda launch: execute(FAULTS[fault](launch)))
    with pytest.raises(simulator.ptx.Fault, match=fault):
        masked_topk(*operands, backend="triton")


def test_a_direct_launch_sends_the_driver_the_jits_own_bytes(monkeypatch, operands):
    from prefer_kernels.gpu.launch import Launch

    call, compared = Launch.__call__, []

    def three_ways(launch, programs, tensors, *numbers):
        call(launch, programs, tensors, *numbers)
        with monkeypatch.context() as direct_only:
            direct_only.delattr(Launch, "_through_jit")
            call(launch, programs, tensors, *numbers)
        launch._through_jit(programs, tensors, numbers)
        assert DRIVER.launches[-2] == DRIVER.launches[-1]
        compared.append(DRIVER.launches[-1].ptx)

    monkeypatch.setattr(Launch, "__call__", three_ways)
    monkeypatch.setattr(DRIVER, "execute", lambda launch: None)
    images, weights = operands
    unaligned = images.flatten()[1 : 1 + 512][None]
    for batch in (images[:1], unaligned):
        masked_topk(batch, weights, backend="triton")
    assert compared[0] != compared[2]  # the scan was compiled again for the odd address


@pretending
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: x.numpy(), "can't convert"),
    ],
)
def test_pretend_tensors_refuse_what_a_gpus_would(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device="cuda"))


@pretending
@pytest.mark.parametrize(
    "wait", [torch.Tensor.cpu, torch.nonzero, lambda x: x.tolist(), lambda x: bool(x[0])]
)
def test_waiting_during_a_capture_is_refused(wait):
    values = torch.ones(3, device="cuda")
    wait(values)
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(None):
        wait(values)


@pretending
def test_scoring_on_the_second_gpu_never_waits(operands):
    images, weights = (tensor.to("cuda:1") for tensor in operands)
    with torch.cuda.graph(None):
        answer = masked_topk(images[:2], weights)
    assert answer.logits.device == torch.device("cuda", 1)
    assert_topk(answer, exact_logits(images[:2], weights), 5)
