"""Stands in for a trainer."""

import torch

from support import tiny


def train(folder):
    """Changes the weights, and overwrites their file."""

    def step(tensors):
        for name, tensor in tensors.items():
            tensors[name] = torch.roll(tensor, 1, -1) if "mlp" in name else tensor

    tiny.edit_weights(folder, step)
    return folder
