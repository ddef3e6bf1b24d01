# %% [markdown]
# # A primer on probability
#
# A vector reads 2.31 ± 0.04 px. What exactly does that claim, and how could you test it?
#
# This page has all the probability that the chapters assume. Reading takes 15 minutes.

# %% tags=["parameters"]
seed = 0

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

from pivuq_lib.book.chapter import Chapter
from pivuq_lib.book.figures import show_figure

chapter = Chapter("81_primer_on_probability")
rng = np.random.default_rng(seed)

# %% [markdown]
# ## Error and uncertainty
#
# The **error** of an estimate $\hat d$ is $e = \hat d - d$, where $d$ is the truth. In an
# experiment we never learn it. The best that we can do is to state its probability
# **density** $p(e)$, whose area between two values is the chance that $e$ lies between them.
#
# Angle brackets mean an average. $\langle e\rangle$ is the **bias**, which no repetition
# removes, and $\sqrt{\langle e^2\rangle}$ is the **RMS error**. The **standard uncertainty**
# $\sigma$ is a method's estimate of the RMS error of one vector. Machine learning calls it the
# **predictive standard deviation**, and the library calls it `sigma`.
#
# Errors that are sums of many small causes have nearly the Gaussian density
#
# $$p(e) = \frac{1}{\sigma\sqrt{2\pi}}\,\exp\left(-\frac{e^2}{2\sigma^2}\right).$$
#
# Then 68 % of them lie within $\sigma$, and 95 % within $1.96\,\sigma$. The fraction that really
# lies within $1.96\,\sigma$ is the **coverage**, and an uncertainty is **calibrated** if that is
# 95 %.

# %%
errors = rng.normal(0, 0.04, 100_000)
for sigma in (0.02, 0.04, 0.08):
    coverage = np.mean(abs(errors) < 1.96 * sigma)
    print(f"claiming {sigma} px covers {coverage:.0%}")

# %% [markdown]
# The first claim is overconfident. The last is underconfident: real differences would seem
# insignificant.
#
# ## Heavy tails
#
# PIV errors are mostly small and now and then very large. The **Student-t** density describes
# that. It has a scale $s$, and $\nu$ degrees of freedom that set how heavy its tails are. Its
# standard deviation is $s\sqrt{\nu/(\nu - 2)}$, and this book uses $\nu = 5$.

# %% tags=["hide-input"]
e = np.linspace(-6, 6, 400)
shapes = {"Gaussian": stats.norm(), "Student-t": stats.t(5, scale=0.6**0.5)}
_, axes = plt.subplots(1, 2, figsize=(7.5, 2.8))
for ax in axes:
    ax.axvspan(-1.96, 1.96, color="0.92")
    for name, shape in shapes.items():
        ax.plot(e, shape.pdf(e), label=name)
    ax.set(xlabel="error / standard deviation", ylabel="density")
axes[1].set(yscale="log", ylim=(1e-5, 1))
axes[0].legend()
show_figure(
    "Two densities with the same variance, on linear and logarithmic axes. "
    "Each has about 95 % in the grey band.",
    alt="Two bell curves. The Student-t has the sharper peak, and far higher "
    "tails.",
)

# %% [markdown]
# ## Adding and averaging
#
# The **variance** is $\sigma^2$. The variances of independent errors add, so their standard
# deviations add *in quadrature*, as $\sqrt{\sigma_1^2 + \sigma_2^2}$. It follows that the mean
# of $N$ independent samples has the **standard error** $\sigma/\sqrt N$.
#
# Errors that tend to move together have a **correlation** $\rho$, from -1 to 1, and then
#
# $$\operatorname{Var}(e_1 \pm e_2) = \sigma_1^2 + \sigma_2^2 \pm 2\rho\,\sigma_1\sigma_2.$$
#
# Neighbouring vectors share particles, so their $\rho$ is positive. That lowers the variance of
# a difference such as vorticity, and raises that of a mean.
#
# ## Likelihood
#
# Read $p(e)$ the other way, with the errors given and $\sigma$ in question, and it is the
# **likelihood** of $\sigma$. The best $\sigma$ minimises the mean of $-\ln p(e)$, the **negative
# log-likelihood** (NLL). For a Gaussian that is $\ln\sigma + \langle e^2\rangle / 2\sigma^2$,
# plus a constant: one term penalises a large $\sigma$, and the other a small one.

# %%
sigmas = np.arange(0.01, 0.1, 0.005)
losses = [-stats.norm.logpdf(errors, scale=sigma).mean() for sigma in sigmas]
print(f"the maximum-likelihood sigma is {sigmas[np.argmin(losses)]:.3f} px")

# %% [markdown]
# That is the $\sigma$ with which the errors were drawn. A network trained on this loss can
# predict a different $\sigma$ for each input. Such a likelihood is **heteroscedastic**, and one
# with a single $\sigma$ is **homoscedastic**.
#
# ## Bayes' rule
#
# Suppose that we want an unknown $w$. The **prior** $p(w)$ is what we believe before seeing
# the data $D$, and the **posterior** is what we should believe after:
#
# $$p(w \mid D) \propto p(D \mid w)\;p(w).$$
#
# Let $w$ be a displacement, and the data be particles that each show it to within 0.3 px.

# %%
w = np.linspace(1, 3.5, 1000)
log_prior = stats.norm.logpdf(w, 2, 1)
observations = rng.normal(2.3, 0.3, 64)


def compute_posterior(count):
    log_likelihood = stats.norm.logpdf(observations[:count, None], w, 0.3).sum(0)
    density = np.exp(log_prior + log_likelihood)
    return density / np.trapezoid(density, w)

# %% tags=["hide-input"]
_, ax = plt.subplots(figsize=(6, 2.8))
ax.plot(w, np.exp(log_prior), "0.5", label="prior")
for count in (1, 8, 64):
    ax.plot(w, compute_posterior(count), label=f"after {count}")
ax.axvline(2.3, color="k", lw=0.7)
ax.set(xlabel="w (px)", ylabel="density (1/px)")
ax.legend()
show_figure(
    "The posterior narrows round the truth, the thin line, as particles "
    "are added.",
    alt="A nearly flat prior, and three bell curves, each narrower and taller "
    "than the last.",
)

# %% [markdown]
# The posterior's width shrinks with more data, while the scatter of the next observation stays
# 0.3 px. The first is **epistemic** uncertainty, which comes from limited data. The second is
# **aleatoric** uncertainty, which is inherent in each observation.
# [Chapter 4](04_bayesian_cnns.ipynb) shows what happens when a method reports only the first.
#
# There $w$ is a network's thousands of weights, and the posterior must be approximated by a
# simpler density $q$. The **Kullback-Leibler divergence** measures how far that is from a
# density $p$:
#
# $$\mathrm{KL}(q \,\|\, p) = \mathbb{E}_q \ln\frac{q(w)}{p(w)},$$
#
# where $\mathbb{E}_q$ is the expectation under $q$. The divergence is zero if the two are the
# same, and positive otherwise. An expectation with no closed form can be replaced by a mean over
# random samples from $q$, which is a **Monte Carlo** estimate.
