"""The check of a connection, in a browser and by Airflow's own Test button."""

import json
import re
import socket

import pytest
from playwright.sync_api import expect

from tests.harness.browser import fetch
from tests.harness.relay import Answer, Relay

pytestmark = [pytest.mark.xdist_group("examples"), pytest.mark.timeout(600)]


def add_yarn(airflow, conn_id, url):
    """As the form saves it, without a port."""
    fields = {"conn_type": "tfsub_yarn", "host": url, "login": "me", "extra": json.dumps({"webhdfs": url})}
    airflow.call("connections", {"connection_id": conn_id, **fields})


def test_a_saved_connection_is_checked_by_those_who_may_test_connections(airflow, browser):
    browser.check_connection("elsewhere")
    expect(browser.frame.locator("#verdict")).to_have_text("Jobs can run on it")
    expect(browser.row("is writable")).to_contain_text(str(airflow.workspaces[1]))
    with Relay("", lambda call, forward: Answer(200, b"{}")) as other_server:
        add_yarn(airflow, "mistaken", other_server.url)
        browser.check_connection("mistaken")
    expect(browser.row("is no ResourceManager")).to_have_text(
        re.compile(r"login\s+failed.*usually with port 8088", re.S)
    )
    browser.picture("connection")
    assert [fetch(airflow, user, "connections", "POST", conn_id="elsewhere")[0] for user in (None, "guest")] == [
        401,
        403,
    ]


@pytest.mark.slow
def test_a_server_that_hangs_is_reported(airflow, browser):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        add_yarn(airflow, "hanging", f"http://127.0.0.1:{silent.getsockname()[1]}")
        browser.check_connection("hanging")
    expect(browser.row("has not answered within 15 s").locator(".name")).to_have_text(["reachability", "workspace"])


def test_the_forms_button_names_no_made_up_connection(airflow, tmp_path):
    def press(**extra):
        body = {"connection_id": "tried", "conn_type": "tfsub_local", "extra": json.dumps(extra)}
        return airflow.call("connections/test", body)

    assert f"workspace: {tmp_path} is writable." in press(workspace=str(tmp_path))["message"]
    refused = press(workspace="/proc/absent")
    assert (refused["status"], "or set another `workspace`" in refused["message"]) == (False, True)
    assert press(workspace="s3://bucket")["message"].startswith("workspace: local jobs need a folder")
