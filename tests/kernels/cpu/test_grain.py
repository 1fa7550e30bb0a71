import numpy as np
from scipy.ndimage import correlate

from hfi.kernels.cpu import grain


def test_grain_features_match_reference():
    plane = np.random.default_rng(0).normal(50, 3, (21, 43)).astype(np.float32)
    factors = {"1": 1}
    for name, (horizontal, vertical, gain) in grain._RESPONSES.items():
        kernel = gain * np.outer(grain._TAPS[vertical], grain._TAPS[horizontal])
        factors[name] = correlate(plane.astype(float), kernel)[2:-2, 2:-2]
    for log_name, min_energy in zip(("log", "LOG"), grain._MIN_ENERGIES, strict=True):
        names = [name for name in grain._RESPONSES if name.islower() == log_name.islower()]
        energy = min_energy + sum(factors[name] ** 2 for name in names)
        mantissa, exponent = np.frexp(energy)
        factors[log_name] = exponent + 2 * mantissa - 2
        factors |= {name: factors[name] / np.sqrt(energy) for name in names}
    pairs = [name.split("*") for name in grain.FEATURE_NAMES]
    expected = np.array([factors[first] * factors[second] for first, second in pairs])

    maps = np.empty((20, 17, 39), np.float32)
    column_sums, row_sums = grain.compute_grain_features(plane, maps)
    np.testing.assert_allclose(maps, expected[:20], atol=1e-4)
    np.testing.assert_allclose(column_sums, expected.sum(1), atol=1e-3)
    np.testing.assert_allclose(row_sums, expected.sum(2), atol=1e-3)
