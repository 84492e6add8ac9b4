import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from count_token.core.editing.layouts import draw_dot_pattern


@given(st.integers(1, 100), st.integers(256, 1024), st.integers(256, 1024), st.integers(0, 2**64))
def test_dot_pattern_has_requested_count(count, width, height, seed):
    label_count, _ = cv2.connectedComponents(np.asarray(draw_dot_pattern(count, width, height, seed).convert("L")))
    assert label_count == count + 1  # the background has a label too
