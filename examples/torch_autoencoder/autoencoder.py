"""A denoising autoencoder in plain PyTorch, with a Dataset and a loss of its own."""

import torch
from torch import nn
from torch.utils.data import Dataset


class NoisyWaves(Dataset):
    """Sine waves, with fresh noise each time one is read. mlrun seeds each read, so a resumed run sees the same."""

    def __init__(self, count, length, noise, seed):
        frequency, phase = torch.rand(2, count, 1, generator=torch.Generator().manual_seed(seed))
        self.waves = torch.sin(2 * torch.pi * ((1 + 2 * frequency) * torch.linspace(0, 1, length) + phase))
        self.noise = noise

    def __len__(self):
        return len(self.waves)

    def __getitem__(self, index):
        clean = self.waves[index]
        return clean + self.noise * torch.randn_like(clean), clean


def waves(length, noise):
    sizes = {"train": 2000, "val": 200, "test": 200}
    return {split: NoisyWaves(count, length, noise, seed) for seed, (split, count) in enumerate(sizes.items())}


class Autoencoder(nn.Module):
    def __init__(self, length, code):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(length, 64), nn.GELU(), nn.Linear(64, code))
        self.decoder = nn.Sequential(nn.Linear(code, 64), nn.GELU(), nn.Linear(64, length))

    def forward(self, noisy):
        code = self.encoder(noisy)
        return self.decoder(code), code


def sparse_reconstruction(output, clean, weight):
    """Each term has a value for each example. `loss` is minimised, and all three are logged."""
    restored, code = output
    reconstruction, sparsity = (restored - clean).square().mean(1), code.abs().mean(1)
    return {"loss": reconstruction + weight * sparsity, "reconstruction": reconstruction, "sparsity": sparsity}
