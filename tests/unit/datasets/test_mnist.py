import gzip

import numpy as np
import pytest
from scipy import ndimage

from hlvae_jax import datasets

IMAGES = np.random.default_rng(0).integers(256, size=(4, 28, 28), dtype=np.uint8)
LABELS = np.uint8([3, 6, 1, 3])


def encode_idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.tobytes()


@pytest.mark.parametrize(
    "name", ["t10k-{}-idx{}-ubyte.gz", "train-{}-idx{}-ubyte", "train-{}.idx{}-ubyte"]
)
def test_idx_files_are_read_under_their_standard_names(tmp_path, name):
    compress_fn = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name.format("images", 3)).write_bytes(compress_fn(encode_idx(IMAGES)))
    (tmp_path / name.format("labels", 1)).write_bytes(compress_fn(encode_idx(LABELS)))
    images, labels = datasets.read_mnist(tmp_path)
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(labels, LABELS)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("", encode_idx(IMAGES)[:-5], "header declares 3,136"),
        ("", b"<html>", "not an IDX file"),
        ("", encode_idx(IMAGES[:3]), "matching pair"),
        (".gz", gzip.compress(encode_idx(IMAGES))[:-50], "not a complete gzip file"),
    ],
    ids=["truncated", "foreign", "unmatched", "truncated gzip"],
)
def test_the_error_names_the_corrupt_file(tmp_path, suffix, content, message):
    with pytest.raises(FileNotFoundError, match="no MNIST files"):
        datasets.read_mnist(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(encode_idx(LABELS))
    with pytest.raises(FileNotFoundError, match="no matching file"):
        datasets.read_mnist(tmp_path)
    (tmp_path / f"t10k-images-idx3-ubyte{suffix}").write_bytes(content)
    with pytest.raises(ValueError, match=f"t10k-images.*{message}"):
        datasets.read_mnist(tmp_path)


def build_study(variant, subjects=(4, 2, 14)):
    """Every digit is a vertical bar, whose angle and position are easy to measure."""
    bars = np.zeros((20, 28, 28), np.uint8)
    bars[:, 4:24, 13:15] = 255
    return datasets.health_mnist(bars, np.resize([3, 6], 20), variant, subjects=subjects)


@pytest.mark.parametrize(
    ("variant", "corners"),
    [("D1", "0000"), ("D2", "0100"), ("D3", "0110"), ("D4", "0111"), ("D5", "1111")],
)
def test_variants_make_the_specified_quadrants_categorical(variant, corners):
    study = build_study(variant)
    quadrants = study.categorical.reshape(2, 18, 2, 18).mean((1, 3))
    assert quadrants.ravel().tolist() == list(map(int, corners))
    assert np.isin(study.truth[:, study.categorical], range(5)).all()
    assert (study.truth[:, ~study.categorical] <= 1).all()


def test_splits_follow_appendix_c2():
    study = build_study("D4")
    assert len(study.train) == 4 * 20 + 14 * 5
    assert len(study.validation) == 40
    assert study.unseen.sum() == 14 * 15
    np.testing.assert_array_equal(study.train.values[80:], study.test.values[~study.unseen])
    assert not np.isin(study.validation.subject, study.train.subject).any()
    assert np.isnan(study.train.values).mean() == pytest.approx(0.25, abs=0.01)


def measure_pose(rows):
    """Return each bar's center of mass, and its angle in degrees from its second moments."""
    images = rows.reshape(-1, 36, 36)
    centers = np.array([ndimage.center_of_mass(image) for image in images])
    dy, dx = np.indices((36, 36))[:, None] - centers.T[..., None, None]
    cross_moment = (images * (2 * dy * dx)).sum((1, 2))
    moment_difference = (images * (dy**2 - dx**2)).sum((1, 2))
    return centers, np.degrees(np.arctan2(cross_moment, moment_difference) / 2)


def test_digits_shift_with_age_and_rotate_with_disease():
    study = build_study("D1")
    age, _, sick, disease_age, _ = study.test.covariates.T
    centers, angles = measure_pose(study.truth)
    np.testing.assert_allclose(centers, 17.5 + np.c_[age, age] / 10, atol=0.1)
    error = angles - np.where(sick, 45 / (1 + np.exp(9 - age)), 5)
    assert (error.mean(), error.std()) == pytest.approx((0, 2), abs=0.4)
    np.testing.assert_array_equal(disease_age, np.where(sick, age - 9, np.nan))


def test_tasks_mask_the_cells_that_they_score():
    study = build_study("D4")
    for task in (study.impute, study.future):
        assert np.isnan(task.given.values[task.scored]).all()
        assert not task.scored[~study.unseen].any()
        assert set(study.score(task, study.truth).values()) == {0}
    np.testing.assert_array_equal(study.future.given.values[~study.unseen], study.train.values[80:])


def test_temporal_digits_match_their_covariates():
    bar = np.zeros((1, 28, 28), np.uint8)
    bar[:, 4:24, 13:15] = 200
    study = datasets.temporal_mnist(bar, np.array([3]), "D1", rows=(50, 20, 200))
    assert list(map(len, (study.train, study.validation, study.test))) == [50, 20, 200]
    time, degrees, shift, intensity = study.test.covariates.T
    assert not np.isin(time, study.train.covariates[:, 0]).any()
    centers, angles = measure_pose(study.truth)
    np.testing.assert_allclose(centers, 17.5 + np.c_[shift, shift], atol=0.2)
    np.testing.assert_allclose(angles, degrees, atol=1)
    np.testing.assert_allclose(study.truth.sum(1), intensity * 40 * 200 / 255, rtol=0.15)
    assert np.corrcoef(time, shift)[0, 1] > 0.8


def test_too_few_digits_are_rejected():
    with pytest.raises(ValueError, match="needs 650 images of the digit 3, but there are 10"):
        build_study("D4", subjects=(1000, 200, 100))


def test_an_all_categorical_model_has_a_small_initial_variance_to_avoid_collapse():
    model = datasets.health_mnist_model(build_study("D5").categorical, "minibatch")
    assert model.encoder.start_variance == 0.02
