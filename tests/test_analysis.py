import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import retilid
from retilid.analysis.gradcam import explain, gradcam
from retilid.analysis.metrics import Scorer
from retilid.analysis.probes import draw_labels, fit_probe, knn
from retilid.methods.encoders import Classifier, Encoder


def test_scores_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    p = rng.dirichlet([1, 1, 1], 300) + 0.3 * np.eye(3)[truth]
    guess, ours = p.argmax(1), Scorer(truth, np.arange(300), list("abc")).detailed(p)
    specificity = [metrics.recall_score(truth != c, guess != c) for c in range(3)]
    assert ours["accuracy"] == pytest.approx(metrics.accuracy_score(truth, guess))
    assert ours["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, guess))
    assert ours["sensitivity"] == pytest.approx(metrics.recall_score(truth, guess, average="macro"))
    assert ours["specificity"] == pytest.approx(np.mean(specificity))
    assert ours["confusion"] == metrics.confusion_matrix(truth, guess).tolist()
    assert ours["per_class"]["c"]["precision"] == pytest.approx(
        metrics.precision_score(truth == 2, guess == 2)
    )


def test_intervals_count_patients_not_scans():
    right = np.arange(100) < 80  # the binomial interval is 0.8 +- 1.96 * 0.04, however many scans each has
    for each in (1, 10):
        scorer = Scorer(np.ones(100 * each, int), np.repeat(np.arange(100), each), ["a", "b"])
        interval = scorer.overall(np.repeat(right, each).astype(int))["accuracy_interval"]
        assert interval == pytest.approx([0.722, 0.878], abs=0.015)


def test_a_perfect_score_on_ten_patients_is_uncertain():
    truth = np.arange(10) % 2
    result = Scorer(truth, np.arange(10), list("abc")).detailed(np.eye(3)[truth])
    assert result["accuracy_interval"] == pytest.approx([0.6915, 1], abs=1e-4)  # Clopper-Pearson
    assert result["balanced_accuracy"] == 1 and result["per_class"]["c"]["sensitivity"] is None


def test_one_patient_gives_a_wide_interval():
    low, high = Scorer(np.ones(3, int), np.zeros(3), ["a", "b"]).overall(np.array([1, 0, 0]))[
        "accuracy_interval"
    ]
    assert low < 0.01 and high > 0.95


@pytest.mark.parametrize("classes", [2, 4])
def test_probe_as_one_layer_gives_scikit_learns_probabilities(classes):
    rng = np.random.default_rng(0)
    labels = np.minimum(rng.integers(6, size=90), classes - 1)
    x = (rng.normal(size=(90, 5)) + labels[:, None]) * [1, 10, 100, 0.1, 0] + 5
    weight, bias = fit_probe(x, labels)
    oracle = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, class_weight="balanced")).fit(
        x, labels
    )
    np.testing.assert_allclose(
        torch.tensor(x @ weight.T + bias).softmax(1), oracle.predict_proba(x), atol=1e-6
    )


def test_knn_works_from_one_label_a_class():
    assert knn(np.eye(3), np.arange(3), np.array([[0, 0.2, 1], [1, 0, 0.3]])).tolist() == [2, 0]


def test_label_budgets_keep_every_class():
    labels = np.repeat([0, 1, 2], [900, 90, 10])
    assert np.bincount(labels[draw_labels(labels, 0.1, 0)]).tolist() == [90, 9, 1]
    assert np.bincount(labels[draw_labels(labels, 0.01, 0)]).tolist() == [9, 1, 1]
    assert set(draw_labels(labels, 0.1, 0)) != set(draw_labels(labels, 0.1, 1))


@pytest.mark.parametrize(
    ("name", "height", "layer"),
    [("tiny", 48, "4"), ("regnety_002", 96, "s3"), ("resnet18", 96, "layer3"), ("resnet18", 224, "layer4")],
)
def test_gradcam_on_a_frozen_encoder_agrees_with_pytorch_grad_cam(name, height, layer):
    torch.manual_seed(0)
    encoder = Encoder(retilid.Config(encoder=name, weights="random"))
    classifier, views = Classifier(encoder, 3).eval(), torch.rand(3, 1, height, 128)
    torch.nn.init.normal_(classifier.head.weight, 0.2)
    with GradCAM(classifier, [classifier.encoder.backbone.get_submodule(layer)]) as oracle:
        expected = oracle(views, [ClassifierOutputTarget(target) for target in (2, 0, 1)])
    with torch.no_grad():
        ours = gradcam(classifier.requires_grad_(False), views, torch.tensor([2, 0, 1]))
    floor = ours.amin(
        (1, 2), keepdim=True
    )  # the oracle stretches each map down to 0; here 0 means no evidence
    assert expected.std() > 0.1
    np.testing.assert_allclose((ours - floor) / (1 - floor), expected, atol=2e-3)


class BrightSpots(torch.nn.Sequential):
    """An encoder with a known answer: its one feature is the brightest pixels."""

    width = 1

    def gradcam_layer(self, height):
        return self[0]

    def forward(self, views):
        return self[0](views - 0.85 * views.max()).mean((2, 3))


@pytest.mark.parametrize("settings", [{}, {"flatten": False, "centre_crop": 0.875}])
def test_maps_land_on_the_original_scan_and_say_when_blank(quick, folder, settings):
    scan = np.asarray(Image.open(folder / "NORMAL/NORMAL-4-1.png")) // 3
    row = int(scan[20:-20, 220:240].mean(1).argmax()) + 20
    scan[row - 4 : row + 4, 226:234] = 230
    classifier = Classifier(BrightSpots(torch.nn.ReLU()), 2)
    classifier.head.weight.data = torch.tensor([[1.0], [-1.0]])
    found = explain(classifier, ["spot", "none"], scan, quick(**settings))
    assert (found.label, found.blank, found.heat.shape) == ("spot", False, scan.shape)
    assert np.argwhere(found.heat > 0.5).mean(0) == pytest.approx([row - 0.5, 229.5], abs=2)
    assert explain(classifier, ["spot", "none"], scan, quick(**settings), "none").blank


def test_a_few_patients_get_a_wide_interval():
    guesses = np.arange(20) % 10 == 0  # two patients, right eight and nine times in ten
    guesses[1] = True
    scorer = Scorer(np.zeros(20, int), np.arange(20) // 10, ["a", "b"])
    low, high = scorer.overall(guesses.astype(int))["accuracy_interval"]
    assert low < 0.2 and high > 0.99
