"""The built book and a real JupyterLab, in headless Chromium, on this machine alone."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urldefrag

import nbformat
import numpy as np
import pytest
from PIL import Image

from pivuq_lib.synthetic import flows, particles

pytestmark = pytest.mark.release
ROOT = Path(__file__).parents[2]
PAGES = re.findall(r"(?:root|file): (\S+)", (ROOT / "_toc.yml").read_text())
DESKTOP, PHONE = {"width": 1400, "height": 900}, {"width": 390, "height": 800}
PROSE = """() => {
    const article = document.querySelector("article").cloneNode(true);
    article.querySelectorAll("pre, code, mjx-container").forEach(node => node.remove());
    return article.textContent;
}"""
WIDE_CONTENT_HAS_SCROLL_HINT = """() => [
    ...document.querySelectorAll("article table, article div.math mjx-container > svg")
].every(element => {
    const overflow = element.getBoundingClientRect().right - window.innerWidth;
    return overflow <= 0 || element.closest(".is-overflowing");
})"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert executable, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("book")
    build = Path(sys.executable).with_name("jupyter-book"), "build", ROOT, "-q", "-W", "-n"
    subprocess.run([*build, "--path-output", output_directory], check=True)
    return output_directory / "_build" / "html"


@pytest.fixture(scope="module")
def site(html):
    handler = partial(SimpleHTTPRequestHandler, directory=html)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page(browser):
    """A tab with no network: a request for another host fails, which is a console error."""
    with browser.new_context(viewport=DESKTOP) as context:
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        yield context.new_page()


@pytest.mark.parametrize("name", PAGES)
def test_page_renders_without_errors_or_dead_links(name, page, site, html):
    errors = []
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("pageerror", lambda error: errors.append(error.message))
    assert page.goto(f"{site}{name}.html").ok
    page.evaluate("window.MathJax?.startup?.promise")
    assert not errors

    assert not re.findall(r"\$|\\[a-zA-Z(\[]", page.evaluate(PROSE))
    assert page.locator("article .math").count() == page.locator("article mjx-container").count()
    assert not page.locator('[data-mml-node="merror"], mjx-container [fill="red"]').count()

    for image in page.locator("article img").all():
        assert image.evaluate("image => image.naturalWidth") > 0
        assert len(image.get_attribute("alt").split()) >= 5
        assert image.evaluate("image => image.closest('figure').querySelector('figcaption')")

    for link in set(page.locator("a[href]").evaluate_all("links => links.map(a => a.href)")):
        if link.startswith(site):
            file, anchor = map(unquote, urldefrag(link.removeprefix(site)))
            assert (html / file).is_file(), link
            assert not anchor or f'id="{anchor}"' in (html / file).read_text(), link

    page.set_viewport_size(PHONE)
    page.wait_for_function(f"document.documentElement.scrollWidth <= {PHONE['width']}")
    page.wait_for_function(WIDE_CONTENT_HAS_SCROLL_HINT)


def test_search_finds_flipout(page, site):
    page.goto(f"{site}search.html?q=Flipout")
    page.locator('#search-results a[href*="04_bayesian_cnns"]').first.click()
    page.wait_for_url("**/04_bayesian_cnns.html*")
    assert "Bayesian CNNs" in page.title()


def test_solution_is_collapsed_until_clicked(page, site):
    page.goto(f"{site}notebooks/01_synthetic_images.html")
    solution = page.locator(".tag_solution").first
    assert not solution.locator("pre").first.is_visible()
    solution.locator("summary").click()
    assert "total_light" in solution.locator("pre").first.inner_text()


@pytest.fixture(scope="module")
def lab_root(tmp_path_factory):
    """A copy of the files that `make lab` serves after `make course`."""
    root = tmp_path_factory.mktemp("clone")
    for name in ("book", "notebooks", "tools"):
        shutil.copytree(ROOT / name, root / name)
    shutil.copy(ROOT / "pyproject.toml", root)
    subprocess.run([sys.executable, "tools/write_course.py", "course"], cwd=root, check=True)
    return root


@pytest.fixture(scope="module")
def lab_url(lab_root, tmp_path_factory):
    """The URL of JupyterLab, started with the Makefile's arguments and no user settings."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, token = listener.getsockname()[1], secrets.token_hex()
    variables = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"
    environment = os.environ | dict.fromkeys(variables, str(tmp_path_factory.mktemp("jupyter")))
    # Under this variable, ipykernel does not capture the output of native libraries.
    del environment["PYTEST_CURRENT_TEST"]
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    arguments = re.search(r"/jupyter lab (.*)", (ROOT / "Makefile").read_text())[1].split()
    command = [sys.executable, "-m", "jupyterlab", *arguments, "--no-browser", "--ip=127.0.0.1"]
    command += [f"--port={port}", f"--IdentityProvider.token={token}", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]
    with subprocess.Popen(command, cwd=lab_root, env=environment) as server:
        for _ in range(300):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/{{}}?token={token}"
        server.terminate()


@pytest.fixture
def open_notebook(page, lab_url):
    """Open a notebook in a workspace of its own, and wait for its kernel."""

    def open_path(path):
        # JupyterLab renders only the cells that are in view.
        page.set_viewport_size({"width": 1400, "height": 14_000})
        page.set_default_timeout(120_000)
        page.goto(lab_url.format(f"lab/workspaces/{secrets.token_hex(4)}/tree/{path}"))
        page.get_by_text("| Idle").wait_for()

    return open_path


def run_menu_command(page, menu, command):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(f'.lm-Menu [data-command="{command}"]').click()


def save_notebook(page):
    with page.expect_response(lambda response: "/checkpoints" in response.url):
        run_menu_command(page, "File", "docmanager:save")


def wait_for_redraw(page, action):
    previous_url = page.locator("img.widget-image").get_attribute("src")
    action()
    page.locator(f'img.widget-image:not([src="{previous_url}"])').wait_for()


def test_lab_starts_in_notebooks_and_opens_course(page, lab_url):
    page.goto(lab_url.format(""))
    page.get_by_text("01_synthetic_images.ipynb").wait_for()
    page.locator(".jp-BreadCrumbs-home").click()
    page.locator(".jp-DirListing-item", has_text="course").dblclick()
    page.locator('.jp-DirListing-item[title*="Path: course"]', has_text="01_synthetic").dblclick()
    page.locator(".jp-Notebook h1").wait_for()
    page.wait_for_url("**/course/01_synthetic_images.ipynb")


def test_lab_serves_every_linked_file(page, lab_url, lab_root):
    documents = [*lab_root.glob("*/*.ipynb"), *lab_root.glob("book/*.md")]
    targets = {
        os.path.relpath(document.parent / link, lab_root)
        for document in documents
        for link in re.findall(r"\]\(([\w./]+\.(?:md|ipynb))[#)]", document.read_text())
    }
    assert {"book/gpu.md", "course/80_primer_on_piv.ipynb"} <= targets
    for target in targets:
        assert page.request.get(lab_url.format(f"api/contents/{target}") + "&content=0").ok, target


@pytest.mark.parametrize("directory", ["notebooks", "course"])
def test_lab_renders_linked_manual_page(page, open_notebook, directory):
    open_notebook(f"{directory}/92_papermill.ipynb")
    page.get_by_role("link", name="stored study").click()
    page.locator(".jp-MarkdownViewer h1", has_text="Running the notebooks").wait_for()


def test_lab_checks_reader_answer_under_run_all(page, open_notebook, lab_root):
    open_notebook("notebooks/01_synthetic_images.ipynb")
    page.locator(".jp-MarkdownCell", has_text="total_light").locator(".jp-InputPrompt").click()
    page.keyboard.press("b")
    page.locator(".jp-CodeCell.jp-mod-active .cm-content").fill("total_light = 99")
    run_menu_command(page, "Run", "runmenu:run-all")
    page.get_by_text("Kept your value of total_light").wait_for()
    check = page.locator(".jp-CodeCell", has_text="check_answer(total_light")
    check.get_by_text("Not yet").wait_for()
    save_notebook(page)
    assert "total_light = 99" in (lab_root / "notebooks/01_synthetic_images.ipynb").read_text()
    assert "total_light = 99" not in (lab_root / "notebooks/01_synthetic_images.py").read_text()


def test_lab_slider_redraws_figure_and_reload_shows_image(page, open_notebook):
    open_notebook("course/02_correlation_maps.ipynb")
    run_menu_command(page, "Run", "runmenu:run-all")
    wait_for_redraw(page, page.locator(".widget-slider .noUi-target").last.click)
    save_notebook(page)
    page.reload()
    page.locator(".jp-CodeCell", has_text="show_sliders(").locator(".jp-RenderedImage").wait_for()
    assert not page.get_by_text("model not found").count()


def test_lab_analyzes_uploaded_pair(page, open_notebook, tmp_path):
    paths = [tmp_path / "frame9.tif", tmp_path / "frame10.tif"]
    frames = particles.particle_pair(flows.uniform(2, 1), (128, 160))
    for path, frame in zip(paths, frames, strict=True):
        # The padding takes the pair past Tornado's default message limit of 10 MiB.
        Image.fromarray(np.float32(frame)).save(path)
        os.truncate(path, 6 * 2**20)
    open_notebook("course/00_measure_a_flow.ipynb")
    run_menu_command(page, "Run", "runmenu:run-all")
    with page.expect_file_chooser(timeout=120_000) as chooser:
        page.locator(".widget-upload", has_text="Frames").click()
    wait_for_redraw(page, lambda: chooser.value.set_files(paths[::-1]))
    page.get_by_text("frame9.tif → frame10.tif").wait_for()
    page.get_by_text("roi=(0, 0, 160, 128)").wait_for()
    wait_for_redraw(page, page.locator(".widget-slider .noUi-target").first.click)
    page.get_by_text("spacing=8").wait_for()


def test_lab_hides_tensorflow_startup_messages(page, open_notebook, lab_root):
    cell = nbformat.v4.new_code_cell("import tensorflow as tf\nprint('sum', int(tf.add(2, 3)))")
    notebook = nbformat.read(lab_root / "course" / "00_measure_a_flow.ipynb", 4)
    notebook.cells = [cell]
    nbformat.write(notebook, lab_root / "tensorflow_import.ipynb")
    open_notebook("tensorflow_import.ipynb")
    run_menu_command(page, "Run", "runmenu:run-all")
    page.get_by_text("sum 5").wait_for()
    assert page.locator(".jp-OutputArea").inner_text().strip() == "sum 5"
