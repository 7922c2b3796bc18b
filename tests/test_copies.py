import numpy as np
from PIL import Image

import retilid
from retilid.data.copies import find_copies


def test_resaved_and_resized_copies_are_linked_and_nothing_else(own_folder):
    originals = sorted(own_folder.glob("*/*.png"))[::12]
    sizes = [(288, 224), (144, 112), (224, 224), (600, 300), (96, 96), (288, 224)]
    for number, (path, size) in enumerate(zip(originals, sizes, strict=True)):
        Image.open(path).resize(size).convert("RGB").save(own_folder / f"NORMAL/z{number}.jpg", quality=60)
    table = retilid.load_scans(own_folder).table
    assert table["copy"][72:].tolist() == table["copy"][:72:12].tolist() and table["copy"].nunique() == 72
    assert table["group"][72:].tolist() == table["group"][:72:12].tolist() and table["group"].nunique() == 24


def test_copies_are_found_among_thousands_and_blanks_are_no_copies():
    rng = np.random.default_rng(0)
    originals = rng.normal(128, 8, (20_000, 32, 32))
    pictures = np.concatenate(
        [originals, originals[:300] + rng.normal(0, 1.5, (300, 32, 32)), np.ones((2, 32, 32))]
    )
    copies = find_copies(pictures.round().astype(np.uint8))
    assert np.array_equal(copies[20_000:-2], copies[:300]) and len(set(copies)) == 20_002
