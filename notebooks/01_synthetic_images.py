# %% [markdown]
# # 1. Synthetic particle images
#
# How do you test an instrument when you have nothing better to compare it with? You simulate
# the experiment, so that the answer is known.
#
# **You will** render a particle image, move particles with a flow, and add the defects of real
# frames. Reading takes 25 minutes, and running a few seconds.

# %% tags=["parameters"]
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import erf

import pivuq_lib as piv
from pivuq_lib import scores
from pivuq_lib.book.chapter import Chapter
from pivuq_lib.book.exercises import check_answer
from pivuq_lib.book.figures import show_figure
from pivuq_lib.book.widgets import show_sliders
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair, render_particles

chapter = Chapter("01_synthetic_images")

# %% [markdown]
# ## One particle
#
# A tracer is far smaller than the lens can resolve, so its **particle image** is a diffraction
# spot (see the [primer](80_primer_on_piv.ipynb)). A Gaussian describes that spot well. With
# centre $(x_0, y_0)$, peak brightness $I_0$ and diameter $d_p$,
#
# $$I(x, y) = I_0 \exp\left(-8\,\frac{(x - x_0)^2 + (y - y_0)^2}{d_p^2}\right).$$
#
# The diameter is thus four standard deviations, where the spot has faded to $e^{-2}$ of its peak.
#
# A pixel collects the light over its whole area. The Gaussian is a product of a factor in $x$
# and one in $y$, so its integral over the pixel at $(i, j)$ is
# $I_0\, G(i - x_0)\, G(j - y_0)$, with
#
# $$G(x) = \frac{\sqrt{\pi}}{2k}\left[\operatorname{erf} k(x + \tfrac12) -
# \operatorname{erf} k(x - \tfrac12)\right],
# \qquad k = \frac{\sqrt 8}{d_p}.$$

# %%
def integrate_pixel_profile(x, diameter):
    k = np.sqrt(8) / diameter
    edges = erf(k * (x + 0.5)) - erf(k * (x - 0.5))
    return np.sqrt(np.pi) / (2 * k) * edges


pixels = np.arange(9)
spot = np.outer(
    integrate_pixel_profile(pixels - 4.0, 3),
    integrate_pixel_profile(pixels - 4.3, 3)
)
assert np.allclose(spot, render_particles((9, 9), x=4.3, y=4.0), atol=1e-3)

# %% tags=["hide-input"]
_, axes = plt.subplots(2, 4, figsize=(7, 3.9))
for row, diameter in zip(axes, (3, 0.8), strict=True):
    for ax, x in zip(row, (4.0, 4.1, 4.3, 4.5), strict=True):
        ax.imshow(render_particles((9, 9), x, 4.0, diameter=diameter))
        ax.plot(x, 4, "+", color="C1")
        ax.set(xticks=[], yticks=[], title=f"x = {x} px")
    row[0].set_ylabel(f"{diameter} px wide")
show_figure(
    "Two particles as each moves by half a pixel. The cross is the true "
    "centre.",
    alt="Eight small images. The wide particle changes at each step, and the "
    "narrow one hardly changes at first.",
)

# %% [markdown]
# A 3 px particle image covers several pixels, whose ratios record its **sub-pixel** position. A
# 0.8 px one is **undersampled**: it looks nearly the same at 4.0 and at 4.1, and no method can
# recover that difference from a noisy frame.
#
# ## The light sheet
#
# Particles lie at random in a slab. The laser lights one at depth $z$, in sheet thicknesses
# from the middle, with
#
# $$I_0 = \exp\left(-8 z^2\right).$$
#
# **Out-of-plane motion** changes $z$ between the frames. Some particles then fade and others
# appear, which is the out-of-plane **loss of pairs**.
#
# `Optics` holds these settings. The **seeding density** is in particles per pixel, and noise is
# a multiple of the clean frame's standard deviation. Move the sliders until you can no longer
# see the motion yourself.

# %% tags=["hide-input"]
def plot_pair(density, diameter, out_of_plane, noise):
    optics = Optics(density, diameter, out_of_plane, noise)
    a, b = particle_pair(flows.uniform(4, 2), (64, 64), optics, seed)
    figure, axes = plt.subplots(1, 3, figsize=(7.5, 2.8))
    images = a, b, np.clip(np.dstack([a, b, b]), 0, 1)
    titles = "Frame a", "Frame b", "a in red, b in cyan"
    for ax, image, title in zip(axes, images, titles, strict=True):
        ax.imshow(image, vmin=0, vmax=1)
        ax.set(title=title, xticks=[], yticks=[])
    return figure

# %%
panel = show_sliders(
    plot_pair, density=(0.03, 0.005, 0.2, 0.005),
    diameter=(3, 0.5, 8, 0.25), out_of_plane=(0.1, 0, 1, 0.05),
    noise=(0.1, 0, 2, 0.1),
    caption="A synthetic pair, moved 4 px right and 2 px down. In a notebook it "
    "has four sliders.",
    alt="Two frames of particle images, and their overlay in red and cyan.",
)

# %% [markdown]
# ## Moving the particles
#
# A flow is a function from positions to displacements in px, with $x$ to the right and $y$
# down. We draw a particle's **midpoint** $\mathbf{x}$ at random and place it at
#
# $$\mathbf{x}_a = \mathbf{x} - \tfrac12\,\mathbf{d}(\mathbf{x}), \qquad
# \mathbf{x}_b = \mathbf{x} + \tfrac12\,\mathbf{d}(\mathbf{x}).$$
#
# This is **central differencing** in time, whose error is of second order in $\Delta t$.
# **Forward differencing** attaches the vector to the position in frame $a$, and has an error of
# first order. Every vector in this book belongs to the midpoint of its path.

# %%
center = (128, 128)
examples = {
    "vortex": flows.vortex(speed=5, radius=30, centre=center),
    "shear layer": flows.layer(4, width=20, centre=center, angle=15),
    "turbulence": flows.turbulence((256, 256), 0.05, seed=seed),
}

# %% tags=["hide-input"]
y, x = np.mgrid[:256, :256]
_, axes = plt.subplots(1, 3, figsize=(8, 2.7))
for ax, (name, flow) in zip(axes, examples.items(), strict=True):
    u, v = flow(x, y)
    image = ax.imshow(np.hypot(u, v), cmap="viridis", vmin=0, vmax=5)
    stride = np.s_[8::16, 8::16]
    ax.quiver(
        x[stride], y[stride], u[stride], v[stride], color="w",
        angles="xy", scale_units="xy", scale=0.25,
    )
    ax.set(title=name, xlabel="x (px)")
plt.colorbar(image, label="displacement (px)")
show_figure(
    "Three flows from the generator.",
    alt="Arrows over maps of displacement: a vortex, a tilted shear layer and "
    "random eddies.",
)

# %% [markdown]
# A flow can also be any function of your own, or an array of shape `(2, y, x)` from a
# simulation. With the truth in hand, we can score a measurement. The **end-point error** is the
# mean length of the error vector, and **coverage** is the fraction of errors within 1.96 times
# the standard uncertainty $\sigma$.

# %%
optics = Optics(noise=0.1, out_of_plane=0.05)
for name, flow in examples.items():
    a, b = particle_pair(flow, (256, 256), optics, seed)
    error, sigma = scores.compare(piv.analyze(a, b), flow)
    print(
        f"{name:12} error {scores.endpoint_error(error):.2f} px,",
        f"coverage {scores.coverage(error, sigma):.0%}",
    )

# %% [markdown]
# ## The paper's data sets
#
# Chapters 3 to 8 reproduce Morrell, Hickmann and Wilson (2021). Their flow is a shift
# $(u_0, v_0)$ plus a shear of strength $g$ along the angle $\alpha$:
#
# $$\mathbf{d} = \begin{pmatrix}u_0\\ v_0\end{pmatrix}
# + g\,(Y\cos\alpha - X\sin\alpha)\begin{pmatrix}\cos\alpha\\ \sin\alpha\end{pmatrix},$$
#
# where $(X, Y)$ is a particle's first position relative to the centre. Their Table I draws
# every parameter uniformly, for training and for Test Set I. Table II sweeps one parameter at
# a time, for Test Set II.

# %%
import pandas as pd

from pivuq_lib.synthetic import morrell

columns = {"Table I": morrell.TABLE_I, "Table II": morrell.TABLE_II}
pd.DataFrame(columns).fillna("")

# %% [markdown]
# The paper gives no sheet thickness. We take 1 px, so its out-of-plane displacement is also a
# fraction of the sheet. We take its noise level as a ratio of standard deviations;
# [chapter 6](06_test_set_ii.ipynb) also tests it as a ratio of variances.
#
# ## What a laboratory adds
#
# Table I has no noise at all. Real frames have noise, and also glare, stuck particles, walls,
# empty regions, saturation and compression. `generate_scene` mixes these at random, and is all
# that the default method learns from.

# %% tags=["hide-input"]
from pivuq_lib.synthetic.scenes import generate_scene

_, axes = plt.subplots(2, 5, figsize=(8, 3.4))
for index, ax in enumerate(axes.flat):
    frame = generate_scene((seed, index + 20), size=128).a
    ax.imshow(frame, vmax=np.percentile(frame, 99.7))
    ax.set_axis_off()
show_figure(
    "The first frames of ten random scenes.",
    alt="Ten frames, from sparse images to dense, blurred, textured and "
    "glaring ones.",
)

# %% [markdown]
# ## A failure: mixing forward and central differences
#
# Suppose that a data set gives its ground truth as a forward difference, and we score a
# central-difference method against it without noticing. Even a perfect method is then wrong by
# about $\tfrac12 (\mathbf{d}\cdot\nabla)\,\mathbf{d}$.

# %%
flow = flows.combine(examples["turbulence"], flows.uniform(6, 0))
u, v = flow(x, y)
midpoint_flow = flow(x + u / 2, y + v / 2)
convention_error = scores.endpoint_error(midpoint_flow - [u, v])
print(f"apparent error of a perfect method: {convention_error:.2f} px")

# %% [markdown]
# That is larger than the real errors above. Before comparing methods, find out which convention
# each one uses.

# %% [markdown]
# ## Exercises
#
# **1. Derive** the integral of the Gaussian over the plane. What is the `total_light` of a
# particle with $I_0 = 1$ and $d_p = 0.8$ px? The check renders one at three positions.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
total_light = np.pi * 0.8**2 / 8

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
positions = 4.0, 4.25, 4.5
totals = np.array([render_particles((9, 9), x0, 4, diameter=0.8).sum() for x0 in positions])
check_answer(total_light, lambda total: np.allclose(total, totals, rtol=1e-3))

# %% [markdown]
# **2. Derive** the error of a generator that samples the Gaussian at each pixel's centre,
# without integrating. What `retained_fraction` of its light does a 1 px particle image keep when
# it moves from a pixel's centre to its edge? The check renders it with a very small **fill
# factor**, the light-sensitive fraction of a pixel.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
# Two pixels at a distance of 0.5 px replace one at the peak.
retained_fraction = 2 * np.exp(-8 * 0.5**2)

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
point_sampling = Optics(fill=0.01)
centered, straddling = (render_particles((9, 9), x0, 4, 1, 1, point_sampling) for x0 in (4, 4.5))
check_answer(retained_fraction, straddling.sum() / centered.sum())

# %% [markdown]
# **3. Implement** `render_frame`, a function of `(shape, x, y, diameter)` that sums the images
# of particles with $I_0 = 1$ at the positions in the arrays `x` and `y`. Use
# `integrate_pixel_profile`; one matrix product can replace the loop over particles. The check
# compares it with `render_particles`.

# %% mystnb={"code_prompt_show": "Solution"} tags=["solution", "hide-cell"]
def render_frame(shape, x, y, diameter):
    rows = integrate_pixel_profile(np.arange(shape[0])[:, None] - y, diameter)
    columns = integrate_pixel_profile(np.arange(shape[1]) - x[:, None], diameter)
    return rows @ columns

# %% mystnb={"code_prompt_show": "Check"} tags=["check", "hide-cell"]
x0, y0 = np.random.default_rng(0).uniform(0, 24, (2, 20))
expected = render_particles((24, 32), x0, y0, diameter=2.5)
check_answer(render_frame, lambda f: np.allclose(f((24, 32), x0, y0, 2.5), expected, atol=5e-3))

# %% [markdown]
# ## Recap
#
# - A particle image is a Gaussian integrated over each pixel. It must be about 2 px wide or
#   more to carry its sub-pixel position.
# - Out-of-plane motion and noise both lower the correlation between the frames.
# - The ground truth, like every vector, belongs to the midpoint of the path.
