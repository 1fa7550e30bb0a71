import pytest


@pytest.mark.parametrize(
    "options",
    [
        {"method": "hifi"},
        {"size": 100},
        {"size": 64.0},
        {"size": 2048},
        {"distance": "l2"},
        {"backend": "tvm"},
        {"device": "tpu"},
        {"precision": "int8"},
        {"search": True},
        {"fpr": 0},
        {"fpr": float("nan")},
        {"max_pixels": 0},
    ],
)
def test_engine_error_names_invalid_option(make_engine, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_engine(**options)
