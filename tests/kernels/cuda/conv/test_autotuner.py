"""The autotuner's decisions. Faults and timings are planted; test_gpu.py uses real timings."""

import pytest
import torch

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.emulation import Fp16Emulation
from hfi.kernels.layers import Activation
from hfi.kernels.winograd import FP16_TILE_SIZES

pytest.importorskip("triton")

from hfi.kernels.cuda.conv.autotuner import RMS_TOLERANCES, create_random_layer, tune_layer
from hfi.kernels.cuda.conv.cudnn import Cudnn
from hfi.kernels.cuda.conv.selection import list_tuned_batch_sizes, select_algorithm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPE = ConvShape(8, 48, 3, "same", 12, 12, has_residual=True)


class FaultyAlgorithm(Cudnn):
    name = "faulty"

    def __init__(self, corrupt):
        object.__setattr__(self, "corrupt", corrupt)

    def run_conv(self, shape, weights, inputs):
        output = super().run_conv(shape, weights, inputs)
        self.corrupt(output)
        return output


def tune_with_unit_times(candidate, batch_size=2):
    candidates = [Cudnn(), candidate]
    return tune_layer(SHAPE, batch_size, candidates, DEVICE, lambda names: dict.fromkeys(names, 1))


def raise_compilation_error(output):
    raise SyntaxError("ptxas failed")


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda y: y.values.mul_(1.01), "outputs differ"),
        (lambda y: y.values[-1, -1, -1, -1:].add_(0.08), "outputs differ"),
        (lambda y: y.values[0, 0, 0, :1].fill_(torch.nan), "outputs differ"),
        (lambda y: y.moments[:, :, 2].mul_(1.1), "moments differ"),
        (raise_compilation_error, "ptxas failed"),
    ],
    ids=["scale", "one element", "nan", "moments", "compilation"],
)
def test_tune_layer_logs_and_rejects_a_faulty_candidate(corrupt, cause, caplog):
    assert tune_with_unit_times(FaultyAlgorithm(corrupt)) == {"cudnn": 0.5}
    assert "rejected faulty" in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize("kind", ["same", "up"])
@pytest.mark.parametrize("tile_size", FP16_TILE_SIZES)
def test_tolerances_leave_a_margin_for_winograd_rounding_on_full_tiles(tile_size, kind):
    shape = ConvShape(128, 128, 3, kind, 24, 24)
    conv, inputs = create_random_layer(shape, 1, torch.device("cpu"))
    actual, expected = (
        Fp16Emulation(size).apply_conv(Activation(inputs.x.float()), conv).values
        for size in (tile_size, 0)
    )
    error = (actual - expected).norm() / expected.norm()
    assert RMS_TOLERANCES[tile_size] / 4 < error < RMS_TOLERANCES[tile_size] / 1.5


def test_tune_layer_halves_the_batch_and_keeps_a_candidate_that_runs_out_of_memory():
    def limit_memory(output):
        if len(output.values) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    assert tune_with_unit_times(FaultyAlgorithm(limit_memory), 4) == {"cudnn": 1, "faulty": 1}


@pytest.mark.parametrize(
    ("batch_size", "max_tile_size", "expected"),
    [
        (1, 6, "cudnn"),
        (2, 6, "cudnn"),
        (3, 6, "winograd-6x6"),
        (99, 6, "winograd-6x6"),
        (16, 4, "winograd-4x4"),
        (16, 0, "cudnn"),
    ],
)
def test_select_algorithm_takes_the_fastest_that_is_accurate(batch_size, max_tile_size, expected):
    timings = {
        str(SHAPE): {
            "16": {"cudnn": 3, "winograd-4x4": 2, "winograd-6x6": 1},
            "2": {"cudnn": 4, "winograd-4x4": 5, "winograd-6x6": 6},
        }
    }
    assert select_algorithm(timings, SHAPE, batch_size, max_tile_size).name == expected


def test_tuned_batch_sizes_are_few_and_end_at_the_maximum():
    sizes = [list_tuned_batch_sizes(limit) for limit in (1, 4, 16, 192)]
    assert sizes == [[1], [4], [2, 16], [2, 8, 32, 192]]
