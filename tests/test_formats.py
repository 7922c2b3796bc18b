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
from samples import noise, write_dicom, write_e2e, write_fda, write_tiff, write_vol

import retilid
from retilid import RetilidError
from retilid.data.formats import advice, is_scan, read_scan, read_slices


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


def decoded(path):
    assert is_scan(str(path.parent), path.name)
    return np.array([scan.pixels for scan in read_slices(path)])


@pytest.mark.parametrize("suffix", ["webp", "jp2", "j2k", "gif", "pgm", "ppm", "tga", "pcx", "jfif", "avif"])
def test_every_picture_format_is_read(pixels, tmp_path, suffix):
    Image.fromarray(pixels[0]).save(path := tmp_path / f"a.{suffix}", lossless=True, quality=100)
    error = np.abs(decoded(path) - pixels[:1].astype(int))
    assert error.max() <= (2 if suffix in ("jfif", "avif") else 0)


@pytest.mark.parametrize("suffix", ["webp", "gif", "png"])
def test_the_frames_of_an_animation_are_slices(pixels, tmp_path, suffix):
    assert np.array_equal(
        decoded(write_tiff(tmp_path / f"a.{suffix}", pixels[:3], lossless=True)), pixels[:3]
    )


def test_previews_are_no_slices_and_postscript_is_no_picture(pixels, tmp_path):
    assert len(decoded(write_tiff(tmp_path / "a.jpg", [pixels[0], noise(0)], format="MPO"))) == 1
    Image.fromarray(noise(0)).save(tmp_path / "a.png", "EPS")
    with pytest.raises(RetilidError, match="cannot identify"):
        read_scan(tmp_path / "a.png")
    for name in ["a.eps", "a.pdf", "a.h5", "a.wmf", "a.mpg"]:
        (tmp_path / name).touch()
        assert not is_scan(str(tmp_path), name)


@pytest.mark.parametrize(("name", "maker"), [("a.fds", "Topcon"), ("a.img", "Zeiss"), ("a.OCT", "Optovue")])
def test_raw_files_say_what_they_are(tmp_path, name, maker):
    (tmp_path / name).write_bytes(noise(0).tobytes())
    assert not is_scan(str(tmp_path), name) and maker in advice(name) and advice("notes.txt") == ""
    with pytest.raises(RetilidError, match=f"{maker}.*export"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize(
    ("scale", "kind", "stray"),
    [
        (1, "u2", 300),
        (1, "u2", 65535),
        (16, "u2", 65535),
        (16, "u2", 4100),
        (4095 / 255, "u2", 20000),
        (1023 / 255, "u2", 65535),
        (1023 / 255, "u2", 1100),
        (1 / 255, "f4", 1.02),
        (1 / 255, "f4", 500),
        (1 / 255, "f4", np.inf),
        (1, "f4", 255.5),
    ],
)
def test_one_bright_pixel_rescales_nothing(pixels, tmp_path, scale, kind, stray):
    volume = pixels[:2] * float(scale)
    volume, expected = (volume if kind == "f4" else volume.round()).astype(kind), pixels[:2].copy()
    volume[1, 5, 5], expected[1, 5, 5] = stray, 255
    assert np.array_equal(decoded(write_tiff(tmp_path / "a.tif", volume)), expected)


@pytest.mark.parametrize("white", [1, 255])
def test_the_overshoot_of_resampling_rescales_nothing(pixels, tmp_path, white):
    scan, expected = (pixels[0] * (white / 255)).astype("f4"), pixels[0].copy()
    scan[:20], expected[:20] = 1.1 * white, 255
    assert np.array_equal(read_scan(write_tiff(tmp_path / "a.tif", [scan])), expected)


def test_a_dim_scan_with_a_white_mark_stays_dim(tmp_path):
    scan = noise(0, 100) // 8
    scan[0, :3] = 255
    assert np.array_equal(read_scan(write_tiff(tmp_path / "a.tif", [scan.astype("u2") * 257])), scan)


@pytest.mark.parametrize("prefix", [b"", b"E2EMultipleVolumeFile".ljust(64, b"\0")])
def test_e2e_values_follow_the_format(tmp_path, prefix):
    path = write_e2e(tmp_path / "a.e2e", [np.zeros((1, 1, 4))])
    values = struct.pack("<4H", 60 << 10, 60 << 10 | 512, 61 << 10 | 1, 65535)  # the last marks a gap
    path.write_bytes(prefix + path.read_bytes()[:-8] + values)
    shown = [round(255 * (np.log(value + 2.44e-4) + 8.3) / 8.285) for value in (1 / 8, 1.5 / 8, 1025 / 4096)]
    assert read_scan(path).tolist() == [[*shown, 0]]


def test_heidelberg_headers_tell_circles(tmp_path):
    files = [write_vol(tmp_path / f"{pattern}.vol", noise(0)[None], pattern=pattern) for pattern in (1, 2, 5)]
    assert [next(read_slices(path)).circular for path in files] == [False, True, False]
    path = write_e2e(tmp_path / "a.e2e", [[noise(0)] * 3], circles=[2])
    assert [scan.circular for scan in read_slices(path)] == [False, False, True]


def test_topcon_slices_are_read_or_the_file_is_refused(pixels, tmp_path):
    path = write_fda(tmp_path / "a.fda", pixels[:2])
    assert np.array_equal(decoded(path), pixels[:2])
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(RetilidError, match="cut short"):
        read_scan(path, 0)


def test_ids_outside_ascii_name_one_patient(tmp_path):
    people = []
    for patient in ["Ü-1", "Ü-1", "Ö-1"]:
        volume = noise(0)[None]
        files = [
            write_vol(tmp_path / "a.vol", volume, patient),
            write_e2e(tmp_path / "a.e2e", [volume], "", patient),
            write_fda(tmp_path / "a.fda", volume, patient),
        ]
        (person,) = {next(read_slices(path)).person for path in files}
        people.append(person)
    assert "" != people[0] == people[1] != people[2]
