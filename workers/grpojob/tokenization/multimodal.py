"""Image decoding and preprocessing for vision-language models."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from grpojob.errors import UserError, get_first_line
from grpojob.types import Images, Tokens

MAX_IMAGE_PIXELS = 64_000_000
MAX_ROW_PIXELS = 128_000_000


def open_images(files: Sequence[bytes]) -> list[Any]:
    """Decode one row's images to RGB. Raise ValueError, before decoding any, if they exceed the pixel limits."""
    images = [_read_header(file) for file in files]
    if sum(image.width * image.height for image in images) > MAX_ROW_PIXELS:
        raise ValueError(f"the row's {len(images)} images have over {MAX_ROW_PIXELS:,} pixels in total")
    return [_convert_to_rgb(image) for image in images]


def _read_header(file: bytes) -> Any:
    from PIL import Image

    # Pillow's own limits are above MAX_IMAGE_PIXELS.
    with suppress(Image.DecompressionBombError):
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(file))
        if image.width * image.height <= MAX_IMAGE_PIXELS:
            return image
    raise ValueError(f"an image has over {MAX_IMAGE_PIXELS:,} pixels")


def _convert_to_rgb(image: Any) -> Any:
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _scale_to_8_bits(image)
    if image.has_transparency_data:  # diagrams are often black on a transparent background, which would turn black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scale_to_8_bits(image: Any) -> Any:
    """Scale a 16-bit, 32-bit or floating-point grayscale image, whose values Pillow would clip at 255."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    black = min(values.min(), 0)
    # Only the 16-bit modes declare a range. In the others, white is the smallest common maximum that fits.
    maximums = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((maximum for maximum in maximums if values.max() <= maximum), values.max())
    pixels = np.rint((values - black) * (255 / (white - black))).astype(np.uint8)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)


class MultimodalProcessor:
    """Wraps a model's transformers processor. The constructor raises UserError if that cannot be loaded."""

    def __init__(self, model_directory: Path) -> None:
        from transformers import AutoProcessor

        try:
            self.processor = AutoProcessor.from_pretrained(model_directory, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"model.name: cannot load its image processor: {get_first_line(error)}") from None
        self.placeholder_ids = frozenset(
            token_id
            for modality in ("image", "video")
            for token_id in getattr(self.processor, f"{modality}_token_ids", ())
            if token_id is not None
        )
        self._process = lru_cache(1)(self._run_processor)  # the episodes of a group are processed consecutively

    def expand_placeholders(self, files: Sequence[bytes], text: str, prompt_tokens: Tokens) -> Images:
        """Process the images of the rendered prompt `text`, and record how its placeholder tokens expand."""
        original = prompt_tokens.tolist()
        expanded = self._process(tuple(files), text)["input_ids"][0].tolist()
        pairs = enumerate(zip(reversed(original), reversed(expanded), strict=False))
        common_suffix_length = next((index for index, (left, right) in pairs if left != right), 0)
        trailing_text_length = next(
            index for index, token in enumerate(reversed(expanded)) if token in self.placeholder_ids
        )
        suffix_length = min(common_suffix_length, trailing_text_length)
        return Images(
            files=tuple(files),
            text=text,
            unexpanded_tokens=tuple(original[: len(original) - suffix_length]),
            expanded_tokens=tuple(expanded[: len(expanded) - suffix_length]),
        )

    def build_inputs(self, images: Images | None, tokens: Any) -> dict[str, Any]:
        """Build the model's arguments for `tokens`, a batch of one sequence that starts with the prompt of `images`."""
        if not images:
            return {"input_ids": tokens}
        inputs = {}
        for name, tensor in self._process(images.files, images.text).items():
            if name.endswith("token_type_ids"):  # all tokens after the last image are text
                inputs[name] = tokens.new_zeros(tokens.shape)
                inputs[name][:, : len(images.expanded_tokens)] = tensor[:, : len(images.expanded_tokens)]
            elif name != "attention_mask":
                inputs[name] = tensor.to(tokens.device)
        return inputs | {"input_ids": tokens}

    def _run_processor(self, files: tuple[bytes, ...], text: str) -> Any:
        return self.processor(text=[text], images=[open_images(files)], add_special_tokens=False, return_tensors="pt")
