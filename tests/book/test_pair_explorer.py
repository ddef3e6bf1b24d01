from datetime import datetime
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import pivuq_lib as piv
from pivuq_lib.book.pair_explorer import PairExplorer
from pivuq_lib.synthetic import flows, particles


@pytest.fixture
def explorer():
    a, b = particles.particle_pair(flows.uniform(-1, 0), (64, 64))
    options = {"roi": [0, 0, 48, 64], "dt": 0.5, "mask": np.zeros((64, 64), bool)}
    return PairExplorer(a, b, piv.analyze(a, b, **options), **options)


def upload_images(control, **images):
    files = []
    for stem, image in images.items():
        content = BytesIO()
        Image.fromarray(np.float32(image)).save(content, "tiff")
        metadata = {"type": "image/tiff", "size": content.tell(), "last_modified": datetime.now()}
        files.append({"name": f"{stem}.tif", "content": content.getbuffer(), **metadata})
    control.value = files


def test_explorer_applies_sliders_and_keeps_fixed_options(explorer):
    explorer.controls["spacing"].value = 8
    assert explorer.field.x.max() < 48
    assert set(np.diff(explorer.field.x)) == {8}
    assert float(explorer.field.u.median()) == pytest.approx(-2, abs=0.1)


def test_explorer_orders_uploads_by_name_and_resets_roi_and_mask(explorer):
    a, b = particles.particle_pair(flows.uniform(2, 0), (64, 96))
    upload_images(explorer.controls["frames"], img10=b, img9=a)
    assert float(explorer.field.u.median()) == pytest.approx(4, abs=0.1)
    assert explorer.field.x.max() > 80
    upload_images(explorer.controls["mask"], mask=np.indices(a.shape)[1] >= 48)
    assert explorer.field.u.sel(x=slice(48, None)).count() == 0
    assert explorer.field.u.count() > 0


def test_explorer_reports_invalid_upload_and_recovers(explorer):
    stacked_image = np.vstack(particles.particle_pair(flows.uniform(2, 0), (64, 64)))
    upload_images(explorer.controls["frames"], **{"<b>": stacked_image})
    assert explorer.field is None
    assert explorer._message.value.startswith("Error: ")
    assert explorer._image.layout.display == "none"
    explorer.controls["stacked"].value = True
    assert float(explorer.field.u.median()) == pytest.approx(4, abs=0.1)
    assert explorer.field.x.max() > 48
    assert "&lt;b&gt;.tif" in explorer._message.value
