"""The lessons' explorers: a plain function from a few values to a figure, and a control for each value."""

from collections.abc import Callable
from dataclasses import replace

import ipywidgets as widgets
import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from scipy.special import softmax

from retilid import views
from retilid.analysis.gradcam import Explanation, explain
from retilid.augment import POLICIES, random_views
from retilid.config import Config
from retilid.data import retina, simulator
from retilid.data.images import stored_shape
from retilid.data.phantoms import CLASSES
from retilid.data.scans import Scans
from retilid.geometry import manifolds
from retilid.geometry.estimators import lid
from retilid.runs import Run
from retilid.studies import tables
from retilid.training.checkpoints import History
from retilid.views.explorer import Explorer, menu, show, slider

SHAPES: dict[str, Callable[[int], np.ndarray]] = {
    "Swiss roll (2)": manifolds.swiss_roll,
    "helix (1)": manifolds.line,
    "sphere (2)": manifolds.sphere,
    "ball (3)": manifolds.ball,
}


def manifold(points: int = 1500) -> Explorer:
    def draw(shape: str, k: int, noise: float) -> go.Figure:
        cloud = SHAPES[shape](points) + np.random.default_rng(1).normal(0, noise, (points, 3))
        lids = lid(cloud, k)
        return views.cloud(
            cloud, lids, f"{shape}, k = {k}: median LID {np.median(lids):.2f}", scale=(0.5, 3.5)
        )

    sizes, noises = [4, 8, 16, 32, 64, 128, 256], [0, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16]
    return Explorer(draw, shape=menu(SHAPES), k=slider(sizes, 32), noise=slider(noises, 0))


def studio(config: Config) -> Explorer:
    """A simulated eye, from the scanner to the encoder."""

    def draw(
        disease: str, patient: int, severity: float, flatten: bool, policy: str, crop: float
    ) -> go.Figure:
        rng = np.random.default_rng(patient)
        scan, mask = simulator.simulate(replace(simulator.Eye.draw(disease, rng), severity=severity), rng)
        prepared, _ = retina.prepare(scan, stored_shape(config), flatten)
        shape, chosen = (config.height, config.width), replace(POLICIES[policy], crop_scale=crop)
        batch = random_views(
            torch.tensor(prepared).repeat(3, 1, 1), shape, chosen, torch.Generator().manual_seed(patient)
        )
        pictures = [scan, views.overlay(scan, mask), prepared, *(255 * batch[:, 0]).byte().numpy()]
        captions = ["as scanned", "the lesion", "as prepared", "view 1", "view 2", "view 3"]
        return views.gallery(pictures, captions, f"Simulated patient {patient}: {disease}", columns=3)

    return Explorer(
        draw,
        disease=menu(CLASSES, "DME"),
        patient=slider(range(1, 51), 1),
        severity=slider(np.linspace(0, 1, 6).round(1).tolist(), 0.8),
        flatten=widgets.Checkbox(True),
        policy=menu(POLICIES, config.augment),
        crop=slider([0.08, 0.2, 0.35, 0.5, 0.75, 1.0], 0.5),
    )


def temperature(similarity: np.ndarray) -> Explorer:
    """Whom each view picks, from cosine similarities (2N, 2N) in which rows i and i + N are partners."""
    rows = np.arange(len(similarity))
    partners = np.roll(rows, len(rows) // 2)

    def draw(temperature: float) -> go.Figure:
        logits = similarity / temperature
        np.fill_diagonal(logits, -np.inf)  # a view cannot pick itself
        chances = softmax(logits, axis=1)
        loss = -np.log(chances[rows, partners]).mean()
        return views.pairs(
            chances, f"Chance of picking each view at temperature {temperature}: loss {loss:.2f}", 0
        )

    return Explorer(draw, temperature=slider([0.02, 0.05, 0.1, 0.25, 0.5, 1, 2, 5], 0.25))


def threshold(predictions: pd.DataFrame) -> Explorer:
    """One class against the rest, from columns `label`, `prediction` and `p_<CLASS>`."""

    def draw(disease: str, threshold: float) -> go.Figure:
        p, actual = predictions[f"p_{disease}"], predictions["label"] == disease
        found, alarms = (p >= threshold)[actual], (p >= threshold)[~actual]
        title = (
            f"{disease}: finds {found.sum()} of {len(found)}; false alarms: {alarms.sum()} of {len(alarms)}"
        )
        return views.decision(p[actual], p[~actual], threshold, disease, title)

    steps = [0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99]
    missed = (predictions["label"] != predictions["prediction"]).groupby(predictions["label"]).sum()
    return Explorer(draw, disease=menu(missed.index, missed.idxmax()), threshold=slider(steps, 0.5))


def comparison(results: pd.DataFrame, names: list[str]) -> Explorer:
    """Any score of these tables of a study, as gains paired by seed."""

    def draw(table: str, score: str, labels: str) -> go.Figure:
        rows = tables.compare(results, table, score, float(labels.rstrip("%")) / 100)
        unit = ("gain in points", 100) if score in tables.SHARES else ("gain", 1)
        return views.forest({f"{labels} of labels": rows}, f"{results['data'][0]}, {table}: {score}", *unit)

    scores = ["accuracy", "cv_accuracy", "sensitivity", "specificity", "lid", "effective_rank"]
    return Explorer(draw, table=menu(names), score=menu(scores), labels=menu(["100%", "10%", "1%"]))


class LiveHistory(widgets.VBox):
    """The curves of a pre-training, for the `on_epoch` of `retilid.pretrain`."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.figure = go.FigureWidget(views.history(pd.DataFrame(), title))
        super().__init__([self.figure])

    def show(self, history: History | pd.DataFrame) -> None:
        show(self.figure, views.history(pd.DataFrame(history), self.title))


def _explain(run: Run, scans: Scans, row: int, label: str | None = None) -> Explanation:
    return explain(run.classifier, run.classes, scans.read(row), run.config, label)


def atlas(run: Run, scans: Scans) -> Explorer:
    """A run's UMAP. Clicking a point shows its scan, its Grad-CAM and its nearest neighbours."""
    space = run.feature_space()
    features = np.array(run.features()[space.index])

    def draw(point: int) -> go.Figure:
        distances = np.linalg.norm(features - features[point], axis=1)
        distances[point] = -1
        chosen, *nearest = (space.iloc[at] for at in np.argsort(distances)[:5])
        pictures = [scans.read(scan.name) for scan in [chosen, *nearest]]
        captions = [f"{chosen['label']}, LID {chosen['lid']:.1f}"]
        for scan in nearest:
            caption = f"neighbour: {scan['label']}"
            if chosen["patient"] and scan["patient"] == chosen["patient"]:
                caption += ", same patient"
            captions.append(caption)
        if run.classes:
            found = _explain(run, scans, chosen.name)
            pictures.insert(1, views.overlay(found.scan, found.heat))
            captions.insert(1, f"Grad-CAM for {found.label}")
        return views.atlas(
            space,
            [chosen.name, *(scan.name for scan in nearest)],
            pictures,
            captions,
            f"{scans.title}: {chosen['file']}",
        )

    explorer = Explorer(draw, point=widgets.BoundedIntText(0, max=len(space) - 1))

    def select(trace: go.Scatter, clicked: go.FigureWidget, _: object) -> None:
        if clicked.point_inds:
            explorer.controls["point"].value = int(trace.customdata[clicked.point_inds[0]])

    for trace in explorer.figure.data[:-1]:  # the last holds the rings
        trace.on_click(select)
    return explorer


def attention(run: Run, scans: Scans) -> Explorer:
    """The Grad-CAM of any class on any test scan."""
    test = run.split[run.split["split"] == "test"]

    def draw(scan: int, evidence_for: str) -> go.Figure:
        found = _explain(run, scans, test.index[scan], evidence_for)
        verdict = f"{found.label}: {found.probability:.0%}"
        if found.blank:
            verdict += ", blank map"
        captions = [f"truly {test['label'].iloc[scan]}", verdict]
        pictures = [found.scan, views.overlay(found.scan, found.heat)]
        return views.gallery(pictures, captions, f"{scans.title}: {test['file'].iloc[scan]}", columns=2)

    return Explorer(draw, scan=slider(range(len(test)), 0), evidence_for=menu(run.classes))
