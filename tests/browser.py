"""Chromium, for the tests of review.html, and a folder of photos to show in it."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
COLOURS = {"red": (200, 30, 30), "green": (30, 180, 30), "blue": (30, 30, 200)}


@contextmanager
def chromium():
    """A browser with one profile. A page's error, or its request for anything but a file, fails the test."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("there is no chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    faults = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=[*QUIET.split(), "--disable-sync"])
        profile = browser.new_context(viewport={"width": 1200, "height": 900}, offline=True)
        profile.on("weberror", lambda event: faults.append(event.error))
        profile.on("request", lambda request: request.url.startswith("http") and faults.append(request.url))
        yield profile
        browser.close()
    assert not faults


def visit(profile, folder, view=""):
    tab = profile.new_page()
    tab.goto(f"{(folder / 'review.html').resolve().as_uri()}#{view}")
    return tab


def type_label(tab, name):
    tab.keyboard.press("/")
    tab.keyboard.insert_text(name)
    tab.keyboard.press("Enter")


def save(tab, folder):
    """Press Save, and return the path of the file, put into `folder`."""
    with tab.expect_download() as download:
        tab.click("#save")
    path = folder / download.value.suggested_filename
    download.value.save_as(path)
    tab.get_by_text("Done").click()
    return path


def write_photos(folder, names, seed=0):
    """Noisy pictures that are red, green and blue in turn. Returns each name's colour."""
    rng, truth = np.random.default_rng(seed), {}
    for i, name in enumerate(names):
        truth[name] = list(COLOURS)[i % len(COLOURS)]
        pixels = COLOURS[truth[name]] + rng.integers(-30, 30, (24, 32, 3))
        os.makedirs((folder / name).parent, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name)
    return truth
