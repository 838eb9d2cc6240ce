import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, assessment


def test_plot_comparison_shows_worst_group_first_and_counts_omitted_groups(simulate_spells):
    table = simulate_spells(6_000, 0).assign(
        office=lambda frame: [f"o{i % 20}" for i in frame.index]
    )
    table.loc[table["office"] == "o17", "weeks"] = np.ceil(table["weeks"] / 3)
    model = CensoredNaiveBayes(features=["x0", "x1"]).fit(table, Durations("weeks", "ended"))
    comparison = assessment.compare_curves(model, table, by="office")
    figure = assessment.plot_comparison(comparison)
    titles = [axes.get_title() for axes in figure.axes]
    assert titles[0] == "office: o17"
    shown_count = len({title for title in titles if title.startswith("office")})
    assert f"{20 - shown_count} of the 20 groups by office" in figure.get_supxlabel()
    assert len(assessment.plot_comparison(comparison, ["o3", "all"]).axes) == 2
    with pytest.raises(InputError, match="`groups` must be among"):
        assessment.plot_comparison(comparison, ["o77"])


@pytest.mark.parametrize("plot_name", ["plot_trace", "plot_rank"])
def test_one_chain_without_sampler_statistics_is_plotted(sampled_model, plot_name):
    draws = sampled_model.posterior_["posterior"].to_dataset().isel(chain=[0], draw=slice(399))
    plot = getattr(assessment, plot_name)
    figure = plot(sampled_model.with_posterior(draws))
    assert sum(bool(axes.lines) for axes in figure.axes) == 6
    with pytest.raises(InputError, match="at least 20 draws"):
        plot(sampled_model.with_posterior(draws.isel(draw=slice(3))))


def test_arviz_plots_the_documented_variables_of_the_posterior(sampled_model):
    var_names = ["average_log_odds", "effect_ui"]
    figure = az.plot_trace(sampled_model.posterior_, var_names=var_names).viz["figure"].item()
    plt.close(figure)
    assert sum(bool(axes.lines) for axes in figure.axes) == 3


def test_with_posterior_keeps_nutpie_statistics_under_arviz_names(sampled_model):
    trace = sampled_model.posterior_
    expected = trace["sample_stats"].to_dataset()
    nutpie_names = {"lp": "logp", "tree_depth": "depth", "acceptance_rate": "mean_tree_accept"}
    expected["energy_error"] = expected["energy"] - expected["energy"].mean()
    trace["sample_stats"] = expected.rename(nutpie_names)
    actual = sampled_model.with_posterior(trace).posterior_["sample_stats"].to_dataset()
    assert actual.equals(expected)
