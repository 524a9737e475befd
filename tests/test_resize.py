import cv2
import numpy as np
import pytest

from kitlib.loading.pixels import resize, shrink

NOISE = np.random.RandomState(0).randint(0, 256, (90, 90, 3), np.uint8)


def test_shrinking_is_anti_aliased_even_when_the_other_side_grows():
    stripes = np.tile(np.array([0, 255], np.uint8), (40, 150))[..., None]
    assert shrink(stripes, 8).shape == (8, 60, 1)
    for size in 8, (8, 20), (80, 20):
        assert np.abs(shrink(stripes, size) - 127.5).max() < 30
    assert shrink(stripes, 64).shape == stripes.shape
    assert shrink(stripes[..., 0], (80, 600)).shape == (80, 600)


def averaged(pixels, height, width):
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def linear(pixels, height, width):
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)


def test_a_stored_picture_is_averaged_however_little_it_shrinks():
    assert np.array_equal(shrink(NOISE, 89), averaged(NOISE, 89, 89))
    assert np.array_equal(shrink(NOISE, (80, 100)), linear(averaged(NOISE, 80, 90), 80, 100))


@pytest.mark.parametrize(
    ("whole", "side", "method"),
    [
        (True, 72, linear),
        (True, 71, None),
        (True, 40, None),
        (True, 39, averaged),
        (False, 46, linear),
        (False, 44, averaged),
    ],
)
def test_the_filters_change_at_the_factors_that_paused_runs_depend_on(whole, side, method):
    out = np.empty((side, side, 3), np.uint8)
    resize(NOISE, out, whole)
    for candidate in linear, averaged:  # a blurred picture is neither
        assert np.array_equal(out, candidate(NOISE, side, side)) == (candidate is method)
