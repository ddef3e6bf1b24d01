"""Draw the figure on the book's front page and in the README, from chapter 0's sample."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import pivuq_lib as piv
from pivuq_lib.book.figures import STYLE
from pivuq_lib.book.samples import get_openpiv_sample

PROFILE_X, PROFILE_Y = 300, slice(250, 520)  # px; where the profile is taken

a, b = piv.read_pair(*(get_openpiv_sample(f"test2/2image_0{n}.tif") for n in (0, 1)))
field = piv.analyze(a, b)

plt.rcParams.update(STYLE | {"font.size": 11, "axes.titlesize": 12})
figure, (frames, arrows, sigma, profile) = plt.subplots(1, 4, figsize=(12, 3))
overlay = np.dstack([a, b, b])[120:200, 500:580]
black, white = np.percentile(overlay, [50, 99.5], axis=(0, 1))
frames.imshow(np.clip((overlay - black) / (white - black), 0, 1))
piv.plot_vectors(field, a, arrows, arrows=16)
piv.plot_map(field, "sigma", sigma)
sigma.vlines(PROFILE_X, PROFILE_Y.start, PROFILE_Y.stop, "w", "--")
piv.plot_profile(field.sel(y=PROFILE_Y), "u", x=PROFILE_X, ax=profile).get_legend().remove()
profile.lines[0].set_linewidth(1)
profile.set_box_aspect(1)
plt.setp([frames, arrows, sigma], xticks=[], yticks=[], xlabel="", ylabel="")
titles = "Two frames, close up", "Velocities", "The sigma of each", "95 % band on the dashes"
for ax, title in zip((frames, arrows, sigma, profile), titles, strict=True):
    ax.set_title(title)
figure.savefig(
    Path(__file__).parents[1] / "book" / "_static" / "cover.png", dpi=110, bbox_inches="tight"
)
