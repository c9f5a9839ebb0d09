"""The image processor, on photos as people save them, and against transformers."""

import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import jaxnets as jn
from jaxnets._errors import InputError
from tests.interop.recorded import FOLDER
from tests.interop.tiny import change
from tests.support import peer

PHOTO = Image.fromarray(load_sample_image("china.jpg")[::4, ::4])
EXACT = {"do_resize": False, "do_rescale": False, "do_normalize": False}


def processor(folder, kind="vit", **settings):
    shutil.copy(FOLDER / kind / "config.json", folder)
    change(folder / "preprocessor_config.json", **settings)
    return jn.interop.load_image_processor(folder)


def test_the_arithmetic(tmp_path):
    settings = {"image_mean": [0, 1, 2], "image_std": 2, "rescale_factor": 0.5, "resample": 0}
    process = processor(tmp_path, "dinov2", size={"shortest_edge": 4}, crop_size=[2, 4], **settings)
    found = process(np.uint8([[0, 4, 8, 12], [16, 20, 24, 28]]))
    grey = np.array([[[4, 4, 8, 8], [20, 20, 24, 24]]], np.float32)[..., None]
    np.testing.assert_array_equal(found, (grey / 2 - np.float32([0, 1, 2])) / 2, strict=True)
    assert process([]).shape == (0, 2, 4, 3)


def test_a_photo_gives_what_a_viewer_shows(tmp_path):
    process, pixels, grey = processor(tmp_path, **EXACT), np.asarray(PHOTO), PHOTO.convert("L")
    as_grey, tag = np.stack([grey] * 3, -1), Image.Exif()
    tag[0x0112] = 6  # to be turned clockwise
    alpha = np.where(pixels[..., :1] > 128, 255, 0).astype(np.uint8)
    palette = PHOTO.quantize(16)
    cases = {
        "turned.png": (PHOTO.rotate(90, expand=True), {"exif": tag}, pixels),
        "turned.jpg": (
            PHOTO.rotate(90, expand=True),
            {"exif": tag, "quality": 100, "subsampling": 0},
            pixels,
        ),
        "turned.tif": (PHOTO.rotate(90, expand=True), {"exif": tag}, pixels),
        "grey.png": (grey, {}, as_grey),
        "deep.png": (Image.fromarray(np.uint16(grey) * 257), {}, as_grey),
        "deep.pgm": (Image.fromarray(np.int32(grey) * 257), {}, as_grey),
        "integers.tif": (grey.convert("I"), {}, as_grey),
        "alpha.png": (
            Image.fromarray(np.dstack([pixels, alpha])),
            {},
            np.where(alpha, pixels, 255),
        ),
        "ink.tif": (PHOTO.convert("CMYK"), {}, pixels),
        "palette.gif": (
            palette,
            {"transparency": 0},
            np.where(np.atleast_3d(palette), palette.convert("RGB"), 255),
        ),
    }
    for name, (image, options, expected) in cases.items():
        image.save(path := tmp_path / name, **options)
        with Image.open(path) as opened, path.open("rb") as file:
            for found in process([path, str(path), opened, file]):
                np.testing.assert_allclose(found, expected, atol=4 * ("jpg" in name), err_msg=name)


def test_mistakes_are_named(tmp_path):
    process = processor(tmp_path, "dinov2")
    PHOTO.save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:1000])
    for given, message in [
        (path, "cannot read .*cut.jpg"),
        (tmp_path / "config.json", "cannot read .*config.json"),
        ([PHOTO, None], "image 1 is None"),
        (np.ones((4, 4, 3)), "give uint8 values"),
        (Image.new("RGB", (1, 9000)), "is so narrow"),
    ]:
        with pytest.raises(InputError, match=message):
            process(given)
    with pytest.raises(FileNotFoundError):
        process(tmp_path / "absent.jpg")
    with pytest.raises(InputError, match="different sizes"):
        processor(tmp_path, **EXACT)([PHOTO, PHOTO.rotate(90, expand=True)])
    for settings in {"image_processor_type": "CLIPImageProcessor"}, {"do_flip": True}:
        with pytest.raises(InputError, match=next(iter(settings))):
            processor(tmp_path, **settings)


@pytest.mark.once
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 31, "width": 50}, "resample": 3}),
        ("Bit", {"size": 41, "crop_size": {"height": 46, "width": 33}}),
        ("ConvNext", {"size": 37, "crop_pct": 0.9}),
        ("ConvNext", {}),
    ],
)
def test_the_pixels_are_those_of_transformers(kind, settings, tmp_path):
    ours = processor(tmp_path, image_processor_type=f"{kind}ImageProcessor", **settings)
    theirs = peer("transformers").AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    photos = [PHOTO, PHOTO.rotate(90, expand=True)]
    expected = np.stack(theirs(photos)["pixel_values"]).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(ours(photos), expected, atol=1e-6)
    theirs.save_pretrained(tmp_path)
    assert jn.interop.load_image_processor(tmp_path) == ours
