# %% [markdown]
# # 5. Test Set I
#
# The paper's best network holds 99 % of the truth inside its 95 % interval. Is that better
# than 95 %, or worse?
#
# **You will** test all six networks beside OpenPIV on data like their training data, as in the
# paper's Figures 5 and A3, and learn to test whether an uncertainty is calibrated. Reading takes
# 25 minutes, and running under one.

# %% tags=["parameters"]
count = 4000  # windows in the stored study
seed = 5
rerun = False  # recompute the stored study

# %%
import matplotlib.pyplot as plt
import numpy as np

from pivuq_lib import scores
from pivuq_lib.book.chapter import Chapter
from pivuq_lib.book.exercises import check_answer
from pivuq_lib.book.figures import COLORS, show_figure

chapter = Chapter("05_test_set_i")
# After Chapter, which silences TensorFlow's start-up messages
from tensorflow_probability.substrates.numpy import distributions as tfd

# %% [markdown]
# ## The test
#
# Test Set I is a fresh draw from Table I. Each sample is one pair of 32 px interrogation
# windows. The baseline is OpenPIV's single pass, with no validation and no deformation, as in
# the paper.
#
# All six networks are retrained by us to the paper's design, each from one seed. The results are
# stored. We recompute the first samples, to be sure that they still match the shipped networks.
# %%
from pivuq_lib.book import morrell_benchmark as benchmark
from pivuq_lib.synthetic import morrell


def run_study(count=count, seed=seed):
    cases = morrell.sample_table_i_cases(count, seed)
    return benchmark.evaluate_cases(benchmark.estimate_with_all_methods, cases, seed)


results = chapter.load_or_run_study("test_set_i", run_study, rerun, seed)
recomputed = run_study(16, int(results.attrs["seed"]))
assert np.allclose(recomputed.iloc[:, 1:], results.iloc[:32, 1:], atol=2e-3)

# %% tags=["hide-input"]
def plot_component(component):
    rows = results[results.component == component]
    figure, axes = plt.subplots(
        2, 4, figsize=(8.5, 4.6), sharex=True, sharey=True
    )
    order = [*benchmark.METHODS[1:6:2], "calibrated"]
    order += [*benchmark.METHODS[:6:2], "openpiv"]
    for ax, name in zip(axes.flat, order, strict=True):
        benchmark.plot_against_truth(ax, rows, name, COLORS[name])
    figure.supxlabel(f"true {component} (px)")
    figure.supylabel(f"estimated {component} (px)")


plot_component("u")
show_figure(
    "Estimated u against the truth: the paper's Figure 5, with our "
    "calibrated CM-BCNN added. The BCNNs, in the top row, have bars of "
    "one standard uncertainty.",
    alt="Eight scatter plots along the diagonal. The two IW networks scatter "
    "far more than the rest.",
)

# %% tags=["hide-input"]
plot_component("v")
show_figure(
    "The same for v: the paper's Figure A3.",
    alt="Eight scatter plots that look like those for u.",
)

# %% [markdown]
# ## Scores
#
# The coefficient of determination compares the errors $e$ with the variance of the truth:
#
# $$R^2 = 1 - \frac{\langle e^2\rangle}{\operatorname{Var} d}.$$
#
# We call an estimate spurious if it is missing or more than 1 px out. Errors and standard
# uncertainties (`sigma`) are in px, with both components pooled. The last column is the
# coverage.

# %%
table = benchmark.summarize_scores(results)
table.round(3).fillna("")

# %%
error = results["cm-bcnn"] - results.truth
r_squared = 1 - np.mean(error**2) / np.var(results.truth)
assert np.isclose(r_squared, table.loc["cm-bcnn", "R squared"])

baseline = table.loc["openpiv", ["RMS error", "median error"]]
assert (table.loc[["cm-cnn", "cm-bcnn"], baseline.index] < baseline).all(
    axis=None
)

# %% [markdown]
# Every network that sees the map beats OpenPIV, in both RMS and median error, and the windows
# alone are several times worse. Each BCNN is a little less accurate than its CNN, probably
# because sampling the weights adds noise to its training.
#
# The paper ranks CM above CM+IW. Both saw the same test windows, so a **paired comparison** can
# test that: take the difference of their squared errors in each window, and compare its mean
# with its standard error.

# %%
squared_errors = results[["cm-iw-bcnn", "cm-bcnn"]].sub(results.truth, axis=0) ** 2
by_window = squared_errors.groupby(results.index // 2).mean()
difference = by_window["cm-iw-bcnn"] - by_window["cm-bcnn"]
print(f"CM is ahead by {difference.mean() / difference.sem():.1f} standard errors")

# %% [markdown]
# That is not significant, even before the variation between training seeds is counted. These
# data cannot rank the two.
#
# The coverage is far too low for IW and too high for the other two, as in the paper.
#
# ## 99 % inside a 95 % interval
#
# An interval that claims 95 % should miss one time in twenty. If it misses less often, it is
# **underconfident**: too wide, so that real features of the flow seem insignificant.
#
# For Gaussian errors with the standard deviation $\sigma_e$, a claimed $\sigma$ covers the
# fraction
#
# $$c = 2\,\Phi\!\left(1.96\,\frac{\sigma}{\sigma_e}\right) - 1,$$
#
# where $\Phi$ is the normal distribution function. Inverting this shows what a coverage implies.

# %%
normal = tfd.Normal(0.0, 1.0)
for c in (0.72, 0.95, 0.99):
    ratio = normal.quantile((1 + c) / 2) / 1.96
    print(f"{c:.0%} coverage: sigma is {ratio:.2f} times the error")

# %% [markdown]
# Real errors have heavier tails, so the typical interval is wider still than this suggests. A
# **reliability diagram** checks every level at once.

# %% tags=["hide-input"]
levels = np.linspace(0.02, 0.99, 40)
_, (left, right) = plt.subplots(1, 2, figsize=(8, 3.6))
for name in (*benchmark.METHODS[1:6:2], "calibrated"):
    error = (results[name] - results.truth).to_numpy()
    sigma = results[f"{name} sigma"].to_numpy()
    covered = [scores.coverage(error, sigma, level) for level in levels]
    left.plot(levels, covered, COLORS[name], label=name)
    deciles = np.argsort(sigma).reshape(10, -1)
    claimed, real = (np.mean(x[deciles] ** 2, 1) ** 0.5 for x in (sigma, error))
    right.loglog(claimed, real, "o-", ms=3, color=COLORS[name])
left.plot([0, 1], [0, 1], "k", lw=0.7)
right.plot([0.01, 1], [0.01, 1], "k", lw=0.7)
left.set(xlabel="nominal level", ylabel="coverage")
right.set(xlabel="RMS uncertainty, by decile (px)", ylabel="RMS error (px)")
left.legend()
show_figure(
    "Reliability of the four BCNNs: coverage at every level, and error "
    "against uncertainty. The diagonal is ideal.",
    alt="Two plots in which the calibrated network lies closest to the "
    "diagonal, and IW furthest from it.",
)

# %%
calibrated_scores = table.loc["calibrated"]
assert 0.93 <= calibrated_scores["in 1.96 sigma"] <= 0.97
assert 0.63 <= calibrated_scores["in 1 sigma"] <= 0.80
for name in ("cm-bcnn", "calibrated"):
    error = (results[name] - results.truth).to_numpy()
    rank = scores.rank_correlation(error, results[f"{name} sigma"].to_numpy())
    print(f"{name:11} rank correlation of sigma and |error|: {rank:.2f}")

# %% [markdown]
# On the left, the retrained CM and CM+IW networks lie above the diagonal at every level, and IW
# far below it. The calibrated network is right at 95 %, and a little wide at lower levels, as
# a distribution with heavy tails must be.
#
# On the right, each point is a tenth of the samples, sorted by $\sigma$. Only the calibrated
# network follows the diagonal. Its **rank correlation**, which measures how well $\sigma$ sorts
# the errors by size, is also higher than the retrained CM-BCNN's.
#
# This test set is drawn from its training distribution, though. It trails the retrained network
# in coverage under sparse seeding and strong shear ([chapter 6](06_test_set_ii.ipynb)), and in
# both coverage and rank correlation in [chapter 13](13_is_the_error_bar_right.ipynb).
#
# ## Does CM+IW show pixel locking?
#
# The paper sees larger errors near whole displacements for CM+IW, and suspects pixel locking.
# Locking is a bias that repeats with each pixel, so we can measure it. Fit
#
# $$e = -A \sin 2\pi d,$$
#
# where a positive amplitude $A$ draws estimates towards whole numbers. We also compare the
# errors near whole and near half pixels, which is what the paper saw.

# %%
import pandas as pd

wave = -np.sin(2 * np.pi * results.truth)
near_integer = abs(results.truth - results.truth.round()) < 0.25
locking = {}
for name in benchmark.METHODS:
    error = (results[name] - results.truth).clip(-1, 1)
    locking[name] = {
        "A (px)": 2 * (error * wave).mean(),
        "its standard error": 2 * (error * wave).sem(),
        "error near whole": error[near_integer].abs().median(),
        "error near half": error[~near_integer].abs().median(),
    }
pd.DataFrame(locking).T.round(3)

# %% [markdown]
# OpenPIV locks by about 0.01 px. The CM+IW networks do not: their amplitudes are within two
# standard errors of zero, and their errors are no larger near whole pixels. The IW networks
# have a periodic bias of the other sign, which is small beside their scatter.
#
# ## A failure: the edge of the range
#
# A network that minimises the squared error learns the mean displacement of the training
# examples that resemble its input. Near 4 px, those lie on one side only, so its estimates are
# biased inwards.

# %% tags=["hide-input"]
bins = pd.cut(results.truth, np.linspace(-4.1, 4.1, 17))
_, ax = plt.subplots()
for name in ("cm-cnn", "cm-bcnn", "calibrated", "openpiv"):
    bias = (results[name] - results.truth).groupby(bins).median()
    centers = results.truth.groupby(bins).mean()
    style = ".--" if name == "cm-cnn" else "o-"
    ax.plot(centers, bias, style, color=COLORS[name], label=name)
ax.axhline(0, color="k", lw=0.7)
ax.set(xlabel="true displacement (px)", ylabel="median error (px)")
ax.legend(ncols=2)
show_figure(
    "Bias against the true displacement.",
    alt="OpenPIV's bias zigzags near 0.04 px and changes sign at zero. The "
    "networks' stays near zero except at the ends.",
)

# %% [markdown]
# OpenPIV's step at zero is the loss-of-pairs bias of chapter 2, and its zigzag is locking. The
# networks have learned to correct both, and are biased only at the ends of the range.

# %% [markdown]
# ## Exercises
#
# **1. Derive** $R^2$ for a method with outliers. The paper reports $R^2 = 0.722$ for OpenPIV.
# Suppose that some of its vectors land anywhere in the 32 px map, and the rest are exact. What
# is that `outlier_fraction`? The check simulates your answer.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
truth_variance, map_variance = 8**2 / 12, 32**2 / 12
outlier_fraction = (1 - 0.722) * truth_variance / (truth_variance + map_variance)
print(f"{outlier_fraction:.1%}")

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
def matches_published_score(fraction):
    true, outlier, selector = np.random.default_rng(0).uniform(-1, 1, (3, 10**6))
    error = np.where(abs(selector) < fraction, 16 * outlier - 4 * true, 0)
    return np.isclose(1 - np.mean(error**2) / np.var(4 * true), 0.722, atol=0.02)


check_answer(outlier_fraction, matches_published_score)

# %% [markdown]
# **2. Implement** one point of a reliability diagram as `compute_coverage`, a function of
# `(error, sigma, level)`. It returns the fraction of errors inside the central Gaussian interval
# of that level; `normal.quantile` is $\Phi^{-1}$. The check compares it with `scores.coverage`.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
def compute_coverage(error, sigma, level):
    return np.mean(abs(error) < normal.quantile((1 + level) / 2) * sigma)

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
error = (results["cm-bcnn"] - results.truth).to_numpy()
sigma = results["cm-bcnn sigma"].to_numpy()
expected = {level: scores.coverage(error, sigma, level) for level in (0.5, 0.8, 0.95)}
check_answer(
    compute_coverage,
    lambda f: all(abs(f(error, sigma, level) - c) < 1e-3 for level, c in expected.items()),
)

# %% [markdown]
# **3. Implement** recalibration as `fit_scale_factor`, a function of `(error, sigma)` that
# returns the one factor on $\sigma$ that gives 95 % coverage. The check applies it to the three
# retrained BCNNs. In practice, fit it on windows other than those that test it. Can such a
# factor change the rank correlation?

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
def fit_scale_factor(error, sigma):
    # A common factor preserves the order of sigma, and so the rank correlation.
    return np.quantile(abs(error) / sigma, 0.95) / 1.96

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
def gives_nominal_coverage(function):
    pairs = [
        ((results[name] - results.truth).to_numpy(), results[f"{name} sigma"].to_numpy())
        for name in benchmark.METHODS[1:6:2]
    ]
    return all(abs(scores.coverage(e, function(e, s) * s) - 0.95) < 0.002 for e, s in pairs)


check_answer(fit_scale_factor, gives_nominal_coverage)

# %% [markdown]
# ## Recap
#
# - Networks that read the correlation map beat single-pass OpenPIV on data like their own.
# - Coverage above the claimed level is a fault too. Check several levels, and check that
#   $\sigma$ ranks the errors.
# - $R^2$ mostly counts spurious vectors, and says little about precision.
