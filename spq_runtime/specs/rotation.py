"""Orthogonal matrices that spread each channel over all channels.

They are recomputed at load, so changing their values breaks saved files.
"""

import math

import torch
from torch import Tensor

from spq_kernels.reference.linear import make_hadamard_matrix
from spq_runtime.specs.architecture import ResidualBasis


def make_hadamard_hartley_matrix(width: int) -> Tensor:
    """Return an orthogonal float64 [width, width] matrix on the CPU.

    It is the Kronecker product of a Hadamard matrix for the power of two in `width` and a Hartley matrix for the rest.
    """
    hadamard_size = width & -width
    index = torch.arange(width // hadamard_size, dtype=torch.float64, device="cpu")
    angles = index[:, None] * index * (2 * math.pi / len(index))
    return torch.kron(
        make_hadamard_matrix(hadamard_size, index.device).double(), angles.cos() + angles.sin()
    ) / math.sqrt(width)


def make_residual_rotation(width: int, basis: ResidualBasis) -> Tensor:
    """Return the rotation of `basis`, float32 [width, width] on the CPU.

    It maps the all-ones vector to itself, so that it commutes with LayerNorm.
    """
    if not basis.rotated:
        return torch.eye(width, device="cpu")
    if basis.unrotated_channels:
        rotated_channels = torch.tensor(
            [channel for channel in range(width) if channel not in basis.unrotated_channels], device="cpu"
        )
        rotation = torch.eye(width, device="cpu")
        rotation[rotated_channels[:, None], rotated_channels] = make_residual_rotation(
            len(rotated_channels), ResidualBasis(rotated=True)
        )
        return rotation
    channel = torch.arange(width, device="cpu")
    signs = 1 - 2 * ((channel * channel * 2654435761 + channel * 40503) >> 15 & 1)  # a fixed pseudorandom hash
    rotation = signs[:, None] * make_hadamard_hartley_matrix(width)
    # A Householder reflection maps `ones @ rotation` back to `ones`.
    householder_vector = torch.nn.functional.normalize(rotation.sum(0) - 1, dim=0)
    return (rotation - 2 * torch.outer(rotation @ householder_vector, householder_vector)).float()
