import pytest
from browsing import ODD, PATIENCE, laid_out, trained
from helpers import planted_arrays

from cbm_jax.cli.report import report
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.runs.reopening import SAMPLE_STORE


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return trained(
        SAMPLE_STORE,
        tmp_path_factory.mktemp("demo"),
        "--nec=2,5",
        "--set=train.epochs=8",
        baselines=True,
    )


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    store = import_arrays(folder / "store", planted_arrays(concepts=8), ODD, ODD[:4])
    options = "--nec=1,2", "--set=train.epochs=10", "--set=train.learning_rate=0.02"
    return trained(store.path, folder / "<b>$y$", *options)


@pytest.fixture(scope="session")
def gated(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("gated")
    return trained(scenes.path, out, "--method=cf-cbm", "--set=train.epochs=15")


@pytest.fixture
def opened(browser):
    """Opens a run's report, if asked after writing it again. Any error or request fails."""
    page, trouble = browser.new_page(offline=True), []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))

    def open_report(folder, address="overview", rewrite=False):
        if rewrite:
            report(folder)
        page.goto("about:blank")
        page.goto(f"{(folder / 'report.html').as_uri()}#{address}")
        return laid_out(page)

    yield open_report
    page.close()
    assert trouble == []
