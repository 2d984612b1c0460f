"""What every `Model` does: under JAX's transformations, as a Flax module, and in a folder."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.special import softmax

import cbm_jax as cbm


@pytest.fixture(scope="module")
def splits(scenes):
    return scenes.splits()


@pytest.fixture(scope="module")
def sparse(splits):
    return cbm.fit(splits.train, nec=(3, 5), epochs=10, learning_rate=0.01)


@pytest.fixture(scope="module")
def gated(splits):
    return cbm.fit(splits.train, "cf-cbm", epochs=10).with_inference("probabilities")


@pytest.fixture(params=["sparse", "gated"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def inputs(model, splits):
    """The positional arguments of the model's methods, for eight images."""
    return tuple(np.float32(splits.test[:8].array(name)) for name in model.input_shapes)


@pytest.mark.parametrize(
    "name", ["logits", "predict_proba", "concept_scores", "concept_probabilities"]
)
def test_numpy_gives_numpy_and_jit_and_vmap_agree_with_it(model, inputs, name):
    def call(model, *arrays):
        return getattr(model, name)(*arrays)

    expected = call(model, *inputs)
    assert type(expected) is np.ndarray
    for found in (jax.jit(call)(model, *inputs), jax.jit(jax.vmap(getattr(model, name)))(*inputs)):
        assert isinstance(found, jax.Array)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_probabilities_are_the_softmax_and_predictions_its_largest(model, inputs):
    probabilities = model.predict_proba(*inputs)
    logits = model.calibration(model.classifier_key()).scale * model.logits(*inputs)
    np.testing.assert_allclose(probabilities, softmax(logits, axis=1), atol=1e-6)
    assert model.predict(*inputs).tolist() == [model.classes[i] for i in probabilities.argmax(1)]
    with pytest.raises(cbm.CbmError, match="classes are text"):
        jax.jit(model.predict)(*inputs)


def test_the_gradient_in_the_inputs_is_the_finite_difference(model, inputs):
    first = inputs[0]  # without patches, as their maximum has kinks
    slope = jax.jit(jax.grad(lambda x: model.logits(x)[:, 0].sum()))(first)
    step = 1e-3 * np.float32(np.random.default_rng(0).normal(size=first.shape))
    difference = (model.logits(first + step) - model.logits(first - step))[:, 0] / 2
    assert abs(difference).max() > 1e-3
    np.testing.assert_allclose((slope * step).sum(axis=1), difference, rtol=0.02, atol=2e-5)


def test_a_step_along_the_gradient_in_the_model_lowers_the_loss(model, inputs, splits):
    def loss(model):
        logits, y = model.logits(*inputs), splits.test.class_indices[:8]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    before, slopes = jax.jit(jax.value_and_grad(loss))(model)
    rate = 0.01 * before / optax.tree.norm(slopes, squared=True)
    stepped = jax.tree.map(lambda value, slope: value - rate * slope, model, slopes)
    assert type(stepped) is type(model)
    np.testing.assert_allclose(loss(stepped), 0.99 * before, rtol=3e-3)


def test_an_intervention_holds_under_jit(model, inputs):
    values = dict.fromkeys(model.concepts[:9], False)
    expected = model.logits(*inputs, values=values)
    assert abs(expected - model.logits(*inputs)).max() > 0.1
    found = jax.jit(lambda *arrays: model.logits(*arrays, values=values))(*inputs)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_fine_tuning_the_module_changes_the_new_model_alone(model, inputs):
    def logits_of(module):
        output = module(*inputs)
        return output["low"].logits if isinstance(output, dict) else output

    @nnx.jit
    def step(module, optimizer):
        slopes = nnx.grad(lambda module: -jax.nn.log_softmax(logits_of(module))[:, 0].sum())(module)
        optimizer.update(module, slopes)
        return logits_of(module)

    before, module = model.logits(*inputs), model.module()
    optimizer = nnx.Optimizer(module, optax.adam(0.1), wrt=nnx.Param)
    *_, after = (step(module, optimizer) for _ in range(100))
    tuned = model.with_module(module)
    np.testing.assert_allclose(tuned.logits(*inputs), after, atol=1e-3, rtol=1e-4)
    assert set(tuned.predict(*inputs)) == {"kind 0"} != set(model.predict(*inputs))
    np.testing.assert_array_equal(model.logits(*inputs), before)


def test_a_saved_model_comes_back_whole(model, inputs, splits, tmp_path):
    model.save(tmp_path / "model")
    loaded = cbm.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.logits(*inputs), model.logits(*inputs))
    assert cbm.evaluate(loaded, splits).to_json() == cbm.evaluate(model, splits).to_json()
    with pytest.raises(cbm.CbmError, match="`overwrite=True`"):
        model.save(tmp_path / "model")
    loaded.save(tmp_path / "model", overwrite=True)
    np.testing.assert_array_equal(
        cbm.load(tmp_path / "model").logits(*inputs), model.logits(*inputs)
    )


def test_a_ban_removes_a_concept_from_every_explanation(model, splits):
    def named(model):
        return {r.concept for e in model.explain(splits.test[:30], top=18) for r in e.reasons}

    banned = sorted(named(model))[0]
    narrower = cbm.ban(model, banned, data=splits.train)
    assert banned not in named(narrower)
    assert narrower.concepts == [name for name in model.concepts if name != banned]


def test_a_gated_ban_is_a_gate_that_stays_shut(gated, splits):
    banned, model = ["trait 3", "kind 1"], gated.with_inference("threshold")
    shut = model.logits(splits.test, values=dict.fromkeys(banned, False))
    assert abs(shut - model.logits(splits.test)).max() > 0.1
    np.testing.assert_allclose(cbm.ban(model, banned).logits(splits.test), shut, atol=1e-4)


def test_a_dataframes_names_reach_the_explanations_and_guard_the_columns(planted):
    pd = pytest.importorskip("pandas")
    columns = [f"gene {i}" for i in range(16)]
    X, new = (pd.DataFrame(planted[name], columns=columns) for name in ("X_train", "X_test"))
    model = cbm.fit(cbm.ConceptData(labels=planted["y_train"], features=X), "probe", nec=3)
    assert model.concepts == list(model.heads[3].concepts) == columns
    assert {reason.concept for reason in model.explain(new[:1])[0].reasons} < set(columns)
    np.testing.assert_array_equal(model.logits(new[columns[::-1]]), model.logits(new.to_numpy()))
    with pytest.raises(cbm.CbmError, match="lacks the columns 'gene 0'"):
        model.predict(new[columns[1:]])


def test_labels_that_are_numbers_are_predicted_under_jit(planted):
    data = cbm.ConceptData(labels=10 * planted["y_train"], features=planted["X_train"])
    model, X = cbm.fit(data, "probe", nec=3), planted["X_test"]
    np.testing.assert_array_equal(jax.jit(model.predict)(jnp.asarray(X)), model.predict(X))
    assert (model.predict(X) == 10 * planted["y_test"]).mean() > 0.7
