"""Grad-CAM: which parts of a scan raise a class's score."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from retilid.augment import margins, plain_views
from retilid.config import Config
from retilid.data.images import stored_shape
from retilid.data.pages import find_bscan
from retilid.data.retina import prepare, resize
from retilid.devices import cudnn_settings, pick_device, place
from retilid.methods.encoders import Classifier


def gradcam(classifier: Classifier, views: Tensor, targets: Tensor) -> Tensor:
    """Maps (n, height, width) of the target classes, each with its peak at 1.

    A view with no evidence for its class gets a map of zeros. The views themselves ask for gradient, so the
    encoder may be frozen.
    """
    outputs: list[Tensor] = []
    layer = classifier.encoder.gradcam_layer(views.shape[2])
    hook = layer.register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    with hook, torch.enable_grad():
        logits = classifier.eval()(views.detach().requires_grad_())
        (features,) = outputs  # (n, channels, rows, columns)
        (gradient,) = torch.autograd.grad(logits.gather(1, targets[:, None]).sum(), features)
    coarse = (gradient.mean((2, 3), keepdim=True) * features.detach()).sum(1, keepdim=True).relu()
    maps = F.interpolate(coarse, views.shape[2:], mode="bilinear")[:, 0]
    return maps / maps.amax((1, 2), keepdim=True).clamp_min(1e-12)


@dataclass(frozen=True)
class Explanation:
    """`heat`, from 0 to 1, has the shape of the original `scan`; `probability` is that of `label`."""

    scan: np.ndarray
    heat: np.ndarray
    label: str
    probability: float

    @property
    def blank(self) -> bool:
        """No region counts for the class, so the map shows nothing."""
        return not self.heat.any()


def explain(
    classifier: Classifier, classes: list[str], scan: np.ndarray, config: Config, label: str | None = None
) -> Explanation:
    """The Grad-CAM of a class, by default the predicted one, carried back onto the scan or its page."""
    box = find_bscan(scan)
    prepared, band = prepare(scan[box], stored_shape(config), config.flatten, config.frame)
    device = pick_device(config.device)
    views = plain_views(torch.tensor(prepared, device=device)[None], config)
    with torch.no_grad(), cudnn_settings(autotune=False):  # as in `infer`, so that the probabilities agree
        probabilities = place(classifier, device).eval()(views)[0].softmax(0)
    target = int(probabilities.argmax()) if label is None else classes.index(label)
    heat = gradcam(classifier, views, torch.tensor([target], device=device))[0].cpu().numpy()

    (top, left), (rows, columns) = margins(prepared.shape, config), prepared.shape
    heat = np.pad(resize(heat, (rows - 2 * top, columns - 2 * left)), ((top, top), (left, left)))
    page = np.zeros(scan.shape, np.float32)
    page[box] = band.paste(heat, scan[box].shape)
    return Explanation(scan, page, classes[target], float(probabilities[target]))
