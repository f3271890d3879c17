"""The model card that `save` writes."""

import hashlib
import json
from pathlib import Path
from typing import Any

CARD = "README.md"
CLASSES_SHOWN = 20
SHOWN = ("method", "anchored", "reader", "familiarity", "feature_width", "preprocess")

TEMPLATE = """\
---
library_name: fastflow
pipeline_tag: image-classification
tags: [fastflow]
---

# A fastflow model

An image classifier's generative head, which draws labels and gives their probabilities.

```python
import fastflow  # pip install fastflow-engine

model = fastflow.load("owner/name"{argument})  # this repository, or a folder
result = fastflow.{call}
print(result.label_names, result.probs)
```

```json
{facts}
```

`config.json` has the rest. Neither it nor the weights hold code.

## Before you use it

This card does not say what the model was trained on, how well it does, or under what licence.
Measure it on your own images and groups with `fastflow.evaluate`. A rejection threshold and
prediction sets hold only for images like those that they were set on.

"""


def card(config: dict[str, Any]) -> bytes:
    recipe, calibration = config["classifier"], config["calibration"]
    promise = ("score", "target", "groups", "subjects")
    facts = {
        "classifier": recipe and {key: recipe[key] for key in recipe if key != "options"},
        **{key: config[key] for key in SHOWN},
        "classes": {each["name"]: _shortened(each["classes"]) for each in config["attributes"]},
        "balanced": config["balanced"],
        "rejection": calibration and {key: calibration[key] for key in promise},
    }
    # As JSON no name can start a line, so none can end the code block and become markup.
    lines = [f'  "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in facts.items()]
    images = '"photo.jpg"' if config["preprocess"] else "preprocessed_images"
    body = TEMPLATE.format(
        argument=", classifier=network" if recipe and recipe["library"] == "custom" else "",
        call=f"sample(model, {images})" if recipe else "sample_features(model, features, logits)",
        facts="{\n" + ",\n".join(lines) + "\n}",
    ).encode()
    return body + _seal(body)


def is_replaceable(path: Path) -> bool:
    """Whether there is nothing at `path`, or a card that nobody has edited."""
    if not path.is_file():
        return not (path.exists() or path.is_symlink())
    text, length = path.read_bytes(), len(_seal(b""))
    return text[-length:] == _seal(text[:-length])


def _seal(body: bytes) -> bytes:
    digest = hashlib.sha256(body).hexdigest()[:16]
    return f"<!-- fastflow rewrites this card until you edit it: {digest} -->\n".encode()


def _shortened(names: list[str]) -> list[str]:
    more = len(names) - CLASSES_SHOWN
    return names if more <= 0 else [*names[:CLASSES_SHOWN], f"and {more} more"]
