"""Whether a record agrees with the reference. The only baseline is the reference's own run in BF16.

Errors are against its run in FP32. In every kind of traffic the mean error must be within twice the BF16
run's, and the worst error within twice that run's worst. A greedy token's error is how far FP32 puts it below
the best.

Where inputs or the cache are FP8, any rounding difference changes some quantized values, and those change
more. The BF16 run is then about as far away as one that quantises neither, so errors alone would pass a model
that quantises differently or not at all. But correct quantisation still tends to shift each log-probability
the same way. The correlation of those shifts must be at least half the BF16 run's, unless the gap is within
sampling error. A token's step does not always take the path (GEMV or GEMM) that the reference assumes, so the
worst error may also be twice that of the run that quantises neither.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from traffic import GREEDY_MARKER

ALLOWED_RATIO = 2
MIN_SHIFT = 1e-3  # well above the noise of FP32 sums
MIN_VALUE_COUNT = 100  # for a correlation
MAX_STANDARD_ERRORS = 5
Floats = NDArray[np.floating]


@dataclass
class Reference:
    """As oracle.Logprobs."""

    rounded: Floats  # in BF16
    exact: Floats  # in FP32
    weights_only: Floats | None = None  # in FP32, with the weights quantised but no inputs and no cache


@dataclass
class Correlation:
    actual: float
    baseline: float
    count: int

    @property
    def margin(self) -> float:
        return self.actual - min(
            self.baseline / ALLOWED_RATIO, self.baseline - MAX_STANDARD_ERRORS * (2 / self.count) ** 0.5
        )


@dataclass
class Comparison:
    actual: Floats  # the daemon's errors
    baseline: Floats  # the BF16 run's errors
    baseline_max_error: float
    ratios: dict[str, float]  # of the mean errors, for each kind of traffic
    correlations: dict[str, Correlation]

    @property
    def means_agree(self) -> bool:
        return all(ratio <= ALLOWED_RATIO for ratio in self.ratios.values())

    @property
    def is_correlated(self) -> bool:
        return all(correlation.margin >= 0 for correlation in self.correlations.values())

    @property
    def agrees(self) -> bool:
        return (
            self.means_agree
            and self.is_correlated
            and self.actual.max() <= ALLOWED_RATIO * self.baseline_max_error
        )


def measure_correlations(
    logprobs: Floats, reference: Reference, traffic: list[str]
) -> dict[str, Correlation]:
    """A kind of traffic has too few values, so they are pooled by the paths that they take."""
    assert reference.weights_only is not None
    shifts = (
        np.array([reference.exact[:, 0], logprobs, reference.rounded[:, 0]]) - reference.weights_only[:, 0]
    )
    counted = (np.abs(shifts[0]) > MIN_SHIFT) & (logprobs != GREEDY_MARKER)
    assert counted.any(), "the reference quantised nothing"
    # A change of experts is a shift so large that a few would decide everything.
    shifts = np.tanh(shifts[:, counted] / (2 * np.median(np.abs(shifts[0, counted]))))
    paths = np.array(["GEMV steps" if "GEMV" in kind else kind.split()[-1] for kind in traffic])[counted]
    return {
        str(path): Correlation(*np.corrcoef(shifts[:, paths == path])[0, 1:], count)
        for path, count in zip(*np.unique(paths, return_counts=True), strict=True)
        if count >= MIN_VALUE_COUNT
    }


def compare_logprobs(logprobs: Floats, reference: Reference, traffic: list[str]) -> Comparison:
    exact = reference.exact
    actual = np.abs(np.where(logprobs == GREEDY_MARKER, exact[:, 1], logprobs) - exact[:, 0])
    baseline = np.abs(reference.rounded - exact)[:, 0]
    kinds, kind_of = np.unique(traffic, return_inverse=True)
    ratios = np.bincount(kind_of, actual) / np.bincount(kind_of, baseline)
    baseline_max_error, correlations = baseline.max(), {}
    if reference.weights_only is not None:
        baseline_max_error = max(baseline_max_error, np.abs(reference.weights_only - exact)[:, 0].max())
        correlations = measure_correlations(logprobs, reference, traffic)
    return Comparison(
        actual, baseline, baseline_max_error, dict(zip(kinds, ratios, strict=True)), correlations
    )
