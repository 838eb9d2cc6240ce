"""Judge a fitted model, choose whom to help, and explain why."""

from typing import TYPE_CHECKING

from bayes_cnb._runtime.exports import lazy_exports

if TYPE_CHECKING:
    from bayes_cnb.assessment.chain_plots import plot_rank, plot_trace
    from bayes_cnb.assessment.comparison import compare_curves
    from bayes_cnb.assessment.leave_one_out import compare_fits, loo
    from bayes_cnb.assessment.plots import (
        plot_calibration,
        plot_capacity,
        plot_comparison,
        plot_effects,
        plot_person,
    )
    from bayes_cnb.assessment.replicates import inference_data
    from bayes_cnb.assessment.reporting import report
    from bayes_cnb.assessment.selection import risk_bands
    from bayes_cnb.assessment.sensitivity import prior_sensitivity
    from bayes_cnb.assessment.shift import drift
    from bayes_cnb.assessment.validation import back_test, cross_validate, evaluate, fit_as_of
    from bayes_cnb.forecast.export import scoring_table
    from bayes_cnb.forecast.reasons import explain

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "chain_plots": "plot_rank plot_trace",
        "comparison": "compare_curves",
        ".forecast.export": "scoring_table",
        "leave_one_out": "compare_fits loo",
        "plots": "plot_calibration plot_capacity plot_comparison plot_effects plot_person",
        ".forecast.reasons": "explain",
        "replicates": "inference_data",
        "reporting": "report",
        "selection": "risk_bands",
        "sensitivity": "prior_sensitivity",
        "shift": "drift",
        "validation": "back_test cross_validate evaluate fit_as_of",
    },
)
