"""Which DICOM files are found, which of them are B-scans, and whose they are."""

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import encapsulate
from samples import fundus, noise, write_dicom

from retilid import RetilidError
from retilid.data.formats import is_scan, read_scan, read_slices

CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"}
FLOW = {"SOPClassUID": uid.OphthalmicOpticalCoherenceTomographyBscanVolumeAnalysisStorage}


@pytest.mark.parametrize("name", ["a.ima", "a.img", "a.bin", "a.jpg", "a.npy", "1.2.840.113.a7", "OPT.x"])
def test_any_name_will_do(tmp_path, name):
    assert np.array_equal(read_scan(write_dicom(tmp_path / name, noise(0))), noise(0))
    assert is_scan(str(tmp_path), name)


def test_deflated_files_and_those_with_no_preamble_are_read(tmp_path):
    dataset = dcmread(plain := write_dicom(tmp_path / "plain", noise(0)))
    (tmp_path / "no-preamble").write_bytes(plain.read_bytes()[132:])
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(tmp_path / "deflated")
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(tmp_path / "bare", implicit_vr=True)
    for path in tmp_path.iterdir():
        assert is_scan(str(tmp_path), path.name) and np.array_equal(read_scan(path), noise(0))


@pytest.mark.parametrize(
    ("tags", "bscan"),
    [
        ({}, True),
        (CAPTURE, True),
        (CAPTURE | {"Modality": "OPT", "ConversionType": "WSD"}, True),
        ({"SOPClassUID": "1.2.3.4"}, True),
        (FLOW, False),
        ({"SOPClassUID": uid.OphthalmicOpticalCoherenceTomographyEnFaceImageStorage}, False),
        ({"SOPClassUID": uid.OphthalmicThicknessMapStorage}, False),
        ({"SOPClassUID": uid.SegmentationStorage}, False),
        ({"Modality": "OPTENF"}, False),
        (CAPTURE | {"Modality": "DOC"}, False),
        (CAPTURE | {"SeriesDescription": "Macula Report"}, False),
        (CAPTURE | {"Modality": "OPT", "SeriesDescription": "OCT En-Face"}, False),
        ({"SOPClassUID": "1.2.3.4", "SeriesDescription": "Thickness Map"}, False),
        (CAPTURE | {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, False),
    ],
)
def test_class_and_modality_tell_a_bscan(tmp_path, tags, bscan):
    path = write_dicom(tmp_path / "a.dcm", np.stack([noise(0), noise(1)]), **tags)
    assert [scan.photograph for scan in read_slices(path)] == [not bscan] * 2


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def test_frames_may_be_lines_circles_or_en_face(tmp_path):
    def kinds(**tags):
        path = write_dicom(tmp_path / "a.dcm", np.stack([noise(0)] * 3), **tags)
        return ["circle" if s.circular else "en face" if s.photograph else "line" for s in read_slices(path)]

    groups = [
        item(OphthalmicFrameLocationSequence=[item(OphthalmicImageOrientation=orientation)])
        for orientation in ("LINEAR", "NONLINEAR", "TRANSVERSE")
    ]
    assert kinds(PerFrameFunctionalGroupsSequence=groups) == ["line", "circle", "en face"]
    assert kinds(SharedFunctionalGroupsSequence=groups[1:2]) == ["circle"] * 3
    for pattern, kind in [("128284", "circle"), ("128280", "line")]:  # circle and raster in CID 4272
        assert kinds(ScanPatternTypeCodeSequence=[item(CodeValue=pattern)]) == [kind] * 3


def test_a_capture_that_is_white_or_coloured_is_no_bscan(tmp_path):
    grey = np.stack([noise(0)] * 3, 2)
    pages = np.stack([grey, 255 - grey // 8, fundus(40)])
    path = write_dicom(tmp_path / "a.dcm", pages, "RGB", **CAPTURE)
    assert [scan.photograph for scan in read_slices(path)] == [False, True, True]


def test_pixels_that_do_not_decode_matter_only_in_a_bscan(tmp_path):
    dataset = dcmread(path := write_dicom(tmp_path / "a.dcm", noise(0), Manufacturer="Carl Zeiss Meditec"))
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000
    dataset.PixelData = encapsulate([noise(1).tobytes()])
    dataset.save_as(path)
    with pytest.raises(RetilidError, match=r"Cirrus scrambles.*export"):
        read_scan(path)
    dataset.update(FLOW)
    dataset.save_as(path)
    assert [scan.photograph for scan in read_slices(path)] == [True]


def test_placeholders_are_no_patient_but_pseudonyms_are(tmp_path):
    def person(patient, name=""):
        path = write_dicom(tmp_path / "a.dcm", noise(0), PatientID=patient, PatientName=name)
        return next(read_slices(path)).person

    nobody = """De-identified NOID NO_ID 000000 000-00-0000 N/A n.a. XXXX xxx-xx-xxxx Anonymous^Anonymous
        ANONYMIZED Patient^Name Last^First *** 999999 - -1 REDACTED [removed] UNKNOWN^^^ NotAvailable"""
    assert [text for text in nobody.split() if person(text, text)] == []
    people = [person(text) for text in ["ANON0012", "ANON0000", "Patient^1", "9", "99", "0041", "X1", "AB"]]
    assert all(people) and len(set(people)) == len(people)
    assert person("NOID", "ANON0012") == people[0]
