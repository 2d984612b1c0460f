"""What `ConceptData` accepts, and what it says of the rest."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csr_array

import cbm_jax as cbm
from cbm_jax import CbmError
from cbm_jax.data.data import ConceptData
from cbm_jax.data.splits import Splits

X = np.arange(24, dtype=np.float32).reshape(6, 4)
Y = np.array([0, 1, 2, 0, 1, 2])
C = np.array([[1, 0], [0.7, np.nan], [0, 1], [0.2, 1], [1, 1], [0, 0]])


def test_a_subset_of_a_memory_map_stays_on_disk(tmp_path):
    np.save(tmp_path / "X.npy", X)
    data = ConceptData(labels=Y, features=np.load(tmp_path / "X.npy", mmap_mode="r"))
    assert isinstance(data[2:5].features, np.memmap)
    assert data[Y == 1].table().mapped
    np.testing.assert_array_equal(data[1:][[3, 0]].features, X[[4, 1]])
    assert data[1:][[3, 0]].labels.tolist() == [1, 1]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist, csr_array])
def test_concept_scores_become_labels_with_gaps(convert):
    data = ConceptData(labels=Y, features=convert(X), concept_labels=convert(C))
    np.testing.assert_array_equal(data.concept_labels, C.round())
    np.testing.assert_array_equal(data.features, X)
    assert data.annotations.labels(0.1).present[:, [0]].sum() == 4
    assert data.concepts == ["concept 0", "concept 1"]


def test_dataframes_give_their_names():
    pd = pytest.importorskip("pandas")
    labels = pd.DataFrame({"wing": [1, None, 0, 0, 1, 0], "beak": [True] * 6}).convert_dtypes()
    attributes = pd.DataFrame({"beak": [1, 1, 0], "wing": [0, 1, 1]}, index=["c", "b", "a"])
    data = ConceptData(
        labels=pd.Series(list("abcabc"), dtype="category"),
        features=pd.DataFrame(X, columns=list("pqrs")),
        concept_labels=labels,
        class_attributes=attributes,
    )
    assert (data.concepts, data.classes) == (["wing", "beak"], ["a", "b", "c"])
    assert data.origins["features"].columns == list("pqrs")
    assert data.class_concepts == [[0], [0, 1], [1]]
    assert np.isnan(data.concept_labels).sum() == 1


def test_splits_share_the_training_classes():
    train = ConceptData(labels=Y, classes=["cat", "ant", "bee"], features=X)
    splits = Splits(train=train, test=ConceptData(labels=["bee", "ant"], features=X[:2]))
    assert splits.test.class_indices.tolist() == [2, 1]
    assert splits.test.labels.tolist() == ["bee", "ant"]
    fitted, held_out = splits.for_training()
    assert sorted([*fitted.rows, *held_out.rows]) == list(range(6))
    assert sorted(held_out.labels) == [0, 1, 2]
    with pytest.raises(CbmError, match="the labels 'dog', and train has only"):
        Splits(train=train, test=ConceptData(labels=["dog"]))
    with pytest.raises(CbmError, match=r"\(4,\) in train, and \(3,\) in val"):
        Splits(train=train, val=ConceptData(labels=["ant"], features=X[:1, :3]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": X[:5]}, r"features must be 6 examples × features, but its shape is \(5, 4\)"),
        ({"features": np.where(X == 9, np.nan, X)}, r"features\[2, 1\] is nan"),
        ({"features": X.astype(str)}, "real numbers"),
        ({"concept_labels": -C}, r"concept_labels\[0, 0\] is -1"),
        ({"concept_labels": C, "concepts": ["one"]}, "6 examples × 1 concepts"),
        ({"concepts": "wing"}, "a list of names"),
        ({"classes": ["ant", "bee"]}, "labels 0 to 1"),
        ({"embeddings": X, "texts": X[:2, :3]}, "texts must be 2 concepts × 4 dimensions"),
        ({"embeddings": X, "patches": X}, "6 examples × patches × 4 dimensions"),
        ({"class_attributes": np.eye(3)[:, :2]}, "no concept to 2"),
        ({"concept_labels": C, "concept_groups": {"colour": ["red"]}}, "lists 'red'"),
    ],
)
def test_a_mistake_names_its_argument(arguments, message):
    with pytest.raises(CbmError, match=message):
        ConceptData(labels=Y, **arguments)


def test_a_stores_labels_are_of_the_kind_that_predict_gives(planted_store):
    data = cbm.load_data(planted_store)
    model = cbm.fit(data.train, "probe", nec=3)
    accuracy = cbm.evaluate(model, data.test).accuracy
    assert (model.predict(data.test) == data.test.labels).mean() == accuracy > 0.5


def test_true_labels_serve_a_method_that_would_take_a_detectors(planted_data):
    only_true = planted_data.train.with_(annotations=None)
    options = {"nec": 3, "epochs": 2}
    ours, theirs = (cbm.fit(data, "vlg-cbm", **options) for data in (only_true, planted_data.train))
    np.testing.assert_array_equal(ours.logits(planted_data.test), theirs.logits(planted_data.test))


def test_the_data_cannot_be_changed(planted_data):
    with pytest.raises(AttributeError):
        planted_data.train.classes = ["other"]
