"""Beta calibration of many clusters at once: Newton's method, with both slopes at least zero."""

import numpy as np

from fastflow.faircal.tally import has_both

# Keeps a fit finite where a threshold separates its pairs, and is too weak to move any other.
FLOOR = 1e-5
STEPS = 100
# Which of a, b and c may move: a slope that is not free is held at zero.
FREE = np.array([[0, 1, 1], [1, 0, 1], [0, 0, 1]], float)


def features(knots: np.ndarray) -> np.ndarray:
    """[3, knots]: ln p, −ln(1 − p) and 1."""
    return np.stack([-np.logaddexp(0, -knots), np.logaddexp(0, knots), np.ones_like(knots)])


def penalty(x: np.ndarray, weights: np.ndarray, offset: float, shape: float) -> np.ndarray:
    """A ridge on the logit at the weighted mean score, and on the standardised slopes."""
    mean = np.average(x, axis=1, weights=weights)
    spread = np.average((x - mean[:, None]) ** 2, axis=1, weights=weights) + 1e-12
    return max(offset, FLOOR) * np.outer(mean, mean) + max(shape, FLOOR) * np.diag(spread)


class Beta:
    """The global map, and clusters' maps that are shrunk towards it."""

    # Strengths to try, for the offset and then for the shape. The first is no freedom at all.
    strength_grids = ((1e9, 100, 30, 10, 3, 1, 0.3, 0.1), (1e9, 300, 100, 30, 10, 3, 1))

    def __init__(self, knots: np.ndarray, pooled: np.ndarray) -> None:
        x, count = features(knots), pooled.sum(axis=0)
        flat = np.zeros((1, 3))
        self.overall = newton(x, pooled[None], flat, penalty(x, count, 0, 0), flat, 1e-10)[0]
        # Clusters differ where the global map is unsure, so that is where shrinkage is measured.
        odds = np.exp(-np.abs(self.overall @ x))
        self._x, self._weights = x, count * (odds / (1 + odds) ** 2 + 1e-12)

    def fit(
        self,
        knots: np.ndarray,
        counts: np.ndarray,
        strengths: tuple[float, ...],
        near: np.ndarray | None = None,
        tolerance: float = 1e-8,
    ) -> np.ndarray:
        """[..., 3] for [..., 2, knots] counts. The search starts from `near`."""
        flat = counts.reshape(-1, *counts.shape[-2:])
        if not any(strengths):  # with no shrinkage, one class alone has no fit
            flat = flat * has_both(flat)
        start = np.tile(self.overall, (len(flat), 1)) if near is None else near.reshape(-1, 3)
        ridge = penalty(self._x, self._weights, *strengths)
        found = newton(features(knots), flat, self.overall, ridge, start, tolerance)
        return found.reshape(*counts.shape[:-2], 3)

    @staticmethod
    def losses(probability: np.ndarray, same: np.ndarray) -> np.ndarray:
        return -np.log(np.abs(probability - ~same) + 1e-9)


def newton(
    x: np.ndarray,
    counts: np.ndarray,
    centre: np.ndarray,
    ridge: np.ndarray,
    start: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """For each row, the w that minimises log loss + (w − centre)ᵀ·ridge·(w − centre)/2."""
    total, matches = counts.sum(axis=1), counts[:, 1] @ x.T
    products = (x[:, None] * x).reshape(9, -1).T

    def objective(w: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z, away = w @ x, w - centre
        tail = np.log1p(np.exp(-np.minimum(np.abs(z), 60)))
        value = np.einsum("ij,ij->i", total[rows], np.maximum(z, 0) + tail)
        value += (away @ ridge * away / 2 - matches[rows] * w).sum(axis=1)
        return value, np.exp(np.clip(z, -60, 0) - tail)

    found, rows = start.copy(), np.arange(len(start))
    value, p = objective(found, rows)
    for _ in range(STEPS):
        w, expected = found[rows], total[rows] * p
        gradient = expected @ x.T - matches[rows] + (w - centre) @ ridge
        hessian = ((expected * (1 - p)) @ products).reshape(-1, 3, 3) + ridge
        step = _bounded_step(w, gradient, hessian)
        gain = -(gradient * step).sum(axis=1)
        last = gain <= tolerance
        found[rows[last]] += step[last]
        rows, w, step, gain, value = (part[~last] for part in (rows, w, step, gain, value))
        if not len(rows):
            break
        new, p = objective(w + step, rows)
        for _ in range(30):
            if not (worse := new > value).any():
                break
            step[worse] /= 2
            new[worse], p[worse] = objective((w + step)[worse], rows[worse])
        better = new < value  # the others are as near as rounding allows
        found[rows[better]] += step[better]
        rows, value, p = rows[better], new[better], p[better]
    found[:, :2] = np.maximum(found[:, :2], 0)
    return found


def _bounded_step(w: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """The minimum of the quadratic model among the steps that leave no slope negative."""
    hessian = hessian * (1 + 1e-13 * np.eye(3))
    step = -np.linalg.solve(hessian, gradient[..., None])[..., 0]
    if (out := ((w + step)[:, :2] < 0).any(axis=1)).any():
        w, g, h = w[out, None], gradient[out, None], hessian[out, None]
        held = (FREE - 1) * w
        system = h * FREE[:, None] * FREE[:, :, None] + np.eye(3) * (1 - FREE)[:, None]
        rhs = (g[..., None] + h @ held[..., None]) * FREE[..., None]
        steps = held - np.linalg.solve(system, rhs)[..., 0]
        model = (steps * (g + (h @ steps[..., None])[..., 0] / 2)).sum(axis=2)
        model[((w + steps)[..., :2] < 0).any(axis=2)] = np.inf
        step[out] = steps[np.arange(len(steps)), model.argmin(axis=1)]
    return step
