import numpy as np
import pytest

import retilid
from retilid.analysis.feature_space import has_collapsed


@pytest.mark.parametrize("count", [12, 20, 72])
def test_healthy_features_have_not_collapsed(run, count):
    assert not has_collapsed(run.features()[:count])


def test_a_training_that_decays_its_weights_away_has_collapsed(scans, quick, tmp_path):
    run = retilid.pretrain(scans, quick(weight_decay=600), tmp_path, evaluate=False)
    assert has_collapsed(run.features()) and not has_collapsed(run.features("untrained"))


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_point_a_line_and_a_plane_have_collapsed_at_any_scale(size):
    rng = np.random.default_rng(0)
    for directions in range(3):
        flat = 1 + rng.normal(size=(200, directions)) @ rng.normal(size=(directions, 128))
        assert has_collapsed(size * (flat + rng.normal(0, 0.01, flat.shape)))
    assert has_collapsed(np.zeros((200, 128)))
