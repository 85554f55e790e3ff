"""`vendimia filter`: filter files, or compare the filters on a contact sheet."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vendimia import progress, storage
from vendimia.config.schema import FILTER_NAMES, SMOOTHING_FILTERS, Filter
from vendimia.errors import UserError
from vendimia.files import atomic
from vendimia.images.decode import MAX_BYTES, MAX_PIXELS, Unreadable, decode
from vendimia.images.filters import apply_filter
from vendimia.listing import files_in

Conversion = Callable[[Image.Image, Filter], Image.Image]
_TILE, _CAPTION, _COLUMNS = 256, 26, 6


def one_filter(image: Image.Image, spec: Filter) -> Image.Image:
    return Image.fromarray(apply_filter(np.asarray(image), spec))


def contact_sheet(image: Image.Image, options: Filter) -> Image.Image:
    """The picture under every filter, then each smoothing filter at work on each noise."""

    def through(picture: Image.Image, name: str) -> Image.Image:
        # On a sheet, sigma is the Gaussian filter's; the noise keeps its default.
        size, sigma = options.size if name in SMOOTHING_FILTERS else 3, options.sigma if name == "gaussian" else None
        return one_filter(picture, options.model_copy(update={"name": name, "size": size, "sigma": sigma}))

    image = image.copy()
    image.thumbnail((_TILE, _TILE))
    noises = FILTER_NAMES[-2:]
    tiles = [("original", image), *((name, through(image, name)) for name in FILTER_NAMES if name not in noises)]
    tiles += [("", Image.new("RGB", image.size, "white"))] * (-len(tiles) % _COLUMNS)
    for noise in noises:
        noisy = through(image, noise)
        tiles += [(noise, noisy), *((f"{noise}, {name}", through(noisy, name)) for name in SMOOTHING_FILTERS)]

    width, height = _TILE + 4, image.height + _CAPTION
    sheet = Image.new("RGB", (_COLUMNS * width, len(tiles) // _COLUMNS * height), "white")
    for index, (caption, tile) in enumerate(tiles):
        left, top = index % _COLUMNS * width, index // _COLUMNS * height
        sheet.paste(tile, (left, top + _CAPTION))
        ImageDraw.Draw(sheet).text((left + 2, top + 7), caption, fill="black", font_size=14)
    return sheet


def convert(source: Path, target: Path, conversion: Conversion, spec: Filter) -> int:
    """Convert a file, or a folder into PNG files in the same tree. Nothing is overwritten."""
    if not source.exists():
        raise UserError(f"There is no picture at {source}.")
    names = [entry.name for entry in files_in(str(source))] if source.is_dir() else [source.name]
    if source.is_dir() or target.is_dir() or not target.suffix:
        folder = source if source.is_dir() else source.parent
        stems = [Path(name).with_suffix("") for name in names]
        # a.jpg and a.png would both become a.png.
        kept = map(Path, names) if len(set(stems)) < len(stems) else stems
        pairs = [(folder / name, target / f"{stem}.png") for name, stem in zip(names, kept, strict=True)]
    else:
        pairs = [(source, target)]
    formats = {suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in Image.SAVE}
    for _, output in pairs:
        if output.exists():
            raise UserError(f"{output} exists already: delete it, or name another place.")
        if output.suffix.lower() not in formats:
            raise UserError(f"'{output.suffix}' is not a picture format: end the name with .png or .jpg.")

    written = 0
    for file, output in progress.track(pairs, "Filtering", len(pairs)):
        try:
            image = decode(storage.read(str(file), MAX_BYTES + 1), MAX_PIXELS)
        except (Unreadable, OSError) as reason:
            if not source.is_dir():
                raise UserError(f"{file} is unreadable: {reason}.") from None
            progress.say(f"{file} is unreadable: {reason}.")
            continue
        with atomic(output) as draft:
            conversion(image, spec).save(draft, formats[output.suffix.lower()], quality=95)
        written += 1
    return written
