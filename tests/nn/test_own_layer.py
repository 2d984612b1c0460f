"""Any Flax module as a concept layer."""

import numpy as np
import optax
import pytest
from flax import nnx

import cbm_jax as cbm

OPTIONS = {"nec": 3, "epochs": 15, "learning_rate": 0.02}


class Network(nnx.Module):
    def __init__(self, outputs=12, hidden=24, seed=0):
        rngs = nnx.Rngs(seed)
        self.first, self.last = (
            nnx.Linear(16, hidden, rngs=rngs),
            nnx.Linear(hidden, outputs, rngs=rngs),
        )
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.tanh(self.first(x))))


@pytest.fixture(scope="module")
def model(planted_data):
    return cbm.fit(planted_data, "supervised", layer=Network(), **OPTIONS)


def test_it_learns_the_concepts_and_leaves_the_users_module_alone(planted_data):
    layer = Network()
    before = np.array(layer.last.kernel[...])
    options = OPTIONS | {"layer": layer, "loss": optax.sigmoid_focal_loss}
    result = cbm.evaluate(cbm.fit(planted_data, "vlg-cbm", **options), planted_data.test)
    assert result.faithfulness.auc > 0.98
    assert result.accuracy > 0.85
    np.testing.assert_array_equal(layer.last.kernel[...], before)


def test_it_is_saved_without_its_code_and_load_says_what_to_pass(model, planted_data, tmp_path):
    model.save(tmp_path)
    with pytest.raises(cbm.CbmError, match=r"layer=Network\("):
        cbm.load(tmp_path)
    with pytest.raises(cbm.CbmError, match="not built like"):
        cbm.load(tmp_path, layer=Network(hidden=8))
    loaded = cbm.load(tmp_path, layer=Network(seed=1))
    np.testing.assert_array_equal(loaded.logits(planted_data.test), model.logits(planted_data.test))


def test_it_is_audited_banned_from_and_reported(model, planted_data, tmp_path):
    audit = cbm.audit(model, planted_data)
    assert {finding.verdict for finding in audit.concepts} == {"concept"}
    narrower = cbm.ban(model, "part 0", data=planted_data)
    np.testing.assert_allclose(
        narrower.concept_probabilities(planted_data.test),
        model.concept_probabilities(planted_data.test)[:, 1:],
        atol=1e-6,
    )
    page = cbm.write_report(model, planted_data.test, tmp_path / "r.html", audit=audit)
    assert "part 11" in page.read_text()


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("supervised", {"layer": Network(outputs=5)}, "each of the 12 concepts"),
        ("supervised", {"layer": nnx.Linear(3, 12, rngs=nnx.Rngs(0))}, "cannot take"),
        ("supervised", {"layer": nnx.BatchNorm(16, rngs=nnx.Rngs(0))}, "BatchNorm"),
        ("supervised", {"layer": np.tanh}, "must be a flax"),
        ("supervised", {"loss": lambda logits, labels: logits.sum()}, "for each image and concept"),
        ("random", {"layer": Network()}, "takes no layer"),
    ],
)
def test_what_cannot_be_trained_is_refused(planted_data, method, options, cause):
    with pytest.raises(cbm.CbmError, match=cause):
        cbm.fit(planted_data, method, **options)
