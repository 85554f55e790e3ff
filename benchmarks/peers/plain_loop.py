"""What one writes without a tool: a training loop over torchvision's ImageFolder."""

import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loader(folder: Path, batch_size: int, size: int) -> DataLoader:
    crop = transforms.RandomResizedCrop(size, (0.5, 1))
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    pictures = ImageFolder(folder, transforms.Compose([crop, transforms.ToTensor(), normalise]))
    return DataLoader(pictures, batch_size, shuffle=True, num_workers=os.cpu_count(), drop_last=True)


def train_epoch(network: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: DataLoader) -> None:
    network.train()
    for inputs, targets in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs.to(DEVICE)), targets.to(DEVICE)).backward()
        optimizer.step()
