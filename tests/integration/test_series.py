import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pivuq_lib as piv
from pivuq_lib.cli.main import main
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import particle_pair

AB = [f"Jet_{n:03}{side}.png" for n in range(1, 6) for side in "AB"]


def test_series_matches_single_pairs_in_natural_order(write_frames, tmp_path, method):
    directory = write_frames([f"img{n}.PNG" for n in range(1, 13)], 96, "mesures d'été")
    series = piv.analyze_series(
        directory, tmp_path / "run é.zarr", pairing="sequence", method=method, interval=0.5
    )
    assert_allclose(
        series.u.median(("x", "y")), np.ones(11), atol=0.06 if "cnn" in method else 0.03
    )
    assert_array_equal(series.t, 0.5 * np.arange(11))
    single = piv.analyze(directory / "img10.PNG", directory / "img11.PNG", method=method)
    xr.testing.assert_equal(series[list(single)].isel(t=9, drop=True), single)


def test_bad_frames_are_reported_and_resumed_after_repair(write_frames, tmp_path, caplog):
    directory, out = write_frames(AB), tmp_path / "run.zarr"
    (directory / "Jet_002B.png").unlink()
    (directory / "Jet_001A.png").write_bytes(b"junk")
    Image.new("L", (50, 50)).save(directory / "Jet_004A.png")
    command = ["series", str(directory), "-o", str(out)]
    assert main(command) == 1
    assert "Jet_002B.png is missing" in caplog.text
    series = piv.load(out)
    assert series.valid.any(("x", "y")).values.tolist() == [False, False, True, False, True]
    assert series.u[0].isnull().all() and (series.status[0] != 0).all()
    assert "Jet_001A.png" in series.problem.values[0]
    assert_allclose(series.u[[2, 4]].mean(("x", "y")), 1, atol=0.03)

    write_frames(AB)
    assert main(command) == 0
    xr.testing.assert_identical(
        piv.load(out), piv.analyze_series(directory, tmp_path / "clean.zarr")
    )


def test_series_continues_past_nearly_blank_pair(base, tmp_path):
    window = np.indices((256, 256))[0] < 13
    pairs = [base, tuple(frame * window for frame in base), base]
    series = piv.analyze_series(pairs, tmp_path / "run.zarr")
    assert (series.problem == "").all()
    assert_array_equal(series.valid, np.isfinite(series.u))
    assert (series.valid.mean(("x", "y")) > 0.9).values.tolist() == [True, False, True]
    masked = piv.analyze_series(pairs, tmp_path / "masked.zarr", mask=~window)
    assert ((masked.status == 1).mean(("x", "y")) > 0.9).all()


def test_resume_refuses_other_settings_or_images(write_frames, tmp_path):
    directory, out = write_frames(AB), tmp_path / "run.zarr"
    first = piv.analyze_series(directory, out, mask=np.eye(96)).compute()
    for change in (
        {"dt": 2},
        {"spacing": 8},
        {"y_up": True},
        {"mask": np.eye(96)[::-1]},
        {"pairing": "sequence"},
        {"background": "min"},
    ):
        with pytest.raises(FileExistsError, match="other settings"):
            piv.analyze_series(directory, out, **({"mask": np.eye(96)} | change))
    with pytest.raises(FileExistsError, match="other images"):
        piv.analyze_series(write_frames(AB, 96, "other", 1), out, mask=np.eye(96))
    (tmp_path / "mine.zarr").mkdir()
    with pytest.raises(FileExistsError, match="not a series"):
        piv.analyze_series(directory, tmp_path / "mine.zarr")
    xr.testing.assert_identical(piv.load(out).compute(), first)


def test_killed_run_resumes_to_identical_result(write_frames, tmp_path):
    directory, out = write_frames([f"{n}.png" for n in range(49)], size=96), tmp_path / "run.zarr"
    command = [
        "series",
        str(directory),
        "-o",
        str(out),
        "--pairing",
        "sequence",
        "--background",
        "mean",
    ]
    code = "import sys, pivuq_lib.cli.main as cli; cli.main(sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", code, *command]) as process:
        while process.poll() is None and not (out / "checksum" / "c" / "1").exists():
            time.sleep(0.005)
        process.kill()
    done = (piv.load(out).checksum != 0).values
    assert done.any() and not done.all()
    finished = out / "u" / "c" / "1" / "0" / "0"
    written = finished.stat().st_mtime_ns
    assert main(command) == 0
    assert finished.stat().st_mtime_ns == written
    whole = piv.analyze_series(
        directory, tmp_path / "whole.zarr", pairing="sequence", background="mean"
    )
    xr.testing.assert_identical(piv.load(out), whole)


def test_cluster_survives_killed_worker(write_frames, tmp_path):
    directory, out = write_frames([f"{n}.png" for n in range(41)]), tmp_path / "cluster.zarr"
    command = ["series", str(directory), "--pairing", "sequence", "--method", "correlation"]
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor(1) as executor,
    ):
        options = ["-o", str(out), "--scheduler", cluster.scheduler_address]
        run = executor.submit(main, command + options)
        while not (busy := [address for address, keys in client.processing().items() if keys]):
            assert not run.done()
            time.sleep(0.01)
        (nanny,) = (n for n in cluster.workers.values() if n.worker_address == busy[0])
        os.kill(nanny.pid, signal.SIGKILL)
        assert not run.done()
        assert run.result() == 0
    assert main([*command, "-o", str(tmp_path / "local.zarr")]) == 0
    xr.testing.assert_identical(piv.load(out), piv.load(tmp_path / "local.zarr"))


def test_full_disk_raises_and_keeps_finished_pairs(write_frames, tmp_path, monkeypatch):
    directory, out = write_frames(AB), tmp_path / "run.zarr"
    write = zarr.storage.LocalStore.set

    async def fail_at_last_batch(self, key, value):
        if key.startswith("c/2/") and self.root.name == "v":
            raise OSError(errno.ENOSPC, "")
        await write(self, key, value)

    with monkeypatch.context() as patch:
        patch.setattr(zarr.storage.LocalStore, "set", fail_at_last_batch)
        with pytest.raises(OSError, match=r"cannot write .*run.zarr: No space left"):
            piv.analyze_series(directory, out)
    stopped = piv.load(out)
    assert_array_equal(stopped.valid.any(("x", "y")), stopped.checksum != 0)
    assert stopped.problem.values[-1] == "not analysed yet"
    xr.testing.assert_identical(
        piv.analyze_series(directory, out), piv.analyze_series(directory, tmp_path / "whole.zarr")
    )


def create_pairs(count, size=64):
    return [particle_pair(flows.uniform(2, 1), (size, size), seed=n) for n in range(count)]


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("chunk", "damage"),
    [
        ("u/c/1/0/0", Path.unlink),
        ("valid/c/0/0/0", Path.unlink),
        ("x/c/0", Path.unlink),
        ("sigma_v/c/2/0/0", flip_byte),
        ("checksum/c/1", flip_byte),
        ("problem/c/1", lambda path: path.write_bytes(b"junk")),
        ("v/c/0/0/0", lambda path: path.write_bytes(b"")),
    ],
)
def test_damaged_chunk_is_reported_and_repaired(tmp_path, chunk, damage):
    pairs, out = create_pairs(6), tmp_path / "run.zarr"
    expected = piv.analyze_series(pairs, out, method="correlation").compute()
    damage(out / chunk)
    with pytest.raises(ValueError, match=r"run\.zarr.*missing or damaged"):
        piv.load(out)
    xr.testing.assert_identical(piv.analyze_series(pairs, out, method="correlation"), expected)


def test_damaged_background_is_estimated_again(tmp_path):
    pairs, out = np.array(create_pairs(6)) + create_pairs(7)[6][0], tmp_path / "run.zarr"
    expected = piv.analyze_series(pairs, out, method="correlation").compute()
    shutil.rmtree(out / "background" / "frames" / "c")
    (out / "u/c/0/0/0").unlink()
    xr.testing.assert_identical(piv.analyze_series(pairs, out, method="correlation"), expected)


def test_other_results_are_refused_as_output(tmp_path):
    pairs = create_pairs(4)
    series = piv.analyze_series(pairs, tmp_path / "run.zarr", method="correlation")
    for name, result in {"mean": piv.statistics(series), "part": series.isel(t=[0, 1])}.items():
        piv.save(result, tmp_path / f"{name}.zarr")
        with pytest.raises(FileExistsError, match="not a series"):
            piv.analyze_series(pairs, tmp_path / f"{name}.zarr", method="correlation")


def test_format_1_store_is_kept_when_settings_differ(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "data" / "series_1.zarr", tmp_path / "a.zarr")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(FileExistsError, match="background was None, not auto"):
        piv.analyze_series(create_pairs(2), out, scale=1e-4, dt=0.002, y_up=True, spacing=8)
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_first_pair_of_other_size_is_the_only_failure(tmp_path):
    series = piv.analyze_series(create_pairs(1, 48) + create_pairs(3), tmp_path / "run.zarr")
    assert "48 x 48 px, not 64 x 64 px" in series.problem.values[0]
    assert_array_equal(series.valid_fraction > 0.9, [False, True, True, True])


def test_each_pair_uses_its_own_mask(tmp_path):
    pairs, masks = create_pairs(3), np.zeros((3, 64, 64), np.uint8)
    (tmp_path / "masks").mkdir()
    for index, mask in enumerate(masks):
        mask[:, 20 * index : 20 * index + 20] = 255
        Image.fromarray(mask).save(tmp_path / "masks" / f"body{9 + index}.png")
    for index, source in enumerate((masks, list(masks), tmp_path / "masks")):
        series = piv.analyze_series(pairs, tmp_path / f"{index}.zarr", mask=source)
        is_masked = (series.status == 1).sel(x=[10, 30, 50], method="nearest").all("y")
        assert_array_equal(is_masked, np.eye(3))
    with pytest.raises(FileExistsError, match="has changed"):
        piv.analyze_series(pairs, tmp_path / "0.zarr", mask=masks[::-1])
    with pytest.raises(ValueError, match="mask must be 1 image or 3, one per pair; got 2"):
        piv.analyze_series(pairs, tmp_path / "short.zarr", mask=masks[:2])


def test_frame_step_keeps_velocity_per_frame(write_frames, tmp_path):
    directory = write_frames([f"{n}.png" for n in range(6)])
    series = piv.analyze_series(
        directory, tmp_path / "run.zarr", pairing="sequence", frame_step=3, dt=0.5
    )
    assert_allclose(series.u.mean(("y", "x")), [2, 2, 2], atol=0.03)
    assert_allclose(series.max_displacement, 3, atol=0.3)
    sigmas = np.array([series.sigma_u[0], series.sigma_v[0]])
    assert series.median_sigma[0] == pytest.approx(np.nanmedian(sigmas), rel=1e-5)


def test_summary_names_pair_without_signal(write_frames, tmp_path, capsys):
    directory = write_frames(AB)
    Image.new("L", (96, 96)).save(directory / "Jet_003B.png")
    assert main(["series", str(directory), "-o", str(tmp_path / "run.zarr")]) == 0
    summary, bad_pair = capsys.readouterr().out.splitlines()
    assert "5 of 5 pairs" in summary
    assert bad_pair.startswith("bad pair 2: Jet_003A.png + Jet_003B.png: 0% valid")


def test_series_reads_videos_pages_and_stacked_images(write_frames, tmp_path):
    frames = [np.array(Image.open(path)) for path in sorted(write_frames(AB).iterdir())]
    video = cv2.VideoWriter(
        str(tmp_path / "flow.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 25, (96, 96), False
    )
    for frame in frames:
        video.write(frame)
    video.release()
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "all.tif", append_images=rest)
    for n in range(3):
        Image.fromarray(frames[n]).save(
            tmp_path / f"two{n}.tif", append_images=[Image.fromarray(frames[n + 1])]
        )
        Image.fromarray(np.vstack(frames[n : n + 2])).save(tmp_path / f"tall{n}.png")
    cases = [
        ("flow.avi", {}, 9),
        ("all.tif", {"pairing": "ab"}, 5),
        ("two*", {}, 3),
        ("tall*", {"stacked": True}, 3),
    ]
    for source, options, count in cases:
        series = piv.analyze_series(tmp_path / source, tmp_path / f"{source[:3]}.zarr", **options)
        assert_allclose(series.u.mean(("x", "y")), np.ones(count), atol=0.05)
        assert_allclose(series.t, np.arange(count) / (25 if source == "flow.avi" else 1))


def test_series_survives_save_and_export(write_frames, tmp_path):
    series = piv.analyze_series(write_frames(AB), tmp_path / "run.zarr", scale=1e-4, dt=0.1)
    for name in ("run.nc", "copy.zarr"):
        piv.save(series, tmp_path / name)
        xr.testing.assert_identical(piv.load(tmp_path / name), series)
    piv.save(series, tmp_path / "run.csv")
    table = pd.read_csv(tmp_path / "run.csv")
    assert_allclose(table.sigma_v[table.t == 3], series.sigma_v[3].values.ravel(), rtol=1e-6)
    assert piv.to_pivpy(series).chc.dims == ("y", "x", "t")
    piv.save(series.isel(t=2), tmp_path / "one.txt")
    assert_allclose(piv.load(tmp_path / "one.txt").u, series.u[2], rtol=1e-6)


@pytest.mark.parametrize(
    ("names", "pairing", "expected"),
    [
        ("1 2 3 21 22", "sequence", [0, 1, 20]),
        ("1 2 3 4 21 22", "ab", [0, 1, 10]),
        ("1A 1B 2A 2B 21A 21B", None, [0, 1, 20]),
    ],
)
def test_time_axis_counts_gaps_between_bursts(write_frames, tmp_path, names, pairing, expected):
    directory = write_frames([f"img{name}.png" for name in names.split()], 32)
    series = piv.analyze_series(directory, tmp_path / "run.zarr", pairing=pairing, interval=0.5)
    assert_array_equal(series.t, 0.5 * np.array(expected))


def test_tiff_stack_gives_one_mask_for_each_pair(write_frames, tmp_path):
    masks = [Image.new("L", (48, 48), 255 * (index == 1)) for index in range(3)]
    masks[0].save(tmp_path / "masks.tif", save_all=True, append_images=masks[1:])
    directory = write_frames(AB[:6], 48)
    series = piv.analyze_series(directory, tmp_path / "run.zarr", mask=tmp_path / "masks.tif")
    assert (series.status == 1).all(("y", "x")).values.tolist() == [False, True, False]
    assert piv.vorticity(series.isel(y=[3])).vorticity.isnull().all()


def test_statistics_path_must_differ_from_store(write_frames, tmp_path, capsys):
    out = str(tmp_path / "run.zarr")
    assert main(["series", str(write_frames(AB, 32)), "-o", out, "--statistics", out]) == 2
    assert "must differ" in capsys.readouterr().err and not os.path.exists(out)
