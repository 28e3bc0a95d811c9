"""Airflow's UI in headless Chromium. Pictures go to .cache/pictures."""

import contextlib
import os
import shutil

import requests
from playwright.sync_api import expect, sync_playwright

from tests.harness.support import ROOT, lacking

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TIME_ZONE = "Asia/Tokyo"
expect.set_options(timeout=120_000)


class Browser:
    """`frame` is our page within Airflow's."""

    def __init__(self, airflow, page):
        self.airflow, self.page, self.frame = airflow, page, page.frame_locator("iframe")

    def open(self, path):
        self.page.goto(f"{self.airflow.url}/{path.lstrip('/')}")

    def open_tab(self, run, task):
        self.open(f"dags/{run.dag}/runs/{run.id}/tasks/{task}")
        self.page.get_by_role("link", name="TensorFlow", exact=True).click()

    def open_models(self, conn_id):
        self.open("plugin/models")
        self.frame.get_by_role("link", name=conn_id).click()

    def check_connection(self, conn_id):
        self.open("plugin/check-connection")
        self.frame.get_by_role("button", name=conn_id, exact=True).click()
        expect(self.frame.locator("h2")).to_have_text(conn_id)

    def row(self, text):
        return self.frame.locator("tbody tr", has_text=text)

    def picture(self, name):
        """In both themes, which the page takes from Airflow's."""
        for scheme in ("dark", "light"):
            self.page.emulate_media(color_scheme=scheme)
            expect(self.frame.locator("html")).to_have_css("color-scheme", scheme)
            self.page.screenshot(path=ROOT / ".cache" / "pictures" / f"{name}-{scheme}.png", animations="disabled")


@contextlib.contextmanager
def browsing(airflow):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or lacking("the pages' tests need Chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=QUIET, chromium_sandbox=bool(os.geteuid()))
        context = chromium.new_context(viewport={"width": 1500, "height": 820}, locale="en-US", timezone_id=TIME_ZONE)
        context.set_default_timeout(120_000)
        context.add_cookies([{"name": "_token", "value": airflow.token(airflow.login), "url": airflow.url}])
        yield Browser(airflow, context.new_page())
        chromium.close()


def fetch(airflow, user, path, method="GET", **query):
    """A page's status and text, for a user of the examples' Airflow or for nobody."""
    token = user and airflow.token({"username": user, "password": airflow.passwords[user]})
    given = {"data" if method == "POST" else "params": query, "cookies": {"_token": token} if user else {}}
    reply = requests.request(method, f"{airflow.url}/tfsub/{path.removeprefix('/tfsub/')}", **given, timeout=60)
    return reply.status_code, reply.text
