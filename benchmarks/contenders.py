"""Our call and its rivals for each case, with the check that they all give the right answer."""

from collections.abc import Callable, Collection
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from benchmarks import faiss_search
from benchmarks.cases import CLASSES_A_GROUP, DOMAINS, SPARSE_SHARE, Case
from benchmarks.inputs import RealInputs, keep_largest, unit_rows
from prefer_fast import ops
from prefer_fast.classifier.head import Head
from prefer_fast.ops.chunks import spans
from prefer_fast.ops.reference import formulas

SCALE = 100.0
OURS = "prefer"
PRODUCT = "product"  # without softmax or top-k
READ = "read"  # a sum of selection's input
ONE_THREAD = "one_thread"  # our own call
DEVICE_BASELINES = {
    "cpu": ("eager", "compiled", "bfloat16", *faiss_search.INDEXES, PRODUCT, READ, ONE_THREAD),
    "cuda": ("eager", "compiled", "flash_knn", PRODUCT),
}
BASELINES = tuple(dict.fromkeys(chain(*DEVICE_BASELINES.values())))
# Shown for comparison: they do part of the work, or rank by rounded weights, or are ours.
NOT_RIVALS = {OURS, PRODUCT, READ, ONE_THREAD, "faiss_sq8"}
# A baseline works in pieces of this many elements, so that it does not run out of memory.
PIECE_ELEMENTS = {"cpu": 1 << 28, "cuda": 1 << 30}
_ROUNDED_TO = dict.fromkeys(["faiss_fp16", "faiss_split"], torch.float16)
_ROUNDED_TO |= dict.fromkeys(["bfloat16", "faiss_sq8"], torch.bfloat16)


class Contender(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    capturable: bool = True


class Contest(NamedTuple):
    contenders: dict[str, Contender]
    is_right: Callable[[str, Any], bool]  # of a contender's name and answer
    least_bytes: int  # inputs read once and outputs written once
    operations: int  # floating-point operations in the matrix product


class WrongAnswer(Exception):
    """A contender failed the check that comes before any timing."""


def prepare(
    case: Case, device: torch.device, baselines: Collection[str], real: RealInputs | None = None
) -> Contest:
    """Ours, and those of the `baselines` that apply to this case and are installed."""
    torch.manual_seed(0)
    if "compiled" in baselines:
        torch.compiler.reset()  # each case gets code specialised for its own shape
    contest = (
        _selection(case, device, baselines)
        if case.selects
        else _scoring(case, device, baselines, real)
    )
    function, arguments, _ = contest.contenders[OURS]
    everyone = contest.contenders | {
        ONE_THREAD: Contender(partial(on_one_thread, function), arguments)
    }
    wanted = {OURS, *baselines} & {OURS, *DEVICE_BASELINES[device.type]}
    return contest._replace(contenders={n: c for n, c in everyone.items() if n in wanted})


def on_one_thread(function: Callable[..., Any], *arguments: object) -> Any:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(threads)


def _in_pieces(function: Callable[..., Any], step: int, shared: int) -> Callable[..., Any]:
    """Apply `function` to `step` rows at a time of all but its last `shared` arguments."""

    def run(*arguments: Tensor) -> Any:
        cut = len(arguments) - shared
        pieces = zip(*(tensor.split(step) for tensor in arguments[:cut]), strict=True)
        answers = [function(*piece, *arguments[cut:]) for piece in pieces]
        return [torch.cat(column) for column in zip(*answers, strict=True)]

    return run


def _eager_and_compiled(
    function: Callable[..., Any],
    arguments: tuple[Tensor, ...],
    baselines: Collection[str],
    cost: int,
    shared: int,
) -> dict[str, Contender]:
    """`cost` is the elements of temporaries for each row of the first argument."""
    versions = {"eager": function}
    if "compiled" in baselines:
        versions["compiled"] = torch.compile(function, dynamic=False)
    step = max(1, PIECE_ELEMENTS[arguments[0].device.type] // cost)
    if step < len(arguments[0]):
        step = 1 << step.bit_length() - 1
        versions = {name: _in_pieces(call, step, shared) for name, call in versions.items()}
    return {name: Contender(call, arguments) for name, call in versions.items()}


def _scoring(
    case: Case, device: torch.device, baselines: Collection[str], real: RealInputs | None
) -> Contest:
    dtype, k = getattr(torch, case.dtype), min(case.k, case.classes)
    if real:
        images, folded = real.draw(case.batch, case.classes, dtype, device)
    else:
        images, folded = (
            unit_rows(n, case.channels, dtype, device) for n in (case.batch, case.classes)
        )
    if case.storage == "sparse":
        keep_largest(folded, SPARSE_SHARE)
    weights: Tensor | ops.PackedWeights = folded
    if case.storage != "plain":
        weights = ops.pack_weights(folded, dtype=torch.int8 if case.storage == "int8" else None)
    ours = (images.float() if case.storage == "mixed" else images, weights)
    # A GPU's baseline multiplies in 16 bits as we do. A CPU's is given float32 weights ready made.
    theirs = (images.float(), folded.float()) if device.type == "cpu" else (images, folded)

    by_head = case.route == "classifier"
    if by_head:  # the rivals have the same embeddings to normalise
        theirs = (ours[0], theirs[1])

    def one_liner(images: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if by_head:
            images = normalize(images).to(weights.dtype)
        probabilities, indices = (SCALE * images @ weights.T).softmax(1).topk(k)
        return indices, probabilities

    group_of = None
    if case.operation == "logits":
        contenders = {OURS: Contender(ops.masked_logits, ours), "eager": Contender(linear, theirs)}
        written = case.classes * ours[0].element_size()
    elif case.operation == "groups":
        count = -(-case.classes // CLASSES_A_GROUP)
        group_of, k = torch.randperm(case.classes, device=device) % count, min(k, count)
        by_groups = partial(ops.grouped_topk, groups=ops.group_classes(group_of), k=k, scale=SCALE)
        by_index_add = partial(_by_index_add, group_of=group_of, count=count, k=k)
        contenders = {OURS: Contender(by_groups, ours)}
        contenders |= _eager_and_compiled(by_index_add, theirs, (), case.classes, 1)
        written = 20 * k + 4
    else:
        top_k = Contender(partial(ops.masked_topk, k=k, scale=SCALE), ours)
        if by_head:
            packed = ops.pack_weights(weights) if isinstance(weights, Tensor) else weights
            centre = unit_rows(1, case.channels, torch.float32, device)[0]
            head = Head(packed, centre, SCALE, as_buffers=False)
            top_k = Contender(lambda images, head: head(images, k), (ours[0], head))
        contenders = {
            OURS: top_k,
            **_eager_and_compiled(one_liner, theirs, baselines, case.classes, 1),
            PRODUCT: Contender(_product, (theirs[0].to(theirs[1].dtype), theirs[1])),
        }
        if device.type == "cpu":
            contenders |= _cpu_rivals(one_liner, theirs, k, baselines)
        # It ranks by distance, which is the same order only where the weights have one length.
        elif not (case.storage == "sparse" or by_head or real) and find_spec("flashlib"):
            contenders["flash_knn"] = Contender(partial(_flash_knn, k=k), theirs, capturable=False)
        written = 16 * k + 4
    kept = SPARSE_SHARE if case.storage == "sparse" else 1
    return Contest(
        contenders,
        _scoring_check(case, images, folded, group_of),
        ours[0].nbytes + weights.nbytes + case.batch * written,
        round(2 * case.batch * case.classes * case.channels * kept),
    )


def _by_index_add(
    images: Tensor, weights: Tensor, group_of: Tensor, count: int, k: int
) -> tuple[Tensor, Tensor]:
    shares = (SCALE * images @ weights.T).softmax(1, dtype=torch.float32)
    sums, groups = shares.new_zeros(len(images), count).index_add_(1, group_of, shares).topk(k)
    return groups, sums


def _cpu_rivals(
    one_liner: Callable[..., Any],
    operands: tuple[Tensor, Tensor],
    k: int,
    baselines: Collection[str],
) -> dict[str, Contender]:
    images, weights = operands[0].float(), operands[1]
    rivals = {}
    if "bfloat16" in baselines and torch.cpu._is_avx512_bf16_supported():
        halves = images.bfloat16(), weights.bfloat16()
        rivals["bfloat16"] = _eager_and_compiled(one_liner, halves, (), len(weights), 1)["eager"]
    for name in faiss_search.indexes_for(len(images)) if find_spec("faiss") else ():
        if name in baselines:
            index = faiss_search.Index(name, weights)
            rivals[name] = Contender(partial(faiss_search.search, k=k), (images, index))
    return rivals


def _flash_knn(images: Tensor, weights: Tensor, k: int) -> Tensor:
    from flashlib import flash_knn

    return flash_knn(images, weights, k, return_distances=False)


def _product(images: Tensor, weights: Tensor) -> None:
    step = max(256, PIECE_ELEMENTS[images.device.type] // len(weights) // 256 * 256)
    for piece in (images,) if len(images) <= step else images.split(step):
        linear(piece, weights)


def _scoring_check(
    case: Case, images: Tensor, weights: Tensor, group_of: Tensor | None
) -> Callable[[str, Any], bool]:
    """Compare eight of the images with float64."""
    rows = torch.linspace(0, case.batch - 1, 8, device=images.device).long()
    sample = images[rows].double()
    exact = torch.cat([sample @ piece.double().T for piece in weights.split(1 << 16)], 1)
    if group_of is not None:
        sums = exact.new_zeros(len(rows), int(group_of.max()) + 1)
        exact = sums.index_add_(1, group_of, (exact * SCALE).exp()).log() / SCALE
    best = exact.topk(min(case.k, exact.shape[1])).values
    log_probabilities = (exact * SCALE).log_softmax(1)

    def is_right(name: str, answer: Any) -> bool:
        if name == PRODUCT:
            return True
        # Our top-k stays in float32. Every other answer is rounded to the type of its inputs.
        ours = name in (OURS, ONE_THREAD)
        unrounded = ours and case.operation == "topk" and case.route == "tensor"
        dtype = _ROUNDED_TO.get(name, weights.dtype)
        slack = 1e-5 + (0 if unrounded else torch.finfo(dtype).eps)
        slack += 5e-3 if ours and case.storage == "int8" else 0
        if case.operation == "logits":
            return bool((answer[rows] - exact).abs().max() < slack)
        if isinstance(answer, Tensor):  # classes alone
            found = exact.gather(1, answer[rows].long()).sort(descending=True).values
            return bool((found - best).abs().max() < slack)
        indices, probabilities = (answer.indices, answer.probabilities) if ours else answer
        # Classes whose probability underflows all tie for a baseline, which ranks by it.
        visible = probabilities[rows] > torch.finfo(probabilities.dtype).tiny
        misranked = (exact.gather(1, indices[rows]) - best).abs().where(visible, 0).max()
        error = probabilities[rows].double().log() - log_probabilities.gather(1, indices[rows])
        misjudged = error.abs().where(visible, 0).max() / SCALE
        # A CPU estimates the softmax's sum for packed weights, to 1%.
        screened = ours and (case.storage, case.route) != ("plain", "tensor") and images.is_cpu
        leeway = max(slack, 0.01 / SCALE) if screened else slack
        return bool(visible[:, 0].all() and misranked < slack and misjudged < leeway)

    return is_right


def _paper(text: Tensor, domains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mask = formulas.best_channels(formulas.scores(text.float(), domains))
    return mask, text * mask, mask.sum(1)


def _summary(text: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
    return formulas.ensemble(text.float(), domains), formulas.standard_error(domains)


def _stable(text: Tensor, domains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ensembles, errors = _summary(text, domains)
    signal = ensembles - ensembles.mean(0)
    mask = formulas.above_noise(signal, errors)
    return mask, (signal * mask).to(text.dtype), mask.sum(1)


def _selection(case: Case, device: torch.device, baselines: Collection[str]) -> Contest:
    dtype = getattr(torch, case.dtype)
    text = unit_rows(case.classes, case.channels, dtype, device)
    domains = unit_rows(case.classes * DOMAINS, case.channels, dtype, device)
    domains = domains.view(case.classes, DOMAINS, -1).add_(text[:, None]).mul_(0.5**0.5)
    paper = case.operation == "paper"
    rule = ops.Rule("paper" if paper else "stable")

    def ours(text: Tensor, domains: Tensor) -> ops.Selection:
        if case.route == "tensor":
            return ops.select_channels(text, domains, rule.method)
        return ops.select(ops.summarise(text, domains, rule), rule)

    # `stable` needs the mean of all classes, so it cannot be cut up; it has no sort to pay for.
    cost = 8 * case.channels if paper else 1
    rivals = _eager_and_compiled(_paper if paper else _stable, (text, domains), baselines, cost, 0)

    rivals[READ] = Contender(torch.sum, (domains,))

    head = slice(0, 256)
    if paper:
        expected = _paper(text[head], domains[head].double())[0]
    else:
        chunks = spans(case.classes, 4096)
        total = sum(_summary(text[rows], domains[rows].float())[0].sum(0) for rows in chunks)
        ensembles, errors = _summary(text[head], domains[head].double())
        expected = formulas.above_noise(ensembles - total / case.classes, errors)

    def is_right(name: str, answer: Any) -> bool:
        if name == READ:
            return True
        # The baselines sum in the type of their inputs, which moves some borderline channels.
        return bool(
            (answer[0][head] != expected).float().mean()
            < (1e-3 if name in (OURS, ONE_THREAD) else 2e-2)
        )

    least_bytes = domains.nbytes + 2 * text.nbytes + text.numel() + 8 * case.classes
    return Contest({OURS: Contender(ours, (text, domains)), **rivals}, is_right, least_bytes, 0)
