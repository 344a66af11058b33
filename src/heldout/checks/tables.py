"""The columns of each derived table, so that an empty one has them too."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from heldout.checks.accuracy import BINARY, QUANTITATIVE

_ = "mechanism holdout "
COLUMNS = {
    name: columns.split()
    for name, columns in {
        "summary": _
        + "status rank planned_rank as_planned log_score mcse sum_z2 mean_z2 p_value mahalanobis "
        "mahalanobis_p coverage_50 coverage_80 coverage_95 uncertainty misses "
        f"{' '.join(QUANTITATIVE + BINARY)} stacking_weight calibration_elpd_loo n_units "
        "n_contexts n_rows n_censored n_unresolved failed converged fitted_here scored_by "
        "noise_reason note",
        "observables": _ + "observable measured_in n_rows n_measured n_fold mean_z2 "
        f"{' '.join(QUANTITATIVE + BINARY)} note",
        "comparison": "holdout metric observable mechanism rival difference lower upper n_units "
        "n_contexts cautious_lower cautious_upper units_better mcse ranked as_planned note",
        "comparison_by_context": "holdout context metric observable mechanism rival difference "
        "lower upper n_units cautious_lower cautious_upper units_better ranked as_planned",
        "claims": "holdout metric as_planned best runner_up verdict n_units n_contexts "
        "optimism text",
        "findings": _ + "check subject statistic p_value p_adjusted found text",
        "coverage": _ + "observable level coverage expected_lower expected_upper width n_rows",
        "pit_ecdf": _ + "pit ecdf lower upper",
        "variance": _ + "observable noise individuals parameters",
        "parameters": _ + "parameter contraction influence uninformed",
        "intervals": _ + "observable metric value lower upper measured_in n_units note",
        "reliability": _ + "observable bin n_rows predicted observed lower upper",
        "criteria": _ + "criterion observable value result decides",
        "calibration_fit": "mechanism n_rows elpd_loo se p_loo max_pareto_k n_unreliable "
        "difference lower upper note",
    }.items()
}
_FLAGS = ("found", "uninformed", "ranked", "decides", "as_planned")


def table(name: str, rows: Iterable[dict[str, Any]] | pd.DataFrame) -> pd.DataFrame:
    """The named table with exactly its columns. A figure that a row lacks is NaN."""
    frame = pd.DataFrame(rows).reindex(columns=COLUMNS[name]).reset_index(drop=True)
    return frame.astype({flag: bool for flag in _FLAGS if flag in frame})
