"""Tag photographs at two levels of a taxonomy, and give no label to those that fit nowhere in it.

python examples/taxonomy.py [FOLDER]
"""

import sys
from importlib.resources import files

import prefer_fast as pf

# Seven of COCO's supercategories, and their categories (Lin et al., 2014).
COCO = {
    "vehicle": "bicycle, car, motorcycle, airplane, bus, train, truck, boat",
    "animal": "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe",
    "kitchen": "bottle, wine glass, cup, fork, knife, spoon, bowl",
    "food": "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake",
    "furniture": "chair, couch, potted plant, bed, dining table, toilet",
    "electronic": "tv, laptop, mouse, remote, keyboard, cell phone",
    "appliance": "microwave, oven, toaster, sink, refrigerator",
}
FLOOR = 0.28  # `prefer-fast evaluate --classifier` suggests one from your own pictures

samples = ["chelsea.png", "coffee.png", "horse.png", "motorcycle_left.png", "moon.png", "brick.png"]
photos = sys.argv[1:] or [files("skimage") / "data" / name for name in samples]

classifier = pf.Classifier.build({parent: names.split(", ") for parent, names in COCO.items()})
embeddings = classifier.encoder.embed_images(photos).embeddings
coarse, fine = (
    classifier.predict_embeddings(embeddings, 1, level=n, min_score=FLOOR) for n in (1, 2)
)
for photo, top, leaf in zip(pf.find_images(photos), coarse, fine, strict=True):
    tags = [f"{row.labels[0]} ({row.probabilities[0]:.0%})" for row in (top, leaf) if row.labels]
    print(f"{photo.name:24}", " > ".join(tags) or "none of these")
