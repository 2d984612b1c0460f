"""The page under a reader's hands: undoing, addresses, filters, scrolling and the keyboard."""

import json
import re

import numpy as np
import pytest
from browsing import (
    BlankPhotos,
    facts,
    go_back,
    number,
    open_image,
    press,
    resize,
    shown_inputs,
    texts,
    with_one_head,
)
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score, top_k_accuracy_score

import cbm_jax as cbm
from cbm_jax.runs.reopening import Run

PHONE = {"width": 380, "height": 640}
FOCUSED = "document.activeElement.dataset.key"


def centre(control):
    box = control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def is_unhidden(page, selector):
    """Whether a click on the middle of it would reach it."""
    return page.locator(selector).evaluate("""(element) => {
      const { x, y, width, height } = element.getBoundingClientRect();
      return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


@pytest.mark.parametrize("size", [{"width": 1280, "height": 900}, PHONE], ids=["wide", "phone"])
@pytest.mark.parametrize("where", ["#reasons", ".switches"])
def test_pressing_twice_without_moving_undoes(demo, opened, size, where):
    page, changed = opened(demo, "decisions?outcome=wrong"), 0
    resize(page, **size)
    for _ in range(5):
        before = page.text_content("#prediction"), page.text_content("#reasons"), page.url
        switch = page.locator(where).get_by_role("button", name="Off" if where[0] == "#" else "On")
        switch.first.scroll_into_view_if_needed()
        point, key = centre(switch.first), switch.first.get_attribute("data-key")
        page.mouse.click(*point)
        assert (page.evaluate(FOCUSED), switch.first.get_attribute("aria-pressed")) == (key, "true")
        assert centre(switch.first) == pytest.approx(point, abs=1.5)
        changed += page.text_content("#prediction") != before[0]
        page.mouse.click(*point)
        assert (page.text_content("#prediction"), page.text_content("#reasons")) == before[:2]
        assert (page.evaluate(FOCUSED), page.locator("code").count()) == (key, 0)
        page.locator(".gallery [aria-current=true]").press("ArrowRight")
    assert changed > 0  # the hard case: another class won in between


def test_the_address_holds_every_choice_and_back_undoes_each(demo, opened):
    page = opened(demo, "decisions/51")

    def seen():
        chosen = page.get_by_label("True class").input_value()
        search = page.get_by_label("Find any concept").input_value()
        return page.locator("body").inner_text(), chosen, search, texts(page, "[aria-pressed=true]")

    states = [seen()]
    for choice in (
        lambda: press(page, "2"),
        lambda: page.get_by_label("True class").select_option(label="Shirt"),
        lambda: press(page, "Wrong"),
        lambda: page.locator("#reasons").get_by_role("button", name="Off").first.click(),
        lambda: page.locator(".ranking [aria-pressed=false]").first.click(),
        lambda: page.get_by_label("Find any concept").press_sequentially("hood"),
        lambda: page.locator(".switches").get_by_role("button", name="On").first.click(),
    ):
        choice()
        assert seen() not in states
        states.append(seen())
    page.reload()
    assert seen() == states.pop()
    while states:
        go_back(page)
        assert seen() == states.pop()


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("decisions/300", "There is no image “300” in this report"),
        ("concepts/hood", "There is no concept “hood” in this report"),
        ("classes/-1", "There is no class “-1” in this report"),
        (
            "decisions/3?head=7&off=9999",
            "asks for “head=7” and “off=9999”, which this report lacks",
        ),
        ("nowhere", "asks for a section “nowhere”"),
    ],
)
def test_an_address_of_something_that_does_not_exist_says_so(demo, opened, address, message):
    assert message in opened(demo, address).locator("main").inner_text()


def test_an_empty_gallery_explains_nothing(demo, opened):
    run, page = Run(demo), opened(demo, "decisions")
    labels = np.array(run.model.classes)[run.test.class_indices]
    wrong = labels[run.model.predict(run.test) != labels]
    page.get_by_label("True class").select_option(label="Shirt")
    press(page, "Wrong")
    assert texts(page, ".tag.bad")[0] == "Wrong: it is Shirt"
    flawless = next(name for name in run.model.classes if name not in wrong)
    page.get_by_label("True class").select_option(label=flawless)
    assert page.locator(".gallery a, #reasons").count() == 0
    assert texts(page, ".detail h2") == ["No image matches"]
    press(page, "All")
    assert texts(page, "#prediction") == [flawless]


def test_an_attribute_whose_owner_is_off_says_so_and_offers_the_owner(gated, opened):
    run = Run(gated)
    owners = run.model.levels["high"]
    shut = ",".join(map(str, range(len(owners))))
    page = opened(gated, f"decisions/5?off={shut}")
    name, logit = run.model.concepts[7], texts(page, "#reasons .value")[-1]
    page.get_by_label("Find any concept").fill(name)
    row = page.locator(".switches li").first
    row.get_by_role("button", name="Open", exact=True).click()
    assert "No effect" in row.inner_text()
    assert texts(page, "#reasons .value")[-1] == logit
    offered = row.locator(".gate-note button").all_text_contents()
    has_it = run.model.module().arrays()["owners"][:, 7] > 0
    assert offered == np.array(owners)[has_it].tolist()[:3]
    row.locator(".gate-note button").first.click()
    assert "No effect" not in row.inner_text()
    assert row.evaluate("(row) => row === document.activeElement")  # the button has gone
    assert texts(page, "#reasons .value")[-1] != logit


def test_a_gate_is_opened_or_shut_and_says_if_it_lets_an_absence_through(gated, opened):
    run, page = Run(gated), opened(gated, "decisions/5?head=high")
    inputs = shown_inputs(run, page.text_content("#image-name"), "high")
    names = run.model.levels["high"]
    (scores,) = run.model.concept_scores(inputs, values=dict.fromkeys(names, True))
    assert scores.min() < 0 < scores.max()
    for k in (scores.argmin(), scores.argmax()):
        page = opened(gated, f"decisions/5?head=high&on={k}&open=remainder")
        row = page.locator(".reason").filter(has=page.get_by_role("link", name=names[k]))
        assert row.locator(".segmented button").all_text_contents() == ["Shut", "Open"]
        assert "set open" in row.inner_text()
        assert ("below the average, so it counts as NOT" in row.inner_text()) == (scores[k] < 0)
    text = page.inner_text("section:visible .detail")
    assert "An open gate does not mean that the concept is there" in text
    assert "only while the whole image's gate is open for a class that has it" in text
    assert not {"on", "off", "On", "Off"} & {*re.findall(r"\w+", text)}


def test_a_reason_is_listed_in_the_box_of_the_patch_that_bears_its_number(gated, opened, tmp_path):
    numbered = """(selector) => [...document.querySelectorAll(selector)].map((part) =>
      [...part.querySelectorAll(".pin")].map((n) => [n.textContent, n.parentNode.textContent]))"""
    run, seldom_open = Run(gated), 0
    cbm.write_report(run.model, run.test.with_(gallery=BlankPhotos()), tmp_path)
    page = opened(tmp_path, "decisions/0")
    for at in range(30):
        if at % 2:  # a loser's reasons, whose gates are more often shut
            page.locator(".ranking button").nth(1).click()
        boxes = page.evaluate(numbered, ".patch-grid li")
        patches, reasons = (page.evaluate(numbered, s) for s in (".patches button", ".reason"))
        assert [[n for n, _ in box] for box in boxes] == [[n for n, _ in p] for p in patches]
        assert sorted(pair for box in boxes for pair in box) == [pair for (pair,) in reasons]
        (why,) = run.model.explain(open_image(page, run.test))
        tags = texts(page, ".reason .tag:first-child")
        for box, active in zip(boxes, why.patches, strict=True):
            for n, text in box:
                is_mostly_open = (
                    int(re.fullmatch(r"open in (\d+) of 16 draws", tags[int(n) - 1])[1]) > 8
                )
                assert is_mostly_open == (text.removeprefix(n) in active)
                seldom_open += not is_mostly_open
        page.keyboard.press("ArrowRight")
    assert seldom_open > 0


def test_more_gates_can_be_opened_and_no_reason_is_nothing(gated, opened):
    run = Run(gated)
    everything = ",".join(map(str, range(len(run.model.names.concepts))))
    page = opened(gated, f"decisions/5?on={everything}")
    values = dict.fromkeys(run.model.names.concepts, True)
    inputs = shown_inputs(run, page.text_content("#image-name"))
    (why,) = run.model.explain(inputs, values=values)
    box = page.locator(".patch-grid li").first
    box.get_by_role("button", name="more").click()
    reasons = box.locator("p > :last-child").all_text_contents()
    others = box.locator(".others").text_content().removesuffix(" show fewer").split(", ")
    assert others == [name for name in why.patches[0] if name not in reasons]

    page, left_out = opened(gated, "decisions/0"), 0
    for _ in range(12):
        (why,) = run.model.explain(shown_inputs(run, page.text_content("#image-name")))
        sizeable = [reason.concept for reason in why.reasons if abs(reason.contribution) >= 0.005]
        assert texts(page, ".reason a") == sizeable
        assert "−0.00" not in page.text_content("#reasons")
        left_out += len(why.reasons) - len(sizeable)
        page.keyboard.press("ArrowRight")
    assert left_out > 0


def test_a_linked_item_is_in_view_and_a_sorted_list_starts_at_its_top(demo, opened):
    page = opened(demo, "decisions/299")
    assert is_unhidden(page, ".gallery [aria-current=true]")
    names = Run(demo).model.concepts
    page = opened(demo, f"concepts/{names.index(max(names, key=str.casefold))}?order=name")
    assert is_unhidden(page, ".list [aria-current=true]")
    assert page.locator(".list").evaluate("(list) => list.scrollTop") > 0
    page.get_by_label("Order").select_option(label="Lowest AUC")
    assert is_unhidden(page, ".list a >> nth=0")

    resize(page, **PHONE)
    page.locator(".strip a").last.click()
    assert is_unhidden(page, "section:visible .detail h2")


@pytest.mark.parametrize("typed", ["v neck", "V-NECK", "vneck", " neck  v "])
def test_search_overlooks_case_and_punctuation(demo, opened, typed):
    page = opened(demo, "concepts")
    page.get_by_label("Search concepts").fill(typed)
    found = texts(page, ".list a span")
    assert "v-neck" in [name.lower() for name in found]
    assert all("neck" in name for name in found)


def test_arrow_keys_need_no_click_first(demo, opened):
    page = opened(demo, "decisions/3")
    page.keyboard.press("ArrowRight")
    assert (page.url.split("#")[1], page.evaluate(FOCUSED)) == ("decisions/4", "item 4")
    page.keyboard.press("ArrowDown")
    assert int(page.url.split("/")[-1]) > 5
    page = opened(demo, "classes/3")
    page.keyboard.press("ArrowLeft")
    assert texts(page, ".detail h2")[0].startswith(Run(demo).model.classes[2])


def test_the_switches_stay_until_another_image_is_opened(demo, opened):
    page = opened(demo, "decisions/3")
    off, on = page.locator("#reasons .segmented").first.get_by_role("button").all()
    off.press("ArrowRight")
    assert (page.evaluate(FOCUSED), page.url[-2:]) == (on.get_attribute("data-key"), "/3")
    on.click()
    address, reasons = page.url, page.text_content("#reasons")
    assert "on=" in address
    for harmless in (
        lambda: on.press("ArrowRight"),
        lambda: on.press("ArrowLeft"),
        lambda: page.locator(".ranking button").first.press("ArrowRight"),
        lambda: page.get_by_role("button", name="Reset all").press("ArrowLeft"),
        lambda: page.click(".gallery [aria-current=true]"),
        lambda: page.get_by_role("link", name="Decisions").click(),
    ):
        harmless()
        assert (page.url, page.text_content("#reasons")) == (address, reasons)
    page.locator(".gallery [aria-current=true]").press("ArrowRight")
    assert page.url.endswith("#decisions/4")

    page = opened(demo, "concepts")  # and on the way back from a concept's images
    at = page.locator(".strip a").first.get_attribute("href")
    page = opened(demo, f"{at[1:]}?off=2")
    page.get_by_role("link", name="Concepts").click()
    page.locator(".strip a").first.click()
    assert page.url.endswith(f"{at}?off=2")


@pytest.mark.parametrize("size", [{"width": 1280, "height": 720}, PHONE], ids=["wide", "phone"])
def test_the_focus_stays_near_a_button_that_has_gone(demo, opened, size):
    for address, button in (
        ("decisions/3?off=4,5", "button.tag >> text=Reset all"),
        ("decisions/3?off=4,5", "button.tag >> nth=0"),
        ("decisions/3?why=0", "[data-key=winner]"),
    ):
        page = opened(demo, address)
        resize(page, **size)
        page.locator(button).focus()
        _, before = centre(page.locator(button))
        page.keyboard.press("Enter")
        assert not page.url.endswith(address)
        box = page.locator(":focus").bounding_box()
        assert box["y"] < before < box["y"] + box["height"] < box["y"] + size["height"] / 2


def test_enter_in_a_search_goes_to_the_first_match(demo, opened):
    for section, typed, found in (("concepts", "HOOD", "hood"), ("classes", "shirt", "Shirt")):
        page = opened(demo, section)
        assert not texts(page, ".detail h2")[0].startswith(found)
        search = page.get_by_label(f"Search {section}")
        search.fill(typed)
        search.press("Enter")
        assert texts(page, ".list a span")[0] == found  # and not T-shirt, which is listed before it
        assert (
            page.locator("section:visible .detail h2").evaluate("(h) => h.firstChild.data") == found
        )
        search.fill("no such thing")
        search.press("Enter")
        assert texts(page, ".detail h2")[0].startswith(found)

    page = opened(demo, "decisions/3?find=hood")
    page.get_by_label("Find any concept").press("Enter")
    assert page.evaluate("document.activeElement.parentNode.ariaLabel") == "hood"
    assert page.url.endswith("find=hood")


def test_on_a_phone_every_control_is_large_enough_for_a_finger(demo, gated, opened):
    small = """(controls) => controls
      .filter((control) => control.checkVisibility() && !control.closest("p:not(.tags), .others"))
      .filter((control) => Math.min(control.offsetWidth, control.offsetHeight) < 44)
      .map((control) => control.outerHTML)"""
    for folder, address in (
        (demo, "overview"),
        (demo, "concepts"),
        (demo, "decisions/3?off=4&why=0"),
        (gated, "decisions/3?on=2"),
    ):
        page = opened(folder, address)
        resize(page, 360, 640)
        controls = page.locator("button, select, input, summary, nav a, .list a, .gallery a")
        assert controls.evaluate_all(small) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_focus_stays_in_sight_on_a_phone_and_comes_back_with_back(demo, opened):
    page = opened(demo, "decisions/17")
    resize(page, **PHONE)
    page.locator(".switches button").last.focus()
    for _ in range(40):
        page.keyboard.press("Shift+Tab")
        assert is_unhidden(page, ":focus")
    link = page.locator("#reasons a").nth(1)
    name, key = link.text_content(), link.get_attribute("data-key")
    link.press("Enter")
    assert page.locator(":focus").text_content() == name  # the concept's heading
    go_back(page)
    assert page.evaluate(FOCUSED) == key
    assert page.locator("#reasons :focus").count() == 1


def test_the_remainder_opens_and_rounding_is_owned_up_to(demo, opened):
    run = Run(demo)
    weight = run.model.heads[5].weight
    label = int(np.count_nonzero(weight, axis=1).argmax())
    page = opened(demo, f"decisions/0?why={label}")
    *terms, logit = map(number, texts(page, "#reasons .value"))
    assert sum(terms) == pytest.approx(logit, abs=0.04)
    assert "rounded, so they may miss their total" in page.inner_text(".explanation")
    press(page, "remainder")
    used = {run.model.concepts[k] for k in np.flatnonzero(weight[label])}
    assert {*texts(page, ".reason a")} == used
    opened_terms = list(map(number, texts(page, ".opened .value")))
    assert sum(opened_terms) == pytest.approx(terms[-2], abs=0.005 * (len(opened_terms) + 1))


def test_the_headlines_and_the_opening_follow_the_switch(demo, gated, opened):
    page, metrics = opened(demo), json.loads((demo / "metrics.json").read_text())
    for nec in ("2", "5"):
        press(page, nec)
        random, probe = metrics["baselines"]["random"], metrics["baselines"]["probe"]
        figures = [
            f"{x:.1%}" for x in (metrics["anec"][nec], random["anec"][nec], probe["accuracy"])
        ]
        assert page.locator(".headlines:visible dd").all_text_contents() == figures
        opening = page.inner_text(".opening:visible")
        assert all(text in opening for text in (*figures, f"with {nec} concepts per class"))
        assert f"{round(300 * metrics['anec'][nec])} of 300 test images" in opening

    page, metrics = opened(gated), json.loads((gated / "metrics.json").read_text())
    press(page, "Whole image")
    assert page.inner_text(".headlines:visible dd") == f"{metrics['accuracy_high']:.1%}"
    assert "level" not in page.inner_text("body")


def test_the_other_measures_follow_the_switch(demo, gated, opened):
    for folder, heads in (
        (demo, {"2": "2", "5": "5"}),
        (gated, {"Whole image": "high", "Patches": "low"}),
    ):
        run, page, seen = Run(folder), opened(folder), []
        y = run.test.class_indices
        for title, key in heads.items():
            press(page, title)
            inputs = run.model.inputs(run.test, key)
            logits, shown = run.model.logits(inputs).astype(float), facts(page, ".measures")
            expected = {
                "Balanced accuracy": 100 * balanced_accuracy_score(y, logits.argmax(axis=1)),
                "Macro F1": 100 * f1_score(y, logits.argmax(axis=1), average="macro"),
                "Top-5 accuracy": 100 * top_k_accuracy_score(y, logits, k=5),
                "AUROC": roc_auc_score(y, run.model.predict_proba(inputs), multi_class="ovr"),
            }
            if folder == demo:
                alone = cbm.evaluate(with_one_head(run.model, int(key)), run.test)
                expected["Reasons by absence"] = 100 * alone.not_reasons
                expected["Reliance on small weights"] = 100 * alone.top5_changed
            assert number(shown.pop("Calibration error")) < 0.15
            assert {k: number(shown[k]) for k in expected} == pytest.approx(expected, abs=0.0051)
            seen.append(shown)
        assert seen[0] != seen[1]
