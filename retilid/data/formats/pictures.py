"""The pictures that Pillow decodes, whose pages or frames are the slices of a volume."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence
from PIL.ExifTags import Base as Tag

from retilid.data.formats.grey import as_grey
from retilid.data.formats.slices import Slice, check_size

# EPS starts Ghostscript, and IPTC can wrap it. The others Pillow knows but does not decode.
REFUSED = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"}
SUFFIXES = [suffix for suffix, name in Image.registered_extensions().items() if name not in REFUSED]
DECODERS = [name for name in Image.ID if name not in REFUSED]


def _pixels(page: Image.Image) -> np.ndarray:
    deep_colour = (
        page.mode[0] not in "IF" and ";16" in str(getattr(page, "tile", "")) and page.format != "BMP"
    )
    upright = ImageOps.exif_transpose(page)
    pixels = np.asarray(upright if upright.mode[0] in "IF" else upright.convert("L"))  # "L" would clip those
    if deep_colour and np.quantile(pixels, 0.9999) < 64:  # Pillow has kept only the upper byte
        raise ValueError("its 16-bit colour would lose most of its shades; save it as grey")
    return pixels


def _is_preview(page: Image.Image, first: np.ndarray) -> bool:
    if page.format == "MPO":  # a camera's JPEG, with smaller pictures after it
        return page.width * page.height != first.size
    return bool(getattr(page, "tag_v2", {}).get(Tag.NewSubfileType, 0) & 1)


def read(path: Path) -> Iterator[Slice]:
    frames: list[np.ndarray] = []
    with Image.open(path, formats=DECODERS) as image:
        layered = image.format == "PSD"  # its frames are the layers of one picture
        for page in [image] if layered else ImageSequence.Iterator(image):
            tags = getattr(page, "tag_v2", {})
            if not (frames and _is_preview(page, frames[0])):
                check_size(*page.size, len(frames) + 1)
                inverted = page.mode[0] in "IF" and tags.get(Tag.PhotometricInterpretation) == 0
                frames.append(_pixels(page))
        if getattr(tags, "next", 0):  # at a broken link between pages, Pillow just stops
            raise ValueError("it ends before its last page")
    return map(Slice, as_grey(frames, inverted))
