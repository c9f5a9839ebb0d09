"""Turns photos into a pretrained model's input, as its `preprocessor_config.json` says."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxnets._errors import InputError, import_extra
from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config
from jaxnets._pretrained.settings import Settings
from jaxnets_kernels import usable_cores

MOST_SIDE, MOST_PIXELS = 2**13, 2**27  # in a model's setting, and in an image before its crop
_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers for its filters
_DEFAULTS = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    **dict.fromkeys(("image_mean", "image_std"), 0.5),
    "rescale_factor": 1 / 255,
    "resample": _BICUBIC,
    "size": 224,
}
# What each class of processor in `transformers` changes in those.
_CLASSES: dict[str, dict[str, Any]] = {
    "ViT": {"resample": _BILINEAR},
    "ConvNext": {"size": 384, "crop_pct": 224 / 256},
    "Bit": {
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
_USUAL_CLASSES = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext"}
_SETTINGS = hub.Known(
    "image_processor_type feature_extractor_type processor_class _* do_convert_rgb crop_pct",
    "do_center_crop crop_size data_format input_data_format return_tensors device",
    "disable_grouping default_to_square",
    *_DEFAULTS,
    assumed={"do_pad": False},
)
_WARPED_FROM = 384  # at this size and above, ConvNext's processor makes a square with no crop


@dataclasses.dataclass(frozen=True)
class ImageProcessor:
    """Resizes, crops and normalises images for one model. Get it from `load_image_processor`.

    - `size` is the `(height, width)` to resize to, the length of the shorter side, or None.
    - `resample` is Pillow's number for the filter that resizes.
    - `crop` is the `(height, width)` of the centre that is kept, or None.
    - `scale`, `mean` and `std` make each value `(value * scale - mean) / std`. The last two have a
      number for each channel.
    """

    size: tuple[int, int] | int | None
    resample: int
    crop: tuple[int, int] | None
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: Any) -> np.ndarray:
        """Returns float32 `(n, height, width, channels)`, for a list of `n` images or for one.

        An image is a path, an open binary file, a Pillow image, or a uint8 array `(height, width)`
        or `(height, width, channels)`. It is turned as its EXIF tag says, and put on white if it
        has transparent parts.
        """
        shape: Any = getattr(images, "shape", ())
        is_one = isinstance(images, str | bytes) or hasattr(images, "read") or len(shape) == 2
        is_one |= not isinstance(images, Iterable) or (len(shape) == 3 and shape[-1] <= 4)
        listed = [images] if is_one else list(images)
        with ThreadPoolExecutor(usable_cores()) as pool:
            arrays = list(pool.map(self._pixels, listed, range(len(listed))))
        if len(shapes := dict.fromkeys(array.shape for array in arrays)) > 1:
            raise InputError(
                f"this model's processor gives these images different sizes, {list(shapes)[:2]}; "
                "pass one size at a time"
            )
        size = self.crop or (self.size if isinstance(self.size, tuple) else (0, 0))
        result = np.empty((len(arrays), *next(iter(shapes), (*size, len(self.mean)))), np.float32)
        for own, array in zip(result, arrays, strict=True):
            own[:] = array * self.scale
        result -= np.array(self.mean, np.float32)
        result /= np.array(self.std, np.float32)
        return result

    def _pixels(self, given: Any, number: int) -> np.ndarray:
        name = given if isinstance(given, str | os.PathLike) else f"image {number}"
        image = _upright(given, name).convert("RGB" if len(self.mean) == 3 else "L")
        if (size := self.size) is not None:
            height, width = (
                (int(size * side / min(image.size)) for side in image.size[::-1])
                if isinstance(size, int)
                else size
            )
            if height * width > MOST_PIXELS:
                raise InputError(
                    f"{name} is so narrow that it would be resized to {width:,} by {height:,}, and "
                    f"the limit is {MOST_PIXELS:,} pixels; crop it first"
                )
            image = image.resize((width, height), self.resample)
        if self.crop:  # beyond the image's edges, Pillow fills in zeros, as transformers does
            top, left = (image.height - self.crop[0]) // 2, (image.width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        return np.atleast_3d(image)


def _upright(given: Any, name: Any) -> Any:
    """Returns a Pillow image as a viewer shows it: turned, opaque, and with 8 bits a value."""
    from PIL import Image, ImageOps

    if hasattr(given, "shape"):
        array = np.asarray(given)
        if array.dtype != np.uint8 or array.ndim not in (2, 3) or array.shape[2:] > (4,):
            raise InputError(
                f"{name} is {array.dtype}{list(array.shape)}; give uint8 values from 0 to 255, as "
                "(height, width) or (height, width, channels)"
            )
        given = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    if not isinstance(given, Image.Image | str | os.PathLike) and not hasattr(given, "read"):
        raise InputError(f"{name} is {given!r:.40}; give a path, a Pillow image or an array")
    try:
        is_open = isinstance(given, Image.Image)
        with contextlib.nullcontext(given) if is_open else Image.open(given) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(
            f"cannot read {name} ({hub.one_line(error)}); give a whole JPEG, PNG or other image "
            "that Pillow opens"
        ) from None
    if not min(image.size) or image.mode == "F":
        raise InputError(
            f"{name} is empty or has floating-point values; save it with 8 bits a value"
        )
    # Pillow would clip 16 bits to 8, and not scale them. Its mode "I" may hold either.
    if image.mode.startswith("I;") or (
        image.mode == "I" and (opened.format in ("PNG", "PPM") or np.max(image) > 255)
    ):
        image = Image.fromarray(np.uint8(np.rint(np.clip(image, 0, 65535) / 257)))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def read_processor(source: hub.Source, config: Config) -> ImageProcessor:
    import_extra("PIL.Image", "images", "load_image_processor", package="pillow")
    if config.vocabulary is not None:
        raise InputError(f"{source} reads text and not images; use jn.interop.load_tokenizer")
    path = hub.fetch(source, "preprocessor_config.json")
    given = {k: v for k, v in _SETTINGS.check(path, hub.read_json(path)).items() if v is not None}
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    kind = (
        re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
        if named
        else _USUAL_CLASSES[config.given["model_type"]]
    )
    if kind not in _CLASSES:
        supported = [f"{name}ImageProcessor" for name in _CLASSES]
        raise hub.unsupported(path, "image_processor_type", named, supported, config.reader)
    own = Settings(path, _DEFAULTS | _CLASSES[kind] | given, config.reader)

    is_square = own.given.get("default_to_square", kind == "ViT")
    size = _size(own, "size", is_square) if own.read_flag("do_resize") else None
    crop: Any = _size(own, "crop_size", True) if own.read_flag("do_center_crop") else None
    if kind == "ConvNext" and size:
        if crop or not isinstance(size, int):
            raise own.unsupported("size or crop_size", own.given["size"], ["shortest_edge"])
        wider = int(size / own.read_number("crop_pct", minimum=0.1))
        size, crop = (wider, (size, size)) if size < _WARPED_FROM else ((size, size), None)
    channels = config.read_choice("num_channels", {1: 1, 3: 3})
    mean, std = (0.0,) * channels, (1.0,) * channels
    if own.read_flag("do_normalize"):
        mean, std = (
            _numbers(own, "image_mean", channels, -1e6),
            _numbers(own, "image_std", channels, 1e-24),
        )
    scale = own.read_number("rescale_factor") if own.read_flag("do_rescale") else 1.0
    return ImageProcessor(size, own.read_int("resample", 5, minimum=0), crop, scale, mean, std)


def _size(config: Settings, name: str, is_square: bool) -> Any:
    """Returns `(height, width)`, or the length of the shorter side."""
    given = config.given.get(name)
    if isinstance(given, dict):
        sides = {side: value for side, value in given.items() if value is not None}
        is_square = name == "crop_size" or list(sides) != ["shortest_edge"]
        if is_square and sorted(sides) != ["height", "width"]:
            raise config.unsupported(name, given, ["height and width", "shortest_edge"])
        given = [sides["height"], sides["width"]] if is_square else sides["shortest_edge"]
    pair = config.changed(**{name: given}).read_ints(name, MOST_SIDE, 2)
    return tuple(pair) if is_square or isinstance(given, list) else pair[0]


def _numbers(config: Settings, name: str, channels: int, minimum: float) -> tuple[float, ...]:
    given = config.given[name]
    values = given if isinstance(given, list) else [given] * channels
    if len(values) != channels:
        raise hub.damaged(config.path, f"expected {name} to have {channels} numbers")
    return tuple(config.changed(**{name: own}).read_number(name, None, minimum) for own in values)
