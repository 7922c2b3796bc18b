import io
import struct
import zlib
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import Dataset, dcmread, uid
from samples import noise, write_dicom, write_e2e, write_tiff, write_vol

import retilid
from retilid import RetilidError
from retilid.data.formats import read_scan, read_slices


@pytest.fixture(scope="module")
def pixels(scans):
    return np.stack([scans.read(row) for row in range(0, 72, 6)])


def save_lossless_forms(scan, folder):
    image, turned, deep = Image.fromarray(scan), Image.Exif(), scan.astype(np.uint16)
    twelve = (scan / 255 * 4095).round().astype(np.uint16)
    turned[274] = 3  # saved upside down, with a note to turn it
    image.save(folder / "plain.png")
    image.convert("RGB").save(folder / "rgb.bmp")
    image.convert("RGBA").save(folder / "rgba.TIFF", compression="tiff_lzw")
    palette = Image.frombytes("P", image.size, (255 - scan).tobytes())
    palette.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    palette.save(folder / "palette.png")
    image.rotate(180).save(folder / "turned.png", exif=turned)
    for name, values in {
        "same": deep,
        "257": deep * 257,
        "256": deep << 8,
        "16": deep << 4,
        "12": twelve,
    }.items():
        Image.fromarray(values).save(folder / f"{name}.png")
        write_dicom(folder / f"{name}.dcm", values, bits=16)
    Image.fromarray((deep * 257).astype(">u2")).save(folder / "big-endian.tif")
    Image.fromarray((scan / 255).astype(np.float32)).save(folder / "float.tif")
    write_dicom(folder / "IM0001", scan)
    write_dicom(folder / "1.2.840.7", np.stack([scan] * 3, 2), "RGB")
    write_dicom(folder / "inverse.dcm", 255 - scan, "MONOCHROME1")
    write_dicom(folder / "inverse-12.dcm", 4095 - twelve, "MONOCHROME1", 12)
    write_dicom(folder / "signed.dcm", twelve.astype(np.int16) - 2048, bits=12)
    packed = dcmread(write_dicom(folder / "junk-in-high-bits.dcm", twelve, bits=12))
    packed.PixelData = (twelve | 0x8000).tobytes()
    packed.save_as(folder / "junk-in-high-bits.dcm")
    packed = dcmread(folder / "IM0001")
    packed.compress(uid.RLELossless)
    packed.save_as(folder / "rle.dcm")
    write_vol(folder / "one.vol", scan[None], pattern=1)
    write_e2e(folder / "one.E2E", [scan[None]])


@pytest.mark.parametrize("brightest", [255, 110])
def test_lossless_forms_read_and_predict_alike(run, pixels, tmp_path, brightest):
    scan = (pixels[0] * (brightest / pixels[0].max())).astype(np.uint8)
    save_lossless_forms(scan, tmp_path)
    assert [path.name for path in tmp_path.iterdir() if not np.array_equal(read_scan(path), scan)] == []
    table = run.predict(tmp_path)
    assert len(table) == 26 and set(table["slice"]) == {""}
    assert np.ptp(table.filter(like="p_").to_numpy(), axis=0).max() < 1e-5


WRITERS = {
    "tif": write_tiff,
    "dcm": write_dicom,
    "vol": lambda path, scans: write_vol(path, scans, pattern=5),  # radial
    "e2e": lambda path, scans: write_e2e(path, [scans]),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_slice_of_a_volume_is_a_scan(run, pixels, scans, tmp_path, suffix):
    path = WRITERS[suffix](tmp_path / f"eye.{suffix}", pixels)
    assert np.array_equal([scan.pixels for scan in read_slices(path)], pixels)
    table, singles = run.predict(path), run.predict(scans.paths[::6])
    assert table["slice"].tolist() == [str(number) for number in range(12)]
    np.testing.assert_allclose(table.filter(like="p_"), singles.filter(like="p_"), atol=1e-5)
    assert np.array_equal(run.explain(path, slice=11).scan, pixels[11])
    for number, message in [(None, "is a volume"), (12, "no slice 12"), (-1, "no slice -1")]:
        with pytest.raises(RetilidError, match=message):
            run.explain(path, slice=number)


def test_volumes_and_header_patients_stay_whole_and_nameless(scans, quick, tmp_path):
    data, pixels = (
        tmp_path / "data",
        np.stack([scans.read(row) for row in range(72)]).reshape(24, 3, 224, 288),
    )
    for eye in range(20):
        folder, person = data / "AB"[eye % 2], f"MRN77{eye // 4}{eye % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        if eye % 4 < 2:
            write_dicom(folder / f"{eye}.dcm", pixels[eye], PatientID=person, PatientName="Secret^Sam")
        elif eye < 10:
            write_vol(folder / f"{eye}.vol", pixels[eye], person)
        else:
            write_e2e(folder / f"{eye}.e2e", [pixels[eye]], "Secret", person)
    run = retilid.pretrain(data, quick(), tmp_path / "run")
    by_patient = run.split.groupby("patient")
    assert by_patient["file"].nunique().tolist() == [2] * 10 and by_patient["split"].nunique().max() == 1
    assert set(run.split["split"]) == {"train", "test"} and set(run.test_predictions["slice"]) == set("012")
    saved = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file()).lower()
    assert b"mrn77" not in saved and b"secret" not in saved
    assert run.predict(data, by="patient")["scans"].tolist() == [6] * 10


def test_series_make_volumes_and_placeholders_make_no_patient(tmp_path):
    for number in range(4):
        series = f"1.2.{number % 2}"
        write_dicom(tmp_path / f"IM{number}", noise(number), SeriesInstanceUID=series, PatientID="Anonymous")
    write_e2e(tmp_path / "both.e2e", [[noise(4), noise(5)], [noise(6)]])
    report = Dataset()
    report.SOPClassUID, report.SOPInstanceUID = uid.BasicTextSRStorage, "1.2.3"
    report.save_as(tmp_path / "report.dcm", implicit_vr=True, enforce_file_format=True)
    (tmp_path / "LICENSE").write_text("no scan")
    table = retilid.load_scans(tmp_path).table
    assert table["volume"].tolist() == ["IM0", "IM1"] * 2 + ["both.e2e series 0"] * 2 + ["both.e2e series 1"]
    assert table["group"].tolist() == [0, 1, 0, 1, 2, 2, 2] and set(table["patient"]) == {""}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_damaged_file_is_named_before_training(own_folder, pixels, quick, tmp_path):
    buffer = io.BytesIO()
    Image.fromarray(pixels[0]).save(buffer, "JPEG")
    whole = {"jpg": buffer.getvalue(), "png": (own_folder / "CNV/CNV-1-1.png").read_bytes()}
    whole |= {
        suffix: write(tmp_path / f"v.{suffix}", pixels).read_bytes() for suffix, write in WRITERS.items()
    }
    for suffix, contents in whole.items():
        for name, share in {"empty": 0, "head": 0.0004, "half": 0.5, "most": 0.97}.items():
            (own_folder / f"CNV/{name}.{suffix}").write_bytes(contents[: int(share * len(contents))])
    (own_folder / "CNV/link.png").symlink_to("nowhere")
    with pytest.raises(RetilidError, match="25 file") as caught:
        retilid.pretrain(own_folder, quick(), tmp_path / "run")
    assert all(f"half.{suffix}" in str(caught.value) for suffix in whole) and "\n" not in str(caught.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_volume_cut_anywhere_is_refused_or_whole(tmp_path, suffix):
    volume = np.stack([noise(seed, 12) for seed in range(3)])
    write = partial(write_tiff, compression="tiff_lzw") if suffix == "tif" else WRITERS[suffix]
    contents = (path := write(tmp_path / f"v.{suffix}", volume)).read_bytes()
    for length in range(0, len(contents), 13):
        path.write_bytes(contents[:length])
        with suppress(RetilidError):
            assert np.array_equal([scan.pixels for scan in read_slices(path)], volume), length


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [5001, 12_000, 60_000])
def test_huge_images_are_refused_by_their_header(tmp_path, side):
    Image.fromarray(noise(0)).save(path := tmp_path / "huge.png")
    contents = bytearray(path.read_bytes())
    contents[16:24] = struct.pack(">2I", side, side)
    contents[29:33] = struct.pack(">I", zlib.crc32(contents[12:29]))
    path.write_bytes(contents)
    for huge in (path, write_dicom(tmp_path / "huge.dcm", noise(0), Rows=side, Columns=side)):
        with pytest.raises(RetilidError, match="limit of"):
            read_scan(huge)


def test_any_shape_gets_a_prediction(run, tmp_path):
    for width, height in [(1, 1), (3000, 1), (2, 3000), (5, 4)]:
        pixels = np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{width}.png")
    table = run.predict(tmp_path)
    assert table["prediction"].ne("").all() and table["flag"].ne("").all()


def test_heidelberg_files_name_the_missing_extra(pixels, tmp_path, monkeypatch):
    monkeypatch.setattr("retilid.data.formats.heidelberg.find_spec", lambda name: None)
    with pytest.raises(RetilidError, match=r"retilid\[eyepy\]"):
        read_scan(write_vol(tmp_path / "a.vol", pixels), 0)


def test_a_volume_has_one_depth(tmp_path):
    scans = np.stack([noise(0) + 56, noise(1) // 4])
    twelve = (scans / 255 * 4095).round().astype(np.uint16)
    for path in (write_tiff(tmp_path / "a.tif", twelve), write_dicom(tmp_path / "a.dcm", twelve, bits=12)):
        assert np.array_equal([scan.pixels for scan in read_slices(path)], scans)


def test_deep_colour_is_read_whole_or_refused(tmp_path):
    colour = np.stack([noise(0)] * 3, 2).astype(np.uint16)
    tifffile.imwrite(tmp_path / "full.tif", colour * 257)
    tifffile.imwrite(tmp_path / "twelve.tif", colour * 16)
    assert np.array_equal(read_scan(tmp_path / "full.tif"), noise(0))
    with pytest.raises(RetilidError, match="save it as grey"):
        read_scan(tmp_path / "twelve.tif")


def test_no_warning_quotes_a_header(tmp_path, recwarn):
    path = write_dicom(tmp_path / "a.dcm", noise(0), SeriesInstanceUID="1.2.SECRET")
    recwarn.clear()
    assert next(read_slices(path)).series and not recwarn
