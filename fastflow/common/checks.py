"""Checks on arguments, and the largest sizes that fastflow takes.

Each limit is checked before anything of that size is made.
"""

from numbers import Integral, Number

MAX_STATE = 2**14  # classes over all attributes; Sobol points have 21,201 dimensions
MAX_FEATURE_WIDTH = 2**16  # the head's gates then take 300 MB
MAX_INPUT_SIDE = 2048  # pixels; timm's largest models take 1,024
MAX_RESIZE_SIDE = 2 * MAX_INPUT_SIDE

MAX_DRAWS = 10**7  # of one image
MAX_STEPS = 10_000
MAX_KEPT_VALUES = 2**32  # of draws or paths in one result: 16 GB
MAX_EXPORTED_EVALUATIONS = 256  # the ONNX graph has the head once for each

MAX_CONFIG_BYTES = 2**22  # ImageNet's names take 40 kB
MAX_WEIGHTS_BYTES = 2**35

# What a recipe in a model's config may ask of a library, beside the weights that the file holds.
MAX_RECIPE_NUMBER = 2**16
MAX_RECIPE_TENSORS = 50_000
MAX_RECIPE_BYTES = 2**29


def check_limit(what: str, size: float, limit: int, advice: str = "") -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}, and the limit is {limit:,}{advice and ': '}{advice}")


def check_bytes(what: object, size: int, limit: int) -> None:
    check_limit(f"the size of {what} in bytes", size, limit)


def positive_integer(name: str, value: object, limit: int = 2**63) -> int:
    if type(value) is int and 0 < value <= limit:  # the usual case, ten times sooner
        return value
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        # Anything else may be an image in the wrong place, which an error must not show.
        shown = repr(value) if isinstance(value, Number | None) else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be a positive integer, not {shown}")
    check_limit(name, int(value), limit)
    return int(value)
