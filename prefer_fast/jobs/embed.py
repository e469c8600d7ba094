"""Embed files, shards and tables into one file of embeddings."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path

from prefer_fast.choices import DEFAULT_MODEL, Precision
from prefer_fast.encoders import (
    ImageBatch,
    ModelIdentity,
    ModelSource,
    as_encoder,
    device_for,
    embedding_files,
)
from prefer_fast.errors import PreferError
from prefer_fast.jobs.inputs import TABLE_SUFFIXES, OpenFile, find_inputs, open_inputs
from prefer_fast.jobs.running import Job, JobReport
from prefer_fast.jobs.steps import KeyType, Origin, Plan
from prefer_fast.output import terminal_text
from prefer_fast.output.overwriting import EMBEDDINGS, protect_inputs
from prefer_fast.runtime.checkpoints import resume_folder
from prefer_fast.runtime.devices import DeviceLike
from prefer_fast.runtime.distributed import join_world
from prefer_fast.runtime.files import PathLike, atomic_path

log = logging.getLogger("prefer_fast")

Batches = Iterator[tuple[list[Origin], ImageBatch]]

_SUFFIXES = (*embedding_files.SUFFIXES, *TABLE_SUFFIXES)


def embed_files(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    model: ModelSource = DEFAULT_MODEL,
    *,
    path_list: PathLike | None = None,
    column: str | None = None,
    key_column: str | None = None,
    device: DeviceLike = None,
    precision: Precision = "auto",
    progress: bool = True,
    distributed: bool = False,
) -> JobReport:
    """What `prefer-fast embed` does. Call it again to resume it.

    `output` ends in .npz, .safetensors, .npy or .parquet. `model`, `device` and `precision` are as
    for `Classifier.build`, and the rest as for `classify_files`.
    """
    target, world = Path(output), join_world(distributed)
    if target.suffix.lower() not in _SUFFIXES:
        raise PreferError(f"{target} must end in one of {', '.join(_SUFFIXES)}")
    files, report = find_inputs(inputs, path_list, world), JobReport()
    protect_inputs(target, [*files, path_list], EMBEDDINGS)
    with OpenFile() as opened, resume_folder(target, world) as folder:
        sources = open_inputs(files, opened, column, key_column)
        if any(source.has_embeddings for source in sources):
            raise PreferError("an input already holds embeddings; classify takes it as it is")
        if not any(source.has_pictures and source.rows != 0 for source in sources):
            raise PreferError(f"{files[0]} has no pictures that can be read, to embed")
        encoder = as_encoder(model, device_for(model, device, world), precision)
        plan = Plan.of(encoder.image_identity, encoder)
        job = Job(sources, plan, encoder, world, folder, progress)
        batches = _counted(job.embeddings(), report)
        if not world.is_main:
            deque(batches, maxlen=0)
        elif target.suffix.lower() in TABLE_SUFFIXES:
            _write_table(target, batches, plan.model, job.key_type)
        else:
            named = (([origin.path for origin in origins], batch) for origins, batch in batches)
            embedding_files.write_embeddings(target, named, plan.model)
    return report


def _counted(batches: Batches, report: JobReport) -> Batches:
    for origins, batch in batches:
        report.add(batch.errors)
        for cause in filter(None, batch.errors):
            log.warning("%s", terminal_text(cause))
        yield origins, batch


def _write_table(path: Path, batches: Batches, model: ModelIdentity, key_type: KeyType) -> None:
    import pyarrow as pa

    from prefer_fast.output.parquet import as_column, image_fields, write_batches

    about = image_fields(key_type)
    error = pa.field("error", pa.string())
    fields = [*about, pa.field("embedding", pa.list_(pa.float32(), model.channels)), error]
    schema = pa.schema(fields, embedding_files.describe_maker(model, {}))

    def record_batch(origins: list[Origin], batch: ImageBatch) -> pa.RecordBatch:
        columns = [as_column([getattr(one, f.name) for one in origins], f) for f in about]
        rows = pa.FixedSizeListArray.from_arrays(batch.embeddings.numpy().ravel(), model.channels)
        return pa.record_batch([*columns, rows, as_column(list(batch.errors), error)], schema)

    with atomic_path(path) as draft:
        write_batches(draft, schema, starmap(record_batch, batches))
