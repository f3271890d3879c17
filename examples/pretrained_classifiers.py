"""Wrap published classifiers, which bring their own preprocessing and class names."""

import timm
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageClassification

import fastflow

photo = load_sample_image("china.jpg")
classifiers = {
    "timm": timm.create_model("resnet18.a1_in1k", pretrained=True),
    "transformers": AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
}
for library, classifier in classifiers.items():
    result = fastflow.sample(fastflow.Model(classifier), photo)
    print(f"{library}: {result.label_names[0]} ({result.confidence[0]:.0%})")
