"""The first notebook in a real JupyterLab, driven from headless Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.brief import wait_until

ROOT = Path(__file__).parents[1]
NOTEBOOK = "00_start_here.ipynb"
PATIENCE_MS = 300_000
FLAGS = [
    "--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic",
    "--no-first-run",
]  # fmt: skip
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    # Otherwise cells outside the window are not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
}
SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext"
# It runs again while the panel is open. It then registers a kernel again, with one more field.
LAST_CELL = """
print('rows:', *panel.results['variant'])
if len(panel.results):
    pk.register(pk.Polar, "mine", lambda abs, angle, unroll=1, stages=2: None)
else:
    pk.register(pk.Polar, "mine", lambda abs, angle, unroll=1: None)

    @pk.operator(reference=abs)
    def Late(size): ...
"""


@pytest.fixture
def chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")


@pytest.fixture
def notebook_url(chromium, tmp_path):
    """A server of its own, with a copy of the notebook that ends in `LAST_CELL`."""
    notebook = nbformat.read(ROOT / "notebooks" / NOTEBOOK, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(LAST_CELL))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    nbformat.write(notebook, tmp_path / NOTEBOOK)
    folders = "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR JUPYTERLAB_WORKSPACES_DIR IPYTHONDIR"
    env = {name: str(tmp_path / name) for name in [*folders.split(), "JUPYTERLAB_SETTINGS_DIR"]}
    for name, settings in SETTINGS.items():
        path = Path(env["JUPYTERLAB_SETTINGS_DIR"], "@jupyterlab", f"{name}.jupyterlab-settings")
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    env |= {"JUPYTER_TOKEN": secrets.token_hex(), "JUPYTER_PREFER_ENV_PATH": "1", "PYTHONPATH": str(ROOT)}
    command = [
        sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0",
        "--expose-app-in-browser", "--LabApp.news_url=", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    server = psutil.Popen(command, cwd=tmp_path, env=os.environ | env, stdin=subprocess.DEVNULL)

    def url():
        assert server.poll() is None, "JupyterLab ended"
        with suppress(FileNotFoundError, json.JSONDecodeError):
            return json.loads(Path(env["JUPYTER_RUNTIME_DIR"], f"jpserver-{server.pid}.json").read_text())[
                "url"
            ]

    try:
        wait_until(url, PATIENCE_MS / 1e3)
        yield f"{url()}lab/tree/{NOTEBOOK}?token={env['JUPYTER_TOKEN']}"
    finally:
        started = [server, *server.children(recursive=True)] if server.poll() is None else []
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


@pytest.fixture
def page(chromium, notebook_url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS, timeout=PATIENCE_MS)
        page = browser.new_page(viewport={"width": 1024, "height": 768})
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        page.goto(notebook_url)
        yield page
        browser.close()


def run(page, command):
    page.wait_for_function(f"{SESSION}?.isReady && /idle|unknown/.test({SESSION}.kernelDisplayStatus)")
    # Awaiting the command itself would have no timeout.
    start = "id => { window.ran = false; jupyterapp.commands.execute(id).finally(() => window.ran = true) }"
    page.evaluate(start, command)
    page.wait_for_function("window.ran")
    expect(page.locator(".jp-OutputArea [data-mime-type='application/vnd.jupyter.error']")).to_have_count(0)


def expect_error_at(page, field, words):
    expect(page.locator(".jupyter-widgets [role=alert]")).to_contain_text(f"invalid {field} ")
    expect(page.locator(".jupyter-widgets [role=alert]")).to_contain_text(words)
    expect(page.get_by_label(field, exact=True)).not_to_have_css("box-shadow", "none")
    expect(page.get_by_role("button", name="Measure")).to_be_disabled()


def test_the_panel_names_a_bad_field_and_compares_two_tilings(page):
    run(page, "notebook:run-all-cells")
    predicted, measured, _ = (page.locator(".perfkit-section").nth(place) for place in range(3))
    expect(predicted).to_contain_text("Predicted, not measured: vendor for Polar(abs=(1024, 1024)")
    expect(page.get_by_text("need a running notebook")).to_be_hidden()

    page.get_by_label("operator", exact=True).select_option(label="Indexer")
    page.get_by_label("heads", exact=True).fill("48")
    expect_error_at(page, "heads", "expected head count")
    page.get_by_label("operator", exact=True).select_option(label="Polar")
    page.get_by_label("abs", exact=True).fill("(8, 7)")
    expect_error_at(page, "abs", "to broadcast with abs (8, 7)")
    expect(page.get_by_label("angle", exact=True)).not_to_have_css("box-shadow", "none")

    page.get_by_label("abs", exact=True).fill("(48, 1024)")
    expect(predicted).to_contain_text("Polar(abs=(48, 1024)")
    page.get_by_label("chip", exact=True).select_option(label="Ascend910B4")
    expect(predicted).to_contain_text("on Ascend910B4")

    # The last cell defined this operator and this kernel after the panel had opened.
    expect(page.get_by_role("option", name="Late")).to_be_attached()
    mine = measured.locator(".widget-hbox").filter(has=page.get_by_label("unroll"))
    mine.get_by_label("unroll").fill("4")
    mine.get_by_role("checkbox").uncheck()

    measured.get_by_label("baseline", exact=True).select_option(label="simd")
    measured.get_by_label("tile", exact=True).fill("512")
    expect(measured.get_by_role("option", name="simd(tile=512)")).to_be_attached()
    page.get_by_role("button", name="Measure").dblclick()
    expect(measured).to_contain_text("Polar(abs=(48, 1024)")
    expect(measured).to_contain_text("measured on cpu")
    expect(measured.get_by_role("row", name="simd baseline")).to_be_visible()
    row = measured.get_by_role("row").filter(has_text="simd(tile=512)")
    expect(row.get_by_role("cell", name="ok", exact=True)).to_be_visible()
    verdict = row.get_by_role("cell", name=re.compile("^(faster|slower|same|unclear)$"))
    # Scrolling to the verdict itself would bring a hidden column into view.
    row.evaluate("row => row.scrollIntoView({block: 'center', inline: 'start'})")
    expect(verdict).to_be_in_viewport(ratio=1)

    last = page.locator(".jp-CodeCell").filter(has_text="print('rows:'")
    last.locator(".jp-InputPrompt").click()
    run(page, "notebook:run-cell")
    expect(last.locator(".jp-OutputArea-output")).to_have_text("rows: simd vendor simd(tile=512) simt")
    expect(mine.get_by_label("stages")).to_be_visible()
    expect(mine.get_by_label("unroll")).to_have_value("4")
    expect(mine.get_by_role("checkbox")).not_to_be_checked()
