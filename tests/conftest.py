import importlib.util
import os
import shutil
import subprocess

import pytest

collect_ignore = [] if importlib.util.find_spec("torch") else ["pytorch"]


@pytest.fixture(scope="session")
def resave(tmp_path_factory):
    """Opens a file in LibreOffice, and returns the path of the file that it saves, by default a workbook."""
    if not shutil.which("soffice") and not os.environ.get("CI"):
        pytest.skip("needs LibreOffice")
    home = tmp_path_factory.mktemp("libreoffice")

    def convert(path, kind="xlsx"):
        folder = tmp_path_factory.mktemp("resaved")
        command = ["soffice", f"-env:UserInstallation={home.as_uri()}", "--headless", "--convert-to", kind]
        subprocess.run([*command, "--outdir", folder, path], check=True, capture_output=True)
        return folder / f"{path.stem}.{kind.partition(':')[0]}"

    return convert


@pytest.fixture(scope="module")
def browser():
    if not os.environ.get("CI"):
        pytest.importorskip("selenium")
    from browser import Browser, find_programs

    if not all(find_programs()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    browser = Browser()
    yield browser
    browser.driver.quit()
