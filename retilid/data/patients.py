"""Whose each scan is, and of which volume."""

import pandas as pd

from retilid.data.groups import link
from retilid.data.layouts import owners


def identify(table: pd.DataFrame) -> pd.DataFrame:
    """Add each scan's `patient` and `volume`, and number the `person` and the `linked` slices behind them.

    `own_patient` keeps what the files say once a label table has had its turn.
    Patients from headers are numbered as they appear. A digest would not do: ids are few enough to try all.
    """
    file, person, series = table["file"], table["person"], table["series"]
    named = owners(file.str.replace("\\", "/").tolist())
    numbers = pd.Series(pd.factorize(person.where(person != ""))[0] + 1).map("pseudonym-{:04}".format)
    patient = numbers.where(person != "", named["patient"])

    one_file_each = (table["slice"] == "") & (series.str.len() > 8)  # a DICOM series takes its first's name
    volume = named["volume"].mask(one_file_each, file.groupby(person + series).transform("first"))
    several = series.groupby(file).transform("nunique") > 1
    volume = volume.mask(table["slice"] != "", file + (" series " + series).where(several, ""))
    return table.drop(columns="series").assign(
        patient=patient,
        own_patient=patient,
        person=link(named["patient"].str.casefold(), person),
        volume=volume,
        linked=link(volume, file),
    )
