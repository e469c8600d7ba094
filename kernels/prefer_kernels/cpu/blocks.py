"""Cut images times classes into blocks, and share those between threads."""

from collections.abc import Callable

from prefer_kernels.cpu.simd import LANES
from prefer_kernels.threads import across_cores, even_spans

# Images that meet a panel of classes together. Their rows stay in the L2 cache.
MOST_ROWS = 256
# A thread with images of its own reads all the weights, which takes this many images to repay.
_OWN_ROWS = 128


def by_blocks(
    work: Callable[[slice, list[slice]], None],
    batch: int,
    classes: int,
    threads: int,
    most_rows: int = MOST_ROWS,
) -> None:
    """Call `work(rows, spans)` for blocks of images. It gives a thread to each span of classes."""
    if threads == 1 and batch <= most_rows:
        return work(slice(0, batch), [slice(0, classes)])
    panels, blocks = -(-classes // LANES), -(-batch // most_rows)
    if batch >= _OWN_ROWS * threads or batch * LANES > classes:
        blocks = min(batch, -(-blocks // threads) * threads)
        whole = [slice(0, classes)]
        across_cores(lambda rows: work(rows, whole), even_spans(batch, blocks), threads)
        return None
    runs = even_spans(panels, min(threads, panels))
    spans = [slice(run.start * LANES, min(run.stop * LANES, classes)) for run in runs]
    for rows in even_spans(batch, blocks):
        work(rows, spans)
    return None


def each_span(work: Callable[[int, int, int], None], spans: list[slice]) -> None:
    """Call `work(part, start, stop)` for each span, on a thread of its own."""
    if len(spans) == 1:
        work(0, spans[0].start, spans[0].stop)
    else:
        parts = range(len(spans))
        across_cores(lambda at: work(at, spans[at].start, spans[at].stop), parts, len(spans))
