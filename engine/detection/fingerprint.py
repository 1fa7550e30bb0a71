"""The hash by which a result file records the settings of its rows."""

import hashlib
import json
from typing import Any

from hfi.common import versions
from hfi.detection.detector import Detector


def compute_fingerprint(detector: Detector, precision: str) -> str:
    """Hash every setting that affects a row. Result files store it, so `parts` must not change."""
    scorer = detector.scorer
    optional_parts: list[Any] = []
    if versions.SCORE > 1:
        optional_parts.append(versions.SCORE)
    if detector.rule is not None or scorer.name == "symmetry":
        tables = detector.calibration.tables if detector.calibration else []
        optional_parts += [
            versions.VERDICT,
            detector.rule and detector.fpr,
            detector.scores_by_evidence,
        ]
        optional_parts += [[table.binding, table.autoencoders] for table in tables]
    if detector.rule is not None:
        optional_parts.append(versions.DECISION)
    parts = [
        [(ae.label, ae.weights_hash) for ae in detector.autoencoders],
        [scorer.name, scorer.sizes, list(map(str, scorer.views.values()))],
        [scorer.distance.weights_hash, precision, detector.config.search],
        optional_parts,
    ]
    # The prefix prevents a spreadsheet from parsing the hash as a number.
    return "s" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:11]
