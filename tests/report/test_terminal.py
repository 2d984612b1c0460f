"""Tables in a terminal."""

import numpy as np
from rich.console import Console

import cbm_jax as cbm
from cbm_jax.report.explanations import explanation_table


def test_in_a_narrow_terminal_only_an_explanations_names_wrap():
    shown = np.eye(2)[np.arange(60) % 2]
    concepts = [f"a very long name for the {colour} wings of a bird" for colour in ("red", "blue")]
    data = cbm.ConceptData(
        labels=shown[:, 0].astype(int), features=shown, concept_labels=shown, concepts=concepts
    )
    (why,) = cbm.fit(data, "vlg-cbm", nec=1, epochs=20, learning_rate=0.05).explain(shown[:1])
    console = Console(width=64, record=True)
    console.print(explanation_table("photo", why))
    lines = console.export_text().splitlines()
    assert lines[1].split() == ["concept", "probability", "score", "weight", "contribution"]
    assert any(f"{why.reasons[0].contribution:+.2f}  ████████" in line for line in lines)
