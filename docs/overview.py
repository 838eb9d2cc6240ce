"""Draw the README's picture from a back-test on an invented register.

python docs/overview.py
"""

from pathlib import Path

from matplotlib.figure import Figure

from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register

register = simulate_register(50_000, seed=1)
rules = Dates("start", "end", "2024-12-31", "exit", id="person", exits=["job", "training", "moved"])
result = assessment.back_test(
    CensoredNaiveBayes(), register, "2023-12-31", rules, times=[90, 180, 270], ahead=True
)

figure = Figure((12.6, 4.1), layout="constrained")
figure.get_layout_engine().set(wspace=0.06)
exits, calibration, capacity = figure.subplots(1, 3)
assessment.plot_exits(result, exits)
assessment.plot_calibration(result, 180, calibration)
assessment.plot_capacity(result, 180, capacity)
titles = "Where do people go?", "Do the risks come true?", "Whom would we reach?"
for axes, title in zip(figure.axes, titles, strict=True):
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
