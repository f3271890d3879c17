"""Teach DINOv2 two classes from a few images. A linear probe supplies its logits."""

from sklearn.datasets import load_sample_image
from transformers import AutoModel

import fastflow

photos = {"temple": load_sample_image("china.jpg"), "flower": load_sample_image("flower.jpg")}


def crops(*lefts):
    return [(photo[100:324, x : x + 224], name) for name, photo in photos.items() for x in lefts]


model = fastflow.Model(AutoModel.from_pretrained("facebook/dinov2-small"), classes=list(photos))
fastflow.fit(model, crops(100, 160, 220), crops(130), views=1, steps=10, progress=False)
print(fastflow.sample(model, [image for image, _ in crops(190)]).label_names)
