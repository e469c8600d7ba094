"""Build a big classifier once, then reuse and change it: `large_vocabulary.py LABELS IMAGES`."""

import shutil
import sys
from pathlib import Path

import prefer_fast as pf

labels, images = map(Path, sys.argv[1:])
saved = labels.with_suffix(".safetensors")
checkpoints = labels.with_suffix(".checkpoints")

if not saved.exists():
    # If this is killed, the next run takes the finished chunks from `checkpoints`.
    pf.Classifier.build(labels, weights="int8", checkpoints=checkpoints).save(saved)
    shutil.rmtree(checkpoints, ignore_errors=True)

classifier = pf.Classifier.load(saved).add(["pencil sketch of a guitar"])
for batch in classifier.predict_batches(images, k=3):
    for best, error in zip(batch.labels, batch.errors, strict=True):
        print(error or best)
