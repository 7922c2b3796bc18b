"""Fill figures/ with the picture of each notebook cell that is tagged `figure:NAME`."""

import base64
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]


def figures() -> dict[str, bytes]:
    found = {}
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        for cell in nbformat.read(path, 4).cells:
            for name in (tag[7:] for tag in cell.metadata.get("tags", []) if tag.startswith("figure:")):
                data = cell.outputs[-1].data
                kind = "png" if "image/png" in data else "jpeg"
                found[f"{name}.{kind}"] = base64.b64decode(data[f"image/{kind}"])
    return found


if __name__ == "__main__":
    (ROOT / "figures").mkdir(exist_ok=True)
    for name, picture in figures().items():
        (ROOT / "figures" / name).write_bytes(picture)
