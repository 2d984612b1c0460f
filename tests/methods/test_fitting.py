"""`fit`: its callback and optimiser, the three ways to train a CBM, and its refusals."""

import numpy as np
import optax
import pytest
from helpers import planted_arrays, splits_from
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

import cbm_jax as cbm


def weights_of(model):
    return np.asarray(model.module().layer.layers[0].weight[...])


def test_the_callback_gets_each_epoch_and_then_each_head(planted_data):
    seen = []
    model = cbm.fit(planted_data.train, nec=(2, 3), epochs=4, callback=seen.append)
    epochs, heads = seen[:4], seen[4:]
    assert [(report.epoch, report.epochs) for report in epochs] == [(i, 4) for i in (1, 2, 3, 4)]
    validation_losses = [report.validation_loss for report in epochs]
    np.testing.assert_allclose(validation_losses, model.provenance.training["validation_loss"])
    assert epochs[0].train_loss > epochs[-1].train_loss > 0
    for head, kept in zip(heads, model.heads.values(), strict=True):
        np.testing.assert_array_equal(head.weight, kept.weight)
        assert head.classes.tolist() == ["ant", "bee", "cat", "dog"]
        assert list(head.concepts) == model.concepts
    silent = cbm.fit(planted_data.train, nec=(2, 3), epochs=4)
    np.testing.assert_allclose(weights_of(model), weights_of(silent), atol=1e-6)


def test_a_gated_method_reports_its_epochs_too(scenes):
    seen = []
    cbm.fit(scenes.splits().train, "cdm", epochs=3, callback=seen.append)
    assert [report.epoch for report in seen] == [1, 2, 3]


def test_an_optax_optimiser_replaces_the_built_in_one(planted_data):
    def fitted(**settings):
        return cbm.fit(planted_data.train, nec=3, epochs=3, **settings)

    built_in = weights_of(fitted(learning_rate=0.02, weight_decay=0))
    np.testing.assert_allclose(weights_of(fitted(optimizer=optax.adam(0.02))), built_in, atol=1e-4)
    # The weights start at zero, and each of these steps moves them by exactly the rate.
    signs = weights_of(fitted(optimizer=optax.sign_sgd(2**-6))) * 2**6
    assert signs.any()
    np.testing.assert_array_equal(signs, signs.round())


def test_val_chooses_the_epoch_and_takes_no_rows_from_train(planted_data, planted):
    wrong = cbm.ConceptData(
        labels=planted_data.test.labels,
        classes=planted_data.test.classes,
        features=planted["X_test"],
        concept_labels=~planted["C_test"],
    )
    for val, best_epoch in ((planted_data.test, 4), (wrong, 1)):
        model = cbm.fit(planted_data.train, val=val, nec=3, epochs=4, learning_rate=0.01)
        training = model.provenance.training
        assert training["best_epoch"] == best_epoch
        assert training["by_concept"]["train_positives"] == planted["C_train"].sum(axis=0).tolist()


def test_an_independent_head_is_the_one_that_the_true_labels_give(planted_data, planted):
    """With every concept set to its true value, the concept layer plays no part."""
    train, val = planted_data.for_training()
    model = cbm.fit(train, "supervised", val=val, nec=3, scheme="independent", learning_rate=0.01)
    C = train.concept_labels
    peer = cbm.fit_at_nec((C - C.mean(0)) / C.std(0), train.class_indices, [3])[3]
    for x, truth in zip(planted["X_test"][:10], planted["C_test"], strict=False):
        scores = np.where(truth, *model.intervention_values).tolist()
        found = model.logits(x[None], values=dict(zip(model.concepts, scores, strict=True)))
        expected = peer.logits(((truth - C.mean(0)) / C.std(0))[None])
        np.testing.assert_allclose(log_softmax(found, 1), log_softmax(expected, 1), atol=0.02)
    assert cbm.evaluate(model, planted_data.test).accuracy > 0.85
    with pytest.raises(cbm.CbmError, match="fitted on the labels"):
        cbm.ban(model, "part 0", data=train)


def test_joint_training_trades_concepts_for_the_class_by_its_weight():
    """Two features tell the class outright, and the concepts tell nothing of it."""
    arrays, rng = planted_arrays(), np.random.default_rng(0)
    for split in ("train", "test"):
        y = rng.permutation(arrays[f"y_{split}"])
        hint = np.column_stack([y % 2, y // 2]) - 0.5 + 0.1 * rng.normal(size=(len(y), 2))
        arrays |= {f"y_{split}": y, f"X_{split}": np.hstack([arrays[f"X_{split}"], hint])}
    splits = splits_from(arrays)

    def figures(**settings):
        model = cbm.fit(
            splits.train, "supervised", nec=5, epochs=40, learning_rate=0.01, **settings
        )
        auc = roc_auc_score(arrays["C_test"], model.concept_scores(splits.test))
        return cbm.evaluate(model, splits.test).accuracy, auc

    sequential, light, heavy = (
        figures(),
        figures(scheme="joint", task_weight=1e-5),
        figures(scheme="joint", task_weight=30),
    )
    assert sequential[0] < 0.6 < 0.95 < heavy[0]
    assert light[1] == pytest.approx(sequential[1], abs=0.005)
    assert heavy[1] < sequential[1] - 0.05


def test_memory_maps_give_the_same_model(planted, planted_data, tmp_path):
    np.save(tmp_path / "X.npy", planted["X_train"])
    mapped = splits_from(planted | {"X_train": np.load(tmp_path / "X.npy", mmap_mode="r")})
    first, second = (cbm.fit(data.train, nec=3, epochs=3) for data in (mapped, planted_data))
    X = planted["X_test"]
    np.testing.assert_allclose(first.logits(X), second.logits(X), atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "vlg"}, "must be one of 'vlg-cbm'"),
        ({"method": "cdm"}, r"cdm needs embeddings, and train has none. Give ConceptData\("),
        ({"epoch": 3}, "no setting train.epoch"),
        ({"epochs": 0}, "epochs = 0"),
        ({"callback": "log"}, "callback must be a function"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "its own learning_rate"),
        ({"method": "probe", "optimizer": optax.adam(0.1)}, "takes no optimizer"),
        ({"val": np.zeros((3, 16))}, "val must be a ConceptData"),
        ({"task_weight": 2}, "task_weight.*joint"),
    ],
)
def test_a_mistake_names_the_argument_and_no_flag(planted_data, arguments, message):
    with pytest.raises(cbm.CbmError, match=message) as caught:
        cbm.fit(planted_data.train, **arguments)
    assert "--" not in str(caught.value)
