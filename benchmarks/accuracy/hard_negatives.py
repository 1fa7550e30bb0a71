"""Hard negatives: images that no model generated, but that a threshold on the score would flag."""

import string
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

_SIDE = 640


def _sample_color(rng: Generator, low: int = 0, high: int = 256) -> tuple[int, ...]:
    return tuple(rng.integers(low, high, 3).tolist())


def _draw_random_text(
    image: Image.Image, rng: Generator, box: Sequence[int], text_color: tuple[int, ...]
) -> None:
    family = str(rng.choice(["DejaVu Sans", "DejaVu Serif", "DejaVu Sans Mono"]))
    height = int(rng.integers(9, 32))
    font = ImageFont.truetype(str(font_manager.findfont(family)), height)
    letters = list(string.ascii_lowercase + "     ")
    for y in range(box[1], box[3] - height, height * 4 // 3):
        line = "".join(rng.choice(letters, max(2 * (box[2] - box[0]) // height - 3, 1)))
        ImageDraw.Draw(image).text((box[0], y), line, text_color, font)


def draw_flat_color(rng: Generator) -> Image.Image:
    return Image.new("RGB", (_SIDE, _SIDE), _sample_color(rng))


def draw_gradient(rng: Generator) -> Image.Image:
    y, x = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j]
    ramp = (x, x + y, np.hypot(x, y), np.arctan2(y, x))[rng.integers(4)]
    waves = np.sin(ramp[..., None] * rng.integers(1, 4) + rng.uniform(0, 6, 3))
    return Image.fromarray((127.5 + 127 * waves).astype(np.uint8))


def draw_chart(rng: Generator) -> Image.Image:
    figure = Figure((_SIDE / 100, _SIDE / 100), dpi=100)
    axes, values = figure.subplots(), rng.random((2, int(rng.integers(6, 300))))
    plots: list[Callable[[], object]] = [
        lambda: axes.bar(range(len(values[0, :25])), values[0, :25]),
        lambda: axes.plot(values.T),
        lambda: axes.scatter(values[0], values[1], c=values[0]),
        lambda: axes.pie(values[0, :6]),
        lambda: axes.contourf(rng.random((12, 12))),
        lambda: axes.imshow(rng.random((40, 40))),
    ]
    plots[rng.integers(len(plots))]()
    axes.grid(bool(rng.integers(2)))
    figure.savefig(file := BytesIO(), format="png")
    return Image.open(file).convert("RGB")


def draw_text(rng: Generator) -> Image.Image:
    background_color, text_color = rng.permutation(
        [_sample_color(rng, 235), _sample_color(rng, 0, 60)]
    ).tolist()
    image = Image.new("RGB", (_SIDE, _SIDE), tuple(background_color))
    _draw_random_text(image, rng, (10, 10, _SIDE, _SIDE), tuple(text_color))
    return image


def draw_screenshot(rng: Generator) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), _sample_color(rng, 220))
    for _ in range(14):
        corner = rng.integers(0, _SIDE - 150, 2)
        box = [*corner.tolist(), *(corner + rng.integers(50, 260, 2)).tolist()]
        ImageDraw.Draw(image).rounded_rectangle(box, 6, _sample_color(rng, 150), _sample_color(rng))
        _draw_random_text(image, rng, [box[0] + 6, box[1] + 6, *box[2:]], _sample_color(rng, 0, 90))
    return image


def draw_line_art(rng: Generator) -> Image.Image:
    image = Image.new("RGB", (2 * _SIDE, 2 * _SIDE), "white")
    for _ in range(rng.integers(20, 150)):
        path = rng.uniform(0, 2 * _SIDE, 2) + rng.normal(0, 3, (40, 2)).cumsum(0).cumsum(0)
        ImageDraw.Draw(image).line(path.ravel().tolist(), "black", int(rng.integers(1, 7)))
    return image.reduce(2)


def draw_noise(rng: Generator) -> Image.Image:
    values = rng.normal(128, rng.uniform(3, 90), (_SIDE, _SIDE, rng.choice([1, 3])))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8).squeeze()).convert("RGB")


def draw_pattern(rng: Generator) -> Image.Image:
    """Draw dots, crosses or stripes, JPEG-compressed. Most periods align with the latent grid."""
    period = rng.choice([8, 12, 16, 24, 32, rng.uniform(6, 30)])
    y, x = np.mgrid[: 2 * _SIDE, : 2 * _SIDE] / (2 * period) + rng.random((2, 1, 1))
    u, v = np.abs((x + y) % 1 - 0.5), np.abs((x - y) % 1 - 0.5)
    shape = (np.hypot(u, v), 2 * np.minimum(u, v), u)[rng.integers(3)]
    mask = shape[..., None] < rng.uniform(0.15, 0.35)
    pixels = np.where(mask, _sample_color(rng, 60), _sample_color(rng, 60)).astype(np.uint8)
    image = Image.fromarray(pixels)
    for corner in rng.integers(0, 2 * _SIDE, (rng.integers(4), 2)):
        box = [*corner.tolist(), *(corner + rng.integers(70, 330, 2)).tolist()]
        ImageDraw.Draw(image).ellipse(box, _sample_color(rng), "black", 6)
    image.reduce(2).save(file := BytesIO(), "JPEG", quality=int(rng.integers(75, 96)))
    return Image.open(file).convert("RGB")


def create_thumbnail(rng: Generator, real_image: Image.Image) -> Image.Image:
    side = int(rng.integers(32, 200))
    return real_image.resize((side, side), Image.Resampling.LANCZOS)


def enlarge_image(rng: Generator, real_image: Image.Image) -> Image.Image:
    side = round(real_image.width * rng.uniform(1.5, 4))
    return real_image.resize((side, side), Image.Resampling(int(rng.choice([0, 1, 2, 3, 3]))))


def blur_image(rng: Generator, real_image: Image.Image) -> Image.Image:
    return real_image.filter(ImageFilter.GaussianBlur(rng.uniform(0.8, 4)))


# The keys are prefixes of the output file names, and their order fixes the random stream.
_SYNTHETIC_KINDS = {
    "flat": draw_flat_color,
    "gradient": draw_gradient,
    "chart": draw_chart,
    "text": draw_text,
    "screenshot": draw_screenshot,
    "line_art": draw_line_art,
    "noise": draw_noise,
}
_DEGRADATIONS = {"thumbnail": create_thumbnail, "enlarged": enlarge_image, "blurred": blur_image}


def generate_hard_negatives(
    real_paths: Sequence[Path], count_per_kind: int = 12, seed: int = 0
) -> Iterator[tuple[str, Image.Image]]:
    rng = np.random.default_rng(seed)
    for i in range(count_per_kind):
        for name, draw in _SYNTHETIC_KINDS.items():
            yield f"{name}-{i:02}", draw(rng)
        for name, degrade in _DEGRADATIONS.items() if real_paths else ():
            with Image.open(real_paths[int(rng.integers(len(real_paths)))]) as image:
                yield f"{name}-{i:02}", degrade(rng, image.convert("RGB"))
    for i in range(2 * count_per_kind):
        yield f"pattern-{i:02}", draw_pattern(rng)
