"""From an unlabelled folder to a classifier: suggestions, the labeller, spreading and self-training."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons
from sklearn.semi_supervised import LabelSpreading
from typer.testing import CliRunner

import retilid
from retilid import RetilidError, summary
from retilid.analysis.probes import probe
from retilid.analysis.selection import choose, evened, expected_accuracy, worth
from retilid.analysis.spreading import confident_labels, guess, in_proportion, spread
from retilid.classify import task
from retilid.classify.delivery import DELIVERED
from retilid.cli import app
from retilid.course.labeller import Labeller
from retilid.course.rounds import Rounds
from retilid.data.sheets import read_table
from retilid.data.splits import Split


def clusters(sizes, seed=0):
    rng, kinds = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    return np.eye(16)[kinds] + 0.02 * rng.normal(size=(len(kinds), 16)), kinds


def test_spreading_agrees_with_scikit_learn():
    points, labels = np.random.default_rng(0).normal(size=(150, 5)), np.full(150, -1)
    labels[:6] = [0, 1, 2] * 2
    cosine = 1 - cdist(*[points - points.mean(0)] * 2, "cosine") - 3 * np.eye(150)
    weights = np.where(cosine >= np.sort(cosine)[:, -10, None], cosine**3, 0)
    oracle = LabelSpreading(lambda *_: weights + weights.T, alpha=0.9, max_iter=500, tol=1e-9)
    np.testing.assert_allclose(
        spread(points, labels), oracle.fit(points, labels).label_distributions_, atol=0.01
    )


def test_labels_follow_a_curved_cluster_and_reach_no_other():
    moons, kinds = make_moons(400, shuffle=False, noise=0.04, random_state=0)
    points = np.vstack([np.column_stack([moons, np.full(400, 20)]), clusters([400])[0][:, :3] - [0, 0, 20]])
    labels = np.full(800, -1)
    labels[[0, 100, 200, 300]] = [0, 0, 1, 1]
    guessed = confident_labels(spread(points, labels), labels)
    assert (guessed[400:] == -1).all() and 300 < (guessed >= 0).sum() < 330
    assert (guessed[:400] == kinds)[guessed[:400] >= 0].all()


@pytest.mark.parametrize("given", [[], [0, 1, 2, 3]])
def test_picks_are_those_of_a_plain_greedy_search(given):
    points, labels = np.random.default_rng(1).normal(size=(80, 6)), np.full(80, -1)
    labels[given] = np.arange(len(given)) % 2
    cosine, weights = 1 - cdist(*[evened(points)] * 2, "cosine"), worth(points, labels)
    picks = list(given)
    for _ in range(12):
        picks.append(max(set(range(80)) - set(picks), key=lambda j: cosine[[*picks, j]].max(0) @ weights))
    assert choose(points, labels, 12) == picks[len(given) :]


def test_picks_find_a_rare_cluster_and_pass_over_labelled_ones():
    points, kinds = clusters([100, 50, 20, 4])
    points = points @ np.random.default_rng(0).normal(size=(16, 16))  # no feature is noise alone
    labels = np.full(174, -1)
    picked = kinds[choose(points, labels, 8)].tolist()
    assert picked[:3] == [0, 1, 2] and 3 in picked  # eight random picks miss it five times in six
    labels[[0, 160]] = [0, 1]
    picked = kinds[choose(points, labels, 6)].tolist()
    assert picked[0] == 1 and 3 in picked


def clinic(seed):
    """One common class, and two rare ones at its edges."""
    rng, kinds = np.random.default_rng(seed), np.repeat([0, 1, 2], [540, 30, 30])
    return 3.5 * np.eye(8)[kinds] * (kinds > 0)[:, None] + rng.normal(size=(600, 8)), kinds


def test_scaling_meets_the_proportions_and_keeps_the_odds():
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], 200)
    scaled = in_proportion(shares, np.array([0.7, 0.25, 0.05]))
    np.testing.assert_allclose([*scaled.mean(0), *scaled.sum(1)], [0.7, 0.25, 0.05, *[1] * 200], atol=1e-4)
    assert np.linalg.matrix_rank(scaled / shares, 1e-4) == 1  # a factor a row, times a factor a class


@pytest.mark.parametrize("seed", range(3))
def test_guesses_do_not_hand_a_rare_class_the_scans_of_a_common_one(seed):
    points, kinds = clinic(seed)
    labels = np.where(np.arange(600) % 6 == 0, kinds, -1)
    wrong = [(shares(points, labels).argmax(1) != kinds)[:540].sum() for shares in (guess, spread)]
    assert wrong[0] < 54 and wrong[0] < wrong[1] / 2


def test_rounds_seek_the_rare_and_the_estimate_allows_for_their_hardness():
    points, kinds = clinic(0)
    labels = np.full(600, -1)
    assert expected_accuracy(points, labels, np.arange(600)) is None
    for _ in range(6):
        picks = choose(points, labels, 10)
        labels[picks] = kinds[picks]
    assert (labels > 0).sum() >= 9  # a random draw holds 6
    right = (probe(points[labels >= 0], labels[labels >= 0], points) == kinds)[labels < 0].mean()
    assert expected_accuracy(points, labels, np.arange(600)) == pytest.approx(right, abs=0.06)


@pytest.fixture(scope="module")
def unlabelled(folder, quick, tmp_path_factory):
    """A run on a flat folder, in which one scan has a copy. Names still tell the class."""
    data = tmp_path_factory.mktemp("flat")
    for path in folder.glob("*/*.png"):
        shutil.copy(path, data)
    shutil.copy(data / "CNV-1-1.png", data / "CNV-1-9.png")
    return retilid.pretrain(data, quick(finetune_steps=9), tmp_path_factory.mktemp("runs") / "run")


@pytest.fixture
def own(unlabelled, tmp_path):
    return retilid.Run.open(shutil.copytree(unlabelled.folder, tmp_path / "run"), "cpu")


def answer(path):
    table = pd.read_csv(path)
    table.assign(label=table["file"].str.split("-").str[0]).to_csv(path, index=False)
    return set(table["file"])


def test_two_rounds_from_the_command_line(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        return result.stdout

    command("suggest run --count 10 --out a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[0] == "file,slice,label"
    assert pd.read_csv("a.csv")[["slice", "label"]].isna().all(axis=None)
    first = answer("a.csv")
    command("suggest run --count 10 --out b.csv --labels a.csv")
    assert len(both := first | answer("b.csv")) == 20
    assert "learnt from 20 labels, and from" in command("fit run --labels a.csv --labels b.csv")
    fitted = retilid.Run.open("run")
    assert set(fitted.split.query("label != ''")["file"]) == both and len(fitted.cv_predictions) > 10
    assert not both & set(retilid.suggest(fitted, 50)["file"])  # the run's own labels now count


def test_suggestions_leave_out_copies_and_held_out_patients(own, tmp_path):
    assert len(set(retilid.suggest(own, 72)["file"]) & {"CNV-1-1.png", "CNV-1-9.png"}) == 1
    (table := tmp_path / "t.csv").write_text("file,label,split\nCNV-1-9.png,a,\nDME-2-1.png,a,test\n")
    assert not retilid.suggest(own, 68, table)["file"].str.contains("CNV-1-[19]|DME-2-").any()
    with pytest.raises(RetilidError, match="from 1 to 68, not 69"):
        retilid.suggest(own, 69, table)


def test_a_labelled_run_has_nothing_to_suggest(run):
    with pytest.raises(RetilidError, match="has a label already"):
        retilid.suggest(run, 5)


def test_suggesting_never_overwrites_labels(own, tmp_path):
    retilid.suggest(own, 3, out=(path := tmp_path / "t.csv"))
    retilid.suggest(own, 5, out=path)  # untouched, so it may go
    assert len(answer(path)) == 5
    for work in (
        path.read_text(),
        'file,slice,label\n"a,b.png",,"c,d"\n',
        "file,slice,label,note\na,,,odd\n",
    ):
        path.write_text(work)
        with pytest.raises(RetilidError, match="may hold your labels"):
            retilid.suggest(own, 5, out=path)
        assert path.read_text() == work


def test_two_tables_that_disagree_are_both_named(own, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"file,label\nCNV-1-1.png,{name}\n")
    with pytest.raises(RetilidError, match=r"Row 2 of .*b\.csv: .* in row 2 of .*a\.csv"):
        retilid.fit(own, [tmp_path / "a.csv", tmp_path / "b.csv"])


def test_self_training_keeps_given_labels_and_spares_held_out_patients(own, tmp_path, monkeypatch):
    taught, train = {}, task.train_classifier

    def spy(encoder, feed, labels, config, balanced, checkpoint):
        taught[checkpoint.stem] = pd.Series(labels, feed.rows)
        return train(encoder, feed, labels, config, balanced, checkpoint)

    monkeypatch.setattr(task, "train_classifier", spy)
    monkeypatch.setattr("retilid.classify.delivery.mean_confidence", lambda _: 0.3)  # as if the folds had it
    table = own.split[["file"]].assign(label=own.split["file"].str.split("-").str[0])[::4]
    table.assign(split=["test", *[""] * (len(table) - 1)]).to_csv(tmp_path / "t.csv", index=False)
    fitted = retilid.fit(own, tmp_path / "t.csv")
    split, final = fitted.split, taught[DELIVERED]
    given = split.query("label != '' and split == 'train'")
    assert (np.array(fitted.classes)[final[given.index]] == given["label"][final[given.index].index]).all()
    assert fitted.metrics["guessed_labels"] == final.index.nunique() - len(given) > 30
    assert set(split["split"][final.index]) == {"train"} and "guessed" in " ".join(summary.cautions(fitted))
    trained_on = [own.scans().folder / file for file in split.query("split == 'train'")["file"]]
    confidence = fitted.predict(trained_on).filter(like="p_").max(axis=1).mean()
    assert confidence == pytest.approx(0.3, abs=1e-3) and fitted.metrics["expected_accuracy"] == 0.3
    seen = [set(split["patient"][taught[f"fold {fold}"].index]) for fold in (1, 2, 3)]
    assert not set.intersection(*seen) and all(seen)


@pytest.fixture
def labeller(unlabelled, tmp_path, monkeypatch):
    monkeypatch.setattr("retilid.course.labeller.monotonic", itertools.count().__next__)  # a second a call
    (path := tmp_path / "t.csv").write_bytes(
        "note;file;label\ncafé, <b>;CNV-1-1.png;old\n;DME-2-1.png;\n;DME-2-2.png\n".encode("cp1252")
    )
    return Labeller(unlabelled.scans(), path, ["wet", "=dry"])


def test_every_click_is_on_disk_and_other_cells_stay(labeller):
    assert list(labeller.buttons) == ["wet", "=dry", "old"] and "Scan 2 of 3" in labeller.status.value
    picture = labeller.picture.value
    labeller.buttons["wet"].click()
    assert (
        read_table(labeller.path)["label"].tolist() == ["old", "wet", ""]
        and labeller.picture.value != picture
    )

    labeller.path.write_bytes(labeller.path.read_bytes() + b"added;CNV-1-2.png;new\n")
    labeller.buttons["=dry"].click()
    assert "All labelled" in labeller.status.value and read_table(labeller.path)["label"][4] == "=dry"
    labeller.moves["Back"].click()
    labeller.moves["Clear"].click()
    assert labeller.path.read_text("cp1252") == (
        "note;file;label\ncafé, <b>;CNV-1-1.png;old\n;DME-2-1.png;\n;DME-2-2.png;'=dry\n"
        "added;CNV-1-2.png;new\n"
    )
    assert Labeller(labeller.scans, labeller.path, []).position == 1


def test_a_click_that_cannot_be_saved_says_so_and_stays(labeller):
    labeller.path.unlink()
    labeller.buttons["wet"].click()
    assert "Not saved" in labeller.status.value and labeller.position == 1


def test_a_double_click_labels_one_scan(labeller, monkeypatch):
    for now, name in [(10, "wet"), (10.2, "wet"), (10.3, "old"), (11, "=dry")]:
        monkeypatch.setattr("retilid.course.labeller.monotonic", lambda now=now: now)
        labeller.buttons[name].click()
        assert read_table(labeller.path)["label"].tolist() == ["old", "wet", "=dry" if now == 11 else ""]


def test_labels_from_a_spreadsheet_are_passed_over_or_shown_before_they_are_replaced(labeller):
    sorted_anew = "file,label\nDME-2-1.png,mine\nDME-2-2.png,too\nCNV-1-1.png,\n"
    labeller.path.write_text(sorted_anew)
    labeller.buttons["wet"].click()
    assert labeller.path.read_text() == sorted_anew and "now has &#x27;mine" in labeller.status.value
    labeller.moves["Clear"].click()
    labeller.buttons["wet"].click()
    labeller.buttons["old"].click()
    assert read_table(labeller.path)["label"].tolist() == ["wet", "too", "old"]


def test_a_click_never_goes_to_the_scan_that_took_a_deleted_row_s_place(labeller):
    labeller.path.write_text(shorter := "file,label\nCNV-1-1.png,\nDME-2-2.png,\n")
    labeller.buttons["wet"].click()
    assert labeller.path.read_text() == shorter and "Not saved" in labeller.status.value


def test_a_list_that_is_labelled_while_suggest_works_is_kept(own, tmp_path, monkeypatch):
    retilid.suggest(own, 3, out=(path := tmp_path / "t.csv"))

    def slow_choice(*arguments):
        answer(path)
        return choose(*arguments)

    monkeypatch.setattr("retilid.runs.suggest.choose", slow_choice)
    with pytest.raises(RetilidError, match="may hold your labels"):
        retilid.suggest(own, 5, out=path)
    assert read_table(path)["label"].ne("").sum() == 3


def test_the_widget_chooses_again_and_removes_no_row(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rounds = Rounds(own, scans := own.scans())
    path = rounds.open(14)
    listed = read_table(path)["file"].tolist()
    widget = Labeller(scans, path, [], rounds.guide)
    widget.move(1)
    for _ in range(14):
        shown = widget.table["file"].iloc[widget.position]
        widget.label(shown.split("-")[0])
    table = read_table(path)
    done = table[1:15]  # in the order of labelling, after the one that was skipped
    assert (done["label"] == done["file"].str.split("-").str[0]).all() and table["label"].ne("").sum() == 14
    assert table["file"].is_unique and set(listed) < set(table["file"]) and table["file"].iloc[0] == listed[0]
    assert "A rough guess" in widget.status.value and "14 labels wanted" in widget.status.value

    (tmp_path / "mine.csv").write_text("file,slice,label\nCNV-1-1.png,,\n")
    assert rounds.open(14, "mine.csv") and rounds.guide is None  # a user's own list stays as it is


def labelled_files(rounds):
    return set(rounds.scans.labelled(rounds.tables).table.query("label != ''")["file"])


def test_every_round_counts_after_scans_are_added_and_moved(own, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(own.scans().folder, tmp_path / "data")
    first = answer(Rounds(own, retilid.load_scans(data)).open(4))
    both = first | answer(Rounds(own, retilid.load_scans(data)).open(4, "second.csv"))

    shutil.rmtree(own.folder)
    shutil.copy(data / "DME-2-1.png", data / "DME-2-9.png")
    other = retilid.pretrain(data, quick(epochs=1), evaluate=False)
    rounds = Rounds(other, retilid.load_scans(data))
    assert rounds.open(4).name == "second.csv" and labelled_files(rounds) == both and len(both) == 8
    assert labelled_files(Rounds(other, retilid.load_scans(data.rename(tmp_path / "moved")))) == both

    (tmp_path / "moved/DME-2-9.png").rename(tmp_path / "moved/DME-2-8.png")
    assert not Rounds(other, retilid.load_scans((tmp_path / "moved").rename(tmp_path / "unrelated"))).tables


def test_tables_beside_runs_and_labels_that_only_a_run_has_count_too(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    split = own.split.assign(label=["a", "b", "c", *[""] * 70])
    own.files.write_record(own.files.read_record()[0], own.data | {"labelling": "a digest"}, Split(split))
    _, second, third, fourth = split["file"][:4]
    (tmp_path / "run-labels.csv").write_text(f"file,label\n{second},changed\n{third},\n{fourth},d\n")
    (tmp_path / "deleted-labels.csv").touch()

    rounds = Rounds(own, own.scans())
    assert rounds.open(4).name == "run-labels.csv" and "deleted-labels.csv has no run" in rounds.notes[0]
    shutil.rmtree(own.folder)
    labels = Rounds(own, rounds.scans).tables
    assert rounds.scans.labelled(labels).table["label"][:5].tolist() == ["a", "changed", "", "d", ""]


def test_a_table_of_other_scans_is_not_recorded(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.csv").write_text("file,label\nelsewhere.png,a\n")
    with pytest.raises(RetilidError, match="no scan matches"):
        Rounds(own, own.scans()).open(4, "other.csv")
    assert not Rounds(own, own.scans()).tables
