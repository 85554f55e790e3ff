"""A heap of coloured pictures, and a tiny picture and text model that knows the colours' names."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from vendimia.config.schema import Candidate
from vendimia.models import networks, text
from vendimia.training.weights import spec_of, starting_weights

COLOURS = {"red": (200, 40, 40), "green": (40, 170, 60), "blue": (40, 60, 200), "grey": (125, 120, 120)}
LISTED = "Red, Green, Blue"
WORDS = ["<pad>", "<eos>", "<unk>", *COLOURS, "a", "photo", "."]
CANDIDATE = Candidate(architecture="logo-cnn", pretrained=False, size=32)


def picture(colour, seed):
    noise = np.random.default_rng([seed, *colour.encode()]).normal(0, 22, (8, 8, 3))
    return Image.fromarray((COLOURS[colour] + noise).clip(0, 255).astype(np.uint8)).resize((48, 48))


def draw(folder, count, first=0):
    """Each file's name gives its truth away, to the tests alone."""
    folder.mkdir(parents=True, exist_ok=True)
    for colour in COLOURS:
        for seed in range(first, first + count):
            picture(colour, seed).save(folder / f"{colour}-{''.join(chr(97 + int(n)) for n in str(seed))}.png")
    return folder


def truth(file):
    colour = Path(file).name.partition("-")[0]
    return "none of these" if colour == "grey" else colour.capitalize()


def write_model(folder):
    """OpenCLIP's file: a random picture tower, and a random text tower whose last layer is solved to match it."""
    folder.mkdir(parents=True, exist_ok=True)
    start = starting_weights(CANDIDATE, 0, folder, folder).path()
    write_tokenizer(folder / "tokenizer.json")
    torch.manual_seed(0)
    tower = {"token_embedding.weight": torch.randn(len(WORDS), 64), "positional_embedding": torch.randn(8, 64)}
    layer = torch.nn.TransformerEncoderLayer(64, 1, 32).state_dict()
    names = {"self_attn": "attn", "linear1": "mlp.c_fc", "linear2": "mlp.c_proj", "norm1": "ln_1", "norm2": "ln_2"}
    for key, value in layer.items():
        name, _, rest = key.partition(".")
        tower[f"transformer.resblocks.0.{names[name]}.{rest}"] = value
    tower |= {"ln_final.weight": torch.ones(64), "ln_final.bias": torch.zeros(64)}
    file = folder / "open_clip_model.safetensors"

    def save(weight):
        last = {"text_projection.weight": weight.contiguous(), "text_projection.bias": torch.zeros(len(weight))}
        save_file(load_file(start) | {f"text.{key}": value for key, value in (tower | last).items()}, file)

    save(torch.eye(64))
    hidden = text.embed(["red", "green", "blue", "a photo."], file, folder / "tokenizer.json")
    spec = spec_of(CANDIDATE)
    backbone = torch.nn.Sequential(networks.Normalise(spec), networks.restore(spec, start)).eval()
    with torch.no_grad():
        pixels = [np.stack([spec.pixels(picture(colour, 900 + n)) for n in range(8)]) for colour in COLOURS]
        means = [torch.nn.functional.normalize(backbone(torch.from_numpy(each))).mean(0) for each in pixels]
    save(torch.linalg.lstsq(torch.from_numpy(hidden), torch.stack(means)).solution.T)
    return file


def write_tokenizer(path):
    end = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<eos>", "type_id": 0}}]
    second = {"Sequence": {"id": "B", "type_id": 0}}
    special = {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}}
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    described = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": end,
            "pair": [*end, second],
            "special_tokens": special,
        },
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    path.write_text(json.dumps(described))


def settings(model):
    return (
        "candidates.mate={architecture: grape-cnn, pretrained: false}",
        f"candidates.heap={{architecture: logo-cnn, size: 32, weights: '{model}', partner: mate}}",
    )
