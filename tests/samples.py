"""Small files in each format, written from the formats' own descriptions and not by RetiLID's readers."""

import io
import struct

import numpy as np
from PIL import Image
from pydicom import Dataset, uid


def noise(seed, size=40):
    return np.random.default_rng(seed).integers(200, size=(size, size), dtype=np.uint8)


def tree(root, *names):
    """Small images that all differ."""
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(seed)).save(root / name, "PNG")
    return root


def fundus(size=400):
    """A simulated fundus photograph: an orange disc with an optic nerve head and curving vessels."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    reach, angle = np.hypot(x - 0.4, y), np.arctan2(y, x - 0.4)
    vessels = np.exp(-((np.sin(5 * angle + 2 * reach) * reach / 0.04) ** 2))
    shade = (0.7 - 0.25 * (x * x + y * y) + 0.3 * np.exp(-((reach / 0.12) ** 2))) * (1 - 0.3 * vessels)
    return ((shade * (np.hypot(x, y) < 0.95))[..., None] * [250, 130, 60]).astype(np.uint8)


def write_tiff(path, pages, **options):
    first, *rest = map(Image.fromarray, pages)
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def write_dicom(path, pixels, shades="MONOCHROME2", bits=8, **tags):
    dataset = Dataset()
    dataset.SOPClassUID = uid.OphthalmicTomographyImageStorage
    dataset.set_pixel_data(pixels, shades, bits)
    dataset.update({"Modality": "OPT"} | tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _raw(scan):
    """Heidelberg stores linear intensity, of which a displayed scan is the logarithm."""
    return np.exp(scan / 255 * 8.285 - 8.3) - 2.44e-4


def write_vol(path, scans, patient="", pattern=3):
    count, height, width = scans.shape
    header = bytearray(2048)
    struct.pack_into("<12s3I3d2I", header, 0, b"HSF-OCT-103", width, count, height, 0.01, 0.1, 0.004, 8, 8)
    struct.pack_into("<iI", header, 96, pattern, 256 + 4 * width)
    struct.pack_into("<24s", header, 140, patient.encode())
    bscan = struct.pack("<12sI4d2I", b"HSF-BS-103", 256 + 4 * width, 0, 0, 1, 0, 1, 256).ljust(256, b"\0")
    bodies = [bscan + bytes(4 * width) + _raw(scan).astype("<f4").tobytes() for scan in scans]
    path.write_bytes(b"".join([header, bytes(64), *bodies]))
    return path


def _ufloat16(values):
    """Six bits of exponent and ten of mantissa: v is (1 + (v & 1023) / 1024) * 2^((v >> 10) - 63)."""
    fraction, exponent = np.frexp(values)
    mantissa = ((2 * fraction - 1) * 1024).astype(int)
    return ((exponent + 62) << 10 | mantissa).astype("<u2")


def write_fda(path, scans, patient=""):
    pictures = b""
    for scan in scans:
        Image.fromarray(scan).save(buffer := io.BytesIO(), "JPEG2000")
        pictures += struct.pack("<I", buffer.tell()) + buffer.getvalue()
    count, height, width = scans.shape
    chunks = {
        b"@PATIENT_INFO_02": patient.encode().ljust(615, b"\0"),
        b"@IMG_JPEG": struct.pack("<B6I", 2, 0, 0, width, height, count, 0xA02) + pictures,
    }
    parts = [bytes([len(name)]) + name + struct.pack("<I", len(body)) + body for name, body in chunks.items()]
    path.write_bytes(b"FOCTFDA" + struct.pack("<2I", 2, 1000) + b"".join(parts) + b"\0")
    return path


def write_e2e(path, volumes, surname="", patient="", circles=()):
    """One series for each volume, with its slices stored last first. `circles` are slice numbers."""
    items = [
        ((1, -1, -1, -1), 9, struct.pack("<31s66sI1s25s", b"", surname.encode(), 0, b"F", patient.encode()))
    ]
    for series, scans in enumerate(volumes, 1):
        for number, scan in reversed(list(enumerate(scans))):
            geometry = struct.pack("<72xI352x", 2 if number in circles else 1)
            items.append(((1, 1, series, 2 * number), 10004, geometry))
            head = struct.pack("<5I", 2 * scan.size, 35652097, scan.size, *scan.shape)
            items.append(((1, 1, series, 2 * number), 2**30, head + _ufloat16(_raw(scan)).tobytes()))
    directory = struct.pack("<12sI20x4I", b"MDbDir", 100, len(items), 0, 0, 0)
    start, entries, data = 36 + 2 * 52 + 44 * len(items), b"", b""
    for ids, kind, body in items:
        entries += struct.pack("<4I4i2H2I", 0, start + len(data), len(body), 0, *ids, 0, 0, kind, 0)
        data += struct.pack("<12s5I4i2H2I", b"MDbData", 0, 0, 0, len(body), 0, *ids, 0, 0, kind, 0) + body
    path.write_bytes(struct.pack("<12sI20x", b"CMDb", 100) + directory + directory + entries + data)
    return path
