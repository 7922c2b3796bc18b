"""Scanners' own files that cannot be read, and how to get scans out of them."""

ADVICE = {
    ".fds": "Topcon .fds files cannot be read; export the B-scans from IMAGEnet as .fda, DICOM or pictures.",
    ".img": "Zeiss Cirrus .img cubes cannot be read; export the B-scans from the viewer as pictures.",
    ".oct": "Optovue and Bioptigen .oct files cannot be read; export the B-scans as DICOM or pictures.",
}
