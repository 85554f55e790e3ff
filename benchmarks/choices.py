"""The choices behind the presets: each network's accuracy with and without one.

It is scored on the validation pictures, and on the training pictures with each group left out. Test has no part.
"""

from pathlib import Path
from statistics import fmean

from common import vendimia

from vendimia.evaluation.metrics import OUTCOMES, Outcome
from vendimia.layout import Workspace
from vendimia.tables import read_rows

MOBILENET = "architecture: mobilenetv3_large_100.ra_in1k"
CLIP = "architecture: vit_base_patch32_clip_quickgelu_224.openai"
SIGLIP = "architecture: vit_base_patch16_siglip_224.v2_webli, precision: int8"
# The source, and the candidate's settings without the choice and with it.
CHOICES = {
    "MobileNet's earlier stages pooled too": ("grape.csv", MOBILENET, f"{MOBILENET}, pooling: stages"),
    "MobileNet at 320 px": ("grape.csv", f"{MOBILENET}, pooling: stages", f"{MOBILENET}, pooling: stages, size: 320"),
    "Dense layers in 8 bits, CLIP ViT-B/32": ("logos.csv", CLIP, f"{CLIP}, precision: int8"),
    "The middle for the padded whole, the same": (
        "logos.csv",
        f"{CLIP}, precision: int8",
        f"{CLIP}, precision: int8, fit: crop",
    ),
    "SigLIP 2 B/16 for CLIP ViT-B/32": ("logos.csv", f"{CLIP}, precision: int8", SIGLIP),
    "Squashing for padding, SigLIP 2": ("logos.csv", SIGLIP, f"{SIGLIP}, fit: squash"),
    "DINOv2-B as SigLIP 2's partner": ("tomato", f"{SIGLIP}, fit: squash", f"{SIGLIP}, fit: squash, partner: dinov2-b"),
}


def compare(data: Path, folder: Path) -> dict[str, dict[str, object]]:
    workspace = Workspace.at(folder / "ws")

    def accuracy(source: str, settings: str) -> float:
        name, candidate = Path(source).stem, f"candidates.tried={{{settings}}}"
        vendimia(workspace.root, "run", data / source, "--name", name, "--only", "tried", "--set", candidate)
        outcomes = read_rows(workspace.dataset(name).candidate("tried") / OUTCOMES, Outcome)
        return fmean(each.is_right for each in outcomes if each.may_decide)

    return {
        title: {"source": Path(source).stem, "without": accuracy(source, without), "with": accuracy(source, with_it)}
        for title, (source, without, with_it) in CHOICES.items()
    }
