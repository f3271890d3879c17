"""Users' arrays as NumPy's, without importing torch."""

from typing import Any

import numpy as np


def as_array(values: Any) -> np.ndarray:
    """Anything that NumPy takes, or a tensor on any device."""
    return values.detach().cpu().numpy() if hasattr(values, "detach") else np.asarray(values)
