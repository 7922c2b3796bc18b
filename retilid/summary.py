"""A run's result in words, for the terminal, the notebooks and the top of the report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from retilid.data.audit import patient_cautions
from retilid.runs import Run

FEW_SCANS = 10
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


def _count(run: Run, rows: np.ndarray) -> str:
    patients = run.partition.count_patients(rows)
    return f"{len(rows):,} scans of {patients:,} patients" if patients else f"{len(rows):,} scans"


def _accuracy(scores: dict[str, Any]) -> str:
    low, high = scores["accuracy_interval"]
    return f"{scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"


def headline(run: Run) -> str:
    """The result, its interval and the data behind it."""
    metrics, split, source = run.metrics, run.partition, run.data["name"]
    if metrics["accuracy"] is not None:
        return f"Accuracy {_accuracy(metrics)} on a test set of {_count(run, split.test)} from {source}."
    if estimate := metrics.get("cross_validation"):
        rows = run.split.reset_index().merge(run.cv_predictions[["file", "slice"]])["index"].to_numpy()
        result = f"{_accuracy(estimate)} on {_count(run, rows)} from {source}"
        return f"No test set. Cross-validated estimate: {result}."
    lack = "no labelled test scans" if run.classes else "no labels, hence no classifier"
    done = "Pre-trained on" if run.config.epochs else "Encoded"
    return f"{done} {_count(run, split.pretraining)} from {source}. No accuracy: {lack}."


def controls(run: Run) -> str:
    """What the same probe makes of the features and of their controls; empty without a score."""
    rows = {(r["features"], r["protocol"]): r for r in run.metrics.get("table", []) if r["label_share"] == 1}
    if not rows:
        return ""
    after, before, pixels = (
        percent(rows[name, "probe"]["accuracy"]) for name in ("pretrained", "untrained", "pixels")
    )
    on_encoder = f"{after} on the pre-trained encoder, {before} before pre-training"
    if not run.config.epochs:
        on_encoder = f"{before} on the encoder, which was not pre-trained here,"
    return (
        f"That is the delivered classifier ({PROTOCOL_NAMES[run.config.classifier]}). A linear probe scores "
        f"{on_encoder} and {pixels} on raw pixels; "
        f"chance is {percent(rows['none', 'chance']['accuracy'])}."
    )


def cautions(run: Run) -> list[str]:
    """What a reader must know before trusting the score."""
    lines = [*run.data["notes"], *_split_cautions(run), *_score_cautions(run)]
    if not run.config.epochs and run.config.weights == "random":
        lines.insert(0, "The encoder starts from random weights, and epochs=0 gave it no pre-training.")
    if run.data["simulated"]:
        lines.insert(0, "The scans are simulated. These figures say nothing about real patients.")
    return lines


def _split_cautions(run: Run) -> Iterator[str]:
    split = run.split
    if leaks := int(split["leak"].sum()):
        fate = "were left out" if run.config.drop_leaks else "were kept, so the score may be optimistic"
        yield (
            f"{leaks:,} training or val scans share a patient, volume or copy with held-out ones, and {fate}."
        )
    largest = split["group"].value_counts().max()
    if 2 * largest > len(split):
        yield (
            f"{largest:,} of the {len(split):,} scans are linked by patient, volume or copy, and cannot be "
            "divided. If they are not one patient's, give their patients in a label table."
        )
    if strays := int((split["split"].eq("dropped") & ~split["leak"]).sum()):
        yield f"{strays:,} photographs among the B-scans were left out."
    seen = split["group"].isin(split["group"][split["pretraining"].eq("train") & split["split"].ne("train")])
    count = int((seen & split["split"].eq("test")).sum())
    if count and run.config.epochs:
        yield (
            f"Pre-training saw {count:,} test scans or their patients, though without labels, "
            "so the score may be optimistic."
        )
    yield from patient_cautions(split)
    if unknown := int((split["patient"].eq("") & run.partition.labelled).sum()):
        yield (
            f"The patient is unknown for {unknown:,} labelled scans. One eye may be both trained on "
            "and scored, so the score may be optimistic and its interval too narrow."
        )


def _score_cautions(run: Run) -> Iterator[str]:
    metrics, estimate = run.metrics, run.metrics.get("cross_validation")
    if metrics.get("collapsed") and not run.config.epochs:
        yield "The encoder's features hardly tell the scans apart. Pre-train it, or start from other weights."
    elif metrics.get("collapsed"):
        yield (
            "The pre-trained features have collapsed: they hardly tell the scans apart. "
            "Train again with a lower base_lr, or with another method."
        )
    scores = metrics if metrics["accuracy"] is not None else estimate or {"per_class": {}}
    counts = {name: figures["scans"] for name, figures in scores["per_class"].items()}
    if unscored := [name for name, count in counts.items() if count == 0]:
        yield f"No held-out scan shows {', '.join(unscored)}, so the score does not cover that."
    if few := [f"{name} ({count})" for name, count in counts.items() if 0 < count < FEW_SCANS]:
        yield f"Few scans were scored for {', '.join(few)}, so their figures are rough."
    if estimate and scores is metrics:
        yield f"Cross-validation on the training patients gives a second estimate: {_accuracy(estimate)}."
    if estimate:
        line = (
            "The cross-validated estimate holds for new scans only if the labelled ones were drawn at random."
        )
        if run.config.epochs:
            line += " Pre-training saw those scans, though without labels, which may raise it."
        yield line
    if expected := metrics.get("expected_accuracy"):
        yield (
            "Cross-validation reads low on scans that were suggested for being doubtful. "
            f"Calibrated confidence puts the accuracy on the unlabelled scans at about {expected:.0%}."
        )
    if flags := metrics.get("flags"):
        yield f"{sum(flags.values()):,} test scans are flagged ({_tally(flags)}), and count in the score."
    if metrics.get("calibration", {}).get("scans") == 0:
        yield "No training patient could be held out, so the probabilities are not calibrated."
    if count := metrics.get("guessed_labels"):
        given = len(run.partition.train)
        yield (
            f"The classifier learnt from {given:,} labels, and from {count:,} more that it guessed itself. "
            "A disease that has no label yet is taken for one that has."
        )
    if count := metrics.get("conflicting_labels"):
        yield f"{count:,} scans are copies of each other with different labels. `retilid inspect` names them."
    if (size := metrics.get("size_predicts_label")) and size["predicts"]:
        yield (
            f"Image size alone predicts the label ({size['balanced_accuracy']:.0%} balanced accuracy, where "
            f"chance is {size['chance']:.0%}), so the model may partly recognise how a scan was taken."
        )
    if (accuracy := metrics.get("val_accuracy")) is not None:
        yield f"Accuracy on the val folder is {accuracy:.1%}. Choose settings by that, not by the test."


def _tally(counts: Any) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


def calibration(run: Run) -> str:
    """How the probabilities were calibrated, and how well that holds."""
    metrics, fitted = run.metrics, run.metrics.get("calibration", {})
    if not fitted.get("scans"):
        return "These probabilities are not calibrated."
    tested = metrics["accuracy"] is not None
    error = (metrics if tested else metrics["cross_validation"])["calibration_error"]
    return (
        f"A temperature of {fitted['temperature']:.2f} was fitted on {fitted['scans']:,} held-out training "
        f"scans. On {'the test scans' if tested else 'them'}, confidence and accuracy differ by "
        f"{100 * error:.1f} points on average."
    )


def predicted(run: Run, table: pd.DataFrame, unit: str) -> Iterator[str]:
    """A table from `Run.predict`, summed up."""
    flagged = table["flag"] != ""
    calls, flags = _tally(table["prediction"][~flagged].value_counts()), table["flag"][flagged].value_counts()
    outcomes = [calls]
    if flags.sum():
        outcomes.append(f"{flags.sum():,} flagged ({_tally(flags)}), and not counted in any class")
    yield f"{len(table):,} {unit}(s): {'; '.join(filter(None, outcomes))}."
    yield from table.attrs["problems"]
    yield from table.attrs["notes"]
    if run.familiar is None:
        yield "Not calibrated, and blind to unfamiliar scans. `retilid fit` on several patients mends both."
    if run.data["simulated"]:
        yield "This model was trained on simulated scans, and says nothing about real ones."


def _spread(accuracies: list[float]) -> str:
    return f"{100 * np.std(accuracies, ddof=1):.1f}" if len(accuracies) > 1 else ""


def results_table(run: Run, label_share: float = 1.0) -> pd.DataFrame:
    """Every protocol and control at one label budget. Brackets hold 95% intervals; SD is over seeds."""
    names = PROTOCOL_NAMES | {"delivered": f"{PROTOCOL_NAMES[run.config.classifier]}, delivered"}
    rows = [
        {
            "Features": FEATURE_NAMES[row["features"]],
            "Classifier": names[row["protocol"]],
            "Accuracy": percent(row["accuracy"], row["accuracy_interval"]),
            "SD": _spread(row["accuracy_by_seed"]),
            "Balanced accuracy": percent(row["balanced_accuracy"], row["balanced_accuracy_interval"]),
            "Specificity": percent(row["specificity"], row["specificity_interval"]),
        }
        for row in run.metrics["table"]
        if row["label_share"] == label_share or row["protocol"] == "chance"
        if run.config.epochs or row["features"] != "untrained"  # they would only repeat other rows
    ]
    table = pd.DataFrame(rows).set_index(["Features", "Classifier"]).rename_axis([None, None])
    return table if table["SD"].any() else table.drop(columns="SD")


def class_table(run: Run) -> pd.DataFrame:
    """The delivered classifier, one class against the rest. Without a test set, by cross-validation."""
    tested = run.metrics["accuracy"] is not None
    rows = {
        name: {
            "Test scans" if tested else "Held-out scans": figures["scans"],
            "Sensitivity": percent(figures["sensitivity"], figures["sensitivity_interval"]),
            "Specificity": percent(figures["specificity"]),
            "Precision": percent(figures["precision"]),
            "ROC area": percent(figures["roc_auc"]),
            "Average precision": percent(figures["average_precision"]),
        }
        for name, figures in (run.metrics if tested else run.metrics["cross_validation"])["per_class"].items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")
