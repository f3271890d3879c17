"""k-means whose centres can be shared: each is a mean of several people, never one's template."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from fastflow.faircal.vectors import Vectors

SEED_IMAGES = 10  # for each cluster, in the sample that k-means++ picks the first centres from
LLOYD_STEPS = 8
# Different people point in different directions, so a person's part in a centre goes by the square
# of their number of images. This is the most that one may have: that of one among three equals.
LARGEST_PART = 1 / 3
CHECKED_IMAGES = 128  # of a cluster, each against each
CHECKED_PAIRS = 200_000  # that say which cosines are one person's


@dataclass(frozen=True)
class People:
    """Which images show one person. Pairs list few of a person's matches, so cosines count too."""

    identities: np.ndarray  # of the images, from chains of matching pairs
    cosines: np.ndarray  # of the pairs
    same: np.ndarray

    @cached_property
    def alike(self) -> float:
        """The cosine above which two images are taken for one person."""
        kinds = (self.cosines.compress(kind) for kind in (self.same, ~self.same))
        matches, impostors = (own[:: 1 + len(own) // CHECKED_PAIRS] for own in kinds)
        return float(min(np.median(matches), np.quantile(impostors, 0.9999)))

    def are_mixed(self, points: np.ndarray, rows: np.ndarray) -> bool:
        """Whether nobody has more than `LARGEST_PART` in the mean of these rows."""
        own, identities = points[rows], self.identities[rows]
        same = (own @ own.T > self.alike) | (identities[:, None] == identities)
        most = math.sqrt(LARGEST_PART * same.sum())
        # A person's n images give an eigenvalue of n, and one face that is like n others only √n.
        # None exceeds the largest sum of a row, which is much sooner found.
        return same.sum(axis=1).max() <= most or np.linalg.eigvalsh(same.astype(float))[-1] <= most


def find_centres(
    vectors: Vectors, people: People, clusters: int, seed: int, published: bool
) -> np.ndarray:
    """Up to `clusters`. The images of a centre that is left out go to the nearest other."""
    points = vectors.unit().cpu().numpy()
    order = np.random.default_rng(seed).permutation(len(points))
    best = np.zeros((0, points.shape[1]), np.float32)
    clusters = min(clusters, int(len(points) * LARGEST_PART))
    while clusters > len(best):  # fewer and larger clusters may leave more
        centres, labels = _k_means(points, order, clusters, seed, published)
        ends = np.bincount(labels, minlength=clusters).cumsum()
        members = np.split(order[labels[order].argsort(kind="stable")], ends[:-1])
        mixed = [
            len(rows) > 0 and people.are_mixed(points, rows[:CHECKED_IMAGES]) for rows in members
        ]
        best, clusters = max(best, centres[mixed], key=len), clusters // 2
    # One cluster takes every image, wherever its centre is.
    return best if len(best) else np.zeros((1, points.shape[1]), np.float32)


def _k_means(
    points: np.ndarray, order: np.ndarray, clusters: int, seed: int, published: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The centres, and for each image the one that it is a part of."""
    from sklearn.cluster import KMeans, kmeans_plusplus
    from sklearn.exceptions import ConvergenceWarning

    means = KMeans(clusters, n_init=1, random_state=seed, copy_x=False)
    if not published:
        # Seeding from every image takes most of k-means' time, and late steps move few images.
        sample = points[order[: SEED_IMAGES * clusters]].astype(float)
        start, _ = kmeans_plusplus(sample, clusters, random_state=seed)
        means.set_params(init=start, max_iter=LLOYD_STEPS - 1, tol=0)
    # Copies of one image can leave a cluster empty.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        labels = means.fit(points).labels_
    if published:
        return means.cluster_centers_, labels
    # The last step is taken here, as scikit-learn assigns the images once more after its own.
    shares = (1 / np.bincount(labels)[labels]).astype(np.float32)
    weights = csr_array((shares, (labels, np.arange(len(points)))), (clusters, len(points)))
    return weights @ points, labels
