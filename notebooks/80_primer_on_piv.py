# %% [markdown]
# # A primer on PIV
#
# How do you measure the velocity at thousands of places in a fluid at once, without touching
# it? You photograph what it carries.
#
# This page is for readers who have never seen the experiment. Reading takes 15 minutes.
# Raffel et al. (2018) is the full account.

# %% tags=["parameters"]
speed = 2.0  # m/s, the fastest in the flow
view = 0.1  # m across the frame
pixels = 2048  # across the frame

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np

from pivuq_lib.book.chapter import Chapter
from pivuq_lib.book.figures import show_figure

chapter = Chapter("80_primer_on_piv")

# %% [markdown]
# ## The experiment
#
# In particle image velocimetry (PIV), the fluid is **seeded** with **tracer particles** so small
# that they follow it: oil droplets of about a micrometre in air, or beads of about ten in water.
# A lens spreads a laser pulse into a thin **light sheet**. A camera looks at the sheet squarely,
# and records each particle in it as a bright spot, its **particle image**.
#
# The laser fires twice, a time $\Delta t$ apart, and the camera stores each flash as its own
# **frame**. Between frames $a$ and $b$, the particle images have moved with the flow.

# %% tags=["hide-input"]
rng = np.random.default_rng(0)
_, ax = plt.subplots(figsize=(7.5, 3.4))
ax.fill([0.9, 6.5, 6.5], [0, 1.3, -1.3], color="C2", alpha=0.2, lw=0)
x, y = rng.uniform([3.4, -0.55], [5.2, 0.55], (45, 2)).T
ax.plot(x, y, "o", ms=3, color="C1", label="at the first flash")
ax.plot(x + 0.1 + 0.07 * y, y, "o", ms=3, color="C0", label="at the second")
ax.add_patch(plt.Rectangle((3.3, -0.62), 2.15, 1.24, fill=False))
for corner in (3.3, 5.45):
    ax.plot([corner, 3.1], [-0.62, -1.9], "k:", lw=0.8)
box = {"boxstyle": "round,pad=0.5", "color": "0.85"}
for position, label in (((0.45, 0), "laser"), ((3.1, -2.05), "camera, facing the sheet")):
    ax.text(*position, label, ha="center", va="center", bbox=box)
ax.text(2.3, 0, "light sheet", ha="center", va="center")
ax.annotate("flow", (5, 1.35), (3.4, 1.35), va="center", arrowprops={"arrowstyle": "->"})
ax.set(xlim=(0, 6.6), ylim=(-2.4, 1.6))
ax.legend(loc="upper left")
ax.set_axis_off()
show_figure(
    "A PIV experiment. The camera sees the rectangle, once at each flash.",
    alt="A laser spreads a green sheet through a flow. A camera views a "
    "rectangle of it, in which each orange particle has a blue partner to "
    "its right.",
)

# %% [markdown]
# ## Do the particles follow the flow?
#
# PIV measures the particles' velocity, not the fluid's. Under Stokes drag, a heavy particle of
# diameter $d_\text{tracer}$ and density $\rho_p$, in a fluid of dynamic viscosity $\mu_f$,
# adjusts to a change of velocity in the **response time** $\tau_p$. The **Stokes number**
# compares that with the shortest time scale $\tau_f$ of the flow:
#
# $$\tau_p = \frac{\rho_p\, d_\text{tracer}^2}{18\,\mu_f}, \qquad
# \mathrm{St} = \frac{\tau_p}{\tau_f}.$$
#
# Particles are usually accepted as tracers if $\mathrm{St} < 0.1$. Here are oil droplets in air,
# in eddies a fiftieth of the field of view across.

# %%
flow_time = view / 50 / speed
for tracer_diameter in (1e-6, 10e-6):
    response_time = 900 * tracer_diameter**2 / (18 * 1.8e-5)
    print(f"{tracer_diameter * 1e6:2.0f} µm: St = {response_time / flow_time:.3f}")

# %% [markdown]
# ## How large is a particle image?
#
# A lens of f-number $f_\#$ and magnification $M_0$ images even a point, in light of wavelength
# $\lambda$, as an Airy disc. Its **diffraction-limited diameter** adds in quadrature to the
# geometric image:
#
# $$d_\text{diff} = 2.44\, f_\#\,(M_0 + 1)\,\lambda, \qquad
# d_p \approx \sqrt{(M_0\, d_\text{tracer})^2 + d_\text{diff}^2}.$$
#
# Here is a 1 µm droplet in green light, on a sensor with 6.5 µm pixels.

# %%
pixel_pitch, wavelength = 6.5e-6, 532e-9
magnification = pixels * pixel_pitch / view
for f_number in (2.8, 11):
    diffraction_diameter = 2.44 * f_number * (magnification + 1) * wavelength
    image_diameter = np.hypot(magnification * 1e-6, diffraction_diameter)
    print(f"f/{f_number}: {image_diameter / pixel_pitch:.1f} px")

# %% [markdown]
# Diffraction dominates, so the aperture sets the **particle image diameter** $d_p$, and the
# particle's own size hardly matters. (Raffel et al. write $d_\tau$ for this diameter, and keep
# $d_p$ for the particle itself.)
#
# ## From frames to velocities
#
# Particle images all look alike, so PIV follows their *pattern*. It cuts the frames into small
# **interrogation windows**. **Cross-correlation** then finds the **displacement**
# $\mathbf{d} = (u, v)$, in pixels (px), that best matches each window of $a$ to that of $b$.
# [Chapter 2](02_correlation_maps.ipynb) shows how.
#
# An image of a ruler in the sheet gives the **scale** $M$, in metres a pixel. It is the pixel
# pitch divided by the magnification, for which other books use the letter $M$. The velocity is
# then $M\,\mathbf{d}/\Delta t$. Most of this book works in pixels and frames, where velocity and
# displacement are the same number.
#
# ## Designing an experiment
#
# The experimenter chooses $\Delta t$. A longer time gives a longer displacement, against which
# the same error counts for less. But more particles then appear in only one of the two windows,
# which is called **loss of pairs**.
#
# Keane and Adrian (1992) showed that the chance of finding the right displacement depends on the
# **effective number of particle pairs**, $N_I F_I F_O$. The **image density** $N_I$ is the mean
# number of particle images in a window. $F_I$ is the fraction that stays in the window, and
# $F_O$ the fraction that stays in the sheet. For a window of $n$ px and a uniform sheet of
# thickness $\Delta z_0$, crossed by $\Delta z$,
#
# $$F_I = \left(1 - \frac{|u|}{n}\right)\left(1 - \frac{|v|}{n}\right), \qquad
# F_O = 1 - \frac{|\Delta z|}{\Delta z_0}.$$
#
# The usual design rules (Keane and Adrian, 1990; Raffel et al., 2018) keep that product above
# about 5:
#
# | Aim for | Because |
# |---|---|
# | $N_I \ge 10$ | With fewer, a chance match can exceed the true one |
# | Motion under a quarter of the first window | $F_I$ is then at least 0.75 along an axis |
# | Out-of-plane motion under a quarter of the sheet | $F_O$ is then at least 0.75 |
# | $d_p$ of 2 to 3 px | Smaller images lose their sub-pixel position |
#
# Here are the rules at their limits, for the parameters above and a 32 px window.

# %%
scale = view / pixels
dt = 32 / 4 * scale / speed
print(f"a pixel covers {scale * 1e6:.0f} µm, and a window {32e3 * scale:.1f} mm")
print(f"the flashes should be {dt * 1e6:.0f} µs apart")
print(f"an error of 0.1 px is then {0.1 * scale / dt / speed:.1%} of the top speed")
print(f"N_I F_I F_O = {10 * (1 - 1 / 4) * (1 - 1 / 4):.1f}")

# %% [markdown]
# ## Why quantify the uncertainty?
#
# An error of 0.1 px is about 1 % of the *top* speed. Near a wall or in a wake the fluid may
# move ten times more slowly, and the same error is then 10 %. Differences between neighbours,
# such as vorticity, suffer more still.
#
# Nor is the error the same everywhere. It grows where the seeding is thin, where the light is
# poor, and where the flow changes within a window. One number for the whole field therefore
# understates the error in just the regions of most interest. **Uncertainty quantification**
# gives each vector its own **standard uncertainty**: an estimate of the standard deviation of
# its error. Sciacchitano (2019) reviews the methods.
#
# [Chapter 0](00_measure_a_flow.ipynb) measures a real pair, with its uncertainty.
