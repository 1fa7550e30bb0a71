import pytest

from hfi.benchmarks.accuracy.variants import Variant, list_variants


def test_label_omits_options_with_one_value():
    assert list_variants(["hfi", "hfi"], ["lpips2"], ["gaussian", "gaussian:k=3"]) == [
        Variant("hfi", "hfi", "lpips2", "gaussian:k=3,sigma=0.8")
    ]


def test_method_is_not_repeated_for_an_option_that_it_does_not_use():
    variants = list_variants(
        ["latent-tracer", "aeroblade", "hfi"], ["lpips", "dists"], ["box", "dct:cutoff=8"]
    )
    assert [variant.label for variant in variants] == [
        "latent-tracer",
        "aeroblade lpips",
        "aeroblade dists",
        "hfi lpips box:k=3",
        "hfi lpips dct:cutoff=8",
        "hfi dists box:k=3",
        "hfi dists dct:cutoff=8",
    ]


@pytest.mark.parametrize("index", range(3))
def test_unknown_value_is_rejected(index):
    options = [["latent-tracer"], ["lpips"], ["box"]]
    options[index].append("typo")
    with pytest.raises(ValueError, match="'typo'"):
        list_variants(*options)
