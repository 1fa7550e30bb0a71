from hfi.detection.fingerprint import compute_fingerprint


def test_decision_version_is_only_in_fingerprints_with_a_verdict(make_engine, monkeypatch):
    options = [{}, {"method": "symmetry"}, {"verdict": True}]
    detectors = [make_engine(**engine_options)._detector for engine_options in options]
    fingerprints = {compute_fingerprint(detector, "fp32") for detector in detectors}
    monkeypatch.setattr("hfi.common.versions.DECISION", 0)
    unchanged = [compute_fingerprint(detector, "fp32") in fingerprints for detector in detectors]
    assert unchanged == [True, True, False]
