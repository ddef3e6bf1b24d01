# %% [markdown]
# # 7. Full-image PIV
#
# So far each network has seen one window at a time. Does it make a usable instrument when we
# tile it over a whole frame, and then over a real one?
#
# **You will** reproduce the paper's Figures 12, 13 and A4, and then take the network to a
# laboratory's images. Reading takes 20 minutes, and running under one.

# %% tags=["parameters"]
size = 384  # px
seed = 0
rerun = False  # store this run's scores for the reproduction page

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import hsv_to_rgb

import pivuq_lib as piv
from pivuq_lib import scores
from pivuq_lib.book.chapter import Chapter
from pivuq_lib.book.exercises import check_answer
from pivuq_lib.book.figures import show_figure
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

chapter = Chapter("07_full_image")
# After Chapter, which silences TensorFlow's start-up messages
from tensorflow_probability.substrates.numpy import distributions as tfd

# %% [markdown]
# ## From windows to a field
#
# Interrogation windows of $n$ px, taken every $\Delta x$ px, have their centres at
#
# $$x_i = i\,\Delta x + \frac{n - 1}{2}.$$
#
# The half pixel matters. Pixel centres are at whole numbers, so the first 32 px window is
# centred on 15.5.
#
# The paper's Table III has clean, dense 3 px particles, and displacements from -1 to 1 px. It
# does not define the flow, so we take a rigid rotation with that range. `cm-bcnn` below is our
# retrained network, and `calibrated` its heteroscedastic version (chapter 4).

# %%
center = (size - 1) / 2
flow = flows.rotation(2 * np.arctan(0.5 / center), (center, center))
a, b = particle_pair(flow, (size, size), Optics(0.098, 3.0), seed)
fields = {
    "openpiv": piv.analyze(a, b, method="openpiv", windows=(32,)),
    "cm-bcnn": piv.analyze(a, b, method="cm-bcnn", weights="paper"),
    "calibrated": piv.analyze(a, b, method="cm-bcnn"),
}
centers = np.arange(0, size - 31, 16) + 31 / 2
assert all(np.array_equal(f.x, centers) for f in fields.values())

truth = flow(*np.meshgrid(centers, centers))
errors = {n: scores.compare(f, flow, margin=0) for n, f in fields.items()}

# %% [markdown]
# As in the paper's Figure 12, hue gives a vector's direction and saturation its length.

# %% tags=["hide-input"]
def plot_hsv(ax, vectors, full_scale, title):
    u, v = np.nan_to_num(vectors)
    hue = np.arctan2(v, u) / (2 * np.pi) % 1
    saturation = np.minimum(np.hypot(u, v) / full_scale, 1)
    ax.imshow(hsv_to_rgb(np.dstack([hue, saturation, 0 * u + 1])))
    ax.set(title=title, xticks=[], yticks=[])
    ax.spines[:].set_visible(True)


_, (top, bottom) = plt.subplots(2, 4, figsize=(8.5, 4.6))
plot_hsv(top[0], truth, 1.4, "truth (full colour: 1.4 px)")
key = np.mgrid[-1:1:64j, -1:1:64j][::-1]
plot_hsv(bottom[0], key * (np.hypot(*key) < 1), 1, "key (rim: 0.1 px)")
for n, (name, (error, _)) in enumerate(errors.items(), 1):
    plot_hsv(top[n], truth + error, 1.4, name)
    plot_hsv(bottom[n], error, 0.1, "its error")
show_figure(
    "The flow by three methods, and below it their errors on a finer "
    "scale.",
    alt="Four like colour wheels. Below, OpenPIV's error has four coloured "
    "quadrants, and the networks' are pale and speckled.",
)

# %% [markdown]
# All three recover the flow. OpenPIV's error falls into four quadrants, as the paper saw. In
# each it points against the flow, which marks it as the loss-of-pairs bias. The networks'
# errors are half as large, and mostly random.
#
# ## Errors and coverage

# %%
def score_methods():
    return pd.DataFrame([
        {
            "method": name, "component": component,
            "lowest": np.nanmin(e), "highest": np.nanmax(e),
            "RMS error": np.sqrt(np.nanmean(e**2)),
            "mean sigma": s.mean(),
            "coverage": np.mean(abs(e) < 1.96 * s) + 0 * s.mean(),
        }
        for name, (error, sigma) in errors.items()
        for component, e, s in zip("uv", error, sigma, strict=True)
    ])


stored = chapter.load_or_run_study("full_image", score_methods, rerun, seed)
if (size, seed) == (384, 0):
    pd.testing.assert_frame_equal(
        score_methods(), stored, check_dtype=False, atol=0.01
    )
score_methods().set_index(["method", "component"]).round(2).fillna("")

# %% [markdown]
# Figures 13 and A4 plot the estimates against the truth. On that scale every method is a
# straight line, so we plot the error, with each network's 95 % interval behind it.

# %% tags=["hide-input"]
figure, axes = plt.subplots(2, 3, figsize=(8.5, 4.4), sharey=True)
for column, (name, (error, sigma)) in zip(axes.T, errors.items(), strict=True):
    for ax, d, e, s, c in zip(column, truth, error, sigma, "uv", strict=True):
        half_width = tfd.Normal(0 * s, s).quantile(np.float32(0.975))
        ax.vlines(d, -half_width, half_width, color="C5", alpha=0.1, lw=4)
        ax.plot(d.ravel(), e.ravel(), "k.", ms=1.5)
        ax.set_xlabel(f"true {c} (px)")
    column[0].set_title(name)
figure.supylabel("error (px)")
show_figure(
    "Each vector's error, over its 95 % interval in blue.",
    alt="OpenPIV's errors slope through zero. The networks' lie well inside "
    "their intervals.",
)

# %% [markdown]
# The retrained network covers 100 %, as the paper reports for its own, but with a standard
# uncertainty four times its error. The calibrated network's is still twice too large. It is
# calibrated on average over Table I, and this image is easier than most in ways that one
# correlation map does not reveal.
#
# ## A failure: a real pair
#
# The first of OpenPIV's samples is a real flow, with about 5 px of motion. That is ordinary
# in a laboratory, and outside Table I.

# %%
from pivuq_lib.book.samples import get_openpiv_sample

real_pair = [get_openpiv_sample(f"test1/exp1_001_{n}.bmp") for n in "ab"]
runs = {
    "openpiv": {"method": "openpiv", "windows": (32,)},
    "cm-bcnn": {"method": "cm-bcnn"},
    "cm-bcnn, double pass": {"method": "cm-bcnn", "windows": (32, 32)},
}
measured = {n: piv.analyze(*real_pair, **run) for n, run in runs.items()}
for name, field in measured.items():
    print(f"{name:21}{float(field.valid.mean()):5.0%} valid")

# %% tags=["hide-input"]
_, axes = plt.subplots(1, 3, figsize=(9, 2.5), sharey=True)
for ax, (name, field) in zip(axes, measured.items(), strict=True):
    mesh = ax.pcolormesh(
        field.x, field.y, field.v, cmap="viridis", vmin=4, vmax=6.5
    )
    ax.set(title=name, aspect=1, facecolor="0.6", xlabel="x (px)")
axes[0].set(ylabel="y (px)", ylim=(369, 0))
plt.colorbar(mesh, label="v (px); grey: rejected")
show_figure(
    "The vertical displacement in a real pair.",
    alt="Three maps. The single-pass network's is nearly all grey, and the "
    "other two are alike.",
)

# %% [markdown]
# In a single pass, vector validation rejects nearly every vector as out of range, since the
# network would be extrapolating. Shifting the windows first brings the motion back within range.
# That double pass is the subject of the next chapter.
#
# Its agreement with OpenPIV is no test of calibration: both read the same particle images, so
# they share much of their error.

# %% [markdown]
# ## Exercises
#
# **1. Implement** `tile_windows`, a function of `(frame, n, spacing)`. It returns all the
# windows that fit in the frame, starting at its corner, with the shape `(rows, columns, n, n)`.
# The check compares it with the library's `extract_windows`.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
def tile_windows(frame, n, spacing):
    tops, lefts = (range(0, side - n + 1, spacing) for side in frame.shape)
    return np.array([[frame[y : y + n, x : x + n] for x in lefts] for y in tops])

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
from pivuq_lib.classical.correlation import extract_windows

frame = a[:80, :101]
check_answer(
    tile_windows,
    lambda f: all(
        np.array_equal(f(frame, *grid), extract_windows(frame, *grid))
        for grid in ((32, 16), (16, 5))
    ),
)

# %% [markdown]
# **2. Derive** the correlation between the errors of overlapping windows. Suppose that a
# window's error is the mean of independent contributions from its pixels. Write the correlation
# of neighbours along $x$ as `compute_overlap_correlation`, a function of `(n, spacing)`, and
# compare it with that of `errors["calibrated"]`. The check simulates it.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
def compute_overlap_correlation(n, spacing):
    # Only the shared pixels contribute to the covariance.
    return max(0, 1 - spacing / n)


e = errors["calibrated"][0][0]
rho = np.corrcoef(e[:, 1:].ravel(), e[:, :-1].ravel())[0, 1]
print(f"predicted {compute_overlap_correlation(32, 16)}, measured {rho:.1f}")

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
def matches_simulated_overlap(function):
    noise = np.random.default_rng(0).normal(size=(64, 10_000))
    return all(
        abs(function(n, dx) - np.corrcoef(noise[:n].sum(0), noise[dx:][:n].sum(0))[0, 1]) < 0.04
        for n, dx in ((32, 16), (32, 8), (16, 12))
    )


check_answer(compute_overlap_correlation, matches_simulated_overlap)

# %% [markdown]
# **3. Derive** the rotation's `vorticity`, with its sign. It is anticlockwise on the screen, and
# moves the middle of each edge by 1 px. The check measures it with `piv.vorticity`.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
# Vorticity is twice the rate of rotation. It is negative, as y runs down.
vorticity = -2 / ((size - 1) / 2)

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
check_answer(vorticity, float(piv.vorticity(fields["calibrated"]).vorticity.mean()))

# %% [markdown]
# ## Recap
#
# - A window network becomes a PIV method by tiling, with its vectors at the windows' centres.
# - 100 % coverage on an easy image shows only that $\sigma$ is far larger than the error.
# - A range of 4 px is too short for real experiments.
