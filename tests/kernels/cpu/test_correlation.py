import numpy as np
import pytest

from hfi.kernels.cpu.correlation import compute_detail_spectrum, compute_peak_correlation


def compute_reference_spectrum(gray, size):
    side = len(gray) // 2
    half = gray[: 2 * side, : 2 * side].reshape(side, 2, side, 2).sum((1, 3))
    neighbors = sum(np.roll(half, shift, axis) for shift in (-2, 2) for axis in (0, 1))
    laplacian = (4 * half - neighbors)[2:-2, 2:-2]
    limit = np.quantile(np.abs(laplacian), 0.6)
    detail = laplacian.clip(-limit, limit)
    detail -= detail.mean()
    return np.fft.fft2(detail / np.linalg.norm(detail), (size, size))


@pytest.mark.parametrize(("side", "size"), [(129, 64), (131, 64), (263, 128), (525, 256)])
def test_peak_correlation_matches_numpy(side, size):
    a, noise = np.random.default_rng(side).integers(0, 383, (2, side, side), np.int16)
    a += np.roll(a, 10, 1)  # a peak at exactly the minimum shift
    b = np.roll(a, (6, -14), (0, 1)) // 2 + noise
    spectra = [compute_detail_spectrum(gray, size, 0.6) for gray in (a, b)]
    references = [compute_reference_spectrum(gray, size) for gray in (a, b)]
    distances = np.minimum(np.arange(size), size - np.arange(size))
    for index, min_shift in [(0, 0), (0, 5), (0, 6), (1, 0)]:
        correlation = np.fft.ifft2(references[0] * references[index].conj()).real
        expected = correlation[np.maximum.outer(distances, distances) >= min_shift].max()
        actual = compute_peak_correlation(spectra[0], spectra[index], size, min_shift)
        assert actual == pytest.approx(expected, abs=1e-6)


def test_uniform_tile_has_no_correlation():
    spectrum = compute_detail_spectrum(np.full((131, 131), 765, np.int16), 64, 0.6)
    assert compute_peak_correlation(spectrum, spectrum, 64, 0) == 0


def test_spectrum_rejects_size_that_is_not_a_power_of_two():
    with pytest.raises(ValueError, match=r"power of two.*got 96"):
        compute_detail_spectrum(np.zeros((197, 197), np.int16), 96, 0.6)
