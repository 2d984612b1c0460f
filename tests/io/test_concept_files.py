"""Concept files as people, spreadsheets and chat models write them."""

import openpyxl
import pytest
from helpers import write_workbook

from cbm_jax import CbmError, CbmWarning
from cbm_jax.data.names import concept_key, match_classes
from cbm_jax.io.concepts import ConceptSet, read_concepts, read_names

PLANTS = {"fern": ["fronds", "spores"], "moss": ["cushion", "capsules"]}


@pytest.fixture
def read(tmp_path):
    def call(name, text, reader=read_concepts):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return reader(tmp_path / name)

    return call


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "class,concept,concept 2\nfern,fronds,spores\nmoss,cushion,capsules"),
        ("a.csv", "Concept_1;Concept_2;Class\nfronds;spores;fern\ncushion;;moss\n;capsules;moss"),
        ("a.csv", "class,concept,concept\nfern,fronds,spores\nmoss,cushion,capsules"),
        (
            "a.csv",
            "```csv\nclass,concept,concept 2\nfern,fronds,spores\nmoss,cushion,capsules\n```",
        ),
        ("a.json", '```json\n{"fern": ["fronds", "spores"], "moss": ["cushion", "capsules"]}\n```'),
        (
            "a.jsonl",
            '{"class": "fern", "concept": ["fronds", "spores"]}\n'
            '{"class": "moss", "concept": ["cushion", "capsules"]}',
        ),
        ("a.yaml", "fern:\n  - fronds\nmoss: [cushion, capsules]\nfern: [spores]"),
    ],
)
def test_every_form_gives_the_same_lists(read, name, text):
    assert read(name, text).classes == PLANTS


def test_a_workbook_is_read_and_its_other_sheets_are_named(tmp_path):
    rows = [[], ["Plants"], ["class", "concept"], [7, "long, thin"], [7, 1.5], ["NA", "no\ntail"]]
    file = write_workbook(tmp_path / "a.xlsx", rows, [["notes"]])
    with pytest.warns(CbmWarning, match="and not 'Sheet1'"):
        assert read_concepts(file).classes == {"7": ["long, thin", "1.5"], "NA": ["no tail"]}
    with pytest.raises(CbmError, match="line 3 lacks a class"):
        read_concepts(write_workbook(file, [[], ["class", "concept"], [None, "tail"]]))
    file.write_bytes(file.read_bytes()[:99])
    with pytest.raises(CbmError, match="as a spreadsheet"):
        read_concepts(file)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "class,concept,Part\njay,blue wings,wing\njay,small,"),
        ("a.csv", "concept,part\nblue wings,Wing\nsmall"),
        ("a.json", '{"jay": [{"concept": "blue wings", "part": "wing"}, "small"]}'),
        ("a.yaml", "- {part: wing, concept: blue wings}\n- concept: small"),
    ],
)
def test_a_concept_may_name_its_part(read, name, text):
    found = read(name, text).for_classes(["jay"])
    assert (found.concepts, found.parts) == (["blue wings", "small"], {"blue wings": "wing"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "     1\tstripes\n     2\tlong, thin tail\n     3\tfurry\n"),
        ("a.csv", "stripes\nlong, thin tail\nfurry\n"),
        ("a.csv", 'Name\nstripes\n"long, thin tail"\nfurry\n'),
        ("a.csv", ',0\n0,stripes\n1,"long, thin tail"\n2,furry\n'),
        ("a.csv", "id;concept name\n1;stripes\n2;long, thin tail\n3;furry\n"),
    ],
)
def test_a_list_of_names_may_have_numbers_and_a_header_or_neither(read, name, text):
    names = ["stripes", "long, thin tail", "furry"]
    assert read(name, text, read_names) == read(name, text).concepts == names


def test_a_table_of_names_may_have_a_title_and_other_columns(read):
    with pytest.warns(CbmWarning, match="above its header: 'Plants'"):
        assert read("a.csv", "Plants\n\nName\nfern\nmoss", read_names) == ["fern", "moss"]
    assert read("a.csv", "class,notes\nfern,seen\nmoss,", read_names) == ["fern", "moss"]
    assert read("a.csv", "class,notes\nfern,\nmoss,\nivy,", read_names) == ["fern", "moss", "ivy"]
    with pytest.raises(CbmError, match="holds no names"):
        read("a.csv", "id,name\n0,\n1,\n2,", read_names)
    assert read("a.csv", "label,class\n0,fern\n1,moss", read_names) == ["fern", "moss"]
    assert read("a.csv", "0\n1\n2", read_names) == ["0", "1", "2"]
    with pytest.raises(CbmError, match="no header with the columns"):
        read("a.csv", "class\nfern\nmoss")
    with pytest.raises(CbmError, match="holds no names"):
        read("a.csv", "", read_names)


def test_amounts_are_not_running_numbers(read):
    for names in (["2 wings", "4 legs"], ["1 horn", "2 wings"], [f"{n} legs" for n in range(8)]):
        assert read("a.txt", "\n".join(names)).concepts == names
    assert read("a.txt", "1 a\n2 b\n3 c\n4 d\n5 e", read_names) == list("abcde")
    with pytest.raises(CbmError, match="no header"):  # its rows are not in the order of the labels
        read("a.csv", "id,name\n1,moss\n0,fern", read_names)


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    rows = [["class", "concept"], ["fern", "fronds"], [None, "spores"]]
    book = openpyxl.load_workbook(file := write_workbook(tmp_path / "a.xlsx", rows))
    book.active.merge_cells("A2:A3")
    book.save(file)
    assert read_concepts(file).classes == {"fern": PLANTS["fern"]}


def test_yaml_keeps_its_words_as_text(read):
    assert read("a.yml", "no: [007, null, yes]").classes == {"no": ["007", "null", "yes"]}


def test_what_a_table_holds_beside_concepts_is_named(read):
    with pytest.warns(CbmWarning, match="columns 'feature'"):
        read("a.csv", "class,concept,feature\nfern,fronds,spores")
    with pytest.warns(CbmWarning, match="outside the code fences.*Hope it helps"):
        found = read("a.csv", "```\nclass,concept\nfern,fronds\n```\nHope it helps")
    assert found.classes == {"fern": ["fronds"]}


def test_spellings_of_a_class_merge_unless_the_images_tell_them_apart(read):
    text = "class,concept\nfern,fronds\nFERN,spores\nmoss,cushion\nmoss.,capsules"
    with pytest.warns(CbmWarning, match=r"FERN → fern.*moss\. → moss"):
        found = read("a.csv", text)
    assert found.classes == found.for_classes(["fern", "moss"]).classes == PLANTS
    apart = found.for_classes(["fern", "FERN", "moss"]).classes
    assert apart == {"fern": ["fronds"], "FERN": ["spores"], "moss": PLANTS["moss"]}


def test_bullets_and_headings_are_not_concepts(read):
    with pytest.warns(CbmWarning, match="'# leaves', 'Others:'"):
        found = read("a.txt", "# leaves\n1. fronds\nOthers:\n2) **spores**\n- cushion")
    assert found == ConceptSet(["fronds", "spores", "cushion"], {})
    with pytest.raises(CbmError, match="unlike 'Hope it helps'"):
        read("a.txt", "* fronds\n* spores\nHope it helps")
    assert read("a.txt", "1. FC Köln\nHSV", read_names) == ["1. FC Köln", "HSV"]
    assert read("a.txt", "1. fern\n2. moss", read_names) == ["fern", "moss"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("fern:\n  - fronds\n", "YAML"),
        ("fern: [fronds, spores]\n", "YAML"),
        ("{\\rtf1\\ansi fronds\\par}", "RTF"),
        ("<html>\nfronds", "HTML"),
        ('fern = ["fronds"]', "TOML"),
        ("| class | concept |\n|---|---|\n| fern | fronds |", "Markdown table"),
    ],
)
def test_another_format_saved_as_text_is_refused_by_name(read, text, name):
    with pytest.raises(CbmError, match=name):
        read("a.txt", text)


@pytest.mark.parametrize(
    "names",
    [
        ["HER2+", "HER2-", "HER2", "size 1.5 cm", "size 1-5 cm"],
        ["CD4+/CD8-", "CD4-/CD8+", "CD4+/CD8", "ER(-) cells", "ER cells"],
        ["-5 degrees", "5 degrees", ".5 mm", "5 mm", "1/2", "1:2", "1-2", "5'", '5"'],
    ],
)
def test_signs_and_numbers_tell_concepts_apart(read, names):
    assert read("a.txt", "\n".join(names)).concepts == names


@pytest.mark.parametrize(
    "spellings",
    [
        ["HER2-", "her2 −", "HER2(-)", "the HER2–", "ＨＥＲ２－"],
        ["red-brick", "Red - brick.", "a red brick"],
        ["1-5 cm", "1–5 cm", "1 - 5 cm"],
    ],
)
def test_spellings_of_one_concept_share_a_key(spellings):
    assert len(set(map(concept_key, spellings))) == 1


def test_a_class_does_not_take_the_list_of_another_sign():
    assert match_classes(["rh-", "1_5 cm"], ["Rh", "Rh-", "1_5 cm"]) == ["Rh-", "1_5 cm"]
    with pytest.raises(CbmError, match="no list for 1"):
        match_classes(["Rh-"], ["Rh"])


def test_near_names_are_sought_only_for_the_classes_that_are_named(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "difflib.get_close_matches", lambda name, *_, **__: asked.append(name) or []
    )
    with pytest.raises(CbmError, match="no list for 1,000"):
        match_classes([f"n{i}" for i in range(1000)], [f"bird {i}" for i in range(1000)])
    assert len(asked) == 5


def test_terminal_escapes_are_no_part_of_a_name(cbm, tmp_path):
    (tmp_path / "a.json").write_text(
        '{"f\\u001b]0;title\\u0007ern": ["\\u001b[2Jfronds\\u0000\\u009b"]}'
    )
    assert cbm("concepts", "show", tmp_path / "a.json").out.endswith("\nfern: fronds\n")


def test_an_overlong_cell_is_called_that(read):
    with pytest.raises(CbmError, match="line 2 has a cell of over 131,072 characters"):
        read("a.csv", "class,concept\nfern," + "x" * 200_000)
