"""The page in Firefox, driven by Mozilla's own client, as Playwright needs a patched build."""

import shutil
import socket

import pytest
from browsing import DECIDE, PATIENCE, number, shown_inputs

from cbm_jax.runs.reopening import Run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    client = pytest.importorskip("marionette_driver.marionette")
    if (binary := shutil.which("firefox-esr") or shutil.which("firefox")) is None:
        pytest.skip("needs Firefox on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    folder = tmp_path_factory.mktemp("firefox")
    browser = client.Marionette(
        bin=binary,
        port=port,
        headless=True,
        startup_timeout=PATIENCE,
        workspace=str(folder),
        gecko_log=str(folder / "log"),
        prefs={"network.dns.disabled": True},  # so that its background services reach nobody
    )
    browser.start_session()
    browser.timeout.script = browser.timeout.page_load = PATIENCE
    yield browser
    browser.quit(in_app=False)
    browser.cleanup()


def visit(firefox, folder, address):
    firefox.navigate("about:blank")
    firefox.navigate(f"{(folder / 'report.html').as_uri()}#{address}")
    return lambda selector: firefox.find_element("css selector", selector)


def test_both_kinds_of_model_decide_as_in_python(firefox, demo, gated):
    for folder, title, key in ((demo, "2", "2"), (gated, "Patches", "low")):
        run = Run(folder)
        values = dict(zip(run.model.concepts[:3], (True, False, True), strict=True))
        visit(firefox, folder, "overview")
        shown = firefox.execute_script(f"return ({DECIDE})(arguments[0])", [[7, title, values]])
        (why,) = run.model.explain(shown_inputs(run, shown["id"], key), values=values)
        assert shown["label"] == why.label
        assert number(shown["rows"][-1][1]) == pytest.approx(why.logit, abs=0.0051)


def test_undo_reload_back_and_arrow_keys(firefox, demo):
    find = visit(firefox, demo, "decisions?head=2&outcome=wrong")
    before, pointer = find("#reasons").text, firefox.actions.sequence("pointer", "mouse")
    switch = find("#reasons .segmented button")
    firefox.execute_script("arguments[0].scrollIntoView({block: 'center'})", [switch])
    pointer.pointer_move(0, 0, origin=switch).click().click().perform()
    assert find("#reasons").text == before
    firefox.execute_async_script(
        "const [done] = arguments; addEventListener('popstate', () => done()); history.back();"
    )
    edited = find("#reasons").text
    assert "set off" in edited
    firefox.refresh()
    assert find("#reasons").text == edited
    image = find("#image-name").text
    find(".gallery [aria-current=true]").click()
    assert find("#reasons").text == edited
    firefox.actions.sequence("key", "keys").key_down("\ue014").key_up("\ue014").perform()  # →
    assert find("#image-name").text != image
    assert find(".explanation .tag").text.startswith("Wrong")
