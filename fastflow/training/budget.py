"""Which taps and views of the images to cache, in bounded memory."""

from fastflow.head.reader import Tap
from fastflow.model.model import Model
from fastflow.training.settings import Settings

CACHE_BYTES = 1.5e9
# The values of one tap and of all, for each image. A ViT-S on a 4 × 4 grid has the first.
TAP_VALUES, ALL_TAP_VALUES = 6144, 16384
TAP_WEIGHTS = 2**21  # of the reader, which each call of `sample` reads
# A reader learns nearly all from the images as they are. A UNet alone overfits without more.
READER_VIEWS, UNET_VIEWS = 2, 4


def views_for(settings: Settings, usual: int = UNET_VIEWS) -> int:
    return 1 if settings.augment == "none" else settings.views or usual


def affordable(
    model: Model, found: list[Tap], train: int, val: int, settings: Settings
) -> tuple[tuple[Tap, ...], int]:
    """The taps on grids that fit, and the number of views. Grids come before views."""
    plain = 4 * (model.head.feature_width + model.space.width)  # bytes, for a view of an image
    each = CACHE_BYTES / (views_for(settings, 1) * train + val)
    values = min(ALL_TAP_VALUES, TAP_WEIGHTS // model.space.width, max(each - plain, each / 4) / 2)
    taps, middle = list(found), (len(found) - 1) / 2

    def widest(places: list[int]) -> int:
        """The middle layers have the most to add, so they keep their grids longest."""
        return max(places, key=lambda i: (taps[i].width, abs(i - middle), i))

    while taps:
        widths = [tap.width for tap in taps]
        over = sum(widths) > values
        places = [i for i, t in enumerate(taps) if t.grid > 1 and (over or t.width > TAP_VALUES)]
        if places:
            tap = taps[i := widest(places)]
            taps[i] = tap._replace(fine=tap.grid // 2, grid=tap.grid // 2)
        elif over:
            del taps[widest(list(range(len(taps))))]
        else:
            break
    size = (plain + 2 * sum(tap.width for tap in taps)) * (READER_VIEWS * train + val)
    return tuple(taps), views_for(settings, READER_VIEWS if size <= CACHE_BYTES else 1)
