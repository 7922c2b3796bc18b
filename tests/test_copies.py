import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps

import retilid
from retilid.data.copies import find_copies, number_copies, thumbnail
from retilid.data.lookalikes import Index


def turn(image, degrees):
    return image.rotate(degrees, Image.Resampling.BILINEAR)


CHANGES = {
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "turned left": lambda image: turn(image, 15),
    "turned right, with white corners": lambda image: image.rotate(-8, fillcolor=255),
    "cropped at one corner": lambda image: image.crop((50, 20, 288, 224)),
    "dimmed, with grey corners": lambda image: ImageEnhance.Brightness(
        image.rotate(8, fillcolor=255)
    ).enhance(0.5),
    "all at once": lambda image: turn(ImageOps.mirror(image.crop((10, 10, 260, 210))).resize((640, 640)), -9),
}


@pytest.fixture(scope="module")
def images(folder):
    return [Image.open(path).copy() for path in sorted(folder.glob("*/*.png"))]


def shrink(images):
    return np.stack([thumbnail(np.asarray(image)) for image in images])


def test_resaved_and_resized_copies_are_linked_and_nothing_else(own_folder):
    originals = sorted(own_folder.glob("*/*.png"))[::12]
    sizes = [(288, 224), (144, 112), (224, 224), (600, 300), (96, 96), (288, 224)]
    for number, (path, size) in enumerate(zip(originals, sizes, strict=True)):
        Image.open(path).resize(size).convert("RGB").save(own_folder / f"NORMAL/z{number}.jpg", quality=60)
    table = retilid.load_scans(own_folder).table
    assert table["copy"][72:].tolist() == table["copy"][:72:12].tolist() and table["copy"].nunique() == 72
    assert table["group"][72:].tolist() == table["group"][:72:12].tolist() and table["group"].nunique() == 24


@pytest.mark.parametrize("change", CHANGES)
def test_altered_copies_are_linked_to_their_originals_alone(images, change):
    copies = find_copies(shrink(images[:36] + [CHANGES[change](image) for image in images[:36:3]]))
    assert len(set(copies[:36])) == 36
    assert copies[36:].tolist() == copies[:36:3].tolist()


def test_copies_stay_in_one_group_without_their_original_or_a_telling_name(images, tmp_path):
    names = np.random.default_rng(0).permutation([f"{a}{b}.jpg" for a in "abcdefgh" for b in "uvwxyz"])
    for image, family in zip(images[::9], names.reshape(8, 6), strict=True):
        for step, name in enumerate(family):
            copy = turn(image, 4 * step - 10).crop((6 * step, 0, 288, 224 - 4 * step)).resize((416, 416))
            (ImageOps.mirror(copy) if step % 2 else copy).save(tmp_path / name, quality=75)
    groups = retilid.load_scans(tmp_path).table.set_index("file")["group"]
    families = groups[names].to_numpy().reshape(8, 6)
    assert (families == families[:, :1]).all() and groups.nunique() == 8


def test_a_shared_frame_or_caption_makes_no_copies(images):
    framed = np.stack([np.asarray(turn(image, 12)) for image in images])
    framed[:, 90:130, :40] = np.kron(
        np.random.default_rng(0).integers(2, size=(10, 10)), np.full((4, 4), 255)
    )
    assert len(set(find_copies(shrink(framed)))) == 72


def test_blank_pictures_are_no_copies(images):
    blanks = [np.full((50, 70), grey, np.uint8) for grey in (0, 0, 255, 255, 90, 90)]
    digests = pd.Series(["black", "black", "white", "white", "grey", "grey"])
    assert number_copies(shrink(blanks), digests).tolist() == [0, 1, 2, 3, 4, 5]
    assert number_copies(shrink(blanks[:1]), digests[:1]).tolist() == [0]
    assert find_copies(shrink(images[:1])).tolist() == [0]


def test_the_index_agrees_with_a_full_search_among_thousands():
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((6000, 100), np.float32)
    vectors[3000:] = vectors[:3000] + 0.3 * vectors[3000:]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    scores = vectors[:500] @ vectors.T
    np.fill_diagonal(scores, 0)
    index = Index(vectors)
    nearest, _ = index.nearest(vectors[:500], np.arange(500))
    assert np.mean(nearest == scores.argmax(1)) > 0.9
    assert max(map(len, index.members)) < 2000
