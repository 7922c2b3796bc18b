"""Encoders and self-supervised methods.

A method is a module made from an encoder and a Config. It maps a batch of scans and a random generator to
its loss and to the encoder features that the LID term acts on.
"""

from retilid.methods.simclr import SimCLR

METHODS = {"simclr": SimCLR}
