"""From a study's results to tables: means, spreads, and differences paired by seed."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from retilid.config import Config
from retilid.errors import check_choice
from retilid.files import write_text
from retilid.studies.grids import AND, built_in

SHARES = {"accuracy", "sensitivity", "specificity", "cv_accuracy"}  # shown in percent
LEVEL = "mean ± SD"


def measured(name: str = "kermany") -> pd.DataFrame:
    """A results table that ships with the package. docs/paper.md says how each was made."""
    with files("retilid.studies").joinpath("measured", f"{name}.csv").open() as file:
        table = pd.read_csv(file)
    return table.fillna(dict.fromkeys(table.filter(regex="^in_"), ""))


def names(results: pd.DataFrame) -> list[str]:
    """Of the tables that these results hold."""
    return [column.removeprefix("in_") for column in results if column.startswith("in_")]


def _rows_by_arm(results: pd.DataFrame, table: str) -> pd.DataFrame:
    """The table's rows, with one for each `arm`."""
    check_choice("table", table, names(results))
    rows = results[results[f"in_{table}"] != ""]
    return rows.assign(arm=rows[f"in_{table}"].str.split(AND)).explode("arm")


def by_seed(results: pd.DataFrame, table: str, score: str = "accuracy", share: float = 1) -> pd.DataFrame:
    """A row for each arm, in the table's order, and a column for each seed."""
    rows = _rows_by_arm(results, table)
    order = dict.fromkeys([*(arm.name for arm in built_in(Config()).get(table, [])), *rows["arm"]])
    wide = rows[rows["label_share"] == share].pivot(index="arm", columns="seed", values=score)
    return wide.loc[[name for name in order if name in wide.index]].rename_axis(None)


def paired(differences: pd.Series) -> tuple[float, float, float]:
    """The mean of one difference a seed, and Student's 95% interval for it. One seed gives no interval."""
    mean, count = differences.mean(), differences.count()
    half = stats.t.ppf(0.975, count - 1) * differences.sem() if count > 1 else np.nan
    return mean, mean - half, mean + half


def compare(results: pd.DataFrame, table: str, score: str = "accuracy", share: float = 1) -> pd.DataFrame:
    """Each arm's mean and SD, the arm that it is set `against`, and the difference with its interval."""
    wide, arms = by_seed(results, table, score, share), built_in(Config()).get(table, [])
    first = arms[0].name if arms else wide.index[0]
    against = {arm.name: arm.against for arm in arms}
    rows = pd.DataFrame({"mean": wide.mean(axis=1), "sd": wide.std(axis=1), "seeds": wide.count(axis=1)})
    rows["against"] = [against.get(name) or first for name in wide.index]
    differences = wide - wide.reindex(rows["against"]).to_numpy()
    rows[["difference", "low", "high"]] = [paired(row) for _, row in differences.iterrows()]
    rows.loc[rows["against"] == rows.index, ["difference", "low", "high"]] = np.nan
    return rows[rows["seeds"] > 0]  # a control lacks some scores


def by_budget(results: pd.DataFrame, table: str, score: str = "accuracy") -> dict[str, pd.DataFrame]:
    """`compare` at each label budget, by its name."""
    shares = results["label_share"].unique()
    return {f"{share:.0%} of labels": compare(results, table, score, share) for share in shares}


def _in_words(rows: pd.DataFrame, score: str) -> pd.DataFrame:
    x = rows[["mean", "sd", "difference", "low", "high"]] * (100 if score in SHARES else 1)

    def formatted(template: str, *columns: str) -> pd.Series:
        return x[list(columns)].apply(lambda row: "" if row.isna().any() else template.format(*row), axis=1)

    level = formatted("{:.1f}", "mean") + formatted(" ± {:.1f}", "sd")
    gain = formatted("{:+z.1f}", "difference") + formatted(" ({:+z.1f} to {:+z.1f})", "low", "high")
    return pd.DataFrame({LEVEL: level, "gain": gain})


def _side_by_side(comparisons: dict[str, pd.DataFrame], score: str) -> pd.DataFrame:
    """With the number of seeds and the arm to beat, where these differ between rows."""
    about = next(iter(comparisons.values()))[["seeds", "against"]]
    about = about.loc[:, about.nunique() > 1]
    parts = {name: _in_words(rows, score) for name, rows in comparisons.items()}
    return pd.concat(parts | {"": about.mask(about.eq(about.index, axis=0), "")}, axis=1)


def summary(results: pd.DataFrame, table: str, score: str = "accuracy") -> pd.DataFrame:
    """Mean ± SD over the seeds at each label budget, and the paired gain with its 95% interval."""
    return _side_by_side(by_budget(results, table, score), score)


def rates(results: pd.DataFrame, table: str) -> pd.DataFrame:
    """Mean ± SD of specificity and sensitivity, at each label budget."""
    levels = {
        s: summary(results, table, s).xs(LEVEL, axis=1, level=1) for s in ("specificity", "sensitivity")
    }
    return pd.concat(levels, axis=1)


def geometry(results: pd.DataFrame, table: str) -> pd.DataFrame:
    """The mean LID and the effective rank of the training scans' features."""
    scores = {"mean LID": "lid", "effective rank": "effective_rank"}
    return _side_by_side({name: compare(results, table, score) for name, score in scores.items()}, "lid")


def compute(results: pd.DataFrame, table: str) -> pd.DataFrame:
    """What each arm had: its encoder, and the steps, views and seconds of its pre-training."""
    rows = _rows_by_arm(results, table).groupby("arm")
    numbers = rows[["parameters", "steps", "views", "seconds"]].mean()
    shown = rows[["encoder", "protocol"]].first().join(numbers.map("{:,.0f}".format, na_action="ignore"))
    return shown.fillna("").loc[by_seed(results, table).index].rename_axis(None)


def _joined_heading(column: str | tuple[str, ...]) -> str:
    """Markdown has one row of headings."""
    return column if isinstance(column, str) else ": ".join(part for part in column if part)


def export(results: pd.DataFrame, folder: Path) -> None:
    """Every table as Markdown and as LaTeX, which needs the booktabs package."""
    for name in names(results):
        tables = {name: summary(results, name), f"{name}-geometry": geometry(results, name)}
        if name == "methods":
            tables["methods-rates"] = rates(results, name)
            tables["methods-compute"] = compute(results, name)
        for stem, table in tables.items():
            flat = table.set_axis([_joined_heading(column) for column in table], axis=1)
            write_text(flat.to_markdown(disable_numparse=True) + "\n", folder / f"{stem}.md")
            write_text(table.to_latex(escape=True, multicolumn_format="c"), folder / f"{stem}.tex")
