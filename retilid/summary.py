"""A run's result in words, for the terminal, the notebooks and the top of the report."""

import pandas as pd

from retilid.runs import Run

FEATURE_NAMES = {
    "pretrained": "pre-trained encoder",
    "untrained": "before pre-training",
    "pixels": "raw pixels",
    "none": "chance",
}
PROTOCOL_NAMES = {
    "finetune": "fine-tuning",
    "linear": "linear protocol (Table 3)",
    "probe": "cached probe",
    "knn": "k-NN",
    "chance": "commonest class",
}


def percent(value: float | None, interval: list[float] | None = None) -> str:
    """As in "96.2% (94.1 to 98.0)"."""
    if value is None or pd.isna(value):
        return "n/a"
    return f"{value:.1%}" + (f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else "")


def _count(scans: pd.DataFrame) -> str:
    known = scans["patient"].ne("").all()
    return f"{len(scans):,} scans" + f" of {scans['patient'].nunique():,} patients" * bool(known)


def headline(run: Run) -> str:
    """The result, its interval and the data behind it."""
    metrics, split, source = run.metrics, run.split, run.data["name"]
    if metrics["accuracy"] is None:
        lack = "no labelled test scans" if run.classes else "no labels, hence no classifier"
        return (
            f"Pre-trained on {_count(split[split['split'] == 'train'])} from {source}. No accuracy: {lack}."
        )
    low, high = metrics["accuracy_interval"]
    test = split[(split["split"] == "test") & (split["label"] != "")]
    return (
        f"Accuracy {metrics['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) "
        f"on a test set of {_count(test)} from {source}."
    )


def controls(run: Run) -> str:
    """What the same probe makes of the features and of their controls; empty without a score."""
    rows = {(r["features"], r["protocol"]): r for r in run.metrics.get("table", []) if r["label_share"] == 1}
    if not rows:
        return ""
    after, before, pixels = (
        percent(rows[name, "probe"]["accuracy"]) for name in ("pretrained", "untrained", "pixels")
    )
    return (
        f"That is the delivered classifier ({PROTOCOL_NAMES[run.config.classifier]}). A linear probe scores "
        f"{after} on the pre-trained encoder, {before} before pre-training and {pixels} on raw pixels; "
        f"chance is {percent(rows['none', 'chance']['accuracy'])}."
    )


def cautions(run: Run) -> list[str]:
    """What a reader must know before trusting the score."""
    split, notes = run.split, []
    test = split[split["split"] == "test"]
    if run.data["simulated"]:
        notes.append("The scans are simulated. These figures say nothing about real patients.")
    if leaks := int(split["leak"].sum()):
        fate = "were left out" if run.config.drop_leaks else "were kept, so the score may be optimistic"
        notes.append(
            f"{leaks:,} training or val scans share a patient or file with held-out ones, and {fate}."
        )
    if len(test) and (unknown := int(split["patient"].eq("").sum())):
        notes.append(
            f"The patient is unknown for {unknown:,} scans. One eye may be in both training and test sets, "
            "so the score may be optimistic and its interval too narrow."
        )
    if len(test) and (untested := sorted(set(run.classes) - set(test["label"]))):
        notes.append(f"No test scan shows {', '.join(untested)}, so the score does not cover that.")
    if (accuracy := run.metrics.get("val_accuracy")) is not None:
        notes.append(
            f"Accuracy on the val folder is {accuracy:.1%}. Choose settings by that, not by the test."
        )
    return notes


def results_table(run: Run, label_share: float = 1.0) -> pd.DataFrame:
    """Every protocol and control at one label budget. Brackets hold 95% intervals; SD is over seeds."""
    names = PROTOCOL_NAMES | {"delivered": f"{PROTOCOL_NAMES[run.config.classifier]}, delivered"}
    rows = [
        {
            "Features": FEATURE_NAMES[row["features"]],
            "Classifier": names[row["protocol"]],
            "Accuracy": percent(row["accuracy"], row["accuracy_interval"]),
            "SD": f"{100 * pd.Series(by_seed).std():.1f}"
            if len(by_seed := row["accuracy_by_seed"]) > 1
            else "",
            "Balanced accuracy": percent(row["balanced_accuracy"], row["balanced_accuracy_interval"]),
            "Specificity": percent(row["specificity"], row["specificity_interval"]),
        }
        for row in run.metrics["table"]
        if row["label_share"] == label_share or row["protocol"] == "chance"
    ]
    table = pd.DataFrame(rows).set_index(["Features", "Classifier"]).rename_axis([None, None])
    return table if table["SD"].any() else table.drop(columns="SD")


def class_table(run: Run) -> pd.DataFrame:
    """The delivered classifier, one class against the rest."""
    rows = {
        name: {
            "Test scans": figures["scans"],
            "Sensitivity": percent(figures["sensitivity"], figures["sensitivity_interval"]),
            "Specificity": percent(figures["specificity"]),
            "Precision": percent(figures["precision"]),
            "ROC area": percent(figures["roc_auc"]),
            "Average precision": percent(figures["average_precision"]),
        }
        for name, figures in run.metrics["per_class"].items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")
