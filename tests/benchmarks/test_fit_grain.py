import numpy as np
import pytest
from PIL import Image

from hfi.benchmarks import fit_grain
from hfi.detection.hypotheses.alignment import ALIGNMENTS, Alignment, score_alignments
from hfi.detection.hypotheses.grain import TEMPLATES_PATH, measure_harmonics


@pytest.mark.slow
def test_fitted_template_finds_alignment_of_new_image(tmp_path):
    rng = np.random.default_rng(0)
    pattern = np.tile(rng.integers(-3, 4, (8, 8, 3)), (16, 16, 1))
    *images, new_image = (rng.normal(128, 8, (7, 128, 128, 3)) + pattern).astype(np.uint8)
    (directory := tmp_path / "decoder").mkdir()
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index}.png")

    fit_grain.main(str(tmp_path / "templates.npz"), str(directory))

    with np.load(tmp_path / "templates.npz") as fitted, np.load(TEMPLATES_PATH) as shipped:
        assert {kind: fitted[kind].shape[1:] for kind in fitted} == {
            kind: shipped[kind].shape[1:] for kind in shipped
        }
        harmonics, _ = measure_harmonics(new_image[3:, 6:])
        scores = score_alignments(fitted["cropped_lossless"], harmonics)
    assert ALIGNMENTS[scores.argmax()] == Alignment(2, 5, False, 0)
