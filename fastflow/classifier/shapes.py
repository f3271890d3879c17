"""The inputs to measure a classifier on, when it comes with no preprocessing."""

from torch import nn

SIDES = (224, 256, 384, 299, 112, 128, 96, 64, 48, 32, 28)


def usual_shapes(classifier: nn.Module) -> list[tuple[int, ...]]:
    """Of one input, with the likeliest first."""
    first = next((m for m in classifier.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    channels = first.in_channels if isinstance(first, nn.Conv2d) else 3
    vectors = [(first.in_features,)] if isinstance(first, nn.Linear) else []
    return [*vectors, *((channels, side, side) for side in SIDES)]
