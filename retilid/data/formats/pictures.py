"""JPEG, PNG, BMP and TIFF, whose pages are the slices of a volume."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence
from PIL.ExifTags import Base as Tag

from retilid.data.formats.slices import Slice, as_grey, check_size


def _pixels(page: Image.Image) -> np.ndarray:
    deep_colour = (
        page.mode[0] not in "IF" and ";16" in str(getattr(page, "tile", "")) and page.format != "BMP"
    )
    upright = ImageOps.exif_transpose(page)
    pixels = np.asarray(upright if upright.mode[0] in "IF" else upright.convert("L"))  # "L" would clip those
    if deep_colour and pixels.max() < 64:  # Pillow has kept only the upper byte
        raise ValueError("its 16-bit colour would lose most of its shades; save it as grey")
    return pixels


def read(path: Path) -> Iterator[Slice]:
    frames: list[np.ndarray] = []
    # Only these decoders: Pillow goes by contents, and some of its others start programs.
    with Image.open(path, formats=["JPEG", "PNG", "BMP", "TIFF", "GIF", "WEBP"]) as image:
        for page in ImageSequence.Iterator(image) if image.format == "TIFF" else [image]:
            tags = getattr(page, "tag_v2", {})
            if not (frames and tags.get(Tag.NewSubfileType, 0) & 1):  # a preview of another page
                check_size(*page.size, len(frames) + 1)
                inverted = page.mode[0] in "IF" and tags.get(Tag.PhotometricInterpretation) == 0
                frames.append(_pixels(page))
        if getattr(tags, "next", 0):  # at a broken link between pages, Pillow just stops
            raise ValueError("it ends before its last page")
    return map(Slice, as_grey(frames, inverted))
