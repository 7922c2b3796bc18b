"""A run's models in forms that need no RetiLID."""

import json
import warnings
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from retilid.augment import plain_views
from retilid.config import Config
from retilid.data.images import stored_shape
from retilid.errors import RetilidError
from retilid.files import atomic
from retilid.methods.encoders import Classifier, Encoder, timm_arguments
from retilid.training.checkpoints import save_tensors


def export_encoder(encoder: Encoder, config: Config, path: Path) -> None:
    """The backbone's state dict. The note "timm" holds the arguments of `timm.create_model`, as JSON."""
    settings = "encoder", "height", "width", "flatten", "frame", "centre_crop"
    notes = {name: getattr(config, name) for name in settings}
    notes["timm"] = json.dumps(timm_arguments(config))
    for name, value in (("mean", encoder.mean), ("std", encoder.std)):  # one for grey, or one a colour
        notes[name] = value if encoder.built_in else value.flatten().tolist()
    save_tensors(encoder.backbone.state_dict(), path, {name: str(value) for name, value in notes.items()})


class _Probabilities(nn.Module):
    def __init__(self, classifier: Classifier, config: Config) -> None:
        super().__init__()
        self.classifier, self.config = deepcopy(classifier).cpu(), config

    def forward(self, scans: Tensor) -> Tensor:
        return self.classifier(plain_views(scans.float(), self.config)).softmax(1)


def export_classifier(classifier: Classifier, classes: list[str], config: Config, path: Path) -> None:
    """ONNX from prepared `scans`, (n, height, width) uint8, to calibrated `probabilities`, (n, classes)."""
    if not find_spec("onnxscript"):
        raise RetilidError('ONNX export needs the onnx extra: pip install "retilid[onnx]".')
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about its own insides
        program = torch.onnx.export(
            _Probabilities(classifier, config).eval(),
            (torch.zeros(2, *stored_shape(config), dtype=torch.uint8),),
            input_names=["scans"],
            output_names=["probabilities"],
            dynamic_shapes=[{0: "n"}],
            verbose=False,
        )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["classes"] = json.dumps(classes)
    with atomic(path) as partial:
        program.save(partial)
