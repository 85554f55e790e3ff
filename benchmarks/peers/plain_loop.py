"""What one writes without a tool: fine-tune MobileNetV3-L over torchvision's ImageFolder. Prints a line of JSON.

Usage: python plain_loop.py FOLDER, which holds train/, val/ and test/
"""

import copy
import json
import os
import sys
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

EPOCHS = 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loader(folder: Path, *, training: bool, batch_size: int = 32, size: int = 224) -> DataLoader:
    crop = transforms.RandomResizedCrop(size, (0.5, 1)) if training else transforms.Resize((size, size))
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    pictures = ImageFolder(folder, transforms.Compose([crop, transforms.ToTensor(), normalise]))
    return DataLoader(pictures, batch_size, shuffle=training, num_workers=os.cpu_count(), drop_last=training)


def train_epoch(network: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: DataLoader) -> None:
    network.train()
    for inputs, targets in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs.to(DEVICE)), targets.to(DEVICE)).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(network: torch.nn.Module, batches: DataLoader) -> float:
    network.eval()
    right = sum((network(inputs.to(DEVICE)).argmax(1).cpu() == targets).sum().item() for inputs, targets in batches)
    return right / len(batches.dataset)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    train, val, test = (loader(folder / split, training=split == "train") for split in ("train", "val", "test"))
    classes = len(train.dataset.classes)
    network = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=classes).to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-4)
    epochs = []
    for _ in range(EPOCHS):
        train_epoch(network, optimizer, train)
        epochs.append((accuracy(network, val), copy.deepcopy(network)))
    print(json.dumps({"accuracy": accuracy(max(epochs, key=lambda epoch: epoch[0])[1], test)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
