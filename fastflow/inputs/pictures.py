"""A decoded image as it is stored, with the turn that would set it upright."""

from typing import NamedTuple

import numpy as np
from PIL import Image


class Turn(NamedTuple):
    """Pillow's name for it, and the same as a transpose and then mirrors of the upright axes."""

    method: Image.Transpose | None = None
    transposes: bool = False
    mirrors_x: bool = False
    mirrors_y: bool = False


TURNS: dict[object, Turn] = {  # for each EXIF orientation
    2: Turn(Image.Transpose.FLIP_LEFT_RIGHT, False, True, False),
    3: Turn(Image.Transpose.ROTATE_180, False, True, True),
    4: Turn(Image.Transpose.FLIP_TOP_BOTTOM, False, False, True),
    5: Turn(Image.Transpose.TRANSPOSE, True, False, False),
    6: Turn(Image.Transpose.ROTATE_270, True, True, False),
    7: Turn(Image.Transpose.TRANSVERSE, True, True, True),
    8: Turn(Image.Transpose.ROTATE_90, True, False, True),
}


class Picture(NamedTuple):
    image: Image.Image
    turn: Turn = Turn()
    memory: np.ndarray | None = None  # the image's own pixels, if it was decoded into an array

    @classmethod
    def decode(cls, image: Image.Image) -> "Picture":
        """Loads an image that was just opened. A colour JPEG goes straight into an array."""
        if image.format not in ("JPEG", "MPO") or image.mode != "RGB":
            image.load()
            return cls(image)
        # This also saves most page faults, as NumPy asks for huge pages and Pillow does not.
        memory = np.zeros(image.size[::-1], np.uint32)
        image.im = given = _over(memory).im
        image.load()
        return cls(image, memory=memory if image.im is given else None)

    @property
    def shape(self) -> tuple[int, int]:
        """The upright height and width."""
        return self.image.size if self.turn.transposes else self.image.size[::-1]

    def upright(self) -> Image.Image:
        image = self.image if self.memory is None else _over(self.memory).convert("RGB")
        return image if self.turn.method is None else image.transpose(self.turn.method)

    def words(self) -> np.ndarray:
        """An RGB image as it is stored: uint32 [height, width], with a spare byte in each."""
        if self.memory is not None:
            return self.memory
        words = np.frombuffer(self.image.tobytes("raw", "RGBX"), np.uint32)
        return words.reshape(self.image.size[::-1])


def _over(memory: np.ndarray) -> Image.Image:
    height, width = memory.shape
    return Image.frombuffer("RGBX", (width, height), memory, "raw", "RGBX", 0, 1)
