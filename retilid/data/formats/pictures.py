"""JPEG, PNG, BMP and TIFF, whose pages are the slices of a volume."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence
from PIL.ExifTags import Base as Tag

from retilid.data.formats.slices import Slice, as_grey, check_size


def read(path: Path) -> Iterator[Slice]:
    # Only these decoders: Pillow goes by contents, and some of its others start programs.
    with Image.open(path, formats=["JPEG", "PNG", "BMP", "TIFF", "GIF", "WEBP"]) as image:
        paged = image.format == "TIFF"
        for number, page in enumerate(ImageSequence.Iterator(image) if paged else [image]):
            tags = getattr(page, "tag_v2", {})
            if number and tags.get(Tag.NewSubfileType, 0) & 1:  # a preview of another page
                continue
            check_size(*page.size, number + 1)
            upright = ImageOps.exif_transpose(page)
            if upright.mode[0] in "IF":  # convert("L") would clip these to white
                yield Slice(as_grey(np.asarray(upright), tags.get(Tag.PhotometricInterpretation) == 0))
            else:
                yield Slice(np.asarray(upright.convert("L")))
        if getattr(tags, "next", 0):  # at a broken link between pages, Pillow just stops
            raise ValueError("it ends before its last page")
