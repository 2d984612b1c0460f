"""Reading the report as it stands in a browser, and checking it against Python."""

import numpy as np
import pytest
from PIL import Image

from cbm_jax.cli import main

ODD = ["<script>", "</script>", "$x$", "=1+1", "<!--", "<img src=x>", "{{ 7 * 7 }}", '"&amp;\\']

PATIENCE = 300  # seconds; only a page that has hung takes so long, however busy the machine

# Picks an image and a head, types and presses the switches, and reads what the page then shows.
DECIDE = """([at, head, values]) => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const press = (buttons, text) => [...buttons].find((b) => b.textContent === text)?.click();
  all("nav a")[1].click();
  all(".gallery a")[at].click();
  press(all("#heads button"), head);
  for (const [name, on] of Object.entries(values)) {
    const search = document.querySelector(".intervention input");
    search.value = name;
    search.dispatchEvent(new Event("input"));
    const group = all(".switches [role=group]").find((found) => found.ariaLabel === name);
    group.children[+on].click();
  }
  document.querySelector("[data-key=winner]")?.click();
  press(all("#reasons button"), "remainder");
  const row = (li) => {
    const name = li.querySelector(".name > span").cloneNode(true);
    name.querySelector(".pin")?.remove();
    return [name.textContent, li.querySelector(".value").textContent];
  };
  return {
    id: texts("#image-name")[0],
    label: texts("#prediction")[0],
    probability: texts(".explanation h2 small")[0],
    rows: all("#reasons li").map(row),
    patches: all(".patch-grid li").map((li) => ({
      reasons: [...li.querySelectorAll("p > :last-child")].map((name) => name.textContent),
      others: li.querySelector(".others")?.textContent ?? "none",
    })),
    remarks: texts("[data-view=decisions] .detail p"),
  };
}"""


class BlankPhotos:
    """Oblong, so that a point which ignores the margins round a picture is misplaced."""

    def name(self, row):
        return f"row {row}"

    def opener(self):
        return lambda row: Image.new("RGB", (90, 60))


def trained(store, out, *options, baselines=False):
    skipped = [] if baselines else ["--set=baselines=false"]
    with pytest.raises(SystemExit, match="0"):
        main(["run", f"--store={store}", f"--out={out}", *options, *skipped])
    return out


def number(text):
    return float(text.replace("−", "-").rstrip("%"))


def texts(page, selector):
    return page.locator(f"section:visible {selector}").all_text_contents()


def press(page, name):
    """Presses the button of that name, in the toolbar or in the section that is shown."""
    shown = page.locator(":is(.toolbar, section):visible")
    shown.get_by_role("button", name=name, exact=True).click()


def laid_out(page):
    """Waits for a whole frame, in which the page draws its charts and measures its toolbar."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page


def resize(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.wait_for_function("(width) => innerWidth === width", arg=width)
    laid_out(page)


def go_back(page):
    """Goes back one choice, and waits until the page has drawn it."""
    page.evaluate("""() => new Promise((done) => {
      addEventListener("popstate", () => done(), { once: true });
      history.back();
    })""")
    laid_out(page)


def facts(page, selector):
    """The titles and values of the list of figures that is shown within `selector`."""
    pair = "(row) => [row.firstElementChild.firstChild.data, row.lastElementChild.textContent]"
    return dict(
        page.locator(f"{selector}:visible dl div").evaluate_all(f"(rows) => rows.map({pair})")
    )


def shown_inputs(run, image_name, key=None):
    """The arguments with which Python decides on that image, by the classifier `key`."""
    row = run.store.rows["id"].index(image_name).as_py()
    return run.model.inputs(run.test.with_(rows=np.array([row])), key)


def open_image(page, test):
    """The data of the image that is open, in a report of `test` that was written from Python."""
    row = int(page.text_content("#image-name").removeprefix("row "))
    return test.with_(rows=np.array([row]))


def with_one_head(model, nec):
    """The model with only that head, which `evaluate` then measures in full."""
    return model.with_module(model.module(nec))


def wording(reason):
    """The page gives a group's probability in a tag, as it does any other."""
    return f"{reason.group}: {reason.value}" if reason.group else reason.text


def compare(page, run, heads, images=4, switches=3):
    """Random interventions, in the page and in Python. `heads` maps titles to keys."""
    rng, model = np.random.default_rng(0), run.model
    for at in range(images):
        title, key = list(heads.items())[at % len(heads)]
        pool = model.levels["high"] if key == "high" else sorted({*model.names.concepts})
        values = {str(n): bool(rng.integers(2)) for n in rng.choice(pool, switches, replace=False)}
        shown = page.evaluate(DECIDE, [at, title, values])
        rows = {name: number(value) for name, value in shown["rows"]}
        inputs = shown_inputs(run, shown["id"], str(key))
        (why,) = model.explain(inputs, values=values, top=len(shown["rows"]))
        assert shown["label"] == why.label
        assert number(shown["probability"]) == pytest.approx(100 * why.probability, abs=0.051)
        terms = {wording(reason): reason.contribution for reason in why.reasons}
        if not values:  # then the order is Python's too
            largest = [*terms][:2]  # a class may have a single concept
            assert [*rows][: len(largest)] == largest
        remainder = rows.pop("remainder", 0)
        if page.locator("#reasons.switched").count() == 0:  # the page holds only the first terms
            terms = dict([*terms.items()][: len(rows) - 2])
            assert remainder == pytest.approx(
                why.logit - why.bias - sum(terms.values()), abs=0.0051
            )
        assert rows == pytest.approx(terms | {"bias": why.bias, "logit": why.logit}, abs=0.0051)
        for box, active in zip(shown["patches"], getattr(why, "patches", ()), strict=True):
            others = [name for name in active if name not in box["reasons"]]
            more = f" and {len(others) - 4} more" * (len(others) > 4)
            assert box["others"] == (", ".join(others[:4]) or "none") + more
        if getattr(why, "uncertainty", None) is not None:
            (remark,) = (text for text in shown["remarks"] if "of the draws" in text)
            share = number(remark.split(": ")[-1].split()[0])
            assert share == pytest.approx(100 * why.uncertainty, abs=0.51)
