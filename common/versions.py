"""The version of each component whose results are stored. Increment it when its results change.

Data that was stored without a version is version 1.
"""

LOADER = 2  # which tensors are taken from a single file (models/single_file.py)
WEIGHTS = 1  # the rewrites of a checkpoint's weights (models/convert.py, models/fp16_scaling.py)
GRAPHS = 2  # the exported form of the operations (kernels/ops.py, export/graphs.py)
PLANS = 2  # the TensorRT builder configuration (export/plans.py)
SCORE = 1  # the definition of a distance and of a method's score
VERDICT = 5  # tiles, hypotheses and the sequential test (engine/detection/)
# From the p-values of a file's frames and its metadata to a verdict. No calibration depends on it.
DECISION = 2
