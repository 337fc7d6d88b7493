"""The manual's examples that need TensorFlow, in its own environment."""

import manual
import pytest
from makers import tensorflow_python


@pytest.mark.parametrize("page", manual.pages_needing("tensorflow"), ids=lambda page: page.name)
def test_examples(page, tmp_path):
    manual.run_page(page, tmp_path, "tensorflow", tensorflow_python())
