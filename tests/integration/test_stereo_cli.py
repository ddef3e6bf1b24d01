import numpy as np
import pytest
from PIL import Image

import pivuq_lib as piv
from pivuq_lib.cli.main import main
from pivuq_lib.synthetic.particles import render_particles
from pivuq_lib.synthetic.stereo import create_camera, render_stereo_pairs

SHAPE = (128, 128)
CAMERAS = {"left": create_camera(-30, shape=SHAPE), "right": create_camera(30, shape=SHAPE)}
DISPLACEMENT = np.array([2e-4, -1e-4, 1e-4])
STEREO = "stereo left right --cameras left.json right.json -o run.zarr --dt 0.001"


def write_image(path, frame):
    Image.fromarray(np.clip(150 * frame, 0, 255).astype(np.uint8)).save(path)


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """Two cameras' frames of a sheet at z = 0.4 mm, and their exact models."""
    monkeypatch.chdir(tmp_path)
    for index in range(5):
        pairs = render_stereo_pairs(
            lambda x, y: np.outer(DISPLACEMENT, x**0),
            list(CAMERAS.values()),
            SHAPE,
            sheet=(4e-4, 0, 0),
            seed=index,
        )
        for name, pair in zip(CAMERAS, pairs, strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            piv.save_camera(CAMERAS[name], f"{name}.json")
            for exposure, frame in zip("AB", pair, strict=True):
                write_image(f"{name}/{index}_{exposure}.png", frame)
    return tmp_path


def test_stereo_series_self_calibrates_and_gives_statistics(experiment):
    assert main(f"{STEREO} --self-calibrate --statistics mean.nc".split()) == 0
    mean = piv.load("mean.nc")
    velocity = [float(mean[name].median()) for name in "uvw"]
    assert velocity == pytest.approx(DISPLACEMENT / 0.001, abs=0.005)
    assert {"ww", "uw", "vw", "sigma_w"} <= set(mean)


def test_self_calibration_takes_pairing_from_frame_step(experiment):
    for path in list(experiment.glob("*/*.png")):
        path.rename(path.with_name(f"{int(path.name[0]) + 5 * ('B' in path.name)}.png"))
    assert main(f"{STEREO} --self-calibrate --frame-step 5".split()) == 0
    assert piv.load("run.zarr").w.compute().median() == pytest.approx(0.1 / 5, abs=0.001)


def test_stereo_series_resumes_only_with_same_cameras(experiment, capsys):
    frame = (experiment / "right" / "2_B.png").read_bytes()
    (experiment / "right" / "2_B.png").write_bytes(b"truncated")
    assert main(STEREO.split()) == 1
    before = piv.load("run.zarr").load()
    assert before.w[2].isnull().all()
    (experiment / "right" / "2_B.png").write_bytes(frame)
    assert main(STEREO.split()) == 0
    after = piv.load("run.zarr").load()
    assert after.w[2].median() == pytest.approx(0.1, abs=0.005)
    assert after.w[0].equals(before.w[0])
    piv.save_camera(create_camera(31, shape=SHAPE), "right.json")
    assert main(STEREO.split()) == 2
    assert "cameras" in capsys.readouterr().err


def test_calibrate_fits_traversed_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    camera, arguments = CAMERAS["right"], "calibrate 0.png 1.png -o camera.json --spacing 0.002"
    for index, z in enumerate((-0.001, 0.001)):
        dots = camera.project(*np.meshgrid(*[np.arange(-2, 3) * 0.002] * 2), z)
        write_image(f"{index}.png", render_particles(SHAPE, *dots.reshape(2, -1), diameter=7))
        arguments += " --origin {:.0f} {:.0f}".format(*camera.project(0, 0, z))
    assert main(arguments.split()) == 2
    assert main(f"{arguments} --z -0.001 0.001".split()) == 0
    point = 0.003, -0.002, 0.0005
    assert piv.load_camera("camera.json").project(*point) == pytest.approx(
        camera.project(*point), abs=0.1
    )


def test_calibrate_reads_points_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    world = np.random.default_rng(0).uniform(-0.005, 0.005, (3, 10))
    table = np.vstack([CAMERAS["left"].project(*world), world]).T
    arguments = ["calibrate", "--points", "points.csv", "-o", "camera.json"]
    np.savetxt("points.csv", table, delimiter=",")
    assert main(arguments) == 2
    assert "header X,Y,Z,x,y" in capsys.readouterr().err
    np.savetxt("points.csv", table, delimiter=", ", header="\ufeffx, y, X, Y, Z", comments="")
    assert main(arguments) == 0
    assert piv.load_camera("camera.json").project(0, 0) == pytest.approx([63.5, 63.5])
