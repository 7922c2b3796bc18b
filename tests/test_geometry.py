import math

import numpy as np
import pytest
import skdim
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.utils._python_dispatch import TorchDispatchMode

import retilid
from retilid.geometry import manifolds, neighbours
from retilid.geometry.estimators import effective_rank, fisher_rao

METHODS = ["mle", "moments"]
seeded = settings(derandomize=True, max_examples=20, deadline=None, database=None)
clouds = st.builds(
    lambda seed, dimensions: np.random.default_rng(seed).normal(size=(60, dimensions)),
    st.integers(0, 10**6),
    st.sampled_from([2, 5, 9, 40]),  # both sides of the switch from tree to matrix products
)


def test_hand_worked_values():
    points = [[0], [1], [2], [4], [100]]  # the first point's neighbours lie at 1, 2 and 4
    assert retilid.lid(points, 3)[0] == pytest.approx(2 / (math.log(4) + math.log(2)))
    assert retilid.lid(points, 3, "moments")[0] == pytest.approx((7 / 3) / (4 - 7 / 3))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("points", "dimension"),
    [
        (manifolds.line(3000), 1),
        (manifolds.swiss_roll(3000), 2),
        (manifolds.ball(3000, 3), 3),
        (manifolds.embed(manifolds.sphere(3000, 5), 64), 5),
    ],
)
def test_known_dimensions(points, dimension, method):
    assert np.median(retilid.lid(points, 32, method)) == pytest.approx(dimension, rel=0.08)


def test_mixture_has_each_dimension():
    points, dimensions = manifolds.mixture(3001)
    lids = retilid.lid(points)
    assert [round(np.median(lids[dimensions == d])) for d in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("dimensions", [3, 30])
@pytest.mark.parametrize(("method", "oracle"), [("mle", skdim.id.MLE), ("moments", skdim.id.MOM)])
def test_agrees_with_scikit_dimension(method, oracle, dimensions):
    points = np.random.default_rng(0).normal(size=(400, dimensions))
    expected = oracle().fit_transform_pw(points, n_neighbors=20)
    np.testing.assert_allclose(retilid.lid(points, 20, method), expected, rtol=1e-8)


@seeded
@given(clouds, st.sampled_from(METHODS), st.floats(-6, 6), st.floats(-1e4, 1e4))
def test_scale_rotation_and_shift_change_nothing(points, method, log_scale, shift):
    moved = (manifolds.embed(points, points.shape[1] + 3) + shift) * 10**log_scale
    np.testing.assert_allclose(retilid.lid(moved, 8, method), retilid.lid(points, 8, method), rtol=1e-6)


@seeded
@given(clouds, st.sampled_from(METHODS), st.integers(1, 12))
def test_duplicates_are_counted_not_estimated(points, method, copies):
    points = np.concatenate([points, np.repeat(points[:1], copies, 0)])
    with pytest.warns(UserWarning, match=f"^{copies + 1} of"):
        lids = retilid.lid(points, 8, method)
    assert list(np.flatnonzero(np.isnan(lids))) == [0, *range(60, 60 + copies)]


@pytest.mark.parametrize("k", [3, 32])
@pytest.mark.parametrize(("twinned", "copies", "apart"), [(500, 1, 5e-3), (500, 2, 1e-6), (10, 1, 1e-5)])
def test_near_twins_are_pointed_out(k, apart, twinned, copies):
    points = manifolds.sphere(500, 5)
    twins = points[:twinned].repeat(copies, 0)
    twins += np.random.default_rng(1).normal(0, apart, twins.shape)
    with pytest.warns(UserWarning, match="near twin") as caught:
        retilid.lid(np.concatenate([points, twins]), k)
    assert int(str(caught[0].message).split()[0]) == pytest.approx(twinned + len(twins), rel=0.2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("k", [2, 4, 16, 64])
@pytest.mark.parametrize("n", [100, 1500])
def test_clouds_without_twins_get_no_warning(n, k):
    shapes = [manifolds.line, manifolds.sphere, manifolds.ball, manifolds.swiss_roll, manifolds.tangle]
    lattice = np.mgrid[:10, :10].reshape(2, -1).T
    for points in [*(shape(n) for shape in shapes), manifolds.mixture(n)[0], lattice]:
        assert not np.isnan(retilid.lid(points, k)).any()


def test_tight_clusters_in_float32_keep_their_neighbours():
    rng = np.random.default_rng(0)
    points = np.repeat(rng.normal(size=(2, 64)) * 100, 100, 0) + rng.normal(size=(200, 64)) * 0.01
    r = np.sort(cdist(*[points.astype(np.float32)] * 2), 1)[:, 1:9]
    expected = 1 / np.log(r[:, -1:] / r[:, :-1]).mean(1)
    np.testing.assert_allclose(retilid.lid(points.astype(np.float32), 8), expected)


@pytest.mark.parametrize("spread", [1e-1, 1e-2, 1e-3])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_neighbours_that_float32_cannot_rank_are_still_exact(spread, size):
    rng = np.random.default_rng(0)
    shell = 1 + 1e-7 * rng.random((200, 1))  # around row 0, all but equally far
    shell = spread * 30 * shell * manifolds.sphere(200, 19)
    clusters = np.repeat(rng.normal(size=(3, 20)), 301, 0) + spread * rng.normal(size=(903, 20))
    points = size * np.concatenate([np.full((1, 20), 3), 3 + shell, clusters])
    found = neighbours.exact_distances(torch.tensor(points), 8)
    np.testing.assert_allclose(found, np.sort(cdist(points, points), 1)[:, 1:9], rtol=2e-9)


def test_blocks_are_exact_and_bounded(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(neighbours, "BLOCK_ELEMENTS", 1000)
    points = np.random.default_rng(0).normal(size=(1500, 12))
    points[::2] += 1e4  # too far apart for a shortlist in float32
    with Largest() as largest:
        lids = retilid.lid(points, 5, "moments")
    r = np.sort(cdist(points, points), 1)[:, 1:6]
    np.testing.assert_allclose(lids, r.mean(1) / (r[:, -1] - r.mean(1)))
    assert 0 < largest.elements < 1500**2 / 10


def test_tensor_in_tensor_out():
    points = torch.randn(50, 12, generator=torch.Generator().manual_seed(0), requires_grad=True)
    lids = retilid.lid(points, 8)
    assert (lids.dtype, lids.requires_grad) == (torch.float32, False)
    np.testing.assert_allclose(lids, retilid.lid(points.detach().numpy(), 8), rtol=1e-6)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (np.eye(5), {"k": 5}, "one less than the 5 rows"),
        (np.ones(50), {}, "shape"),
        (np.full((50, 2), np.nan), {}, "NaN"),
        (np.eye(50), {"method": "moment"}, "Did you mean 'moments'"),
    ],
)
def test_bad_input_is_named(points, options, message):
    with pytest.raises(retilid.RetilidError, match=message):
        retilid.lid(points, **options)


def test_fisher_rao_is_the_absolute_log_ratio():
    assert fisher_rao(torch.tensor([math.e, 1, 1 / math.e])).tolist() == pytest.approx([1, 0, 1])
    assert fisher_rao(torch.tensor(2.0), 8.0) == pytest.approx(math.log(4))


def test_effective_rank_counts_equal_directions():
    assert effective_rank(np.concatenate([np.eye(9)[:4], -np.eye(9)[:4]]) + 7) == pytest.approx(4)
    assert effective_rank(np.ones((5, 3))) == 0


def slow_mle(distances, k):
    r = np.sort(distances)[:, :k]
    return (k - 1) / np.log(r[:, -1:] / r).sum(1)


@pytest.mark.parametrize("dimensions", [3, 30])
def test_neighbours_can_come_from_a_reference(dimensions, monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK_ELEMENTS", 1)  # several blocks
    points, reference = np.split(np.random.default_rng(0).normal(size=(400, dimensions)) + 1e4, [300])
    expected = slow_mle(cdist(points, reference), 20)
    np.testing.assert_allclose(retilid.lid(points, 20, reference=reference), expected, rtol=1e-8)
    one = retilid.lid(torch.tensor(points[:1]), 20, reference=reference)
    torch.testing.assert_close(one, torch.tensor(expected[:1]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dimensions", [3, 30])
def test_a_point_in_the_reference_is_not_its_own_neighbour(dimensions, metric):
    points = np.random.default_rng(0).normal(size=(200, dimensions))
    some = retilid.lid(points[:50], 20, reference=points, metric=metric)
    np.testing.assert_allclose(some, retilid.lid(points, 20, metric=metric)[:50], rtol=1e-8)
    with pytest.warns(UserWarning, match="^1 of 50 rows have an exact duplicate"):
        twice = retilid.lid(points[:50], 20, reference=[*points, points[7]], metric=metric)
    assert np.flatnonzero(np.isnan(twice)).tolist() == [7]


def test_cosine_finds_the_dimension_of_the_directions():
    lengths = np.random.default_rng(1).uniform(0.1, 10, (1500, 1))
    points = manifolds.embed(manifolds.sphere(1500, 2), 12) * lengths
    distances = np.sqrt(cdist(points, points, "cosine").clip(0)) + np.diag([np.inf] * 1500)
    lids = retilid.lid(points, metric="cosine")
    np.testing.assert_allclose(lids, slow_mle(distances, 32), rtol=1e-6)
    assert np.median(lids) == pytest.approx(2, rel=0.05)


def test_multiples_of_a_row_are_duplicates_under_cosine():
    points = np.random.default_rng(0).normal(size=(60, 12)).astype(np.float32)
    points[1] = 3.7 * points[0]
    with pytest.warns(UserWarning, match="^2 of 60 rows have an exact duplicate"):
        assert np.isnan(retilid.lid(points, 8, metric="cosine")[:2]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": np.eye(5)}, "points' 20 columns, not 5"),
        ({"reference": np.eye(20)[:4]}, "one less than the 4 rows"),
        ({"reference": np.full((9, 20), np.nan)}, "reference points hold NaN"),
        ({"reference": np.zeros((9, 20)), "metric": "cosine"}, "9 of the reference points are all zeros"),
        ({"metric": "cosin"}, "Did you mean 'cosine'"),
    ],
)
def test_bad_references_and_metrics_are_refused(options, message):
    with pytest.raises(retilid.RetilidError, match=message):
        retilid.lid(np.eye(20), 4, **options)
