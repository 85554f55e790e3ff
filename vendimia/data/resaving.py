"""Tell a picture that was only saved again from a near-copy that shows something more, such as a small defect."""

import numpy as np
from PIL import Image

SIDE = 64
MAX_DIFFERENCE = 12  # of 255, in any one cell. JPEG at quality 30 changes up to 11, and a dark spot of 5 pixels over 12


def is_same(first: Image.Image, second: Image.Image) -> bool:
    """Whether two near-copies differ nowhere by more than compression and resizing do. Both spare brightness most."""
    a, b = (
        np.asarray(each.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR), int) for each in (first, second)
    )
    return bool(np.abs(a - b).max() <= MAX_DIFFERENCE)
