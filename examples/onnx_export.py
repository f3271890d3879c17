"""Export a model, and run the file with ONNX Runtime alone."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import timm

import fastflow

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

classifier = timm.create_model("resnet10t", num_classes=2)  # yours would be trained
model = fastflow.Model(classifier, classes=["closed", "open"])

with tempfile.TemporaryDirectory() as folder:
    fastflow.export(model, Path(folder, "model.onnx"))
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))

classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
images = np.zeros((3, 3, *model.preprocess.size), np.uint8)  # resized and cropped, any number
labels, confidence = session.run(["labels", "confidence"], {"images": images})
print([classes[label] for label in labels], confidence)
