"""Getting scans to the device, with no loader workers."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from retilid.augment import plain_views
from retilid.config import Config
from retilid.devices import cudnn_settings, pick_device, place, upload
from retilid.threads import check_stop, each, sharing_threads


class Feed:
    """Some `rows` of the cached scans. They stay on a CUDA GPU if they fit in a third of its free memory."""

    def __init__(self, images: np.ndarray, rows: np.ndarray, device: torch.device) -> None:
        self.images, self.rows, self.device = images, rows, device
        self.resident: Tensor | None = None
        if device.type == "cuda" and len(rows) * images[0].nbytes < torch.cuda.mem_get_info(device)[0] / 3:
            self.resident = torch.empty(len(rows), *images.shape[1:], dtype=torch.uint8, device=device)
            for start in range(0, len(rows), 1024):
                self.resident[start : start + 1024] = torch.from_numpy(images[rows[start : start + 1024]])

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, order: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """For each row of `order`, (steps, batch), its scans and their positions in the feed."""
        for positions, on_device in zip(order, upload(order, self.device), strict=True):
            if self.resident is None:
                yield upload(self.images[self.rows[positions]], self.device), on_device
            else:
                yield self.resident[on_device], on_device


def infer(
    model: Callable[[Tensor], Tensor], images: np.ndarray, rows: np.ndarray, config: Config
) -> np.ndarray:
    """A model's output for the plain view of each row, in float32 so that machines agree."""
    device, network = pick_device(config.device), model if isinstance(model, nn.Module) else nn.Identity()
    place(network, device).eval()
    size = 256 if device.type == "cuda" else 16  # a CPU is quickest while a batch fits its cache
    starts = range(0, len(rows), size)

    @torch.no_grad()
    def encode(start: int) -> np.ndarray:
        check_stop()
        return model(plain_views(upload(images[rows[start : start + size]], device), config)).cpu().numpy()

    with cudnn_settings(autotune=False), sharing_threads(network, device, len(starts)):
        batches = tqdm(
            each(encode, starts), "Encoding scans", len(starts), leave=False, unit="batch", delay=2
        )
        for start, batch in zip(starts, batches, strict=True):
            if start == 0:  # one block: many small ones would pin the memory freed between them
                outputs = np.empty((len(rows), batch.shape[1]), np.float32)
            outputs[start : start + size] = batch
    return outputs
