"""Classify a folder of pictures: `python examples/classify_folder.py [FOLDER LABEL...]`.

With no arguments it classifies some of the photographs that scikit-image ships.
"""

import sys
from importlib.resources import files
from pathlib import Path

import prefer_fast as pf

if len(sys.argv) > 1:
    paths, labels = pf.find_images(sys.argv[1]), sys.argv[2:]
else:
    names = ["astronaut.png", "chelsea.png", "coffee.png", "horse.png", "rocket.jpg"]
    paths = [Path(str(files("skimage") / "data" / name)) for name in names]
    labels = ["astronaut", "cat", "cup of coffee", "dog", "horse", "motorcycle", "rocket"]

classifier = pf.Classifier.build(labels)
prediction = classifier.predict(paths, k=1)
for row, path in enumerate(paths):
    answer = prediction.errors[row] or (
        f"{prediction.labels[row][0]} ({prediction.probabilities[row, 0]:.1%})"
    )
    print(f"{path.name:<16} {answer}")
